"""Measuring how far the actor is from its teachers, on validation's answers."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from megarl.config.roles import ACTOR, Role, teacher_for
from megarl.learners.divergence import Divergence
from megarl.learners.head import Readout
from megarl.sample import Sample
from megarl.trainer.logs.metrics import Metrics
from megarl.trainer.session import AsyncSession
from megarl.trajectory import Floats, Trajectory


async def teacher_metrics(session: AsyncSession, answers: Sequence[Trajectory], samples_per_prompt: int) -> Metrics:
    """Return each data source's KL(actor || teacher), as the mean over its answers' sampled tokens."""
    by_source = defaultdict[str, list[Sample]](list)
    for answer in (answer for answer in answers if answer.sampled_count):
        by_source[answer.prompt.data_source].append(Sample.of(answer))
    metrics = Metrics()
    async with session.between_generations():
        for source, samples in by_source.items():
            by_token = np.concatenate(await _reverse_kl(session, teacher_for(session.recipe, source), samples))
            metrics[f"val-core/{source}/teacher_kl/mean@{samples_per_prompt}"] = float(by_token.mean(dtype=np.float64))
    return metrics


async def _reverse_kl(session: AsyncSession, teacher: Role, samples: list[Sample]) -> list[Floats]:
    """Return the KL at each token: over the whole vocabulary if both heads allow, or else from the token alone."""
    if await session.actor.has_plain_head() and await session.learners[teacher].has_plain_head():
        states = await session.teacher_states(teacher, samples)
        samples = [sample.with_fields(teacher_states=state) for sample, state in zip(samples, states, strict=True)]
        return [table[:, -1] for table in await session.readings(samples, Readout(divergence=Divergence()))]
    ours, theirs = await session.outputs(ACTOR, samples), await session.outputs(teacher, samples)
    return [student - other for student, other in zip(ours, theirs, strict=True)]
