"""Weights are published into real engines, on devices of their own, while they generate."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.agents.single_turn import Episode, single_turn
from megarl.algorithms.objectives import LikelihoodObjective
from megarl.config.cluster import ClusterConfig
from megarl.errors import RunError
from megarl.trainer.export import export_actor
from megarl.trajectory import Prompt, Sampling

import reference
import rigs
import tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "engine",
    [
        "transformers",
        *(
            pytest.param(engine, marks=[getattr(pytest.mark, engine), pytest.mark.full])
            for engine in ("sglang", "vllm")
        ),
    ],
)
async def test_paused_answers_go_on_and_each_token_has_its_versions_log_prob_and_experts(
    ray_cluster, model_folder, tmp_path, figure, engine
):
    spec, sampling = (
        rigs.learner_spec(model_folder("qwen3-moe")),
        Sampling(rigs.TEMPERATURE, 110, (), routes=engine != "vllm"),
    )
    prompts = [Prompt(np.array(tokens, np.int32)) for tokens in ([5, 17, 100, 64], [70, 3], [9])]
    episodes = [Episode(p, group, i, sampling, (0,)) for group, p in enumerate(prompts) for i in range(2)]
    update = tiny.token_mean(tiny.awkward_batch())
    # With two at a time, a pause also meets requests that have not begun.
    limit = {"max_num_seqs" if engine == "vllm" else "max_running_requests": 2}
    async with rigs.parts_on(ray_cluster, 1, spec, engine, split=1, **limit) as rig:
        hybrid, folders = rig.hybrid_engine, [model_folder("qwen3-moe")]
        await hybrid.publish()
        answers = asyncio.gather(*(single_turn(episode, rig.router) for episode in episodes))
        while not answers.done():
            async with rigs.training_step(hybrid):
                await rig.actor.train([update], LikelihoodObjective(), 3e-3)
                folders.append(tmp_path / str(len(folders)))
                await export_actor(rig.actor, ClusterConfig(), folders[-1])

        endless = asyncio.create_task(single_turn(replace(episodes[0], sample=9), rig.router))
        await asyncio.sleep(0.02)
        await hybrid.reclaim("weights")
        with pytest.raises(RunError, match=r"abandoned|missing or half written"):
            await endless

    worst, batch = 0.0, await answers
    assert [(len(t.response), t.finish) for t in batch] == [(110, "length")] * 6
    assert all((np.diff(t.versions) >= 0).all() for t in batch) and any(len(set(t.versions)) > 1 for t in batch)
    for version in {int(version) for t in batch for version in t.versions}:
        model = reference.load(folders[version]).requires_grad_(False)
        for t in (t for t in batch if version in t.versions):
            gaps = np.abs(reference.log_probs_and_entropy(model, t, rigs.TEMPERATURE)[0].numpy() - t.engine_log_probs)
            worst = max(worst, gaps[t.versions == version].max())  # so the cache was rebuilt under the new weights
            assert len(set(t.versions)) == 1 or gaps[t.versions != version].max() > 1e-2
            if sampling.routes:
                assert_routes_are_the_models(model, t, t.versions == version)
    figure("log-probs against their own version's", worst)
    assert worst < 1e-4


def assert_routes_are_the_models(model, trajectory, chosen):
    """At the inputs from which the `chosen` tokens were sampled."""
    inputs = torch.tensor([[*trajectory.prompt.tokens, *trajectory.response[:-1]]]).long()
    expected = torch.stack(model(inputs, output_router_logits=True).router_logits, 1).topk(2).indices.numpy()
    found = np.concatenate([reference.open()[start:stop] for reference, start, stop in trajectory.routes[0].spans])
    assert found.shape == expected.shape
    np.testing.assert_equal(*(np.sort(routes[-len(chosen) :][chosen]) for routes in (found, expected)))
