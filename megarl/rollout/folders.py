"""Where an engine's library finds the model's config, and puts its sockets and its compiled kernels."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from megarl.cluster.temporary import NODE_LOCAL, TemporaryFolder
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.language_model import language_config, with_changes, without_loading_keys
from megarl.weights.files.json_files import read_json, write_json

# A socket's path has at most 107 bytes. The longest name is vLLM's, with 37, and our folder's has 16.
_LONGEST_TMPDIR_BYTES = 50


def config_folder(folder: Path, model: Architecture, scratch: Path, dtype: str | None = None) -> Path:
    """Return the model path for SGLang or vLLM: a folder whose `config.json` describes the parts that are used.

    With `dtype`, it states no other type. SGLang builds some layers in the config's type, whatever it is asked for.
    """
    whole = read_json(folder / "config.json")
    if model.tower:  # SGLang's overrides do not reach a `text_config`, so its settings are written here
        changes = model.sglang_settings() | dict(model.config_changes) | {"dtype": dtype, "torch_dtype": dtype}
        config = with_changes(without_loading_keys(whole), changes)
    else:
        text = language_config(whole) | dict(model.config_changes)
        text |= {key: dtype for key in ("dtype", "torch_dtype") if dtype and text.get(key)}
        if text == whole:
            return folder
        config = {"architectures": [model.model_class]} | without_loading_keys(text)
    (scratch / "model").mkdir(parents=True, exist_ok=True)
    write_json(scratch / "model/config.json", config)
    return scratch / "model"


def socket_folder() -> TemporaryFolder:
    """Return a private folder whose path is short enough for Unix sockets. Many Slurm sites' TMPDIR is not."""
    return TemporaryFolder("megarl-", _LONGEST_TMPDIR_BYTES)


@contextlib.contextmanager
def temporary_files_in(folder: str) -> Iterator[None]:
    """Use `folder` for temporary files: in this process during the block, and always in processes that it starts."""
    cached, variable = tempfile.tempdir, os.environ.get("TMPDIR")
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    try:
        yield
    finally:
        tempfile.tempdir = cached
        if variable is None:
            del os.environ["TMPDIR"]
        else:
            os.environ["TMPDIR"] = variable


def keep_kernels_on_node(root_variable: str, library: str, others: Mapping[str, str]) -> None:
    """Point an engine's kernel caches at the node's own disk, through each variable that the user has not set.

    `others` maps further variables to folders inside the library's.

    The libraries' default is the home folder, where all nodes of a cluster would compile at once over NFS.
    """
    if not os.environ.get(root_variable):
        os.environ[root_variable] = str(Path(os.environ.get("XDG_CACHE_HOME") or _own_node_folder()) / library)
    for variable, name in others.items():
        os.environ.setdefault(variable, str(Path(os.environ[root_variable]).expanduser() / name))


def _own_node_folder() -> Path:
    """Return this user's kernel cache on the node. It outlives a job, and is private, since code is loaded from it."""
    folder = NODE_LOCAL / f"megarl-cache-{os.getuid()}"
    advice = "set XDG_CACHE_HOME to a folder on each node's own disk"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make a folder for compiled kernels: {error}; {advice}") from None
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise InputError(f"{folder}, for compiled kernels, is not yours alone; remove it, or {advice}")
    return folder
