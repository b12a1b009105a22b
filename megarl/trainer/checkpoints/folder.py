"""A run's `checkpoints/` folder: finding, committing and pruning. What exists is always read from the disk."""

import contextlib
import itertools
import re
import secrets
import shutil
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from megarl.errors import DamagedError, InputError
from megarl.trainer.checkpoints.manifest import (
    MANIFEST,
    Manifest,
    check_files,
    read_manifest,
    was_edited,
    write_manifest,
)
from megarl.weights.files.durable import publish_folder

CHECKPOINTS = "checkpoints"
_UNUSABLE = "unusable"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and its manifest."""

    path: Path
    manifest: Manifest


class CheckpointFolder:
    """A run's `checkpoints/` folder, which has a `step_N` folder for each checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> dict[int, Path]:
        """Return each checkpoint's folder by step, newest first, without checking that it is usable."""
        matches = ((re.fullmatch(r"step_([1-9]\d*)", path.name), path) for path in self.path.glob("step_*"))
        return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))

    def usable(self, notice: Callable[[str], None]) -> Iterator[Checkpoint]:
        """Yield the checkpoints whose files pass their checks, newest first, with a notice for each damaged one.

        Iterating past the last one raises InputError, unless the folder has no checkpoints at all.
        """
        for step, path in (found := self.steps()).items():
            try:
                manifest = read_manifest(path)
                check_files(path, manifest)
                if manifest.state.step != step:
                    raise DamagedError(f"it holds step {manifest.state.step}")
            except DamagedError as error:
                notice(f"Cannot use the checkpoint {path}: {error}")
            else:
                yield Checkpoint(path, manifest)
        if found:
            raise InputError(
                f"no checkpoint in {self.path} can be used ({', '.join(path.name for path in found.values())}); "
                "to start afresh, choose another run.dir or move that folder away"
            )

    def go_back_to(self, step: int, notice: Callable[[str], None]) -> None:
        """Prepare to resume after `step`: delete unfinished saves, and move later checkpoints to `unusable/`."""
        for partial in self.path.glob(".step_*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        for path in (path for later, path in self.steps().items() if later > step):
            names = (f"{path.name}.{number}" if number else path.name for number in itertools.count())
            targets = (self.path / _UNUSABLE / name for name in names)
            aside = next(target for target in targets if not target.exists())
            aside.parent.mkdir(exist_ok=True)
            path.rename(aside)
            notice(f"Moved {path} to {aside}")

    def begin(self, step: int) -> Path:
        """Create a hidden folder to save into, with a random name that no worker of an earlier attempt can be using."""
        partial = self.path / f".step_{step}.{secrets.token_hex(4)}.partial"
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, manifest: Manifest) -> Path:
        """Write the manifest into a folder from `begin`, rename the folder to `step_N`, and return its new path."""
        write_manifest(partial, manifest)
        final = self.path / f"step_{manifest.state.step}"
        publish_folder(partial, final)
        return final

    def prune(self, last: int, best: int, scores: Mapping[int, float], spared: Container[int] = ()) -> None:
        """Delete old checkpoints, keeping the `last` newest and the `best` with the highest `scores`.

        A damaged checkpoint counts towards neither number. Regular checkpoints whose steps are in `spared` are kept
        too. An extra one (see `Manifest.extra`) stays while it is the newest, or fills a place among the `last` that
        would be empty.
        """
        found, whole = {}, []
        for step, path in self.steps().items():
            with contextlib.suppress(DamagedError):
                found[step] = Checkpoint(path, read_manifest(path))
                check_files(path, found[step].manifest)
                whole.append(step)
        regular = [step for step in whole if not found[step].manifest.extra]
        ranked = sorted((step for step in regular if step in scores), key=scores.__getitem__, reverse=True)
        kept = {*[*regular, *(step for step in whole if step not in regular)][:last], *ranked[:best]}
        for step in found.keys() - kept:
            if whole and step < whole[0] and (step not in spared or found[step].manifest.extra):
                _remove(found[step])


def find_model(path: Path) -> Path:
    """Return the newest checkpoint if `path` is a run folder or its `checkpoints/`, and otherwise `path` itself.

    If the result is a checkpoint, or a folder directly in one, raise DamagedError unless the files match the manifest.
    """
    for folder in (path / CHECKPOINTS, path):
        if steps := CheckpointFolder(folder).steps():
            path = steps[max(steps)]
            break
    for folder in (path, path.parent):
        if (folder / MANIFEST).is_file() and (folder / "actor").is_dir():
            check_files(folder, read_manifest(folder))
    return path


def _remove(checkpoint: Checkpoint) -> None:
    """Delete the files that megarl wrote in a checkpoint, and leave those that a user added, edited or linked to.

    The manifest goes last, so that an interrupted removal can be finished later.
    """
    files = {checkpoint.path / name: written for name, written in checkpoint.manifest.files.items()}
    if checkpoint.path.is_symlink():  # the user keeps it somewhere else
        return
    for file, written in files.items():
        if not file.parent.is_symlink() and not was_edited(file, written):
            file.unlink(missing_ok=True)
    (checkpoint.path / MANIFEST).unlink()
    for folder in sorted({file.parent for file in files} | {checkpoint.path}, reverse=True):
        with contextlib.suppress(OSError):  # a user put something there
            folder.rmdir()
