"""Measure what a step gains from not waiting for its slowest answers.

python benchmarks/stragglers.py split [key=value ...]    the trainer starts on groups as they finish
python benchmarks/stragglers.py extra [key=value ...]    `rollout.extra_prompts`, in colocated placement

In `split`, each episode samples an answer and then waits, as for a test suite, and a tenth wait ten times as long.
All steps have the same prompts, and one of them is made to wait for its whole batch.

In `extra`, the answers to each four prompts have the quantiles of a log-normal distribution as their lengths, in a
random order. The longest is 8 times the median. Both runs train on the same ones.
"""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from megarl.agents import Chat

_WAIT_S, _SLOWER = 1.0, 10
_MEDIAN_TOKENS, _LONGEST, _EXTRA_STEPS = 32, 8, 10


async def waiting(chat: Chat) -> None:
    await chat.generate()
    episode = chat._episode
    await asyncio.sleep(_WAIT_S * (_SLOWER if (episode.group % 20 * 4 + episode.sample) % 10 == 3 else 1))


async def log_normal(chat: Chat) -> None:
    block, group = divmod(chat._episode.group, 4)
    place = np.random.default_rng(block).permutation(16)[4 * group + chat._episode.sample]
    deviation, largest = (NormalDist().inv_cdf((rank + 0.5) / 16) for rank in (place, 15))
    await chat.generate(max_tokens=round(_MEDIAN_TOKENS * _LONGEST ** (deviation / largest)))


def _train(
    scratch: Path, shape: tuple[int, int, int], steps: int, loop: str, keys: Sequence[str]
) -> list[dict[str, Any]]:
    """Run GSM8K's first rows through one of the loops above, in this process, and return each step's metrics."""
    import megarl

    from measuring import Quiet, gsm8k_recipe

    scratch.mkdir()
    recipe, agent = gsm8k_recipe(scratch, *shape, steps), f"agent.loop={Path(__file__).absolute()}:{loop}"
    result = megarl.train(recipe, agent, f"run.dir={scratch}/run", *keys, progress=Quiet())
    return [row for row in result.metrics if row["step"]]


def split(scratch: Path, keys: Sequence[str]) -> None:
    from megarl.trainer.loops.selection import FirstDrawn

    from measuring import replaced, report

    streamed = FirstDrawn.early

    async def but_for_step_2(sampler: FirstDrawn, fixed_order: bool) -> AsyncIterator[Any]:
        if sampler._step != 2:
            async for part in streamed(sampler, fixed_order):
                yield part

    layout = "cluster={placement: split, devices_per_node: 2}", "run.steps=3", "actor.optimizer.lr=0"
    with replaced({"trainer.loops.selection.FirstDrawn.early": but_for_step_2}):
        _, whole, early = _train(scratch / "split", (20, 4, 8), 1, "waiting", [*layout, *keys])
    generating, update = whole["timing_s/gen"], whole["timing_s/update_actor"]
    report(
        "Waiting for the whole batch",
        f"{whole['timing_s/step']:.1f} s: generating {generating:.1f} s, update {update:.1f} s",
    )
    step = early["timing_s/step"]
    report(
        "Starting on groups as they finish",
        f"{step:.1f} s: {step / max(generating, update):.2f} x the longer of those two",
    )


def extra(scratch: Path, keys: Sequence[str]) -> None:
    from measuring import report

    rates = []
    for count in (0, 8):
        given = [f"rollout.extra_prompts={count}", "actor.optimizer.lr=0", *keys]
        rows = _train(scratch / str(count), (4, 4, _MEDIAN_TOKENS * _LONGEST), _EXTRA_STEPS, "log_normal", given)
        tokens, seconds, generating = (
            sum(row[key] for row in rows) for key in ("actor/trained_tokens", "timing_s/step", "timing_s/gen")
        )
        rates.append(tokens / seconds)
        times = f"{seconds:.0f} s, of which {generating:.0f} s generating"
        report(f"rollout.extra_prompts={count}", f"{tokens:.0f} tokens in {times}: {rates[-1] / rates[0]:.2f} x")


if __name__ == "__main__":
    from measuring import begin

    if sys.argv[1:2] not in (["split"], ["extra"]):
        sys.exit(__doc__)
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        {"split": split, "extra": extra}[sys.argv[1]](Path(scratch), sys.argv[2:])
