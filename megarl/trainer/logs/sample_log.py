"""The run folder's `samples/`: a file of answers for each step of training and of validation."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from megarl.config.reward import RewardConfig
from megarl.data.tokenizer import Tokenizer
from megarl.trainer.logs.failures import LogFailures
from megarl.trainer.logs.samples import mean_advantage, sample_records, save_thumbnails
from megarl.trajectory import Trajectory
from megarl.weights.files.durable import replace_text

MAX_SAMPLES = 256


class SampleLog:
    """Writes sample files. A failure to do so is a warning.

    A training step's file is written before the step's update, which may crash, and again once it has advantages.
    """

    def __init__(self, folder: Path, tokenizer: Tokenizer, reward: RewardConfig, failures: LogFailures) -> None:
        self._folder, self._tokenizer, self._reward, self._failures = folder, tokenizer, reward, failures
        self._training_step = 0
        self._without_advantages: dict[tuple[int, int], dict[str, Any]] = {}  # its records, by group and sample

    def write(self, split: Literal["train", "val"], step: int, batch: Sequence[Trajectory]) -> list[dict[str, Any]]:
        """Write up to `MAX_SAMPLES` of a batch's trajectories, and return their records."""
        records, batch = [], _chosen(batch)
        with self._failures.tolerated("samples/"):
            records = sample_records(batch, self._tokenizer, self._reward)
            if split == "train":
                self._training_step = step
                self._without_advantages = dict(zip(((t.group, t.sample) for t in batch), records, strict=True))
            self._write_file(split, step, records)
            if reader := self._tokenizer.image_reader:
                save_thumbnails(self._folder / "images", batch, reader.store)
        return records

    def add_advantages(self, batch: Sequence[Trajectory]) -> None:
        """Add the trajectories' advantages to the training samples that were written last."""
        records, self._without_advantages = self._without_advantages, {}
        for trajectory in batch:
            if record := records.get((trajectory.group, trajectory.sample)):
                record["advantage"] = mean_advantage(trajectory)
        if records:
            with self._failures.tolerated("samples/"):
                self._write_file("train", self._training_step, records.values())

    def _write_file(self, split: str, step: int, records: Iterable[dict[str, Any]]) -> None:
        self._failures.make_folder(self._folder)
        lines = "".join(json.dumps(record, default=str) + "\n" for record in records)
        replace_text(self._folder / f"{split}_{step}.jsonl", lines)


def _chosen(batch: Sequence[Trajectory]) -> list[Trajectory]:
    """Return up to `MAX_SAMPLES` trajectories, in the batch's order, so that a large data source hides no other.

    The answers to each source's first prompt are taken, then those to each source's second prompt, and so on.
    """
    turns: dict[str, dict[int, int]] = defaultdict(dict)  # by data source, each group's place among that source's
    places = []
    for index, trajectory in enumerate(batch):
        groups = turns[trajectory.prompt.data_source]
        places.append((groups.setdefault(trajectory.group, len(groups)), trajectory.group, index))
    return [batch[index] for index in sorted(index for *_, index in sorted(places)[:MAX_SAMPLES])]
