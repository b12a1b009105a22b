"""The folders that a `Session` writes and reads. Its checkpoints have the format of `megarl train`'s."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from megarl.errors import InputError, RunError
from megarl.trainer.checkpoints.changes import changes, describe_experiment, model_mismatch
from megarl.trainer.checkpoints.folder import Checkpoint, find_model
from megarl.trainer.checkpoints.manifest import MANIFEST, Experiment, Manifest, RunState, read_manifest, write_manifest
from megarl.trainer.checkpoints.models import ModelFiles
from megarl.trainer.export import write_actor
from megarl.trainer.session import AsyncSession
from megarl.weights.files.durable import publish_folder

PathLike = str | os.PathLike[str]
_MODEL_KEYS = ("model.", "actor.lora.", "critic.lora.", "the model's settings")


async def save_checkpoint(session: AsyncSession, files: ModelFiles, state: RunState, path: PathLike) -> Path:
    """Write the trained models, their optimizers and `state` to a new folder, and return its absolute path."""
    with _new_folder(path) as (partial, final):
        await files.check_shared(partial, str(final))
        await session.begin_training()
        updates = await files.begin_save(partial, in_background=False)
        files.write_indexes(partial, await files.finish_save())
        write_manifest(partial, Manifest(state=state, updates=updates, experiment=_experiment(session, state.step)))
    return final


async def export_model(session: AsyncSession, files: ModelFiles, path: PathLike) -> Path:
    """Write the actor to a new Hugging Face folder, and return its absolute path."""
    with _new_folder(path) as (partial, final):
        await files.check_shared(partial, str(final))
        await session.begin_training()
        await write_actor(session.actor, session.recipe.cluster, partial)
    return final


def find_checkpoint(session: AsyncSession, path: PathLike, notice: Callable[[str], None]) -> Checkpoint:
    """Return the checkpoint at `path`, or a run folder's newest. Raises InputError if it is of other models.

    `notice` is told of each setting that differs from the checkpoint's, and changes what its weights compute.
    """
    folder = find_model(Path(path).expanduser().absolute())
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a checkpoint or a run folder that has one; to start from a model, give it as model.path"
        )
    manifest = read_manifest(folder)
    now = _experiment(session, manifest.state.step)
    if problem := model_mismatch(manifest, now):
        raise InputError(f"{folder} is a checkpoint of {problem}")
    for key, change in changes(manifest.experiment, now).items():
        if key.startswith(_MODEL_KEYS):
            notice(f"Warning: since {folder} was saved, {change}")
    return Checkpoint(folder, manifest)


def _experiment(session: AsyncSession, steps: int) -> Experiment:
    return describe_experiment("Session", session.recipe, steps, [group.spec for group in session.trained], {})


@contextlib.contextmanager
def _new_folder(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield a hidden folder to fill, and the path at which it appears once the block has succeeded."""
    final = Path(path).expanduser().resolve()
    try:
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise InputError(f"{final} already exists; choose a new path, or remove it first")
        partial = final.with_name(f".{final.name}.{secrets.token_hex(4)}.partial")
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {final}: {error}") from None
    try:
        yield partial, final
        publish_folder(partial, final)
    except OSError as error:
        raise RunError(f"cannot write {final}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
