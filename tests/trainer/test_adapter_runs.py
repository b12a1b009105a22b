"""Whole runs that start from a PEFT adapter's folder."""

import pytest
import torch
import transformers

from megarl.errors import InputError
from megarl.planner.hardware import named_device
from megarl.planner.plan import make_plan
from megarl.trainer.preflight.prepare import prepare

import reference
import tiny
from peft_adapters import save_adapter
from rigs import column, train

pytestmark = [pytest.mark.slow, pytest.mark.full]
TOKENS = torch.arange(tiny.VOCAB)[None, ::4]
GROWN = {"vocab": 110, "modules_to_save": ["embed_tokens", "lm_head"]}  # which also unties the two


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        pytest.param(
            "qwen3", ["actor.backend=fsdp", "rollout.engine=vllm", "actor.lora.rank=2"], marks=pytest.mark.vllm
        ),
        pytest.param("qwen3", ["rollout.engine=sglang", "algorithm.kl_coef=0.1"], marks=pytest.mark.sglang),
        ("olmo3", ["actor.backend=fsdp", "algorithm={name: ppo, kl_coef: 0.1}"]),
    ],
    ids=["lora", "megatron", "generic"],
)
async def test_a_run_that_barely_learns_exports_what_peft_computes(recipe, model_folder, tmp_path, family, keys):
    expected = save_adapter(model_folder(family), adapter := tmp_path / "adapter", **GROWN)(TOKENS).logits
    tiny.save_tokenizer(adapter, template := tiny.TEMPLATE.replace("a:", "b:"))
    run = recipe(f"model.path={adapter}", "actor.optimizer.lr=1e-12", *keys)
    assert make_plan(run, named_device("h100"))
    prompt = prepare(run, print).tokenizer.render("test", [{"role": "user", "content": "x"}], for_generation=True)
    assert prompt.endswith("b:")
    assert "is merged into its base" in await train(run)
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_mean")) < 1e-4
    torch.testing.assert_close(reference.load(tmp_path / "run/hf")(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf").chat_template == template
    assert not (tmp_path / "run/hf/adapter").exists()


async def test_megarls_own_adapter_starts_a_run_that_resumes_from_no_other(recipe, model_folder, tmp_path):
    await train(recipe("actor.lora.rank=4", f"run.dir={tmp_path}/first"))
    save_adapter(model_folder("qwen3"), scorer := tmp_path / "scorer", task_type="SEQ_CLS")
    keys = [f"model.path={tmp_path}/first/hf/adapter", "actor.optimizer.lr=1e-12", f"reward.model={scorer}"]
    with pytest.raises(InputError, match=r"set actor\.lora\.export=merged"):
        prepare(recipe(*keys, "actor.lora={rank: 4, export: adapter}"), print)
    await train(recipe(*keys))
    assert "Resuming" in await train(recipe(*keys, "run.steps=3"))
    first, second = (reference.load(tmp_path / name / "hf")(TOKENS).logits for name in ("first", "run"))
    torch.testing.assert_close(second, first, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="another model"):
        await train(recipe(*keys, f"model.path={model_folder('qwen3')}", "run.steps=4"))
