"""Gradients that add up over `forward_backward` calls, on real Megatron-Core and FSDP2, against transformers."""

from collections import Counter

import pytest
import torch

from megarl.algorithms.objectives import FunctionObjective, LikelihoodObjective
from megarl.learners.group import LossError
from megarl.learners.learner import Learner

import reference
import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow

FSDP, FULL = {"backend": "fsdp"}, pytest.mark.full
LAYOUTS = [
    pytest.param("qwen2", 2, {}, id="dp2"),
    pytest.param("qwen3", 4, {"tp": 2, "pp": 2}, id="tp2-pp2"),  # with a tied head, whose two copies add up once
    pytest.param("qwen3", 2, FSDP, id="fsdp"),
    pytest.param("llama", 4, FSDP | {"fsdp_size": 2}, id="fsdp-replicated"),
    pytest.param("llama", 4, {"pp": {"pp": 2, "vpp": 2}}, id="interleaved-dp2"),
    pytest.param("qwen2", 2, {"lora": {"rank": 3}}, id="lora"),
    pytest.param("deepseek", 4, {"tp": 2, "pp": {"ep": 2, "cp": 2}}, id="experts", marks=FULL),
]


@pytest.mark.parametrize(("name", "devices", "keys"), LAYOUTS)
async def test_two_calls_give_the_gradient_of_one_call_on_both_batches(
    ray_cluster, model_folder, name, devices, keys, figure
):
    settings = {"max_tokens_per_microbatch": 48, "offload": True, "optimizer": {"max_grad_norm": None}}
    spec, model = rigs.learner_spec(model_folder(name), **settings, **keys), reference.load(model_folder(name))
    batch = [t for t in tiny.awkward_batch() if t.sampled_count]
    samples, loss, worst = tiny.token_mean(batch), LikelihoodObjective(), 0.0

    def fails_on_one_rank(tokens, _):
        return -tokens.log_probs * (1 // int(len(tokens.log_probs) < 17))  # the longest answer trains 17 tokens

    async with rigs.actor_on(ray_cluster, devices, spec) as actor:
        if spec.config.lora:
            model = reference.with_lora(model, spec.config.lora)
            await (await rigs.probe(actor.ranks)).call(LearnerProbe.set_adapter, reference.factors(model))
        log_probs = [reference.log_probs_and_entropy(model, t, rigs.TEMPERATURE)[0] for t in batch]
        torch.cat(log_probs).mean().neg().backward()

        async def one_call():
            await actor.forward_backward(samples, loss, last=True)

        async def two_calls_with_other_work_between():
            await actor.forward_backward(samples[:5], loss)
            await actor.outputs(samples[:3])
            for method in (Learner.offload, Learner.restore):
                for part in ("optimizer", "weights"):
                    await actor.ranks.call(method, part)
            await actor.forward_backward(samples[5:], loss)

        async def two_calls_after_a_failed_loss():
            await actor.forward_backward(samples[:2], loss)
            with pytest.raises(LossError, match="ZeroDivisionError"):
                await actor.forward_backward(samples, FunctionObjective(fails_on_one_rank, ()))
            await actor.forward_backward(samples[:9], loss)
            await actor.forward_backward(samples[9:], loss, last=True)

        for calls in (two_calls_with_other_work_between, one_call, two_calls_after_a_failed_loss):
            await calls()
            record = await actor.optim_step(lr=0.0)
            error, tensor = await rigs.gradient_error(actor, reference.gradients(model))
            assert error < 1e-4, (calls.__name__, tensor)
            assert sum(totals.tokens for totals in record.losses) == sum(map(len, log_probs))
            worst = max(worst, error)
    figure("relative gradient error", worst)


async def test_gradients_cross_the_data_parallel_ranks_once_for_the_step(ray_cluster, model_folder):
    spec, samples = rigs.learner_spec(model_folder("qwen2")), tiny.token_mean(tiny.awkward_batch())
    async with rigs.actor_on(ray_cluster, 2, spec) as actor:
        probes, reductions = await rigs.probe(actor.ranks), Counter()
        for method, *arguments in [("forward_backward", [samples], LikelihoodObjective(), False)] * 2 + [
            ("optim_step", 0.0, 1.0)
        ]:
            operators = await probes.call(LearnerProbe.operators, method, *arguments)
            reductions[method] += any("reduce_scatter" in name for name in operators[0])
    assert reductions == Counter(optim_step=1)
