"""Every route gives the same product, the fastest is chosen once, and real models can take any of them."""

import time

import numpy as np
import pytest
import torch

from megarl.algorithms.objectives import LikelihoodObjective
from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.operators import cpu_products, cpu_routes
from megarl.operators.cpu_products import DecodingWeights
from megarl.operators.cpu_routes import FEW_ROWS, MANY_ROWS
from megarl.sample import Sample

import reference
import rigs
import tiny


@pytest.mark.parametrize("name", FEW_ROWS)
def test_decoding_weights_give_the_linear_layers_outputs_before_and_after_an_update(monkeypatch, name):
    monkeypatch.setattr(cpu_products, "few_rows_route", lambda: FEW_ROWS[name])
    layers = [torch.nn.Linear(300, width).requires_grad_(False) for width in (250, 37)]
    weights = DecodingWeights([layer.weight for layer in layers], [layer.bias for layer in layers])
    for shape in [(1, 1), (5, 1), (1, 64), (2, 70), (0, 1), (3,)]:
        hidden = torch.randn(*shape, 600)[..., ::2]
        torch.testing.assert_close(weights.apply(hidden), torch.cat([layer(hidden) for layer in layers], -1))
        layers[0].weight.neg_()
        weights.forget()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
@pytest.mark.parametrize("name", MANY_ROWS)
async def test_a_trainers_gradient_is_right_by_every_route(tmp_path, monkeypatch, name, backend):
    layouts = set()

    def route(*transposed):
        def multiply(left, right):
            layouts.add(transposed)
            return MANY_ROWS[name](left, right)

        return multiply

    monkeypatch.setattr(cpu_products, "many_rows_route", route)
    folder = tiny.save_model("llama", tmp_path / "model", hidden_size=256, intermediate_size=320, num_hidden_layers=1)
    spec = rigs.learner_spec(folder, backend=backend, optimizer={"max_grad_norm": None})
    tokens, model = np.random.default_rng(0).integers(tiny.VOCAB, size=330), reference.load(folder)
    table = reference.distributions(model, tokens[:1], tokens[1:], rigs.TEMPERATURE)
    (-table[range(len(table)), tokens[1:]].sum()).backward()
    async with open_cluster(ClusterConfig(), "cpu") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        await actor.train([[Sample(tokens[:1], tokens[1:], weight=1.0)]], LikelihoodObjective(), 1e-3)
        error, tensor = await rigs.gradient_error(actor, reference.gradients(model))
    assert error < 1e-4, tensor
    assert layouts == {(False, True), (False, False), (True, False)}  # outputs, input gradients and weight gradients
    layouts.clear()
    torch.ones(300, 300) @ torch.ones(300, 300)
    assert not layouts  # torch is as it was


def test_the_fastest_route_is_chosen_once_and_timing_decides_nothing_without_a_cache(tmp_path, monkeypatch):
    def trials(**seconds):
        return {name: lambda wait=wait: lambda: time.sleep(wait) for name, wait in seconds.items()}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cpu_routes._fastest("kind", trials(usual=0.05, other=0)) == "other"
    assert cpu_routes._fastest("kind", trials(usual=0, other=0.05)) == "other"
    assert cpu_routes._fastest("kind", trials(usual=0)) == "usual"  # this torch lacks the one on record
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert cpu_routes._fastest("kind", trials(usual=0.05, other=0)) == "usual"
