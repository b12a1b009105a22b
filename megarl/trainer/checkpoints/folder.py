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
    path: Path
    manifest: Manifest


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> dict[int, Path]:
        """Newest first, whatever their state."""
        matches = ((re.fullmatch(r"step_([1-9]\d*)", path.name), path) for path in self.path.glob("step_*"))
        return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))

    def usable(self, notice: Callable[[str], None]) -> Iterator[Checkpoint]:
        """Newest first, naming those that it passes over. To run out of them is an error, unless there are none."""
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
        """Clear the way for saves after `step`. Checkpoints that were passed over are kept."""
        for partial in self.path.glob(".step_*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        for path in (path for later, path in self.steps().items() if later > step):
            names = (f"{path.name}.{number}" if number else path.name for number in itertools.count())
            aside = next(aside for name in names if not (aside := self.path / _UNUSABLE / name).exists())
            aside.parent.mkdir(exist_ok=True)
            path.rename(aside)
            notice(f"Moved {path} to {aside}")

    def begin(self, step: int) -> Path:
        """A folder to write into, under a name that no worker of an earlier attempt can still be using."""
        partial = self.path / f".step_{step}.{secrets.token_hex(4)}.partial"
        partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, manifest: Manifest) -> Path:
        write_manifest(partial, manifest)
        publish_folder(partial, final := self.path / f"step_{manifest.state.step}")
        return final

    def prune(self, last: int, best: int, scores: Mapping[int, float], spared: Container[int] = ()) -> None:
        """Keep the `last` newest, and the `best` with the highest scores. One that is not whole counts as neither.

        An extra checkpoint stays while it is the newest, or fills a place among the `last` that would be empty.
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
    """A run folder, or its `checkpoints/`, stands for its newest checkpoint. A checkpoint's manifest must hold."""
    for folder in (path / CHECKPOINTS, path):
        if steps := CheckpointFolder(folder).steps():
            path = steps[max(steps)]
            break
    for folder in (path, path.parent):
        if (folder / MANIFEST).is_file() and (folder / "actor").is_dir():
            check_files(folder, read_manifest(folder))
    return path


def _remove(checkpoint: Checkpoint) -> None:
    """Only what megarl wrote, and the manifest last, so that a removal that is cut short can be finished."""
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
