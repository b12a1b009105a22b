"""Downloading a model's or a data set's files from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from megarl.errors import InputError
from megarl.weights.files.durable import replace_text


def download(name: str, failure: str, **options: Any) -> Path:
    """Download a repository's snapshot, and return its folder. Raises InputError that begins with `failure`."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # they would draw over the run's own, even when all files are cached
            return _snapshot(name, options)
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's errors
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise InputError(f"{failure}: {reason}") from None


def _snapshot(name: str, options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return Path(snapshot_download(name, **options))
    except HfHubHTTPError as error:
        # huggingface_hub 1.33 lists a commit's tree first. Some mirrors serve its files, and no such list.
        if error.response.status_code != 404 or "/tree/" not in error.response.url.path:
            raise
    return _file_by_file(name, **options)


def _file_by_file(
    name: str, allow_patterns: list[str] | None = None, ignore_patterns: list[str] | None = None, **repo: Any
) -> Path:
    from huggingface_hub import hf_hub_download, repo_info, snapshot_download
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    info: Any = repo_info(name, **repo)
    commit: dict[str, Any] = repo | {"revision": info.sha}
    files = [sibling.rfilename for sibling in info.siblings or ()]
    for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
        hf_hub_download(name, file, **commit)
    folder = Path(snapshot_download(name, local_files_only=True, **commit))
    branch = folder.parents[1] / "refs" / (repo.get("revision") or "main")  # by which it is found offline
    if not (branch.is_file() and branch.read_text() == folder.name):
        branch.parent.mkdir(parents=True, exist_ok=True)
        replace_text(branch, folder.name)
    return folder
