"""`megarl doctor RECIPE` passes a sound run, and names each planted fault."""

import functools
import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import published
import pytest
import torch

from megarl.config.loading import load_recipe
from megarl.doctor.examination import examine_recipe
from megarl.errors import InputError, RunError
from megarl.learners import state_files
from megarl.learners.group import LearnerGroup
from megarl.learners.learner import Learner
from megarl.learners.state_files import StateFiles
from megarl.trainer import export
from megarl.trainer.checkpoints.folder import CheckpointFolder
from megarl.trainer.loops.experience import Experience
from megarl.trainer.stopping import Stop

import commands

pytestmark = pytest.mark.slow
full = pytest.mark.full

RL = ["miniature", "layout", "start", "step 1", "step 2", "gradient", "engine", "optimizer", "weight sync"]
RL += ["resume", "export"]
SFT = [subject for subject in RL if subject not in ("engine", "weight sync")]


@pytest.fixture
def only_config(model_folder, tmp_path):
    """Gives a folder that has a tiny model's `config.json`, and neither its weights nor its tokenizer."""

    def folder(name):
        (tmp_path / name).mkdir(exist_ok=True)
        shutil.copy(model_folder(name) / "config.json", tmp_path / name)
        return tmp_path / name

    return folder


@pytest.fixture
def examine(only_config, tmp_path):
    def run(*keys, model="qwen3", command="train", stop=None):
        base = [f"model.path={only_config(model)}", "cluster.device=cpu", f"run.dir={tmp_path}/runs/real"]
        findings = []
        passed = examine_recipe(
            load_recipe("quickstart", [*base, *keys], command), command, findings.append, stop or Stop(), 2
        )
        assert passed == all(finding.level != "problem" for finding in findings)
        return findings

    return run


def assert_all_pass(findings, subjects=RL):
    assert [finding[:2] for finding in findings] == [("ok", subject) for subject in subjects], findings[-1].text


def test_a_sound_run_passes_without_the_real_weights_and_leaves_nothing_behind(examine, tmp_path):
    assert_all_pass(examine())
    assert not list((tmp_path / "runs").iterdir())


@full
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("deepseek-fp8", ["model.dtype=bfloat16", "algorithm.routing_replay=true", "actor.aux_loss_coef=0.01"]),
        ("llama", ["model.dtype=bfloat16", "algorithm={name: gspo, entropy_coef: 0.01}"]),
        ("mixtral", ["algorithm.name=remax"]),
        ("qwen2", ["model.dtype=bfloat16", "actor.lora.rank=4", "algorithm.kl_coef=0.1"]),
        ("olmo3", ["model.dtype=bfloat16", "actor.backend=fsdp"]),
        ("gpt2", ["actor={backend: fsdp, lora: {rank: 4, export: adapter}}"]),
        ("dots-moe", ["actor.backend=fsdp"]),
        *((name, []) for name in published.DENSE),
        *((name, ["algorithm.routing_replay=true"]) for name in published.SPARSE),
        ("qwen3.5-moe-vl", ["model.dtype=bfloat16", "actor={backend: fsdp, lora: {rank: 4}}"]),
        ("llava-granite", ["actor.backend=fsdp"]),
    ],
)
def test_other_models_and_settings_pass(examine, model, keys):
    assert_all_pass(examine(*keys, model=model))


@full
def test_every_model_of_a_recipe_gets_a_miniature(examine, only_config):
    others = [f"critic.path={only_config('qwen2')}", f"reward.judge.model={only_config('llama')}"]
    findings = examine("algorithm={name: ppo, kl_coef: 0.1}", "critic.warmup_steps=5", *others)
    assert_all_pass(findings)
    assert "reference: megatron" in findings[1].text and "critic: megatron" in findings[1].text


@full
@pytest.mark.parametrize(
    ("model", "keys", "layout"),
    [
        pytest.param(
            "qwen3-moe",
            ["actor.parallel={tp: 4, ep: 4}", "rollout={engine: sglang, tp: 4, ep: 2}"],
            "actor: megatron tp=2 ep=2 dp=1; engine: sglang tp=2 ep=2 replicas=1, colocated",
            marks=pytest.mark.sglang,
        ),
        pytest.param(
            "qwen2",
            ["actor.backend=fsdp", "cluster.placement=split", "rollout.engine=vllm", "run.max_staleness=1"],
            "actor: fsdp dp=1; engine: vllm tp=1 replicas=1, split",
            marks=pytest.mark.vllm,
        ),
        ("llama", ["actor.parallel={pp: 2, vpp: 2}", "model.dtype=bfloat16"], "actor: megatron pp=2 vpp=2 dp=1"),
    ],
)
def test_a_recipe_for_32_devices_is_tried_on_two(only_config, tmp_path, model, keys, layout):
    keys = [f"model.path={only_config(model)}", "cluster={device: cpu, nodes: 4, devices_per_node: 8}", *keys]
    status, stdout, stderr = commands.run(tmp_path, "doctor", "quickstart", *keys, "--devices=2")
    assert status == 0 and layout in stdout and "No problems found" in stdout, stdout + stderr
    commands.assert_nothing_is_left(tmp_path)


@full
def test_supervised_training_is_tried_without_an_engine(examine):
    assert_all_pass(examine(command="sft"), SFT)


def after(monkeypatch, owner, name, change):
    """Passes the first argument and the result of each call to `change`, whose own result is returned."""
    original = getattr(owner, name)
    changed = functools.wraps(original)(lambda first, *args: change(first, original(first, *args)))
    monkeypatch.setattr(owner, name, changed)


def a_model_that_cannot_be_built(monkeypatch):
    after(monkeypatch, Learner, "_load", lambda *_: torch.ones(2) @ torch.ones(3))


def a_full_disk(monkeypatch):
    original = state_files.write_chunks
    monkeypatch.setattr(state_files, "write_chunks", lambda _, regions: original(Path("/dev/full"), regions))


def norm_weights_that_are_not_loaded(monkeypatch):
    def reset(learner, parameter_shards):
        original(learner, parameter_shards)
        next(weight for name, weight in parameter_shards.parameters.items() if "final_layernorm" in name).data.fill_(1)

    original = Learner._load
    monkeypatch.setattr(Learner, "_load", reset)


def a_gradient_that_is_halved(monkeypatch):
    async def train(group, updates, *args):
        return await original(group, [[s.with_fields(weight=s.weight / 2) for s in updates[0]]], *args)

    original = LearnerGroup.train
    monkeypatch.setattr(LearnerGroup, "train", train)


def an_engine_at_another_temperature(monkeypatch):
    def colder(_, episodes):
        return [replace(episode, sampling=replace(episode.sampling, temperature=0.8)) for episode in episodes]

    after(monkeypatch, Experience, "_training_episodes", colder)


def a_rate_that_is_a_twentieth_too_high(monkeypatch):
    original = LearnerGroup.train
    monkeypatch.setattr(LearnerGroup, "train", lambda *args: original(*args[:3], args[3] * 1.05, *args[4:]))


def an_engine_that_keeps_its_first_weights(monkeypatch):
    first = {}
    after(monkeypatch, Learner, "reader", lambda _, read: lambda *box: first.setdefault(box, read(*box).clone()))


def a_forgotten_count_of_updates(monkeypatch):
    original = StateFiles.load
    monkeypatch.setattr(StateFiles, "load", functools.wraps(original)(lambda *args: original(*args[:2], 0)))


def a_forgotten_moment(monkeypatch):
    def forget(files, _):
        for shard in files._learner.optimizer.optimizer_shards():
            shard.states["exp_avg"].zero_()

    after(monkeypatch, StateFiles, "load", forget)


def a_run_that_starts_afresh(monkeypatch):
    monkeypatch.setattr(CheckpointFolder, "usable", lambda *_: iter(()))


def an_export_with_a_transposed_tensor(monkeypatch):
    name = "model.layers.0.self_attn.q_proj.weight"

    def transposed(tensors):
        return tensors | {name: tensors[name].T.reshape(tensors[name].shape)}

    after(monkeypatch, export, "storing", lambda _, as_stored: lambda tensors: transposed(as_stored(tensors)))


FAULTS = [  # with the subject and words of the problem, and the one type in which `make test` plants it, if any
    (a_model_that_cannot_be_built, "start", "while starting workers: ", "float32"),
    (a_full_disk, "step", "was not saved", None),
    (norm_weights_that_are_not_loaded, "gradient", "against transformers'", None),
    (a_gradient_that_is_halved, "gradient", "off by 5.0e-01", "float32"),
    (an_engine_at_another_temperature, "engine", "against the trainer", None),
    (a_rate_that_is_a_twentieth_too_high, "optimizer", "off by 5.0e-02", None),
    (an_engine_that_keeps_its_first_weights, "weight sync", "the updated engine", "bfloat16"),
    (a_forgotten_count_of_updates, "resume", "against torch's Adam", None),
    (a_forgotten_moment, "resume", "against torch's Adam", "float32"),
    (a_run_that_starts_afresh, "resume", "went back to step 0", None),
    (an_export_with_a_transposed_tensor, "export", "against the exported model", None),
]


@pytest.mark.parametrize(
    ("plant", "subject", "words", "dtype"),
    [
        pytest.param(*fault, dtype, marks=() if dtype == quick else full, id=f"{fault[0].__name__}-{dtype}")
        for *fault, quick in FAULTS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_the_first_thing_that_fails_is_named(examine, monkeypatch, tmp_path, plant, subject, words, dtype):
    plant(monkeypatch)
    *passed, kept, problem = examine(f"model.dtype={dtype}")
    assert problem.level == "problem" and problem.subject.startswith(subject) and words in problem.text, problem
    assert [finding.subject for finding in passed] == RL[: RL.index(problem.subject)]
    (trial,) = (tmp_path / "runs").glob("doctor-*/recipe.yaml")
    assert str(trial.parent) in kept.text


@pytest.mark.parametrize("step", [1, pytest.param(2, marks=full)])
def test_a_step_that_raises_is_named_with_its_phase_and_not_called_ok(examine, monkeypatch, step):
    async def train(*args):
        if next(calls) == step:
            raise RunError("planted")
        return await original(*args)

    original, calls = LearnerGroup.train, itertools.count(1)
    monkeypatch.setattr(LearnerGroup, "train", train)
    *passed, _, problem = examine()
    assert problem[:3] == ("problem", f"step {step}", "while training: planted")
    assert [finding.subject for finding in passed] == RL[: RL.index(problem.subject)]


@full
def test_a_users_loss_that_depends_on_the_micro_batch_fails_the_command(only_config, tmp_path):
    (tmp_path / "own.py").write_text("def loss(t, _):\n    return -t.advantages * t.log_probs / len(t.log_probs)\n")
    keys = [f"model.path={only_config('qwen2')}", "cluster.device=cpu", "algorithm.loss=own.py:loss"]
    status, stdout, _ = commands.run(tmp_path, "doctor", "quickstart", *keys)
    assert status == 1 and stdout.splitlines()[-1].startswith("problem gradient")


def test_a_layout_that_only_the_miniature_would_take_is_refused(examine, tmp_path):
    with pytest.raises(InputError, match="pp=8 is more than the model's 4 layers"):
        examine("cluster.devices_per_node=8", "actor.parallel.pp=8")
    assert not list((tmp_path / "runs").iterdir())


def test_a_doctor_that_is_stopped_fails_and_so_is_not_requeued(examine):
    (stop := Stop()).request("SIGUSR1")
    with pytest.raises(RunError, match="stopped the doctor at: start"):
        examine(stop=stop)
