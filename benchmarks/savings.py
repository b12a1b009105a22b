"""Measure what each of the trainer's optimisations gains, by running one update with each turned off in turn.

python benchmarks/savings.py [key=value ...]

A recipe cannot turn these optimisations off, since none of them changes the gradient. This script patches them out,
and checks that the gradient's norm stays the same. The cases take turns, and each one's fastest run counts.
"""

import asyncio
import contextlib
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megarl.config.roles import ACTOR
from megarl.data.batching import split_batch
from megarl.sample import Sample
from megarl.trajectory import Trajectory

from measuring import UNSHARED, PeakMemory, Quiet, begin, clock, gsm8k_job, replaced, report

if TYPE_CHECKING:
    from megarl.trainer.preflight.job import Job

_SHAPE = 2, 8, 32  # prompts, samples and tokens
_REPEATS = 3


class Cost(NamedTuple):
    seconds: float
    memory: int
    grad_norm: float


def _whole_head(model: Any, hidden: Any, carrier: Any, _readout: Any) -> tuple[Any, Any]:
    """Replace the chunked head: compute all tokens' logits at once. It assumes temperature 1 and tied embeddings."""
    logits = (hidden @ model.shared_embedding_or_output_weight().T).float()
    log_probs = logits.log_softmax(-1)[carrier.inputs.predictors]
    entropy = -(log_probs.detach().exp() * log_probs.detach()).sum(-1)
    return log_probs.gather(1, carrier.inputs.labels[:, None])[:, 0], entropy


def _with_filler(real: bool) -> dict[str, Any]:
    """Return a patch that adds a filler micro-batch, as on a rank that has one too few.

    The filler is empty or, if `real`, repeats a real sample with a weight of 0.
    """

    def split(batch: Sequence[Sample], *sizes: Any) -> Any:
        filler = [batch[0].with_fields(weight=0.0)] if real else []
        return [[*share, filler] for share in split_batch(batch, *sizes)]

    return {"learners.group.split_batch": split}


_FULL_LOGITS = {
    "learners.megatron.model.select_rows": lambda rows, _: rows,
    "learners.megatron.model.PackedGPT.head": _whole_head,
}
_KEEP_ALL = {"algorithms.algorithm.Algorithm.worth_computing": lambda _, update: update}


async def compare(job: "Job") -> None:
    from megarl.algorithms.algorithm import Algorithm
    from megarl.trainer.loops.experience import open_experience

    if job.recipe.cluster.devices > 1:
        sys.exit("the savings can be turned off only in this process; use one device")
    algorithm = Algorithm(job.recipe.algorithm, job.recipe.rollout.max_response_tokens)
    async with open_experience(job, Quiet(), "") as (_, session, experience):

        async def update(batch: list[Trajectory], off: Mapping[str, Any], old_first: bool = False) -> Cost:
            with replaced(off), PeakMemory() as memory:
                begun = clock()
                if old_first:
                    batch, _ = await session.annotated(batch, [ACTOR])
                updates = algorithm.updates(algorithm.with_advantages(batch), 1)
                metrics = await session.actor.train(updates, algorithm.objective, lr=0.0)
                seconds = clock() - begun
            return Cost(seconds, memory.rise, metrics["actor/grad_norm"])

        await session.update_weights()
        async with contextlib.aclosing(experience.batches()) as batches:
            batch = (await anext(batches)).items
        half_idle = [t.with_fields(reward=0.0) if t.group % 2 else t for t in batch]
        cases: dict[str, tuple[Any, ...]] = {
            "usual": (batch, {}),
            "unshared": (batch, UNSHARED),
            "full logits": (batch, _FULL_LOGITS),
            "old first": (batch, {}, True),
            "half idle": (half_idle, {}),
            "keep all": (half_idle, _KEEP_ALL),
            "dummy": (batch, _with_filler(real=False)),
            "real filler": (batch, _with_filler(real=True)),
        }
        await session.begin_training()
        rounds = [{name: await update(*case) for name, case in cases.items()} for _ in range(_REPEATS)]
    best = {name: min(costs[name] for costs in rounds) for name in cases}
    pairs = {
        "Each distinct prefix once": (best["usual"], best["unshared"]),
        "Logits in chunks, where sampled": (best["usual"], best["full logits"]),
        "Old log-probs from the training pass": (best["usual"], best["old first"]),
        "No pass for zero advantages (half of them)": (best["half idle"], best["keep all"]),
        "A dummy as the filler": (best["dummy"], best["real filler"]),
    }
    for name, (on, off) in pairs.items():
        memory = f"{on.memory / 2**30:.2f} GiB, off {off.memory / 2**30:.2f} GiB"
        report(name, f"{on.seconds:.2f} s, off {off.seconds:.2f} s: {off.seconds / on.seconds:.2f} x; {memory}")
        if not math.isclose(on.grad_norm, off.grad_norm, rel_tol=1e-4 if job.actor.dtype == "float32" else 0.05):
            sys.exit(f"turning that off changed the gradient's norm from {on.grad_norm} to {off.grad_norm}")


if __name__ == "__main__":
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(compare(gsm8k_job(Path(scratch), _SHAPE, 1, sys.argv[1:])))
