"""However a run ends, its last finished step is saved, and the same command then ends as an unbroken run does."""

import asyncio
import pkgutil
import re
import resource

import pytest

from megarl.config import secrets
from megarl.errors import RunError, WorkerLostError
from megarl.hybrid_engine.sync import WeightSync
from megarl.rewards import outages
from megarl.rollout.transformers.engine import TransformersEngine
from megarl.trainer.checkpoints.folder import CheckpointFolder
from megarl.trainer.checkpoints.manifest import Experiment, Manifest, RunState
from megarl.trainer.loops import experience
from megarl.trainer.session import AsyncSession

from rigs import Notices, column, outcome, saved_steps, train

pytestmark = pytest.mark.slow

# These two are imported only once a run has adapted Megatron to the CPU.
LEARNER = "megarl.learners.megatron.learner:MegatronLearner"
OPTIMIZER = "megarl.learners.megatron.optimizer:ShardedAdam"

SCORER = """
from pathlib import Path

def digits(solution_str, **_):
    if (trouble := Path(__file__).with_name("trouble")).exists():
        raise eval(trouble.read_text())
    return sum(map(ord, solution_str)) % 7
"""


@pytest.fixture
def run(recipe, tmp_path):
    """Three steps, with offload, of which only the last is due to be saved."""
    (tmp_path / "rewards.py").write_text(SCORER)
    keys = "run={steps: 3, eval_every: 1}", "actor.offload=true", f"data.val={tmp_path}/rows.jsonl"
    return lambda *more, notices=None: train(recipe(*keys, *more), notices)


_UNBROKEN = {}  # which is the same for every test


@pytest.fixture
async def unbroken(run, tmp_path):
    if not _UNBROKEN:
        await run(f"run.dir={tmp_path}/unbroken")
        _UNBROKEN.update(outcome(tmp_path / "unbroken"))
    return _UNBROKEN


class After(Notices):
    """Does something once a step has been logged."""

    def __init__(self, step, action):
        self._step, self._action = step, action

    def step(self, step, total, metrics):
        if step == self._step and metrics:
            self._action()


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "method", "error", "saved"),
    [
        (AsyncSession, "annotated", KeyError("a bug in the driver"), 1),
        (LEARNER, "_run", MemoryError("in the middle of a pass"), 1),
        (WeightSync, "run", RunError("in the sync, after the update"), 2),
        pytest.param(experience, "validation_metrics", RunError("in validation"), 2, marks=pytest.mark.full),
        pytest.param(TransformersEngine, "_generate", ValueError("in the engine"), 1, marks=pytest.mark.full),
        pytest.param(AsyncSession, "annotated", asyncio.CancelledError("by the caller"), 1, marks=pytest.mark.full),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_error_saves_the_last_finished_step(run, unbroken, tmp_path, monkeypatch, owner, method, error, saved):
    owner = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
    with monkeypatch.context() as patch, pytest.raises((type(error), RunError)):
        await run(notices=After(1, lambda: patch.setattr(owner, method, raising(error))))
    assert saved_steps(tmp_path / "run") == [saved] and (tmp_path / "run/report.html").exists()
    assert f"Resuming after step {saved}" in await run()
    assert outcome(tmp_path / "run") == unbroken


@pytest.mark.parametrize("fault", ["in the optimizer", pytest.param("in a second update", marks=pytest.mark.full)])
async def test_a_step_that_is_half_done_is_not_saved_as_the_one_before(run, tmp_path, monkeypatch, fault):
    def plant():
        learner, optimizer = map(pkgutil.resolve_name, (LEARNER, OPTIMIZER))
        step = optimizer.step

        def step_and_fail(*arguments):
            step(*arguments)
            if fault == "in the optimizer":
                raise MemoryError
            monkeypatch.setattr(learner, "_run", raising(MemoryError()))

        monkeypatch.setattr(optimizer, "step", step_and_fail)

    notices = After(1, plant)
    with pytest.raises(RunError, match="MemoryError"):
        await run(f"run.updates_per_step={1 if fault == 'in the optimizer' else 2}", notices=notices)
    assert saved_steps(tmp_path / "run") == []
    assert "Step 1 cannot be saved, since step 2 has already changed the actor" in notices


async def test_a_restart_repeats_no_step_if_the_trainer_was_whole(run, unbroken, tmp_path, monkeypatch):
    def lost(*_):
        monkeypatch.undo()
        raise WorkerLostError("the engine died")

    notices = await run(notices=After(2, lambda: monkeypatch.setattr(TransformersEngine, "_generate", lost)))
    assert "Restart 1 of 3" in notices and "Resuming after step 2" in notices
    assert outcome(tmp_path / "run") == unbroken


async def test_an_outage_is_waited_out_and_one_that_lasts_too_long_saves(run, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(outages, "_FIRST_WAIT_S", 0.05)
    trouble = tmp_path / "trouble"

    class Mending(After):
        def notice(self, message):
            self.append(message)
            if "seems down" in message:
                asyncio.get_running_loop().call_later(0.3, trouble.unlink)

    with pytest.raises(RunError, match=r"(?s)ConnectionError.*down for all of reward.outage_wait_s=0.2"):
        await run("reward.outage_wait_s=0.2", notices=After(1, lambda: trouble.write_text("ConnectionError()")))
    assert saved_steps(tmp_path / "run") == [1]
    trouble.unlink()
    notices = await run(notices=Mending(2, lambda: trouble.write_text("TimeoutError()")))
    assert "The scorer is back" in notices and "alters the experiment" not in notices
    assert outcome(tmp_path / "run") == unbroken and column(tmp_path / "run", "reward/failed") == [0, 0, 0]


async def test_a_full_disk_in_the_export_is_a_message_and_the_same_command_exports(run, unbroken, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Limiting(Notices):
        def phase(self, name):
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]) if name == "writing the model" else limits)

    try:
        with pytest.raises(RunError, match=r"^the trained model was not written to [^\n]*File too large[^\n]*$"):
            await run("run.save_every=0", notices=Limiting())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "run").glob("*hf*")) and saved_steps(tmp_path / "run") == [3]
    assert "Resuming after step 3" in await run()
    assert outcome(tmp_path / "run") == unbroken


@pytest.mark.parametrize(
    ("keys", "first", "kept"),
    [
        ("save_every: 4, save_interval_s: 0.001", ["step_1"], [4, 7]),
        pytest.param("save_every: 0, save_interval_s: 0.001", [], [], marks=pytest.mark.full),
        pytest.param("save_every: 4, save_interval_s: null", ["step_4"], [4, 7], marks=pytest.mark.full),
    ],
)
async def test_the_clock_saves_between_the_steps_that_are_due(recipe, tmp_path, keys, first, kept):
    notices = await train(recipe(f"run={{steps: 7, {keys}}}"))
    assert (re.findall(r"Saved .*/(step_\d)", notices)[:1], saved_steps(tmp_path / "run")) == (first, kept)


@pytest.mark.parametrize(
    ("kinds", "last", "best", "kept"),
    [("RRxxx", 2, 0, [1, 2, 5]), ("xxx", 2, 0, [2, 3]), ("RxxR", 2, 0, [1, 4]), ("xRRx", 1, 1, [2, 3, 4])],
)
def test_an_extra_checkpoint_takes_no_regular_ones_place(tmp_path, kinds, last, best, kept):
    folder, experiment = CheckpointFolder(tmp_path), Experiment(command="train", steps=9, recipe={}, digests={})
    for step, kind in enumerate(kinds, 1):
        manifest = Manifest(state=RunState(step=step), updates={}, experiment=experiment, extra=kind == "x")
        folder.commit(folder.begin(step), manifest)
    folder.prune(last, best, {step: -step for step in range(1, 9)})
    assert sorted(folder.steps()) == kept


async def test_the_best_checkpoint_outlives_the_loss_of_the_metrics(recipe, tmp_path):
    keys = "run={save_every: 1, keep_checkpoints: 1, keep_best: 1, best_metric: -actor/lr}"
    keys = keys, "actor.optimizer.warmup_steps=9"
    await train(recipe(*keys, "run.steps=2"))
    assert saved_steps(tmp_path / "run") == [1, 2]
    (tmp_path / "run/metrics.jsonl").write_text("")
    await train(recipe(*keys, "run.steps=3"))
    assert 1 in saved_steps(tmp_path / "run")


async def test_a_known_secret_makes_the_recipe_private_and_may_be_in_the_best_metric(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_masks", {})
    monkeypatch.setenv("JUDGE_API_KEY", "grad_norm2")
    (tmp_path / "rewards.py").write_text("def digits(word, **_):\n    return {'score': 1, word: 1}\n")
    keys = "run={save_every: 1, keep_checkpoints: 1, keep_best: 1, best_metric: reward/grad_norm2/mean}"
    assert "Pruning nothing" not in await train(recipe(keys, "reward.kwargs={word: grad_norm2}"))
    assert (tmp_path / "run/config.yaml").stat().st_mode & 0o777 == 0o600
