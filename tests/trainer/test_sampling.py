"""Top-p, top-k, stop strings and validation's own settings, in whole runs on the real engines."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from megarl.errors import InputError
from megarl.rollout.transformers.sampling import truncated
from megarl.trajectory import Sampling

import reference
from rigs import column, read_jsonl, rollouts, stored_tensors, train

pytestmark = pytest.mark.slow

GAP = "training/rollout_log_probs_diff_max"


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (-1, 0.8), (7, 0.6), (500, 0.99)])
def test_the_transformers_engine_truncates_as_transformers_does_and_leaves_other_rows_alone(top_k, top_p):
    log_probs = (2 * torch.randn(6, 50, generator=torch.Generator().manual_seed(0))).log_softmax(-1)
    settings = [Sampling(1.0, 1, (), top_k=top_k, top_p=top_p, allowed_sets=True)] * 5 + [Sampling(1.0, 1, ())]
    found, allowed = truncated(log_probs, settings)
    expected = transformers.TopKLogitsWarper(top_k)(None, log_probs[:5]) if top_k > 0 else log_probs[:5]
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).log_softmax(-1)
    torch.testing.assert_close(found[:5], expected)
    assert torch.equal(found[5], log_probs[5])
    for row, tokens in zip(expected, allowed, strict=False):
        assert sorted(tokens[tokens >= 0].tolist()) == row.isfinite().nonzero()[:, 0].tolist()


def on(engine, training, validation, *marks):
    marks = [*marks, *([] if engine == "transformers" else [getattr(pytest.mark, engine)])]
    return pytest.param(engine, training, validation, id=f"{engine}-{training}", marks=marks)


@pytest.mark.parametrize(
    ("engine", "training", "validation"),
    [
        on("transformers", "top_k=3", "top_p: 0.001"),
        on("transformers", "top_p=0.8", "top_k: 1"),
        on("sglang", "top_k=3", "top_p: 0.001", pytest.mark.full),
        on("sglang", "top_p=0.8", "top_k: 1"),
        on("vllm", "top_k=3", "top_p: 0.001", pytest.mark.full),
        on("vllm", "top_p=0.8", "top_k: 1", pytest.mark.full),
    ],
)
async def test_engine_and_trainer_agree_under_truncation_and_answers_end_at_their_stop_string(
    recipe, model_folder, tmp_path, figure, on_the_shared_ray, engine, training, validation
):
    stops = ["4", "w@", "tt"]
    keys = [
        f"rollout={{engine: {engine}, temperature: 0.7, max_response_tokens: 30, stop: {stops}, ignore_eos: true}}",
        f"rollout.{training}",
        f"rollout.val={{temperature: 1, max_response_tokens: 45, {validation}}}",
        f"data.val={tmp_path}/rows.jsonl",
        "algorithm={name: remax, kl_coef: 0.1}",  # which also asks for greedy answers
        "run={save_rollouts: true, max_restarts: 0}",
    ]
    await train(recipe(*keys))
    folder, model = tmp_path / "run", reference.load(model_folder("qwen3"))
    figure("log-prob gap", gap := max(column(folder, GAP)))
    assert gap < 1e-4 and column(folder, "actor/kl")[0] == pytest.approx(0, abs=1e-6)

    decode = transformers.AutoTokenizer.from_pretrained(model_folder("qwen3")).decode
    for t in rollouts(folder)[1]:
        ends = [
            any(stop in decode(t.response[:count].tolist()) for stop in stops) for count in range(len(t.response) + 1)
        ]
        assert not any(ends[:-1]) and ends[-1] == (t.finish == "stop") and (ends[-1] or len(t.response) == 30)
        best = reference.distributions(model, t.prompt.tokens, t.response, 0.7).exp().sort(descending=True)
        sizes = [3] * len(t.response) if "top_k" in training else (best.values.cumsum(1) < 0.8).sum(1).add(1).tolist()
        found = np.split(t.allowed.tokens, t.allowed.sizes.cumsum()[:-1])
        assert [set(tokens) for tokens in found] == [
            set(row[:size].tolist()) for row, size in zip(best.indices, sizes, strict=True)
        ]
    assert any(t.finish == "stop" for t in rollouts(folder)[1])

    lengths = []
    for row in read_jsonl(folder / "samples/val_0.jsonl"):  # which this truncation makes greedy
        tokenizer, answer = transformers.AutoTokenizer.from_pretrained(model_folder("qwen3")), []
        prompt = tokenizer.encode(row["prompt"], add_special_tokens=False)
        while len(answer) < 45 and not any(stop in decode(answer) for stop in stops):
            answer.append(int(reference.distributions(model, prompt, [*answer, 0], 1)[-1].argmax()))
        assert row["response"] == decode(answer, skip_special_tokens=True)
        lengths.append(len(answer))
    assert max(lengths) > 30


async def test_a_replay_keeps_the_allowed_sets(recipe, tmp_path):
    await train(recipe("rollout.top_k=4", "run.save_rollouts=true"))
    await train(recipe("rollout.top_k=4", f"run={{replay: {tmp_path}/run, dir: {tmp_path}/again}}"))
    assert stored_tensors(tmp_path / "again/hf") == stored_tensors(tmp_path / "run/hf")
    await train(recipe(f"run={{save_rollouts: true, dir: {tmp_path}/whole}}"))
    with pytest.raises(InputError, match="which a replay cannot apply"):
        await train(recipe("rollout.top_k=4", f"run={{replay: {tmp_path}/whole, dir: {tmp_path}/refused}}"))


async def test_with_stale_samples_the_probe_is_scored_within_its_allowed_sets(recipe, tmp_path):
    await train(recipe("rollout={top_k: 5, extra_prompts: 2, stop: ['4']}", "run.steps=3"))
    gaps = column(tmp_path / "run", "sync/log_prob_gap")
    assert len(gaps) == 3 and max(gaps) < 1e-4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("rollout={engine: vllm, top_k: 5, val: {temperature: 1}}", "set rollout.val.top_k or"),
        ("rollout={engine: sglang, top_p: 0.9, engine_args: {speculative_algorithm: NGRAM}}", "no allowed sets"),
        ("rollout.val.max_response_tokens=250", "rollout.val.max_response_tokens=250 exceed the model's context"),
    ],
)
async def test_what_an_engine_or_a_model_cannot_do_is_refused(recipe, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        await train(recipe(keys, f"data.val={tmp_path}/rows.jsonl"))


async def test_evaluations_of_several_checkpoints_stand_under_their_steps(recipe, tmp_path):
    folder, val = tmp_path / "run", f"data.val={tmp_path}/rows.jsonl"
    await train(recipe(val, "run={steps: 3, save_every: 1, eval_every: 1, keep_checkpoints: 3, save_hf: true}"))
    for model in ("hf", "checkpoints/step_1", "checkpoints/step_2/hf", "checkpoints/step_1/actor"):
        said = await train(recipe(val, f"model.path={folder / model}", command="eval"), command="eval")
    name, results = "val-core/a/reward/mean@1", folder / "eval"
    assert column(results, "step") == [1, 2, 3] and column(results, name) == column(folder, name)[1:]
    for step in (1, 2, 3):
        assert read_jsonl(results / f"samples/val_{step}.jsonl") == read_jsonl(folder / f"samples/val_{step}.jsonl")
    assert "Step 1's earlier results moved" in said and (results / "earlier/1/samples/val_1.jsonl").exists()

    shutil.copytree(folder / "hf", tmp_path / "copy")
    await train(recipe(val, f"model.path={tmp_path}/copy", "rollout.val.temperature=1", command="eval"), command="eval")
    assert column(results, "step") == [3] and column(results / "earlier/2", "step") == [1, 2, 3]

    shutil.copytree(folder / "checkpoints", tmp_path / "other/checkpoints")
    for model in (folder / "hf", tmp_path / "other/checkpoints/step_1"):
        await train(recipe(val, f"model.path={model}", command="eval"), command="eval")
    assert column(results, "step") == [1]
