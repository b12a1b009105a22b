"""What only models with experts have: the balancing loss, replayed routes, and a router bias that stays in fp32."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from megarl.algorithms.objectives import LikelihoodObjective
from megarl.cluster.object_store import ObjectReference
from megarl.config.cluster import ClusterConfig
from megarl.config.roles import REFERENCE
from megarl.trainer.export import export_actor
from megarl.trajectory import Routes

import reference
import rigs
import tiny
from probes import EngineProbe
from rigs import TEMPERATURE

pytestmark = pytest.mark.slow

UNCLIPPED = {"max_grad_norm": None}
COEF = 3.0


def log_probs(model, trajectory):
    return reference.log_probs_and_entropy(model, trajectory, TEMPERATURE)[0]


@pytest.mark.parametrize(
    ("tp", "others", "devices", "cap", "recompute"),
    [
        (1, {}, 1, 8192, "none"),
        (1, {"cp": 2}, 2, 8192, "full"),
        (2, {"ep": 2, "pp": 2}, 4, 8192, "none"),
        (1, {"ep": 2}, 2, 24, "none"),  # each sequence is a micro-batch, and one rank also runs a dummy
    ],
)
async def test_the_balancing_loss_is_transformers_for_each_layer_and_micro_batch(
    ray_cluster, model_folder, tp, others, devices, cap, recompute
):
    random = np.random.default_rng(0)
    sampled = [np.arange(9) == 8, np.arange(9) > 2, np.ones(9, bool)]  # the first trains a single token
    batch = [
        tiny.trajectory(random.integers(101, size=13), random.integers(101, size=9), i, 0, mask)
        for i, mask in enumerate(sampled)
    ]
    model, balance = reference.load(model_folder("mixtral")), 0
    for together in [batch] if cap > 24 else [[t] for t in batch]:
        inputs = torch.tensor([[*t.prompt.tokens, *t.response[:-1]] for t in together]).long()
        by_layer = [
            load_balancing_loss_func((router_logits,), 4, 2)
            for router_logits in model(inputs, output_router_logits=True).router_logits
        ]
        balance += torch.stack(by_layer).mean() * sum(t.sampled_count for t in together) / 16
    (COEF * balance - torch.cat([log_probs(model, t) for t in batch]).mean()).backward()

    settings = {"max_tokens_per_microbatch": cap, "recompute": recompute, "aux_loss_coef": COEF, "optimizer": UNCLIPPED}
    async with rigs.actor_on(
        ray_cluster, devices, rigs.learner_spec(model_folder("mixtral"), tp, others, **settings)
    ) as actor:
        metrics = await actor.train([tiny.token_mean(batch)], LikelihoodObjective(), 0.0)
        assert await rigs.gradient_error(actor, reference.gradients(model)) < (1e-4,)
    assert metrics["actor/aux_loss"] == pytest.approx(balance.item(), rel=1e-5)


@contextlib.contextmanager
def routed_by(model, routes):
    """transformers' DeepSeek with these experts, [rows, layers, chosen], and the weights that its scores give them."""

    def force(layer):
        def hook(gate, _, output):
            chosen = torch.tensor(routes[:, layer]).long()
            weights = output[0].sigmoid().gather(1, chosen)
            return output[0], weights / weights.sum(1, keepdim=True) * gate.routed_scaling_factor, chosen

        return hook

    with contextlib.ExitStack() as hooks:
        for layer, block in enumerate(model.model.layers[1:]):
            hooks.enter_context(block.mlp.gate.register_forward_hook(force(layer)))
        yield


@pytest.mark.parametrize(
    ("tp", "others", "devices", "recompute"),
    [(1, {}, 1, "none"), (2, {"cp": 2, "ep": 2, "pp": 2, "vpp": 2}, 8, "full")],
)
async def test_replayed_routes_are_used_in_every_pass(ray_cluster, model_folder, tp, others, devices, recompute):
    model, random, batch, expected = reference.load(model_folder("deepseek")), np.random.default_rng(0), [], []
    for t in (t for t in tiny.awkward_batch() if t.sampled_count):
        prompt, rows = len(t.prompt.tokens), len(t.prompt.tokens) + len(t.response)
        routes = random.random((rows, 3, 12)).argsort()[..., :3].astype(np.uint8)
        opening = 2 * t.group + (t.sample == 1)  # one answer of a group read the same prompt with other experts
        routes[:prompt] = np.random.default_rng(opening).random((prompt, 3, 12)).argsort()[..., :3]
        with routed_by(model, routes):
            expected.append(log_probs(model, t))
        spans = (ObjectReference(routes[:prompt]), 0, prompt), (ObjectReference(routes), prompt, rows - 1)
        batch.append(replace(t, routes=(Routes(spans, bytes([opening])),)))
    torch.cat(expected).mean().neg().backward()

    settings = {"max_tokens_per_microbatch": 48, "recompute": recompute, "optimizer": UNCLIPPED}
    spec = rigs.learner_spec(model_folder("deepseek"), tp, others, **settings)
    async with rigs.learners_on(ray_cluster, devices, spec, [replace(spec, role=REFERENCE, frozen=True)]) as (
        actor,
        rest,
    ):
        found, free = await actor.outputs(tiny.samples(batch)), await rest[REFERENCE].outputs(tiny.samples(batch))
        metrics = await actor.train([tiny.token_mean(batch)], LikelihoodObjective(), 0.0)
        assert await rigs.gradient_error(actor, reference.gradients(model)) < (1e-4,)
    assert np.concatenate(found) == pytest.approx(torch.cat(expected).detach().numpy(), abs=1e-4)
    assert np.concatenate(free) == pytest.approx(
        torch.cat([log_probs(model, t) for t in batch]).detach().numpy(), abs=1e-4
    )
    assert metrics["actor/overruled_route_ratio"] == pytest.approx(1 - 3 / 12, abs=0.03)


async def test_under_bf16_the_router_bias_keeps_every_bit_in_the_engine_and_the_export(
    ray_cluster, model_folder, tmp_path
):
    spec = rigs.learner_spec(model_folder("deepseek"), 1, {"pp": 2}, "bfloat16")
    stored = {
        name: tensor
        for name, tensor in rigs.stored_tensors(spec.model.path).items()
        if name.endswith("correction_bias")
    }
    async with rigs.parts_on(ray_cluster, 2, spec, "transformers") as parts:
        await parts.hybrid_engine.publish()
        served = await (await rigs.probe(parts.hybrid_engine.engines, EngineProbe)).call(EngineProbe.buffer_bytes)
        await export_actor(parts.actor, ClusterConfig(bucket_mib=0.001), tmp_path / "hf")
    assert len(stored) == 3 and stored.items() <= rigs.stored_tensors(tmp_path / "hf").items()
    assert all(engine_weights[name] == tensor["data"] for engine_weights in served for name, tensor in stored.items())
