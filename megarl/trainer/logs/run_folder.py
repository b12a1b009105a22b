"""The run folder: the recipe, metrics and samples, as files and in TensorBoard, and the report on them."""

import contextlib
import fcntl
import itertools
import json
import re
import shutil
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from megarl.config import yaml_text
from megarl.config.schema import Recipe
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, Stopped
from megarl.report.files import metric_lines
from megarl.report.page import REPORT, write_report
from megarl.trainer.checkpoints.folder import CHECKPOINTS, CheckpointFolder
from megarl.trainer.checkpoints.manifest import MANIFEST
from megarl.trainer.logs.metrics import Metrics, as_stored, from_stored
from megarl.trainer.logs.wandb import WandbLog
from megarl.trajectory import Trajectory
from megarl.weights.files.durable import flush, replace_text
from megarl.weights.files.folder import base_of_adapter

MAX_SAMPLES = 256
_TENSORBOARD_SAMPLES = 4
_LOCK = ".megarl.lock"
_MODEL_STEP = ".step"  # in hf/, while that is the run's latest model
_CONTENTS = ("config.yaml", "metrics.jsonl", "samples", "rollouts", "tensorboard", CHECKPOINTS, "hf")
_EXTRAS = (REPORT, "profiles", "wandb")
_STEP_FILE = re.compile(r"(?:train|val)_(\d+)\.jsonl|step_(\d+)\.parquet")


class RunFolder:
    """Nothing in it changes until `continue_from`, so a run that cannot start leaves it as it was."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, notice: Callable[[str], None]) -> None:
        self.path, self._tokenizer, self._notice = Path(recipe.run.dir), tokenizer, notice
        self.checkpoints, self.model = CheckpointFolder(self.path / CHECKPOINTS), self.path / "hf"
        self._metrics, self._config = self.path / "metrics.jsonl", yaml_text.dump(recipe.model_dump(mode="json"))
        self._board: Any = None
        self._wandb = WandbLog(recipe, notice)
        self._resumed: dict[int, Metrics] = {}  # the row of the step that was resumed, which may lack its validation

    def continue_from(self, step: int) -> None:
        """Drop what was logged after `step`. A run that the folder holds, and that is not resumed, is set aside."""
        from torch.utils.tensorboard import SummaryWriter

        config, restarted = self.path / "config.yaml", self._board is not None
        if not step and not restarted:
            self._set_aside((*_CONTENTS, *_EXTRAS), "Starting from model.path, and not from a checkpoint. The earlier")
        elif config.exists() and config.read_bytes() != self._config.encode():
            self._set_aside(["config.yaml"], "The earlier")
        self.checkpoints.go_back_to(step, self._notice)
        (self.model / _MODEL_STEP).unlink(missing_ok=True)
        self._drop_metrics_from(step + 1)
        self._resumed = {step: self.read_metrics().get(step, {})}
        for file in (*self.path.glob("samples/*"), *self.path.glob("rollouts/*")):
            if (match := _STEP_FILE.fullmatch(file.name)) and int(match[1] or match[2]) > step:
                file.unlink()
        (self.path / "samples").mkdir(exist_ok=True)
        replace_text(config, self._config)
        if restarted:
            self._board.close()
        self._board = SummaryWriter(self.path / "tensorboard", purge_step=step + 1 if step or restarted else None)
        self._wandb.open()

    def close(self, failed: bool) -> None:
        """However a run ends, it leaves a report."""
        if self._board is None:
            return
        self._board.close()
        try:
            with contextlib.suppress(InputError):  # nothing has been logged
                write_report(self.path)
        except OSError as error:
            self._notice(f"Warning: cannot write {REPORT}: {error}")
        self._wandb.close(failed)

    def model_step(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int((self.model / _MODEL_STEP).read_text())
        return None

    @contextlib.contextmanager
    def new_model(self, step: int) -> Iterator[Path]:
        """Where to write the folder that then becomes `hf/`. An earlier one is kept: its user may have added to it."""
        new = self.path / ".hf.new"
        shutil.rmtree(new, ignore_errors=True)
        yield new
        (new / _MODEL_STEP).write_text(f"{step}\n")
        self._set_aside(["hf"], "The earlier")
        new.rename(self.model)

    def read_metrics(self) -> dict[int, Metrics]:
        """By step."""
        rows = (from_stored(row) for row, _ in metric_lines(self.path) if row)
        return {int(row.pop("step")): row for row in rows}

    def _drop_metrics_from(self, step: int) -> None:
        if self._metrics.exists():
            replace_text(
                self._metrics, "".join(line for row, line in metric_lines(self.path) if row.get("step", -1) < step)
            )

    def flush(self) -> None:
        """A checkpoint must not outlast the metrics that led up to it."""
        if self._metrics.exists():
            flush(self._metrics)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if not metrics:
            return
        if logged := self._resumed.pop(step, {}):
            self._drop_metrics_from(step)
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **as_stored({**metrics, **logged})}) + "\n")
        for name in metrics.keys() - logged.keys():
            self._board.add_scalar(name, metrics[name], step)
        self._board.flush()
        self._wandb.log(step, {name: value for name, value in metrics.items() if name not in logged})

    def log_samples(self, split: Literal["train", "val"], step: int, batch: Sequence[Trajectory]) -> None:
        records = [self._record(trajectory) for trajectory in batch[:MAX_SAMPLES]]
        lines = "".join(json.dumps(record, default=str) + "\n" for record in records)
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
            **({"messages": trajectory.messages} if trajectory.messages else {}),
            **({"failure": trajectory.failure} if trajectory.failure else {}),
        }

    def _set_aside(self, names: Sequence[str], opening: str) -> None:
        if found := [name for name in names if (self.path / name).exists()]:
            folders = (self.path / "earlier" / str(number) for number in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            aside.mkdir(parents=True)
            for name in found:
                (self.path / name).rename(aside / name)
            self._notice(f"{opening} {found[0] if len(names) == 1 else 'run in this folder'} moved to {aside}")


@contextlib.contextmanager
def open_run_folder(recipe: Recipe, tokenizer: Tokenizer, notice: Callable[[str], None]) -> Iterator[RunFolder]:
    """No other run can open it meanwhile."""
    path = Path(recipe.run.dir)
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            _claim(path, recipe, stack, notice)
        except OSError as error:
            raise InputError(f"cannot write to run.dir={path}: {error}") from None
        folder = RunFolder(recipe, tokenizer, notice)
        stack.push(lambda kind, *_: folder.close(failed=kind not in (None, Stopped)))
        yield folder


def _claim(path: Path, recipe: Recipe, stack: contextlib.ExitStack, notice: Callable[[str], None]) -> None:
    sources = {"model.path": recipe.model.path, "reward.model": recipe.reward.model, "run.replay": recipe.run.replay}
    sources["reward.judge.model"] = judge.model if (judge := recipe.reward.judge) and not judge.url else None
    sources["critic.path"] = recipe.critic.path if recipe.critic else None
    sources |= {f"the base of {key}": base_of_adapter(source) for key, source in sources.items() if source}
    for key, source in sources.items():
        if source is not None and _would_move(Path(source).resolve(), path.resolve(), whole_run=key == "run.replay"):
            raise InputError(f"{key} is the output of the run in run.dir={path}; choose another run.dir")
    ours = (path / _LOCK).exists() or any(path.glob(f"{CHECKPOINTS}/step_*/{MANIFEST}"))  # a copy may lack the lock
    if not ours and (taken := [name for name in (*_CONTENTS, *_EXTRAS) if (path / name).exists()]):
        raise InputError(f"run.dir={path} holds {taken[0]}, and is not a run folder; choose another run.dir")
    lock = stack.enter_context((path / _LOCK).open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is using run.dir={path}; choose another run.dir") from None
    except OSError as error:  # some cluster file systems have no locks
        notice(f"Warning: cannot lock run.dir ({error}), so nothing keeps a second run out of it")


def _would_move(source: Path, folder: Path, whole_run: bool) -> bool:
    return (whole_run and source == folder) or any(source.is_relative_to(folder / name) for name in _CONTENTS)
