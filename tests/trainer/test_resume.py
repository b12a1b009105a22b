"""Stopping and resuming on one device, in this process. The expected result is always an unbroken run's."""

import json
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarl.config.loading import build_recipe
from megarl.errors import InputError, RunError, Stopped
from megarl.trainer.checkpoints.changes import changes
from megarl.trainer.checkpoints.folder import find_model
from megarl.trainer.checkpoints.manifest import Experiment, read_manifest
from megarl.trainer.loops.sft import run_sft
from megarl.trainer.preflight.supervised import prepare_sft
from megarl.trainer.stopping import Stop
from megarl.weights.files.convert import to_hugging_face, to_megatron

import reference
import rigs
import tiny
from rigs import Notices, column, outcome, saved_steps, train

pytestmark = pytest.mark.slow

SCHEDULE = "actor.optimizer={warmup_steps: 2, decay: cosine}"
PPO = (
    "algorithm={name: ppo, kl_coef: 0.1, kl_in: reward, kl_target: 0.01, kl_horizon_samples: 20}",
    "critic.warmup_steps=1",
)
DYNAMIC = ("algorithm.max_sampling_rounds=3", "reward.function={folder}/rewards.py:coin")
ADAPTIVE = (
    "data={train: [{folder}/rows.jsonl, {folder}/rows.jsonl], weights: [2, 1], sampler: pass_rate}",
    "data={sampler_args: {threshold: 3}, generator: harder_sums, generator_args: {target: 0, share: 0.3}}",
    "data.max_prompt_tokens=64",
    "reward.function={folder}/rewards.py:length",
)


class Stopping(Notices):
    """Requests a stop the `count`th time that the run enters a phase."""

    def __init__(self, phase, count=1):
        self.stop, self._phase, self._left = Stop(), phase, count

    def phase(self, name):
        self._left -= name == self._phase
        if not self._left:
            self.stop.request("the test")


async def stopped(recipe, phase, count=1):
    with pytest.raises(Stopped) as stop:
        await train(recipe, watcher := Stopping(phase, count), watcher.stop)
    return str(stop.value)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(DYNAMIC, id="grpo"),
        pytest.param(ADAPTIVE, id="mixture-sampler-generator", marks=pytest.mark.full),
        pytest.param((*PPO, "run.updates_per_step=2"), id="ppo", marks=pytest.mark.full),
        pytest.param(
            (*PPO, "model.dtype=bfloat16", "actor.offload=true"), id="ppo-bf16-offload", marks=pytest.mark.full
        ),
    ],
)
async def test_stopping_at_every_step_and_phase_changes_no_bit(recipe, tmp_path, overrides):
    shared = [SCHEDULE, f"data.val={tmp_path}/rows.jsonl", "run={steps: 5, eval_every: 1, save_rollouts: true}"]
    shared += [override.replace("{folder}", str(tmp_path)) for override in overrides]
    await train(recipe(*shared, f"run.dir={tmp_path}/unbroken"))

    broken = recipe(*shared)
    assert "before the first step" in await stopped(broken, "generating")
    assert "after step 1" in await stopped(broken, "training")  # the step is finished first
    assert "after step 2" in await stopped(broken, "generating", 2)  # step 3 is abandoned
    assert "after step 3" in await stopped(broken, "validating")  # and its validation is made up for
    assert "after step 4" in await stopped(broken, "publishing weights")
    assert "after step 4" in await stopped(broken, "starting workers")
    assert "after step 5" in await stopped(broken, "training")
    assert "alters" not in await train(broken)

    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert saved_steps(tmp_path / "run") == [4, 5]
    if "ppo" in overrides[0]:
        assert len(set(column(tmp_path / "run", "actor/kl_coef"))) > 2
        assert column(tmp_path / "run", "actor/kl")[-1] > 0  # so the reference is still the base model
    elif overrides is ADAPTIVE:
        state = read_manifest(tmp_path / "run/checkpoints/step_5").state.stream
        assert state["generator harder_sums"] == {"largest": 20 * 2**5} and len(state["sampler pass_rate"]) > 5
    else:
        assert sum(column(tmp_path / "run", "training/prompts_drawn")) > 5 * 4
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in board.Scalars("critic/score/mean")] == [1, 2, 3, 4, 5]


async def test_what_was_logged_past_the_checkpoint_is_replaced(recipe, tmp_path):
    folder, shared = tmp_path / "run", ("run={save_every: 2, save_rollouts: true}", f"data.val={tmp_path}/rows.jsonl")
    await train(recipe(*shared, "run.steps=3", f"run.dir={tmp_path}/unbroken"))
    await train(recipe(*shared, "run.steps=4"))
    shutil.rmtree(folder / "checkpoints/step_4")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "critic/sco')
    (folder / "samples/train_9_notes.jsonl").write_text("mine")
    (folder / "hf/README.md").write_text("mine")
    assert "Resuming after step 2" in await train(recipe(*shared, "run.steps=3"))
    (folder / "samples/train_9_notes.jsonl").unlink()
    assert outcome(folder) == outcome(tmp_path / "unbroken")
    assert [file.read_text() for file in folder.glob("earlier/*/hf/README.md")] == ["mine"]
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("actor/grad_norm")] == [1, 2, 3]


async def test_a_finished_run_is_left_alone_and_can_be_extended(recipe, tmp_path, model_folder):
    await train(recipe("run.steps=4", f"run.dir={tmp_path}/unbroken"))
    await train(recipe())
    before = outcome(tmp_path / "run")
    assert "has finished its 2 steps" in await train(recipe())
    with pytest.raises(InputError, match=r"finished run of another experiment: run\.seed was 0 and is now 1"):
        await train(recipe("run.seed=1"))
    assert outcome(tmp_path / "run") == before

    # Everything may move, and the model may change its format.
    shutil.copytree(tmp_path / "run", tmp_path / "moved", ignore=shutil.ignore_patterns(".megarl.lock"))
    to_megatron(rigs.open_model(model_folder("qwen3")), tmp_path / "megatron", rigs.Meter())
    data = shutil.copy(tmp_path / "rows.jsonl", tmp_path / "copy.jsonl")
    moved = (f"run.dir={tmp_path}/moved", f"model.path={tmp_path}/megatron", f"data.train={data}")
    assert "alters" not in await train(recipe("run.steps=4", *moved))
    assert outcome(tmp_path / "moved") == outcome(tmp_path / "unbroken")


async def test_changes_are_reported_and_take_effect(recipe, tmp_path):
    await train(recipe("algorithm.kl_coef=0.1", SCHEDULE))
    with (tmp_path / "rewards.py").open("a") as file:
        file.write("# edited\n")
    (tmp_path / "rows.jsonl").write_text((tmp_path / "rows.jsonl").read_text().replace('"row": 6', '"row": 7'))
    edited = tiny.save_model("qwen3", tmp_path / "edited", rms_norm_eps=0.01)
    (tmp_path / "run/config.yaml").write_text("# my notes\n" + (tmp_path / "run/config.yaml").read_text())
    changed = ("algorithm.kl_coef=0.2", "actor.optimizer.lr=0.5", "run.steps=3", "actor.recompute=full")
    notices = await train(recipe(SCHEDULE, *changed, "model.dtype=bfloat16", f"model.path={edited}"))
    assert [line.split(": ", 2)[2] for line in notices.splitlines() if "alters the experiment" in line] == [
        'model.dtype was "auto" and is now "bfloat16"',
        "algorithm.kl_coef was 0.1 and is now 0.2",
        "actor.optimizer.lr was 0.01 and is now 0.5",
        "there is a change in the model's settings",
        "there is a change in data.train",
        "there is a change in reward.function",
        "run.steps was 2 and is now 3, which moves the learning rate's decay",
    ]
    assert (column(tmp_path / "run", "actor/kl_coef"), column(tmp_path / "run", "actor/lr")[-1]) == (
        [0.1, 0.1, 0.2],
        0.5,
    )
    assert (tmp_path / "run/earlier/1/config.yaml").read_text().startswith("# my notes")


async def test_a_run_that_cannot_go_on_from_the_checkpoint_is_refused(recipe, tmp_path, model_folder):
    await train(recipe())
    before = outcome(tmp_path / "run")
    shutil.copytree(tmp_path / "run/hf", tmp_path / "trained")
    for override, message in (
        (f"model.path={model_folder('llama')}", "another model"),
        (f"model.path={tmp_path}/trained", "another model"),
        ("algorithm.name=ppo", "algorithm.name=grpo, which saved no critic"),
        ("run.steps=1", "2 steps, and the recipe has 1"),
    ):
        with pytest.raises(InputError, match=message):
            await train(recipe("run.steps=3", override))
    assert outcome(tmp_path / "run") == before


async def test_another_critic_is_refused(recipe, tmp_path):
    await train(recipe("algorithm.name=ppo"))
    smaller = tiny.save_model("qwen3", tmp_path / "smaller", num_hidden_layers=2)
    with pytest.raises(InputError, match="another critic"):
        await train(recipe("algorithm.name=ppo", "run.steps=3", f"critic.path={smaller}"))


async def test_a_run_that_saves_only_because_it_was_stopped_still_ends_as_finished(recipe):
    await stopped(unsaved := recipe("run={steps: 3, save_every: 0}"), "training")
    await train(unsaved)
    assert "has finished" in await train(unsaved)


async def test_supervised_training_and_a_replay_resume_too(recipe, tmp_path):
    async def sft(name, watcher):
        options = (f"data.train={tmp_path}/answers.jsonl", f"run.dir={tmp_path}/{name}", "run.steps=3", SCHEDULE)
        await run_sft(prepare_sft(recipe(*options, command="sft"), print), watcher, watcher.stop)

    rigs.write_jsonl(tmp_path / "answers.jsonl", [{"prompt": f"{i}+{i}", "response": str(2 * i)} for i in range(7)])
    await sft("unbroken", Stopping("never"))
    with pytest.raises(Stopped):
        await sft("sft", Stopping("training", 2))
    await sft("sft", Stopping("never"))
    assert outcome(tmp_path / "sft") == outcome(tmp_path / "unbroken")
    with pytest.raises(InputError, match="a run of `megarl sft`"):
        await train(recipe(f"run.dir={tmp_path}/sft"))

    await train(recipe("run={steps: 3, save_rollouts: true}"))
    replay = recipe("run.steps=3", f"run.replay={tmp_path}/run", f"run.dir={tmp_path}/replay")
    assert "after step 1" in await stopped(replay, "training")
    await train(replay)
    assert outcome(tmp_path / "replay")["model"] == outcome(tmp_path / "run")["model"]


@pytest.mark.parametrize("source", [pytest.param("recipe", marks=pytest.mark.full), "slurm"])
async def test_a_time_limit_leaves_room_to_save(recipe, tmp_path, monkeypatch, source):
    """On a clock that only a step's training moves, by 100 s."""
    start = psutil.Process().create_time()
    now, step, perf_counter = [start], torch.optim.AdamW.step, time.perf_counter
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(time, "perf_counter", lambda: perf_counter() + now[0] - start)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: (now.append(now.pop() + 100), step(self))[1])

    def limited(seconds):
        if source == "slurm":
            monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(start + seconds)))
        return recipe("run.steps=9", *([f"run.time_limit_s={seconds}"] if source == "recipe" else []))

    with pytest.raises(Stopped, match=r"the time limit.*after step 3"):  # a fourth would end at 400 s
        await train(limited(390))
    with pytest.raises(RunError, match="before one step had finished"):
        await train(limited(200))


async def test_non_finite_gradients_are_skipped_and_several_in_a_row_stop_the_run(recipe, tmp_path, monkeypatch):
    await train(recipe("run.steps=1"))  # which also adapts Megatron to the CPU before its import below
    from megarl.learners.megatron.optimizer import ShardedAdam

    finite, norm = iter([False, False, True, False, False, False]), ShardedAdam.grad_norm
    monkeypatch.setattr(ShardedAdam, "grad_norm", lambda self: norm(self) * (1 if next(finite) else float("nan")))
    longer = recipe("run={steps: 9, save_every: 1}")
    await stopped(longer, "training", 4)  # the count outlasts a resume
    with pytest.raises(RunError, match=r"at step 7 the actor's gradient has not been finite for 3 step"):
        await train(longer)
    assert column(tmp_path / "run", "actor/skipped_updates") == [0, 1, 1, 0, 1, 1, 1]
    assert saved_steps(tmp_path / "run") == [5, 6]
    assert json.loads((tmp_path / "run/checkpoints/step_6/manifest.json").read_text())["updates"] == {"actor": 2}


async def test_a_checkpoint_converts_and_is_a_model_to_start_from(recipe, tmp_path):
    import transformers

    await train(recipe("algorithm.name=ppo", "run={save_every: 1, save_hf: true}"))
    final, checkpoint = rigs.stored_tensors(tmp_path / "run/hf"), tmp_path / "run/checkpoints/step_2"
    to_hugging_face(rigs.open_model(find_model(tmp_path / "run")), tmp_path / "actor", rigs.Meter(), verify=True)
    assert rigs.stored_tensors(tmp_path / "actor") == rigs.stored_tensors(checkpoint / "hf") == final
    assert rigs.stored_tensors(tmp_path / "run/checkpoints/step_1/hf") != final
    assert transformers.AutoTokenizer.from_pretrained(checkpoint / "hf").chat_template == tiny.TEMPLATE
    assert reference.load(checkpoint / "hf").generation_config.top_k == 3

    to_hugging_face(rigs.open_model(checkpoint / "critic"), tmp_path / "critic", rigs.Meter())
    critic, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "critic", output_loading_info=True
    )
    assert not any(report.values()) and critic.score.weight.abs().min() > 0

    start = (f"model.path={checkpoint}", "algorithm.name=ppo", f"critic.path={checkpoint}/critic")
    await train(recipe(*start, "actor.optimizer.lr=0", f"run.dir={tmp_path}/next"))
    assert rigs.stored_tensors(tmp_path / "next/hf") == final


async def test_the_stored_run_of_format_version_1_resumes(tmp_path, monkeypatch):
    """`expected.safetensors` is the model of the unbroken run, from the version that wrote the checkpoint."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path / "fixture"))
    notices = await train(build_recipe(yaml.safe_load(Path("recipe.yaml").read_text())))
    assert "Resuming after step 2" in notices and "alters" not in notices
    torch.testing.assert_close(
        load_file("run/hf/model.safetensors"), load_file("expected.safetensors"), rtol=0, atol=1e-5
    )


def test_turning_fp8_on_is_a_change_to_a_run_from_before_that_key(recipe):
    def experiment(*keys):
        tree = recipe("rollout.engine=sglang", "algorithm.correction=truncate", *keys).without_secrets()
        return Experiment(command="train", steps=2, recipe=tree, digests={})

    older = experiment()
    del older.recipe["rollout"]["quantization"]
    assert changes(older, experiment()) == {}
    assert list(changes(older, experiment("rollout.quantization=fp8"))) == ["rollout.quantization"]
