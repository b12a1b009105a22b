"""Whole runs of multimodal models, whose language model trains on text while the rest is carried along."""

import shutil

import published
import pytest
import torch

from megarl.weights.files.convert import to_hugging_face

import reference
from rigs import Meter, column, open_model, outcome, stored_tensors, train

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[3, 9, 4, 60, 7]])


def changed_tensors(before, after):
    before, after = stored_tensors(before), stored_tensors(after)
    assert before.keys() == after.keys()
    return {name for name in before if before[name] != after[name]}


async def test_ppo_resumes_and_its_checkpoints_become_the_whole_model_without_the_original(
    recipe, model_folder, tmp_path
):
    source = shutil.copytree(model_folder("qwen3.5-moe-vl"), tmp_path / "source")
    keys = [f"model.path={source}", "algorithm={name: ppo, kl_coef: 0.01, routing_replay: true}"]
    keys += ["run={save_every: 1, keep_checkpoints: 2}"]
    assert "Only the language model is used, on text" in await train(recipe(*keys))
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4
    assert column(tmp_path / "run", "actor/overruled_route_ratio") == [0, 0]
    trained = {name for name in stored_tensors(source) if name.startswith(("model.language_model.", "lm_head."))}
    assert changed_tensors(source, tmp_path / "run/hf") == trained

    for steps in (1, 2):
        await train(recipe(*keys, f"run.steps={steps}", f"run.dir={tmp_path}/in two"))
    assert outcome(tmp_path / "in two") == outcome(tmp_path / "run")

    first, second = sorted((tmp_path / "run").glob("checkpoints/*/actor/carried-*"))
    assert first.samefile(second)
    shutil.rmtree(source)
    for role in ("actor", "critic"):
        to_hugging_face(open_model(tmp_path / "run/checkpoints/step_2" / role), tmp_path / role, Meter(), verify=True)
    assert not changed_tensors(tmp_path / "run/hf", tmp_path / "actor")
    critic = open_model(tmp_path / "critic")
    assert critic.architecture.scalar_head and not critic.architecture.multimodal and not list(critic.notices())


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3.5-vl", "megatron"),
        ("llava-granite", "fsdp"),
        *(
            pytest.param(name, "megatron", marks=pytest.mark.full)
            for name in ("qwen3.5-moe-vl", "gemma3-vl", "smolvlm")
        ),
        pytest.param("qwen2.5-vl", "fsdp", marks=pytest.mark.full),
    ],
)
async def test_peft_loads_an_adapter_onto_the_whole_model_and_a_run_starts_from_it(
    recipe, model_folder, tmp_path, name, backend
):
    import peft

    keys = [f"actor.backend={backend}", "run.save_every=0"]
    await train(recipe(f"model.path={model_folder(name)}", "actor.lora.rank=2", *keys))
    base = reference.load(model_folder(name))
    untrained, merged = base(TOKENS).logits, reference.load(tmp_path / "run/hf")(TOKENS).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/hf/adapter")
    assert (merged - untrained).abs().max() > 0.01
    torch.testing.assert_close(adapted(TOKENS).logits, merged, rtol=0, atol=1e-4)

    again = [
        f"model.path={tmp_path}/run/hf/adapter",
        f"run={{dir: {tmp_path}/again, steps: 1}}",
        "actor.optimizer.lr=1e-12",
    ]
    await train(recipe(*keys, *again))
    torch.testing.assert_close(reference.load(tmp_path / "again/hf")(TOKENS).logits, merged, rtol=0, atol=1e-4)
    assert published.tensors_in(tmp_path / "again/hf").keys() == published.tensors_in(model_folder(name)).keys()
