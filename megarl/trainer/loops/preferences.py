"""Training on pairs of a chosen and a rejected answer: DPO and its variants, and reward models."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.preferences import Pair, PreferenceObjective, SlopeObjective, bundled
from megarl.config.placement import place_actor
from megarl.config.roles import ACTOR, REFERENCE
from megarl.learners.schedule import learning_rate
from megarl.sample import Sample
from megarl.trainer.checkpoints.changes import describe_experiment, tokens_digest
from megarl.trainer.logs.metrics import Metrics
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trainer.loops.sft import drawn_batches
from megarl.trainer.preflight.job import SessionSpec
from megarl.trainer.preflight.pairs import PairJob
from megarl.trainer.progress import Progress
from megarl.trainer.run import Run
from megarl.trainer.session import AsyncSession
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor


async def run_pairs(job: PairJob, progress: Progress, stop: Stop) -> None:
    """Start or resume the run in `run.dir`. If `stop` is requested, save a checkpoint and raise Stopped."""
    recipe, command = job.recipe, "dpo" if job.recipe.dpo else "reward-model"
    texts = (part for pair in job.train for sample in pair.samples for part in (sample.prompt, sample.response))
    digests = {"data.train": tokens_digest(texts)}
    experiment = describe_experiment(command, recipe, job.steps, [job.actor, *job.others], digests)
    spec = SessionSpec(recipe, place_actor(recipe), job.actor, job.others)
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"{job.steps} steps of {recipe.run.prompts_per_step} pairs, from {len(job.train)}")
        await Supervisor(spec, experiment, partial(_train, job), folder, progress, stop).run()


async def _train(job: PairJob, session: AsyncSession, run: Run) -> None:
    held_out: list[Sample] = []

    async def validate(_step: int) -> Metrics:
        if not held_out:  # the reference never changes, so its log-probs are computed once
            held_out.extend(await _with_reference(session, bundled(job.val)))
        metrics, _ = await _on_the_driver(session, held_out, PreferenceObjective(job.recipe.dpo, len(job.val)))
        return {name.replace("train/", "val/"): value for name, value in metrics.items()}

    await run.begin(validate if job.val else None)
    for batch in drawn_batches(job.recipe, job.train, job.sizes, job.steps, run.state):
        async with run.step(batch):
            lr = learning_rate(job.recipe.actor.optimizer, batch.step, job.steps)
            await run.accept(batch, await learn_from_pairs(session, batch.items, lr))


async def learn_from_pairs(session: AsyncSession, pairs: Sequence[Pair], lr: float) -> Metrics:
    """Make one update on the mean loss of these pairs."""
    samples = await _with_reference(session, bundled(pairs))
    objective = PreferenceObjective(session.recipe.dpo, len(pairs))
    if session.actor.packs:
        return await session.train(ACTOR, [samples], objective, lr)
    # A pair's answers cannot share a micro-batch, so a first pass finds how its loss depends on each of them.
    metrics, slopes = await _on_the_driver(session, samples, objective)
    by_sample = slopes.split([sample.trained_tokens for sample in samples])
    apart = [
        sample.with_fields(bundle=None, weight=1.0, columns={"slope": slope.float().numpy()})
        for sample, slope in zip(samples, by_sample, strict=True)
    ]
    return metrics | await session.train(ACTOR, [apart], SlopeObjective(), lr)


async def _with_reference(session: AsyncSession, samples: list[Sample]) -> list[Sample]:
    if not (session.recipe.dpo and session.has(REFERENCE)):
        return samples
    found = zip(samples, await session.outputs(REFERENCE, samples), strict=True)
    return [sample.with_fields(columns={**sample.columns, "reference_log_probs": values}) for sample, values in found]


async def _on_the_driver(
    session: AsyncSession, samples: list[Sample], objective: PreferenceObjective
) -> tuple[Metrics, Tensor]:
    """Make a forward pass. Return the loss's metrics, and its gradient in each trained token's log-prob or score."""

    def by_token(values: Sequence[object]) -> Tensor:
        pieces = itertools.starmap(np.full, zip((sample.trained_tokens for sample in samples), values, strict=True))
        return torch.from_numpy(np.concatenate(list(pieces), dtype=np.float64))

    outputs = by_token(await session.outputs(ACTOR, samples)).requires_grad_()
    columns = {name: by_token([sample.columns.get(name, np.nan) for sample in samples]) for name in objective.columns}
    weights, sequence = by_token([sample.weight for sample in samples]), by_token(range(len(samples))).long()
    terms = objective((outputs,), columns, sequence)
    (slopes,) = torch.autograd.grad((terms.loss * weights).sum(), outputs)
    return {name: float((values.detach() * weights).sum()) for name, values in terms.parts.items()}, slopes
