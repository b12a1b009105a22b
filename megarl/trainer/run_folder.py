"""The run folder: the recipe, metrics and samples, as files and in TensorBoard."""

import contextlib
import fcntl
import itertools
import json
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from megarl.config import yaml_text
from megarl.config.schema import Recipe
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.trajectory import Trajectory

MAX_SAMPLES = 256
_TENSORBOARD_SAMPLES = 4
_LOCK = ".megarl.lock"
_CONTENTS = ("config.yaml", "metrics.jsonl", "samples", "rollouts", "tensorboard", "hf")


class RunFolder:
    def __init__(self, path: Path, tokenizer: Tokenizer, board: Any) -> None:
        self.path, self._tokenizer, self._board = path, tokenizer, board

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if not metrics:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()

    def log_samples(self, split: Literal["train", "val"], step: int, batch: Sequence[Trajectory]) -> None:
        records = [self._record(trajectory) for trajectory in batch[:MAX_SAMPLES]]
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (self.path / "samples" / f"{split}_{step}.jsonl").write_text(lines, encoding="utf-8")
        shown = records[:: -(-len(records) // _TENSORBOARD_SAMPLES)]
        text = "\n\n".join(f"{r['prompt']}{r['response']}\n[reward {r['reward']}, {r['finish']}]" for r in shown)
        # TensorBoard renders Markdown, in which indented text is literal.
        self._board.add_text(f"samples/{split}", textwrap.indent(text, "    ", lambda _: True), step)

    def _record(self, trajectory: Trajectory) -> dict[str, Any]:
        return {
            "prompt": self._tokenizer.decode(trajectory.prompt.tokens, special=True),
            "response": self._tokenizer.decode(trajectory.response),
            "reward": trajectory.reward,
            "finish": trajectory.finish,
            "data_source": trajectory.prompt.data_source,
            "group": trajectory.group,
        }


@contextlib.contextmanager
def open_run_folder(recipe: Recipe, tokenizer: Tokenizer, notice: Callable[[str], None]) -> Iterator[RunFolder]:
    from torch.utils.tensorboard import SummaryWriter

    path = Path(recipe.run.dir)
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            _claim(path, recipe, stack)
            _set_aside_earlier_run(path, notice)
            (path / "samples").mkdir()
            (path / "config.yaml").write_text(yaml_text.dump(recipe.model_dump(mode="json")), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write to run.dir={path}: {error}") from None
        yield RunFolder(path, tokenizer, stack.enter_context(SummaryWriter(path / "tensorboard")))


def _claim(path: Path, recipe: Recipe, stack: contextlib.ExitStack) -> None:
    sources = {"model.path": recipe.model.path, "reward.model": recipe.reward.model, "run.replay": recipe.run.replay}
    for key, source in (sources | {"critic.path": recipe.critic.path if recipe.critic else None}).items():
        if source is not None and _would_move(Path(source).resolve(), path.resolve(), whole_run=key == "run.replay"):
            raise InputError(f"{key} is the output of the run in run.dir={path}; choose another run.dir")
    if not (path / _LOCK).exists() and (taken := [name for name in _CONTENTS if (path / name).exists()]):
        raise InputError(f"run.dir={path} holds {taken[0]}, and is not a run folder; choose another run.dir")
    lock = stack.enter_context((path / _LOCK).open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is using run.dir={path}; choose another run.dir") from None
    except OSError:
        pass  # some cluster file systems have no locks


def _would_move(source: Path, folder: Path, whole_run: bool) -> bool:
    return (whole_run and source == folder) or any(source.is_relative_to(folder / name) for name in _CONTENTS)


def _set_aside_earlier_run(path: Path, notice: Callable[[str], None]) -> None:
    if found := [name for name in _CONTENTS if (path / name).exists()]:
        aside = next(folder for number in itertools.count(1) if not (folder := path / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        for name in found:
            (path / name).rename(aside / name)
        notice(f"Starting from model.path; the earlier run in this folder moved to {aside}")
