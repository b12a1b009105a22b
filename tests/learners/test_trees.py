"""Sharing prefixes leaves the gradient as it is, on random trees, for each kind of layer, head and back end."""

import numpy as np
import pytest
import torch

from megarl.algorithms.objectives import LikelihoodObjective
from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.data.packing import pack
from megarl.learners.recurrence import nodes_of
from megarl.sample import Sample

import reference
import rigs
import tiny
from rigs import TEMPERATURE

pytestmark = pytest.mark.slow


def random_tree(seed):
    """Each sequence leaves an earlier one at a random place, or repeats it, and its prompt ends anywhere."""
    random, sequences, samples = np.random.default_rng(seed), [np.empty(0, int)], []
    for _ in range(random.integers(4, 12)):
        trunk = sequences[random.integers(len(sequences))]
        kept = trunk[: random.choice([len(trunk), random.integers(len(trunk) + 1)])]
        tokens = np.append(kept, random.integers(tiny.VOCAB, size=max(random.choice([0, 1, 5, 40]), 2 - len(kept))))
        prompt = random.integers(1, len(tokens))
        sequences.append(tokens)
        mask = random.random(len(tokens) - prompt) < 0.8
        samples.append(Sample(tokens[:prompt], tokens[prompt:], mask, weight=random.normal()))
    return samples


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "megatron") for name in ("llama", "deepseek", "qwen3.5-vl", "gpt-oss-mxfp4")),
        *((name, "fsdp") for name in ("llama", "qwen3.5-vl")),
    ],
)
async def test_a_random_trees_gradient_is_that_of_its_sequences_one_by_one(model_folder, figure, name, backend):
    model, worst = reference.load(model_folder(name)), 0.0
    spec = rigs.learner_spec(model_folder(name), backend=backend, optimizer={"max_grad_norm": None, "betas": (0, 0.9)})
    async with open_cluster(ClusterConfig(), "cpu") as cluster:
        for seed in range(6):
            samples = random_tree(seed)
            model.zero_grad()
            for sample in samples:
                table = reference.distributions(model, sample.prompt, sample.response, TEMPERATURE)
                chosen = table[torch.arange(len(table)), torch.tensor(sample.response).long()]
                (-sample.weight * chosen[torch.tensor(sample.mask)].sum()).backward()
            async with rigs.actor_on(cluster, 1, spec) as actor:
                metrics = await actor.train([samples], LikelihoodObjective(), 1e-3)
                error, tensor = await rigs.gradient_error(actor, reference.gradients(model))
            inputs = [(*sample.prompt, *sample.response[:-1]) for sample in samples]
            assert metrics["perf/computed_tokens"] == len({x[: n + 1] for x in inputs for n in range(len(x))})
            assert error < 1e-4, (seed, tensor)
            worst = max(worst, error)
    figure("relative gradient error", worst)


@pytest.mark.parametrize(("common", "lengths"), [(3, [100, 13, 13]), (20, [100, 20, 10, 10])])
def test_the_delta_rule_stops_at_a_fork_only_if_the_node_before_it_is_long_enough(common, lengths):
    samples = [Sample([0] * 100, [1] * common + [own] * 11) for own in (2, 3)] + [Sample([0] * 100, [4] * 6)]
    assert sorted(node.stop - node.start for node in nodes_of(pack(samples, 1))) == sorted([*lengths, 5])
