"""Whole runs of models with experts."""

from statistics import fmean

import pytest

from megarl.errors import InputError
from megarl.trainer.preflight.prepare import prepare

import reference
from rigs import column, outcome, stored_tensors, train

pytestmark = pytest.mark.slow

LOOP = """
async def three_turns(chat):
    await chat.generate(max_tokens=12, stop=list("aeiou") + ["0", "1", "2"])
    chat.add("user", "more")
    await chat.generate(max_tokens=3)
    chat.restart([{"role": "user", "content": "anew"}])
    await chat.generate(max_tokens=3)
"""


async def test_deepseek_as_shipped_learns_resumes_and_is_exported_for_transformers(recipe, model_folder, tmp_path):
    keys = [
        f"model.path={model_folder('deepseek-fp8')}",
        "algorithm.routing_replay=true",
        "rollout.samples_per_prompt=8",
    ]
    keys += ["actor={aux_loss_coef: 0.001, adam_on_host: true}", "run.save_every=7"]
    notices = await train(recipe(*keys, "run.steps=14"))
    assert "dequantised" in notices and "without its multi-token prediction is used" in notices
    rewards = column(tmp_path / "run", "critic/score/mean")
    assert rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.6
    assert reference.load(tmp_path / "run/hf").config.num_nextn_predict_layers == 1
    assert any(".layers.4." in name for name in stored_tensors(tmp_path / "run/hf"))

    for steps in (7, 14):
        await train(recipe(*keys, f"run.steps={steps}", f"run.dir={tmp_path}/in two"))
    assert outcome(tmp_path / "in two") == outcome(tmp_path / "run")


@pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.full])]
)
async def test_routes_follow_an_episode_through_turns_cuts_and_restarts(
    recipe, model_folder, tmp_path, on_the_shared_ray, engine
):
    (tmp_path / "loop.py").write_text(LOOP)
    keys = [f"model.path={model_folder('qwen3-moe')}", "algorithm={routing_replay: true, entropy_coef: 0.001}"]
    keys += [f"agent={{loop: '{tmp_path}/loop.py:three_turns', max_turns: 3, workers: 1}}"]
    keys += [f"rollout={{engine: {engine}, max_response_tokens: 40}}", "actor.parallel={cp: 2, ep: 2}"]
    await train(recipe(*keys, "cluster.devices_per_node=2", f"data.val={tmp_path}/rows.jsonl"))
    assert column(tmp_path / "run", "agent/segments/mean") == [2, 2]
    assert column(tmp_path / "run", "actor/overruled_route_ratio") == [0, 0]  # in fp32 both choose alike
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4


@pytest.mark.parametrize("key", ["algorithm.routing_replay=true", "actor.aux_loss_coef=0.1"])
def test_keys_for_experts_are_refused_for_a_dense_model(recipe, key):
    with pytest.raises(InputError, match="has no effect on a model without experts"):
        prepare(recipe(key), print)


def test_a_generic_model_with_experts_is_not_said_to_have_none(model_folder, recipe):
    keys = [f"model.path={model_folder('dots-moe')}", "actor.backend=fsdp", "cluster.devices_per_node=2"]
    with pytest.raises(InputError, match="since megarl leaves its experts to transformers"):
        prepare(recipe(*keys, "rollout={engine: sglang, tp: 2, ep: 2}"), print)


def test_a_run_that_would_not_fit_is_warned_of(recipe, monkeypatch):
    prepare(recipe(), (notices := []).append)
    assert not notices
    monkeypatch.setattr("megarl.trainer.preflight.prepare.free_host_bytes", lambda: 1 << 20)
    prepare(recipe(), notices.append)
    assert notices[0].startswith("Warning: by estimate this run does not fit: a node's 1 CPU device(s) need")
