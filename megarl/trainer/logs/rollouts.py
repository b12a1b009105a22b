"""A step's scored trajectories as a parquet file, so that training can be replayed without generating."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megarl.config.fields import MAX_SAMPLES_PER_STEP
from megarl.config.secrets import hidden_everywhere, hide
from megarl.data.images.processor import ImageProcessor
from megarl.errors import InputError, shortened
from megarl.trainer.logs.failures import current_failures
from megarl.trajectory import AllowedSets, Prompt, Trajectory, Turn

_VERSION = {b"megarl_rollouts": b"1"}
_UNSCORED = {b"megarl_unscored": b"1"}  # a reward of 0 then says only that the episode did not fail
_LONGEST_ANSWER = 20_000  # characters of what a scorer read as the answer
_MAX_UNPACKED_BYTES = 64 << 30
_ARRAYS = {"response": np.int32, "sampled": np.bool_, "engine_log_probs": np.float32, "versions": np.int32}
_PLAIN = ("group", "sample", "finish", "reward", "greedy_reward", "answer")


def save_rollouts(
    folder: Path, step: int, batch: Sequence[Trajectory], scored: bool = True, images: ImageProcessor | None = None
) -> None:
    """Write a step's trajectories to `step_N.parquet` in `folder`, and copy their images to `images/` there.

    A failure warns, and leaves no partial file.
    """
    failures, file = current_failures(), folder / f"step_{step}.parquet"
    partial = file.with_name(f".{file.name}.partial")
    with failures.tolerated("rollouts/"):
        failures.make_folder(folder)
        if images:
            images.reader.store.copy_to(folder / "images", (key for t in batch for key in t.images))
        try:
            pq.write_table(_table(batch).replace_schema_metadata(_VERSION | ({} if scored else _UNSCORED)), partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def _table(batch: Sequence[Trajectory]) -> pa.Table:
    columns: dict[str, Any] = {name: [getattr(t, name) for t in batch] for name in (*_PLAIN, *_ARRAYS)}
    columns["prompt"] = [t.prompt.tokens for t in batch]
    columns["data_source"] = [t.prompt.data_source for t in batch]
    columns["reward_metrics"] = [json.dumps(hidden_everywhere(t.reward_metrics)) for t in batch]
    columns["row"] = [json.dumps([t.prompt.ground_truth, t.prompt.extra_info], default=str) for t in batch]
    columns["episode"] = [json.dumps([t.turns, t.restarts, hidden_everywhere(t.episode_metrics)]) for t in batch]
    columns["answer"] = [t.answer and shortened(hide(t.answer), _LONGEST_ANSWER) for t in batch]
    if any(t.allowed for t in batch):
        columns["allowed_sizes"] = [t.allowed and t.allowed.sizes for t in batch]
        columns["allowed_tokens"] = [t.allowed and t.allowed.tokens for t in batch]
    return pa.table(columns)


def find_rollouts(path: Path) -> dict[int, Path]:
    """Return the saved rollout files by step, in order. Raises InputError if there are none, or one is unusable.

    `path` is one such file, their folder, or the run folder.
    """
    files = [path] if path.is_file() else [*path.glob("step_*.parquet"), *path.glob("rollouts/step_*.parquet")]
    found = {int(match[1]): file for file in files if (match := re.fullmatch(r"step_(\d+)\.parquet", file.name))}
    if not found:
        raise InputError(f"run.replay={path} has no step_N.parquet; a run writes them with run.save_rollouts=true")
    for file in found.values():
        try:
            if not _VERSION.items() <= (pq.read_schema(file).metadata or {}).items():
                raise InputError(f"{file} does not hold rollouts in a format that this version of megarl reads")
            _check_size(file, pq.read_metadata(file))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {file}: {error}") from None
    return dict(sorted(found.items()))


def _check_size(file: Path, metadata: pq.FileMetaData) -> None:
    unpacked = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    if metadata.num_rows > MAX_SAMPLES_PER_STEP or unpacked > _MAX_UNPACKED_BYTES:
        raise InputError(
            f"{file} is over the limit of {MAX_SAMPLES_PER_STEP} samples and {_MAX_UNPACKED_BYTES >> 30} GiB in a step"
        )


def was_scored(file: Path) -> bool:
    """Return whether a rollout file has real rewards, which those of distillation alone do not."""
    return not _UNSCORED.items() <= pq.read_schema(file).metadata.items()


def load_rollouts(file: Path) -> list[Trajectory]:
    return [_trajectory(row) for batch in pq.ParquetFile(file).iter_batches(256) for row in batch.to_pylist()]


def _trajectory(row: dict[str, Any]) -> Trajectory:
    prompt = Prompt(np.array(row["prompt"], np.int32), row["data_source"], *json.loads(row["row"]))
    fields: dict[str, Any] = {name: row[name] for name in _PLAIN}
    fields |= {name: np.array(row[name], kind) for name, kind in _ARRAYS.items()}
    turns, restarts, metrics = json.loads(row.get("episode", "[[], [], {}]"))
    fields |= {"turns": tuple(map(Turn._make, turns)), "restarts": tuple(restarts), "episode_metrics": metrics}
    if row.get("allowed_sizes") is not None:
        fields["allowed"] = AllowedSets(*(np.array(row[f"allowed_{name}"], np.int32) for name in ("sizes", "tokens")))
    return Trajectory(prompt, **fields, reward_metrics=json.loads(row["reward_metrics"]))
