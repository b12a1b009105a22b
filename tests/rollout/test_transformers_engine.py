import asyncio

import numpy as np
import pytest
import torch

from megarl.cluster import transfers
from megarl.rollout.requests import Request
from megarl.rollout.transformers.engine import TransformersEngine
from megarl.trajectory import Sampling

import reference
import rigs
import tiny
from stalls import counting_stalls


def loaded(folder, **args):
    engine = TransformersEngine(rigs.engine_spec(rigs.learner_spec(folder), **args), folder)
    engine._model.load_state_dict(reference.load(folder).state_dict())
    return engine


async def generate(engine, batch):
    return await asyncio.gather(*(engine._generate(request, 0) for request in batch))


def requests(sampling, lengths=(9, 1, 30), samples=4):
    prompts = [np.random.default_rng(n).integers(tiny.VOCAB, size=n, dtype=np.int32) for n in lengths]
    return [Request(p, sampling, 100 * group + i, group) for group, p in enumerate(prompts) for i in range(samples)]


@pytest.mark.parametrize("name", tiny.MODELS)
async def test_log_probs_equal_a_full_forward_pass_while_rows_finish_and_the_cache_grows(model_folder, name):
    batch, model = requests(Sampling(0.7, 120, (2,))), reference.load(model_folder(name)).requires_grad_(False)
    completions = await generate(loaded(model_folder(name)), batch)
    assert len({len(c.tokens) for c in completions}) > 1
    assert max(len(r.prompt) + len(c.tokens) for r, c in zip(batch, completions, strict=True)) > 30 + 64
    for request, completion in zip(batch, completions, strict=True):
        table = reference.distributions(model, request.prompt, completion.tokens, 0.7).numpy()
        np.testing.assert_allclose(completion.log_probs, table[range(len(table)), completion.tokens], atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "qwen3.5", "gpt-oss"])
async def test_answers_that_are_alike_for_a_while_get_what_each_would_alone(model_folder, name):
    engine, batch = loaded(model_folder(name)), requests(Sampling(0.15, 12, (), routes=name == "mixtral"), samples=6)
    completions = await generate(engine, batch)
    assert len({tuple(c.tokens) for c in completions}) > 3 and len({tuple(c.tokens[:2]) for c in completions}) < 18
    for request, ours in zip(batch, completions, strict=True):
        (alone,) = await generate(engine, [request])
        assert ours.tokens == alone.tokens and [r.tolist() for r in ours.routes] == [r.tolist() for r in alone.routes]
        np.testing.assert_allclose(ours.log_probs, alone.log_probs, atol=1e-4)


@pytest.mark.parametrize("name", tiny.GENERIC)
async def test_any_model_is_sampled_with_the_log_probs_of_a_full_forward_pass(model_folder, name):
    batch, model = (
        requests(Sampling(0.7, 12, tuple(range(0, 100, 4))), (9, 1, 9), 2),
        reference.load(model_folder(name)),
    )
    completions = await generate(loaded(model_folder(name)), batch)
    assert len({len(c.tokens) for c in completions}) > 1
    for request, completion in zip(batch, completions, strict=True):
        table = reference.distributions(model, request.prompt, completion.tokens, 0.7).detach().numpy()
        np.testing.assert_allclose(completion.log_probs, table[range(len(table)), completion.tokens], atol=1e-4)


@pytest.mark.parametrize(("heads", "stable", "agrees"), [(32, False, True), (2, False, False), (2, True, True)])
async def test_sparse_attention_differs_from_a_full_pass_only_by_ties(tmp_path, monkeypatch, heads, stable, agrees):
    """An indexer's score is a sum of ReLUs, so with few heads many are 0. `topk` breaks ties by the row's length."""
    indexer = {"index_topk": 8, "index_n_heads": heads, "index_head_dim": 16}
    folder = tiny.save_model("glm-lite", tmp_path, model_type="glm_moe_dsa", **indexer)
    if stable:

        def earliest_of_equals(scores, k, dim=-1):
            return torch.return_types.topk([part[..., :k] for part in scores.sort(descending=True, stable=True)])

        monkeypatch.setattr(torch.Tensor, "topk", earliest_of_equals)
    (request,) = requests(Sampling(1.0, 20, ()), [9], 1)
    (completion,) = await generate(loaded(folder), [request])
    table = reference.distributions(reference.load(folder), request.prompt, completion.tokens, 1.0).detach().numpy()
    assert (np.abs(completion.log_probs - table[range(20), completion.tokens]).max() < 1e-4) == agrees


@pytest.mark.parametrize("temperature", [1.0, 0.05])
async def test_each_distinct_prefix_is_computed_once_and_no_finished_row_at_all(model_folder, temperature):
    engine, shapes = loaded(model_folder("llama")), []
    engine._model.model.embed_tokens.register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    completions = await generate(engine, batch := requests(Sampling(temperature, 20, tuple(range(10)))))
    inputs = {
        (r.group, *c.tokens[:n]) for r, c in zip(batch, completions, strict=True) for n in range(1, len(c.tokens))
    }
    assert sum(shape.numel() for shape in shapes) == 9 + 1 + 30 + len(inputs)
    assert len(shapes) == max(len(c.tokens) for c in completions)


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5-moe", "gpt-oss"])
@pytest.mark.parametrize("pass_tokens", [2048, 8])
async def test_what_all_prompts_begin_with_is_computed_once(model_folder, monkeypatch, pass_tokens, name):
    monkeypatch.setattr("megarl.rollout.transformers.decoding._PREFILL_TOKENS", pass_tokens)
    opening, sampling = list(range(10, 30)), Sampling(0.7, 3, (), routes=True)
    prompts = [np.array(opening + rest, np.int32) for rest in ([5, 6, 7], [5], [4, 4, 4, 4], [5, 6, 7])]
    batch = [Request(prompt, sampling, seed, seed) for seed, prompt in enumerate(prompts)]
    engine, counts = loaded(model_folder(name)), []
    alone = [(await generate(engine, [request]))[0] for request in batch]
    engine._model.model.embed_tokens.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    for ours, expected in zip(await generate(engine, batch), alone, strict=True):
        assert ours.tokens == expected.tokens
        np.testing.assert_allclose(ours.log_probs, expected.log_probs, atol=1e-5)
        np.testing.assert_array_equal(np.concatenate(ours.routes), np.concatenate(expected.routes))
    assert sum(counts) == 20 + 1 + 2 + 4 + 2 * len(batch)


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5", "gpt2"])
async def test_seeing_tokens_late_as_on_a_gpu_changes_no_answer(model_folder, monkeypatch, name):
    batch = requests(Sampling(1.0, 12, tuple(range(10)), routes=name == "mixtral"))
    at_once = await generate(loaded(model_folder(name)), batch)
    monkeypatch.setitem(transfers._LAG, "cpu", transfers._LAG["cuda"])
    assert {1, 12} <= {len(completion.tokens) for completion in at_once}
    for late, expected in zip(await generate(loaded(model_folder(name)), batch), at_once, strict=True):
        assert late.tokens == expected.tokens
        np.testing.assert_allclose(late.log_probs, expected.log_probs, atol=1e-5)
        assert [choices.tolist() for choices in late.routes] == [choices.tolist() for choices in expected.routes]


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "qwen3.5", "gemma3", "gpt2"])
async def test_host_reads_do_not_grow_with_tokens_or_rows(model_folder, name):
    engine, counts = loaded(model_folder(name)), []
    for tokens, samples in ((3, 1), (30, 4)):
        with counting_stalls() as stalls:
            await generate(engine, requests(Sampling(1.0, tokens, (2, 3), routes=name == "mixtral"), samples=samples))
        counts.append(stalls)
    assert counts[0] == counts[1] != {}


async def test_samples_do_not_depend_on_the_batch_size(model_folder):
    batch = requests(Sampling(1.0, 15, (2, 3)))
    wide, narrow = [await generate(loaded(model_folder("qwen2"), max_running_requests=n), batch) for n in (64, 3)]
    assert [c.tokens for c in wide] == [c.tokens for c in narrow]


async def test_greedy_takes_the_likeliest_token(model_folder):
    batch, model = requests(Sampling(0.0, 10, ()), samples=1), reference.load(model_folder("qwen2"))
    for request, completion in zip(batch, await generate(loaded(model_folder("qwen2")), batch), strict=True):
        table = reference.distributions(model, request.prompt, completion.tokens, 1.0)
        assert table.argmax(-1).tolist() == completion.tokens


async def test_tokens_are_drawn_from_the_tempered_distribution(model_folder):
    from scipy.stats import chisquare

    batch = requests(Sampling(0.7, 1, ()), lengths=[5], samples=6000)
    completions = await generate(loaded(model_folder("qwen2"), max_running_requests=6000), batch)
    table = reference.distributions(reference.load(model_folder("qwen2")), batch[0].prompt, [0], 0.7)
    expected = table[0].detach().double().softmax(0).numpy() * len(batch)
    counts = np.bincount([c.tokens[0] for c in completions], minlength=tiny.VOCAB)
    bins = np.where(expected < 10, tiny.VOCAB, np.arange(tiny.VOCAB))  # rare tokens are pooled
    assert chisquare(*(np.bincount(bins, values)[np.unique(bins)] for values in (counts, expected))).pvalue > 0.01


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5", "gemma3"])
async def test_requests_join_a_running_batch_and_each_is_answered_when_it_ends(model_folder, name):
    engine, routes = loaded(model_folder(name)), name == "mixtral"
    long, short = requests(Sampling(1.0, 90, ()), [9], 2), requests(Sampling(0.7, 5, (), routes), [30, 2], 2)
    expected = [*await generate(engine, long), *await generate(engine, short)]
    running, begun = asyncio.ensure_future(generate(engine, long)), engine._steps
    while engine._steps < begun + 10:
        await asyncio.sleep(0)
    joined = await generate(engine, short)
    assert not running.done()
    for ours, alone in zip([*await running, *joined], expected, strict=True):
        assert ours.tokens == alone.tokens and len(ours.routes) == len(alone.routes)
        np.testing.assert_allclose(ours.log_probs, alone.log_probs, atol=1e-5)
    assert engine._steps == begun + 90 + 1  # joining cost one pass
