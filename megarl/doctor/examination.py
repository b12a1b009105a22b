"""`megarl doctor RECIPE`: train a miniature with the recipe's own machinery, and check each part in turn."""

import asyncio
import shutil
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import transformers

from megarl.cluster.devices import tune_this_process
from megarl.config.checks import Command
from megarl.config.loading import load_recipe
from megarl.config.placement import parallel_of, place, place_actor
from megarl.config.roles import JUDGE
from megarl.config.schema import Recipe
from megarl.doctor.checks import Checks
from megarl.doctor.findings import Finding
from megarl.doctor.hardware import devices_at_hand
from megarl.doctor.tolerances import Deviation
from megarl.doctor.trial import STEPS, write_trial
from megarl.errors import InputError, RunError, Stopped
from megarl.trainer.loops.rl import run_rl
from megarl.trainer.loops.sft import run_sft
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.prepare import prepare
from megarl.trainer.preflight.supervised import SupervisedJob, prepare_sft
from megarl.trainer.progress import AFTER_A_FAILURE
from megarl.trainer.stopping import Stop

Report = Callable[[Finding], None]


class _CheckFailedError(Exception):
    pass


def examine_recipe(recipe: Recipe, command: Command, report: Report, stop: Stop, per_node: int | None = None) -> bool:
    """Run the trial and report each finding, up to the first problem.

    Return whether every check passed. Raises InputError for a bad recipe.
    """
    tune_this_process()
    transformers.logging.disable_progress_bar()
    device, at_hand = devices_at_hand(recipe.cluster, per_node)
    folder, keep = _new_folder(recipe), False
    examination = _Examination(command, folder, report, stop)
    try:
        examination.run(write_trial(recipe, command, device, at_hand, folder, examination.note))
        return True
    except Stopped:
        raise RunError(f"a signal or the time limit stopped the doctor at: {examination.subject}") from None
    except Exception as error:  # whatever a library raises is a finding
        if isinstance(error, InputError) and not examination.started:
            raise
        keep = True
        explained = isinstance(error, _CheckFailedError | InputError | RunError)
        text = str(error) if explained else traceback.format_exc().rstrip()
        report(Finding("note", "trial", f"its recipe.yaml, model and run are kept in {folder}"))
        report(Finding("problem", examination.subject, f"{examination.doing}{text}"))
        return False
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


class _Examination:
    """Runs the trial and its checks.

    It also receives the trial's progress, so it can say what was going on at a failure.
    """

    def __init__(self, command: Command, folder: Path, report: Report, stop: Stop) -> None:
        self._command, self._folder, self._report, self._stop = command, folder, report, stop
        self.subject, self.doing, self.started = "miniature", "", False
        self._resuming = self._has_failed = False

    def run(self, file: Path) -> None:
        job = self._prepare(file, STEPS)
        self._report(Finding("ok", "miniature", _describe_model(job)))
        self._report(Finding("ok", "layout", _describe_layout(job)))
        self._train(job)

        checks, with_engine = Checks(job), isinstance(job, Job)
        self._check("gradient", "against transformers'", checks.gradient)
        if with_engine:
            self._check("engine", "against the trainer", lambda: checks.engine(1))
        self._check("optimizer", "against torch's Adam", lambda: checks.optimizer(STEPS))
        if with_engine:
            self._check("weight sync", "the updated engine against the trainer", lambda: checks.engine(STEPS))

        export = shutil.copytree(Path(job.recipe.run.dir, "hf"), self._folder / "export")
        self._resuming, self.subject = True, "resume"
        self._train(self._prepare(file, STEPS + 1))
        self._check("resume", "the next update against torch's Adam", lambda: checks.optimizer(STEPS + 1))
        self._check("export", "the resumed run against the exported model", lambda: checks.served(STEPS + 1, export))

    def note(self, text: str) -> None:
        self._report(Finding("note", "model", text))

    def notice(self, message: str) -> None:
        if message.startswith("Cannot use the checkpoint"):  # a run would go on from an older one
            raise _CheckFailedError(message)

    def phase(self, name: str) -> None:
        if name == AFTER_A_FAILURE:
            self._has_failed = True
        else:
            self.doing = f"while {name}: "

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        if self._has_failed:  # the run reports its last finished step once more
            return
        if self._resuming:
            if step < STEPS:
                raise _CheckFailedError(f"the run went back to step {step}, and not on from step {STEPS}")
            return
        text = f"took {metrics['timing_s/step']:.1f} s" if step else "the workers are up, and have their weights"
        self._report(Finding("ok", self.subject, text))
        self.subject = f"step {step + 1}" if step < total else "save"

    def _prepare(self, file: Path, steps: int) -> Job | SupervisedJob:
        recipe = load_recipe(str(file), [f"run.steps={steps}"], self._command)
        return prepare_sft(recipe, self.notice) if self._command == "sft" else prepare(recipe, self.notice)

    def _train(self, job: Job | SupervisedJob) -> None:
        if not self.started:
            self.subject, self.started = "start", True
        asyncio.run(run_rl(job, self, self._stop) if isinstance(job, Job) else run_sft(job, self, self._stop))
        self.doing = ""

    def _check(self, subject: str, comparison: str, check: Callable[[], Deviation]) -> None:
        self.subject = subject
        self._stop.raise_if_due()
        deviation = check()
        if not deviation.passes:
            raise _CheckFailedError(f"{comparison}: off by {deviation}")
        self._report(Finding("ok", subject, f"{comparison}: at worst {deviation}"))


def _new_folder(recipe: Recipe) -> Path:
    """Create the trial's folder beside the recipe's run folder, and so on a disk that every node must see."""
    parent = Path(recipe.run.dir).absolute().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="doctor-", dir=parent))
    except OSError as error:
        raise InputError(f"cannot write beside run.dir={recipe.run.dir}: {error}") from None


def _describe_model(job: Job | SupervisedJob) -> str:
    model = job.actor.architecture
    experts = f", {model.experts_per_token} of {model.expert_count} experts" if model.expert_count else ""
    attention = model.layers[0].attention
    return (
        f"{model.family} with {len(model.layers)} layers, {attention.heads} heads of {attention.head_dim}{experts} "
        f"and {model.parameter_count():,} random parameters, in {job.actor.dtype}"
    )


def _describe_layout(job: Job | SupervisedJob) -> str:
    recipe = job.recipe
    placement = place(recipe) if isinstance(job, Job) else place_actor(recipe)
    parts = [f"{recipe.cluster.devices} x {job.actor.device} on {recipe.cluster.nodes} node(s)"]
    for spec in (job.actor, *(job.others if isinstance(job, Job) else ())):
        if spec.role is not JUDGE:
            parallel, pool = parallel_of(recipe, spec.role.name), placement.of(spec.role.name)
            sizes = parallel.model_dump(exclude_defaults=True) | {"dp": len(pool) // parallel.copy_size}
            parts.append(f"{spec.role.name}: {spec.config.backend} {_spelt(sizes)}")
    if isinstance(job, Job):
        sizes = {name: size for name, size in recipe.rollout.parallel.sizes().items() if name == "tp" or size > 1}
        sizes["replicas"] = len(placement.of("rollout")) // recipe.rollout.tp
        parts.append(f"engine: {job.engine.name} {_spelt(sizes)}, {recipe.cluster.placement}")
    return "; ".join(parts)


def _spelt(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())
