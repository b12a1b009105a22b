"""SGLang keeps the recurrent state after a prompt that it has seen. That state belongs to one set of weights."""

import numpy as np
import pytest

from megarl.agents.single_turn import Episode, single_turn
from megarl.algorithms.objectives import LikelihoodObjective
from megarl.learners.learner import Learner
from megarl.trajectory import Prompt, Sampling

import rigs
import tiny
from probes import EngineProbe

pytestmark = [pytest.mark.slow, pytest.mark.sglang, pytest.mark.full]


async def test_a_cached_state_is_used_until_the_weights_change(ray_cluster, model_folder, figure):
    tokens = np.random.default_rng(0).integers(tiny.VOCAB, size=70, dtype=np.int32)
    spec = rigs.learner_spec(model_folder("qwen3.5-vl"), 2)
    async with rigs.parts_on(ray_cluster, 2, spec, "sglang", 2) as parts:
        await parts.hybrid_engine.publish()
        engines = await rigs.probe(parts.hybrid_engine.engines, EngineProbe)
        await engines.call(EngineProbe.count_cached_tokens)

        async def answer(prompt):
            return await single_turn(
                Episode(Prompt(prompt), 0, 0, Sampling(rigs.TEMPERATURE, 6, ()), (0,)), parts.router
            )

        for _ in range(2):
            first = await answer(tokens)
            second = await answer(np.concatenate([tokens, first.response, tokens[:3]]))  # as a next turn is
            ((before_first, before_second),) = await engines.call(EngineProbe.cached_tokens)
            assert before_first == 0 and before_second >= 64
            # The engine stays awake, since its sleep would empty the cache too.
            for part in ("weights", "optimizer"):
                await parts.actor.ranks.call(Learner.restore, part)
            found = await parts.actor.outputs(tiny.samples([first, second]))
            gap = max(np.abs(ours - t.engine_log_probs).max() for t, ours in zip([first, second], found, strict=True))
            assert gap < 1e-4
            await parts.actor.train([tiny.token_mean([first, second])], LikelihoodObjective(), 3e-3)
            await parts.hybrid_engine.publish()
    figure("engine-trainer log-prob gap", gap)
