"""Resolving a recipe's data source (a file, folder, pattern, data set on the hub, or generated rows) to data files."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from megarl.data.files.readers import FORMATS, format_of
from megarl.data.files.splits import Split as Split
from megarl.data.files.splits import names_in_split, words_of_other_splits
from megarl.data.generated.pictures import pictures_file
from megarl.data.generated.reasoning_gym import reasoning_gym_file
from megarl.data.generated.seeds import seeds_file
from megarl.errors import InputError, located
from megarl.weights.files.hub import download

_HUB = re.compile(r"hf://(?:datasets/)?(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<inside>.*))?")
_GENERATED = {"reasoning-gym": reasoning_gym_file, "seeds": seeds_file, "pictures": pictures_file}


def find_files(source: str | Path, split: Split = "train") -> list[Path]:
    """Return the data files that `source` names, sorted by name. Raises InputError.

    For a folder or a data set on the hub, `split` selects among files that are named by split.
    """
    scheme, is_address, _ = str(source).partition("://")
    if is_address and scheme.replace("_", "-") in _GENERATED:
        with located(str(source)):
            return [_GENERATED[scheme.replace("_", "-")](str(source), split)]
    path = _download(str(source), split) if str(source).startswith("hf://") else Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _of_split(source, path, _data_files(path.iterdir()) or _data_files(path.rglob("*"), path), split)
    if not glob.has_magic(str(path)):
        hint = (
            f"; a data set on the hub is written hf://{source}" if re.fullmatch(r"[\w-]+/[\w-]+", str(source)) else ""
        )
        raise InputError(f"the data file {source} does not exist{hint}")
    if not (files := _data_files(map(Path, glob.iglob(str(path), recursive=True)))):
        raise InputError(f"the data file {source} does not exist, and no data file matches it as a pattern")
    return _distinct(source, files)


def _data_files(paths: Iterable[Path], root: Path | None = None) -> list[Path]:
    """Return the data files among `paths`, sorted. Hidden files and `datasets`' or Spark's metadata are left out."""

    def wanted(path: Path) -> bool:
        names = path.relative_to(root).parts if root else [path.name]
        about = path.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
        return format_of(path) in FORMATS and path.is_file() and not about and not any(n[0] in "._" for n in names)

    def by_number(path: Path) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]

    return sorted(filter(wanted, paths), key=by_number)


def _of_split(source: str | Path, folder: Path, files: list[Path], split: Split) -> list[Path]:
    """Return the files of a folder that belong to `split`, going by their names, so that no test row is trained on."""
    if not files:
        raise InputError(f"{source} holds no {split} file that ends in {', '.join(FORMATS)}, with or without .gz")
    names = [str(file.relative_to(folder)) for file in files]
    files = [folder / name for name in names_in_split(str(source), names, split)]
    if len(parents := sorted({str(file.parent.relative_to(folder)) for file in files})) > 1:
        raise InputError(f"{source} has data in {', '.join(parents[:8])}; name one, as in {source}/{parents[0]}")
    return _distinct(source, files)


def _distinct(source: str | Path, files: list[Path]) -> list[Path]:
    """Return the files, or raise InputError if two differ only in format and so may hold the same rows."""
    seen: dict[Path, Path] = {}
    for file in files:
        if (first := seen.setdefault(file.with_name(file.name.removesuffix(".gz")).with_suffix(""), file)) != file:
            raise InputError(f"{source} has both {first.name} and {file.name}, which may hold the same rows; name one")
    return files


def _download(source: str, split: Split) -> Path:
    """Download the files of an `hf://` source, skipping other splits, and return their local path or pattern."""
    if not (match := _HUB.fullmatch(source.rstrip("/"))):
        raise InputError(f"{source} must have the form hf://OWNER/NAME, which may go on with a folder, file or pattern")
    inside = match["inside"] or ""
    named = glob.has_magic(inside) or format_of(Path(inside)) in FORMATS
    patterns = [inside, inside.replace("**/", "")] if named else [f"{inside}/*".lstrip("/")]
    others = [] if named else [f"{start}{word}[-./]*" for word in words_of_other_splits(split) for start in ("", "*/")]
    options = {"revision": match["revision"], "allow_patterns": patterns, "ignore_patterns": others}
    return download(match["name"], f"the hub did not serve {source}", repo_type="dataset", **options) / inside
