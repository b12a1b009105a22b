"""From what a recipe names (a file, a folder, a pattern, or a data set on the hub) to data files."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from megarl.data.files.readers import FORMATS, format_of
from megarl.errors import InputError
from megarl.weights.files.hub import download

Split = Literal["train", "val"]
_HUB = re.compile(r"hf://(?:datasets/)?(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<inside>.*))?")
_SPLIT_WORDS: dict[Split, list[set[str]]] = {  # the later set serves if no file has a word of the earlier
    "train": [{"train", "training"}],
    "val": [{"val", "valid", "validation", "dev"}, {"test", "testing", "eval", "evaluation"}],
}
_WORD = re.compile(r"([a-z]+?)(?:set|data)?(?![a-z])")
_ANY_SPLIT = set().union(*_SPLIT_WORDS["train"], *_SPLIT_WORDS["val"])


def find_files(source: str | Path, split: Split = "train") -> list[Path]:
    """In the order of their names. Raises InputError."""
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
    """Hidden files, and those that `datasets` and Spark write about their data, are not data."""

    def wanted(path: Path) -> bool:
        names = path.relative_to(root).parts if root else [path.name]
        about = path.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
        return format_of(path) in FORMATS and path.is_file() and not about and not any(n[0] in "._" for n in names)

    def by_number(path: Path) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]

    return sorted(filter(wanted, paths), key=by_number)


def _of_split(source: str | Path, folder: Path, files: list[Path], split: Split) -> list[Path]:
    """Where names say which split a file is of, they are heeded, so that no test row is trained on."""
    if not files:
        raise InputError(f"{source} holds no {split} file that ends in {', '.join(FORMATS)}, with or without .gz")
    names = {file: str(file.relative_to(folder)) for file in files}
    words = {file: set(_WORD.findall(name.lower())) & _ANY_SPLIT for file, name in names.items()}
    if any(words.values()):
        if unmarked := next((file for file in files if not words[file]), None):
            raise InputError(f"{source} has files that are named by split, and {names[unmarked]}; list those to read")
        chosen = ([file for file in files if words[file] & wanted] for wanted in _SPLIT_WORDS[split])
        if not (files := next(filter(None, chosen), [])):
            raise InputError(f"{source} has files of other splits only, such as {min(words).name}; name the file")
    if len(parents := sorted({str(file.parent.relative_to(folder)) for file in files})) > 1:
        raise InputError(f"{source} has data in {', '.join(parents[:8])}; name one, as in {source}/{parents[0]}")
    return _distinct(source, files)


def _distinct(source: str | Path, files: list[Path]) -> list[Path]:
    seen: dict[Path, Path] = {}
    for file in files:
        if (first := seen.setdefault(file.with_name(file.name.removesuffix(".gz")).with_suffix(""), file)) != file:
            raise InputError(f"{source} has both {first.name} and {file.name}, which may hold the same rows; name one")
    return files


def _download(source: str, split: Split) -> Path:
    if not (match := _HUB.fullmatch(source.rstrip("/"))):
        raise InputError(f"{source} must have the form hf://OWNER/NAME, which may go on with a folder, file or pattern")
    inside, words = match["inside"] or "", set().union(*_SPLIT_WORDS[split])
    named = glob.has_magic(inside) or format_of(Path(inside)) in FORMATS
    patterns = [inside, inside.replace("**/", "")] if named else [f"{inside}/*".lstrip("/")]
    others = [] if named else [f"{start}{word}[-./]*" for word in _ANY_SPLIT - words for start in ("", "*/")]
    options = {"revision": match["revision"], "allow_patterns": patterns, "ignore_patterns": others}
    return download(match["name"], f"the hub did not serve {source}", repo_type="dataset", **options) / inside
