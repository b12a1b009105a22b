"""What keeps a GPU busy, as far as a CPU can show it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.config.schema import AlgorithmConfig

import rigs
import tiny
from stalls import counting_stalls

# Megatron's dispatcher has fetched the experts' row counts by then. `gpu/test_speed.py` checks that.
ALREADY_ON_THE_HOST = ("tolist at combining.py", "tolist at experts.py")


def test_the_counter_sees_each_kind_of_stall():
    x = torch.arange(4)
    with counting_stalls(str(Path(__file__).parent)) as stalls:
        _ = x[0].item(), float(x[1]), bool(x[2]), x.tolist(), x.numpy(), x.cpu(), x[x > 1], x.nonzero(), x.unique()
        _ = x.new_tensor([1]), x.repeat_interleave(x), x + 1, x[x], x.sum()
    assert stalls.total() == 11, stalls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm", "keys"),
    [
        ("qwen3", {"entropy_coef": 0.01, "kl_coef": 0.1}, {"recompute": "full"}),
        ("deepseek", {"name": "gspo", "correction": "truncate", "correction_level": "sequence"}, {"aux_loss_coef": 1}),
        ("qwen2", {"name": "cispo"}, {"backend": "fsdp", "lora": {"rank": 2}}),
    ],
)
async def test_host_reads_do_not_grow_with_micro_batches_or_tokens(model_folder, name, algorithm, keys):
    algorithm = Algorithm(AlgorithmConfig(**algorithm), rigs.SAMPLING.max_tokens)
    spec, counts = rigs.learner_spec(model_folder(name), max_tokens_per_microbatch=40, **keys), []
    async with open_cluster(ClusterConfig(), "cpu") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        for prompts, tokens in ((1, 2), (4, 20)):  # one micro-batch, and then eight
            answers = [
                tiny.trajectory(range(group, group + 9), range(tokens), group=group, sample=sample, reward=sample)
                for group in range(prompts)
                for sample in range(2)
            ]
            batch = [replace(t, reference_log_probs=np.zeros(tokens, np.float32)) for t in answers]
            with counting_stalls() as stalls:
                await actor.outputs(tiny.samples(batch))
                await actor.train(algorithm.updates(algorithm.with_advantages(batch), 1), algorithm.objective, 1e-3)
            counts.append({place: n for place, n in stalls.items() if not place.startswith(ALREADY_ON_THE_HOST)})
    assert counts[0] == counts[1] != {}
