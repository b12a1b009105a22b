"""Whole runs on FSDP2 and with LoRA, and the combinations that are refused."""

import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
import transformers

from megarl.errors import InputError
from megarl.learners.fsdp.network import Shortcuts
from megarl.learners.fsdp.shortcuts import find_shortcuts
from megarl.planner.hardware import named_device
from megarl.planner.plan import make_plan
from megarl.trainer.preflight.prepare import prepare
from megarl.weights.files.megatron_index import read_index

import reference
import tiny
from rigs import column, outcome, read_jsonl, train

LEARNING = ("rollout.samples_per_prompt=8", "run.save_every=7")
FSDP = "actor.backend=fsdp"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        pytest.param("gpt2", [FSDP, "algorithm={name: ppo, kl_coef: 0.001}"], marks=pytest.mark.full),
        ("qwen3", ["actor.lora.rank=8", "algorithm={name: ppo, kl_coef: 0.001}"]),
    ],
    ids=["fsdp", "lora"],
)
async def test_ppo_learns_and_a_resume_changes_nothing(recipe, model_folder, tmp_path, name, keys):
    keys = [*LEARNING, *keys, f"model.path={model_folder(name)}", "actor.offload=true"]
    await train(recipe(*keys, "run.steps=18"))
    rewards, kl = (column(tmp_path / "run", name) for name in ("critic/score/mean", "actor/kl"))
    assert rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.6, rewards
    assert abs(kl[0]) < 1e-6 and kl[-1] > 0.1
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4
    assert column(tmp_path / "run", "critic/grad_norm")[-1] > 0
    for steps in (7, 18):
        await train(recipe(*keys, f"run.steps={steps}", f"run.dir={tmp_path}/in two"))
    assert outcome(tmp_path / "in two") == outcome(tmp_path / "run")


@pytest.mark.slow
async def test_lora_loads_no_reference_and_saves_only_its_adapter(recipe, model_folder, tmp_path):
    import peft

    keys = ["actor.lora={rank: 4, targets: [q_proj, down_proj], export: adapter}", "algorithm.kl_coef=0.1"]
    assert not prepare(recipe(*keys), print).others
    await train(recipe(*keys))
    saved = read_index(checkpoint := tmp_path / "run/checkpoints/step_2/actor")
    assert len(saved) == 4 * 2 * 2 * 3 and all(".lora_" in key for key in saved)  # with Adam's two moments
    assert not (tmp_path / "run/hf/model.safetensors").exists()
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    assert all(factor.abs().max() > 0 for factor in reference.factors(loaded).values())
    for changed in ("actor.lora.rank=5", "actor.lora=null", "actor.lora.targets=q_proj"):
        with pytest.raises(InputError, match=r"holds a run of another actor\.lora"):
            await train(recipe(*keys, changed, "run.steps=3"))
    with pytest.raises(InputError, match="a LoRA adapter alone"):
        prepare(recipe(f"model.path={checkpoint.parent}"), print)
    assert prepare(recipe(f"model.path={tmp_path}/run/hf"), print).actor.model.adapter
    assert "Resuming" in await train(recipe(*keys, FSDP, "run.steps=3"))


@pytest.mark.slow
async def test_real_gpt2_trains_and_transformers_reads_the_result(recipe, tmp_path, figure):
    name, keys = "distilbert/distilgpt2", ["run={steps: 6, save_every: 0}", "rollout.samples_per_prompt=8"]
    await train(recipe(f"model.path={name}", FSDP, "actor.optimizer.lr=5e-5", *keys))
    first, *_, last = column(tmp_path / "run", "critic/score/mean")
    gap = max(column(tmp_path / "run", "training/rollout_log_probs_diff_max"))
    for label, value in {"first reward": first, "last reward": last, "log-prob gap": gap}.items():
        figure(label, value)
    assert last > first + 0.4 and gap < 1e-3
    tokenizer, digits = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf"), []
    numeric = [token for text, token in tokenizer.get_vocab().items() if any(map(str.isdigit, text))]
    for model in map(reference.load, (name, tmp_path / "run/hf")):
        digits.append(reference.distributions(model, tokenizer.encode("3 + 9"), [0], 1.0)[0, numeric].exp().sum())
    assert digits[1] > digits[0] + 0.2


@pytest.mark.slow
async def test_a_classifier_outside_the_weight_map_gives_transformers_rewards(recipe, tmp_path):
    folder = tiny.save_model("gpt2", tmp_path / "classifier", classifier=True)
    await train(recipe(FSDP, f"reward={{model: {folder}, function: null, rule_weight: 0}}", "run.steps=1"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, rows = (
        transformers.AutoTokenizer.from_pretrained(folder),
        read_jsonl(tmp_path / "run/samples/train_1.jsonl"),
    )
    for row in rows:
        text = f"<s>{row['prompt'].removeprefix('<s>')}{row['response'].removesuffix('</s>')}</s>\n"
        tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        assert row["reward"] == pytest.approx(model.score(model.transformer(tokens)[0][0, -1]).item(), abs=1e-4)
    assert np.std([row["reward"] for row in rows]) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("mamba", "opt") else pytest.mark.full) for name in tiny.GENERIC]
)
async def test_any_model_runs_ppo_in_bf16_with_an_adapter_that_peft_loads(recipe, model_folder, tmp_path, name):
    import peft

    keys = [
        FSDP,
        "actor={lora: {rank: 2}, optimizer: {lr: 1e-4}}",
        "algorithm={name: ppo, entropy_coef: 0.01}",
        "run={save_every: 0, prompts_per_step: 1}",
    ]
    await train(recipe(f"model={{path: {model_folder(name)}, dtype: bfloat16}}", *keys))
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_mean")) < 0.05
    loaded = peft.PeftModel.from_pretrained(reference.load(model_folder(name)), tmp_path / "run/hf/adapter")
    assert all(factor.abs().max() > 0 for factor in reference.factors(loaded).values())


@pytest.mark.parametrize(
    ("name", "packing", "chunked_head"),
    [
        *((name, True, True) for name in ("gpt2", "olmo3", "dots-moe", "llama-mlp-bias")),
        ("granite", True, False),  # it scales its logits
        ("gemma2", False, False),  # it caps its scores and its logits
        ("lfm2", False, True),  # its convolutions would reach into the sequence before
        ("mamba", False, True),
    ],
)
def test_only_the_shortcuts_that_a_model_allows_are_taken(model_folder, name, packing, chunked_head):
    assert find_shortcuts(model_folder(name)) == Shortcuts(packing, chunked_head)


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("gpt2", [], "`gpt2` is not supported on Megatron.*; set actor.backend=fsdp"),
        ("gpt2", [FSDP, "algorithm.name=ppo", "critic.backend=megatron"], "set critic.backend=fsdp"),
        ("qwen3", [FSDP, "actor.parallel.tp=2", "cluster.devices_per_node=2"], "tp=1, or actor.backend=megatron"),
        ("qwen3", [FSDP, "actor.fsdp_size=2"], "does not divide the actor's 1 device"),
        ("qwen3", ["rollout.tp=2", "cluster.devices_per_node=2"], "needs rollout.engine=sglang or vllm"),
        ("qwen3", ["actor.fsdp_size=1"], "no effect unless actor.backend=fsdp"),
        ("qwen3", [FSDP, "actor.recompute=selective"], "not offered with actor.backend=fsdp; drop it, or use megatron"),
        ("mixtral", [FSDP, "algorithm.routing_replay=true"], "or use megatron"),
        ("qwen3", ["rollout={engine: vllm, temperature: 3}"], "above 2 is not offered with rollout.engine=vllm"),
        ("mixtral", ["rollout.engine=vllm", "algorithm.routing_replay=true"], "rollout.engine=vllm; use sglang"),
        pytest.param("deepseek", ["rollout.engine=vllm"], "use sglang or transformers", marks=pytest.mark.vllm),
        pytest.param(
            "qwen3",
            ["rollout={engine: vllm, engine_args: {enable_lora: true}}"],
            "set actor.lora",
            marks=pytest.mark.vllm,
        ),
        ("qwen3", ["actor.lora={rank: 2, targets: [qkv]}"], "has `qkv`, and the model's linear layers are down_proj,"),
        ("qwen3", ["actor.lora.rank=2", "algorithm.kl_coef=1", "reference.offload=true"], "no effect with actor.lora"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_one_that_can(recipe, model_folder, model, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(recipe(f"model.path={model_folder(model)}", *keys), print)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "no such model"}, "has no causal model for it"),
        (
            {"model_type": "llama", "architectures": None, "is_causal": False},
            "is_causal=False, which megarl does not implement$",
        ),
        pytest.param({"is_causal": False}, "is not causal", marks=pytest.mark.slow),
        ({"architectures": ["GPT2ForQuestionAnswering"]}, "where a GPT2LMHeadModel is needed"),
        pytest.param({"n_layer": 5}, r"lacks the tensor transformer\.h\.4", marks=pytest.mark.slow),
    ],
)
async def test_a_folder_that_transformers_cannot_serve_is_refused(recipe, model_folder, tmp_path, changes, message):
    config = shutil.copytree(model_folder("gpt2"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        await train(recipe(f"model.path={config.parent}", FSDP))


def test_a_plan_knows_shards_and_adapters(recipe, model_folder):
    def update_phase(*keys):
        loaded = recipe(f"model.path={model_folder('gpt2')}", FSDP, "cluster.devices_per_node=2", *keys, command="plan")
        return next(phase for phase in make_plan(loaded, named_device("cpu"))["phases"] if phase["phase"] == "actor")

    model = reference.load(model_folder("gpt2"))
    assert update_phase("actor.fsdp_size=1")["optimizer"] == 8 * model.num_parameters()
    assert update_phase()["optimizer"] == 8 * sum(p.chunk(2)[0].numel() for p in model.parameters())
    factors = reference.factors(reference.with_lora(model, recipe("actor.lora.rank=3").actor.lora))
    assert update_phase("actor.lora.rank=3")["optimizer"] == 8 * sum(factor.numel() for factor in factors.values())
