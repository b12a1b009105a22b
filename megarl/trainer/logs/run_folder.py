"""The run folder: the recipe, metrics and samples, as files and in TensorBoard, and the report on them."""

import contextlib
import fcntl
import itertools
import json
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from megarl.config import secrets, yaml_text
from megarl.config.roles import teacher_roles
from megarl.config.schema import Recipe
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, Stopped, shortened
from megarl.report.files import LOCK, metric_lines
from megarl.report.page import REPORT, write_report
from megarl.report.watch import Watch
from megarl.trainer.checkpoints.folder import CHECKPOINTS, CheckpointFolder
from megarl.trainer.checkpoints.manifest import MANIFEST
from megarl.trainer.logs.failures import LogFailures, collecting
from megarl.trainer.logs.final_model import STEP_FILE, check_model, mark_model
from megarl.trainer.logs.metrics import Metrics, as_stored, from_stored
from megarl.trainer.logs.mlflow import MlflowLog
from megarl.trainer.logs.sample_log import SampleLog
from megarl.trainer.logs.swanlab import SwanlabLog
from megarl.trainer.logs.tensorboard import TensorBoardLog
from megarl.trainer.logs.tracker import Tracker
from megarl.trainer.logs.wandb import WandbLog
from megarl.trajectory import Trajectory
from megarl.weights.files.durable import OWNER_ONLY, append_whole, flush, replace_text
from megarl.weights.files.folder import base_of_adapter

_TENSORBOARD_SAMPLES = 4
_LONGEST_METRIC_NAME = 500
_METRICS = "metrics.jsonl"
_NEW_MODEL = ".hf.new"
_CONTENTS = ("config.yaml", _METRICS, "samples", "rollouts", "tensorboard", CHECKPOINTS, "hf")
_TRACKERS = (WandbLog, MlflowLog, SwanlabLog)
_EXTRAS = (REPORT, "profiles", *(tracker.NAME for tracker in _TRACKERS))
_REPORT_INTERVAL_S, _REPORT_SHARE = 20, 0.01  # refreshing the report takes at most this share of a run's time
_MODEL_OF_A_RUN = re.compile(rf"(.*?)/(?:hf|{CHECKPOINTS}/step_\d+(?:/hf|/actor)?)")
_STEP_FILE = re.compile(r"(?:train|val)_(\d+)\.jsonl|step_(\d+)\.parquet")


class RunFolder:
    """The folder `run.dir`, through which a run writes its recipe, metrics, samples, report and final model.

    Nothing in it changes until `continue_from`, so a run that cannot start leaves it as it was. From then on, a failure
    to log is a warning.
    """

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, notice: Callable[[str], None]) -> None:
        self.path, self._notice = Path(recipe.run.dir), notice
        self.checkpoints, self.model = CheckpointFolder(self.path / CHECKPOINTS), self.path / "hf"
        self.failures = LogFailures(notice)
        self._metrics, self._recipe = self.path / _METRICS, recipe.as_written()
        self._board = TensorBoardLog(self.path / "tensorboard", self.failures)
        self._trackers = _trackers(recipe, notice)
        self.samples = SampleLog(self.path / "samples", tokenizer, recipe.reward, self.failures)
        self._watch = Watch(notice)
        self._next_report = 0.0  # by time.monotonic
        self._begun = False
        self._is_unordered = False  # steps may be logged in any order, and are sorted at the end
        self._unwritten: dict[int, str] = {}  # by step, the lines that are not yet written to the metrics file
        self._resumed: dict[int, Metrics] = {}  # the row of the step that was resumed, which may lack its validation

    def continue_from(self, step: int) -> None:
        """Start logging after `step`, and drop whatever was logged for later steps.

        When a command starts at step 0, any earlier run in the folder is moved to `earlier/`.
        """
        restarted = self._begun
        if not restarted:
            self._protect_earlier_configs()
        if not step and not restarted:
            self._set_aside((*_CONTENTS, *_EXTRAS), "Starting from model.path, and not from a checkpoint. The earlier")
        self.checkpoints.go_back_to(step, self._notice)
        (self.model / STEP_FILE).unlink(missing_ok=True)
        self._remove_unfinished_model()
        with self.failures.tolerated("config.yaml") if restarted else contextlib.nullcontext():
            self._write_config()
        self._begun = True
        self._drop_metrics_from(step + 1)
        earlier = self.read_metrics()
        self._resumed = {step: earlier.get(step, {})}
        self._watch.start_from(earlier)
        for name in ("samples", "rollouts"):
            with self.failures.tolerated(f"{name}/"):
                for file in self.path.glob(f"{name}/*"):
                    if (match := _STEP_FILE.fullmatch(file.name)) and int(match[1] or match[2]) > step:
                        file.unlink()
        with self.failures.tolerated("samples/"):
            self.failures.make_folder(self.path / "samples")
        self._board.open(purge_step=step + 1 if step or restarted else None)
        for tracker in self._trackers:
            tracker.open()

    def start_afresh(self) -> None:
        """Start logging from step 0, and move any earlier run in the folder to `earlier/`."""
        self.continue_from(0)

    def add_evaluation(self, step: int) -> None:
        """Start logging the evaluation of the model of this step, beside those of other steps that are comparable.

        Results under other settings or of another run, and an earlier one of this step, are moved to `earlier/`.
        """
        earlier = None
        with contextlib.suppress(OSError, ValueError):
            earlier = yaml_text.read(self.path / "config.yaml")
        if not isinstance(earlier, dict) or not _are_comparable(earlier, self._recipe):
            self.start_afresh()
            return
        rows = {row["step"]: line for row, line in metric_lines(self.path) if row} if self._metrics.exists() else {}
        if step in rows:
            self._set_aside(["config.yaml", _METRICS, f"samples/val_{step}.jsonl"], f"Step {step}'s earlier", "results")
        replace_text(self.path / "config.yaml", yaml_text.dump(self._recipe), private=self._has_secrets())
        self._begun, self._is_unordered = True, True
        replace_text(self._metrics, "".join(line for other, line in rows.items() if other != step))
        self._board.open(purge_step=None)
        for tracker in self._trackers:
            tracker.open()

    def _has_secrets(self) -> bool:
        text = yaml_text.dump(self._recipe)
        return bool(secrets.literal_credentials(self._recipe)) or secrets.hide(text) != text

    def _write_config(self) -> None:
        """Write the recipe to `config.yaml`, and move a different earlier one to `earlier/`.

        The file must be runnable as it is, so it keeps any secret that the recipe spelt out. Only its owner may then
        read it.
        """
        file, text = self.path / "config.yaml", yaml_text.dump(self._recipe)
        if file.exists() and file.read_bytes() == text.encode():
            return
        self._set_aside(["config.yaml"], "The earlier")
        replace_text(file, text, private=self._has_secrets())

    def _protect_earlier_configs(self) -> None:
        """Make each existing `config.yaml` that holds a secret readable only by its owner.

        In a folder from an older release, or in a copy of a folder, anyone may be able to read it.
        """
        for file in (self.path / "config.yaml", *self.path.glob("earlier/*/config.yaml")):
            with contextlib.suppress(OSError, ValueError):
                if secrets.literal_credentials(yaml_text.read(file)):
                    file.chmod(OWNER_ONLY)

    def close(self, failed: bool) -> None:
        """Write any pending metrics and the report, however the run ended, and close the trackers.

        A command that never began to log writes a report only if it finds an earlier run without one.
        """
        if self._begun:
            self._write_metrics()
        with self.failures.tolerated(_METRICS):
            if self._is_unordered:
                rows = sorted((row["step"], line) for row, line in metric_lines(self.path) if row)
                replace_text(self._metrics, "".join(line for _, line in rows))
        with self.failures.tolerated(REPORT):
            if self._begun or (self._metrics.exists() and not (self.path / REPORT).exists()):
                write_report(self.path, self._metric_rows())
        for tracker in self._trackers:
            tracker.close(failed)

    def review(self) -> None:
        """Warn of new training problems, such as collapsed entropy, and rewrite `report.html` if that is due."""
        self._watch.warn()
        if (started := time.monotonic()) >= self._next_report:
            with self.failures.tolerated(REPORT):
                write_report(self.path, self._metric_rows(), running=True)
            self._next_report = started + max((time.monotonic() - started) / _REPORT_SHARE, _REPORT_INTERVAL_S)

    def model_step(self) -> int | None:
        """Return the step of the model in `hf/`, or None if it is not the run's latest model or is damaged."""
        try:
            step = int((self.model / STEP_FILE).read_text())
        except (OSError, ValueError):
            return None
        try:
            check_model(self.model)
        except (InputError, OSError) as error:
            self._notice(f"Warning: the model in {self.model} is not whole, and must be exported again: {error}")
            return None
        return step

    @contextlib.contextmanager
    def new_model(self, step: int) -> Iterator[Path]:
        """Yield a path to export the model to, which becomes `hf/` if the block succeeds.

        An existing `hf/` is moved to `earlier/` and not deleted, since a user may have added files to it.
        """
        new = self.path / _NEW_MODEL
        self._remove_unfinished_model()
        try:
            yield new
            mark_model(new, step)
            self._set_aside(["hf"], "The earlier")
            new.rename(self.model)
        finally:
            self._remove_unfinished_model()

    def _remove_unfinished_model(self) -> None:
        for name in (_NEW_MODEL, f".{_NEW_MODEL}.partial"):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def read_metrics(self) -> dict[int, Metrics]:
        """Return the logged metrics by step, including those that could not yet be written to the file."""
        return {int(row.pop("step")): row for row in map(from_stored, self._metric_rows())}

    def _metric_rows(self) -> list[dict[str, Any]]:
        rows = []
        with self.failures.tolerated(_METRICS):
            rows = [row for row, _ in metric_lines(self.path) if row]
        return [*rows, *map(json.loads, list(self._unwritten.values()))]

    def _drop_metrics_from(self, step: int) -> None:
        self._unwritten = {earlier: line for earlier, line in self._unwritten.items() if earlier < step}
        with self.failures.tolerated(_METRICS):
            if self._metrics.exists():
                kept = (line for row, line in metric_lines(self.path) if row.get("step", -1) < step)
                replace_text(self._metrics, "".join(kept))

    def _write_metrics(self) -> None:
        """Append the pending lines to the metrics file. If that fails, they are kept for the next call."""
        with self.failures.tolerated(_METRICS):
            if self._unwritten:
                self.failures.expect(self._metrics, _METRICS)
                append_whole(self._metrics, "".join(self._unwritten.values()).encode())
                self._unwritten = {}

    def flush(self) -> None:
        """Sync the metrics file to disk, so that a crash cannot leave a checkpoint without the metrics before it."""
        with self.failures.tolerated(_METRICS):
            if self._metrics.exists():
                flush(self._metrics)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log a step's metrics to the metrics file, TensorBoard and the trackers.

        For the step that was resumed, values that were logged before are kept, and only new names are added.
        """
        if not metrics:
            return
        metrics = {
            shortened(secrets.hide_in_name(name), _LONGEST_METRIC_NAME): value for name, value in metrics.items()
        }
        if logged := self._resumed.pop(step, {}):
            self._drop_metrics_from(step)
        self._unwritten[step] = json.dumps({"step": step, **as_stored({**metrics, **logged})}) + "\n"
        self._write_metrics()
        fresh = {name: value for name, value in metrics.items() if name not in logged}
        self._board.log_scalars(step, fresh)
        self._watch.add(step, fresh)
        for tracker in self._trackers:
            tracker.log(step, fresh)

    def log_samples(self, split: Literal["train", "val"], step: int, batch: Sequence[Trajectory]) -> None:
        """Write up to `MAX_SAMPLES` of a batch's trajectories to `samples/`, and a few of those to TensorBoard."""
        if records := self.samples.write(split, step, batch):
            shown = records[:: -(-len(records) // _TENSORBOARD_SAMPLES)]
            text = "\n\n".join(f"{r['prompt']}{r['response']}\n[reward {r['reward']}, {r['finish']}]" for r in shown)
            self._board.log_text(step, f"samples/{split}", text)

    def _set_aside(self, names: Sequence[str], opening: str, what: str = "run in this folder") -> None:
        """Move those of `names` that exist to a new `earlier/N`, with a notice that begins with `opening`."""
        if found := [name for name in names if (self.path / name).exists()]:
            folders = (self.path / "earlier" / str(number) for number in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            aside.mkdir(parents=True)
            for name in found:
                (aside / name).parent.mkdir(exist_ok=True)
                (self.path / name).rename(aside / name)
            self._notice(f"{opening} {found[0] if len(names) == 1 else what} moved to {aside}")


@contextlib.contextmanager
def open_run_folder(recipe: Recipe, tokenizer: Tokenizer, notice: Callable[[str], None]) -> Iterator[RunFolder]:
    """Create and lock `run.dir`, and yield it. No other run can open it until the block ends."""
    path = Path(recipe.run.dir)
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            _claim(path, recipe, stack, notice)
        except OSError as error:
            raise InputError(f"cannot write to run.dir={path}: {error}") from None
        folder = RunFolder(recipe, tokenizer, notice)
        stack.enter_context(collecting(folder.failures))
        stack.push(lambda kind, *_: folder.close(failed=kind not in (None, Stopped)))
        yield folder


def _trackers(recipe: Recipe, notice: Callable[[str], None]) -> list[Tracker[Any]]:
    return [kind(config, recipe, notice) for kind in _TRACKERS if (config := getattr(recipe.run, kind.NAME))]


def _claim(path: Path, recipe: Recipe, stack: contextlib.ExitStack, notice: Callable[[str], None]) -> None:
    """Lock the run folder until `stack` closes.

    Raises InputError if its outputs include an input of this run, if it has files that a run would replace and is not a
    run folder, or if another run holds the lock.
    """
    sources = {"model.path": recipe.model.path, "reward.model": recipe.reward.model, "run.replay": recipe.run.replay}
    sources["reward.judge.model"] = judge.model if (judge := recipe.reward.judge) and not judge.url else None
    sources["critic.path"] = recipe.critic.path if recipe.critic else None
    sources |= {"reference.path": recipe.reference.path, "model.megatron_weights": recipe.model.megatron_weights}
    sources |= {
        role.model_key + role.name.removeprefix("teacher"): role.model_path(recipe) for role in teacher_roles(recipe)
    }
    sources |= {f"the base of {key}": base_of_adapter(source) for key, source in sources.items() if source}
    for key, source in sources.items():
        if source is not None and _would_move(Path(source).resolve(), path.resolve(), whole_run=key == "run.replay"):
            raise InputError(f"{key} is the output of the run in run.dir={path}; choose another run.dir")
    ours = (path / LOCK).exists() or any(path.glob(f"{CHECKPOINTS}/step_*/{MANIFEST}"))  # a copy may lack the lock
    if not ours and (taken := [name for name in (*_CONTENTS, *_EXTRAS) if (path / name).exists()]):
        raise InputError(f"run.dir={path} holds {taken[0]}, and is not a run folder; choose another run.dir")
    lock = stack.enter_context((path / LOCK).open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is using run.dir={path}; choose another run.dir") from None
    except OSError as error:  # some cluster file systems have no locks
        notice(f"Warning: cannot lock run.dir ({error}), so nothing keeps a second run out of it")


def _are_comparable(*recipes: Mapping[str, Any]) -> bool:
    """Return whether evaluations lie on one curve: they have the same settings, and no two runs' models."""
    settings, runs = [], set()
    for recipe in recipes:
        model, run = recipe.get("model") or {}, recipe.get("run") or {}
        sections = [recipe.get(name) for name in ("data", "rollout", "reward", "agent", "teacher")]
        settings.append([*sections, model.get("chat_template"), model.get("override_config"), run.get("seed")])
        if inside := _MODEL_OF_A_RUN.fullmatch(str(model.get("path"))):
            runs.add(Path(inside[1]).resolve())
    return len(runs) < 2 and all(other == settings[0] for other in settings)


def _would_move(source: Path, folder: Path, whole_run: bool) -> bool:
    """Return whether a fresh run in `folder` would move `source` away. With `whole_run`, `folder` itself counts."""
    return (whole_run and source == folder) or any(source.is_relative_to(folder / name) for name in _CONTENTS)
