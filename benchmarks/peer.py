"""Time whole training steps against TRL's `GRPOTrainer`, and against the time that their arithmetic alone needs.

python benchmarks/peer.py [--only WORK] [--trl-micro-batch N] [key=value ...]

Both sides run on one device. `trl_side.py` shows which keys reach TRL too.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

import torch

from megarl.config.loading import load_recipe
from megarl.data.packing import pack
from megarl.learners.flops import pack_flops, update_work
from megarl.sample import Sample
from megarl.trainer.logs.rollouts import find_rollouts, load_rollouts
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.prepare import prepare

from measuring import MEGARL, REWARDS, Row, begin, gsm8k_recipe, matrix_rates, report, watch, write_prompts

_TRL = (sys.executable, str(Path(__file__).with_name("trl_side.py")))
_ON_GPU = torch.cuda.is_available()
_WARM_UP, _TIMED = (2, 4) if _ON_GPU else (1, 2)  # steps
_SHAPES = {"gsm8k": (4, 8, 32), "long": (2, 4, 192)}  # prompts, samples and tokens
_WORKLOADS = ("gsm8k", "long", "quickstart")
_REWARD = 0.7


def needed_flops(job: Job, folder: Path) -> float:
    """Return the FLOPs that a timed step's update needs, if each distinct prefix is computed once.

    Generating is one more forward pass, which adds a third.
    """
    files = [file for step, file in find_rollouts(folder).items() if step > _WARM_UP]
    packs = [pack(list(map(Sample.of, load_rollouts(file))), 1) for file in files]
    return pack_flops(update_work(job.actor.architecture), packs) / _TIMED


def compare_steps(scratch: Path, work: str, micro_batch: int | None, keys: list[str]) -> None:
    recipe = gsm8k_recipe(scratch, *_SHAPES[work], _WARM_UP + _TIMED)
    job = prepare(load_recipe(recipe, keys), lambda _: None)
    prompts, rollout = job.recipe.run.prompts_per_step, job.recipe.rollout
    name = f"GSM8K, {prompts} x {rollout.samples_per_prompt} x {rollout.max_response_tokens} tokens"
    rates = matrix_rates(job.actor.device, job.actor.dtype)
    ours = watch([*MEGARL, "train", recipe, *keys, "run.save_rollouts=true"], scratch / "ours")
    rate = median(rates := rates + matrix_rates(job.actor.device, job.actor.dtype))
    micro_batch = micro_batch or rollout.samples_per_prompt * (prompts if _ON_GPU else 1)
    theirs = watch([*_TRL, recipe, str(micro_batch), *keys], scratch / "theirs")
    if {row["response_length/mean"] for row in ours.steps + theirs.steps} != {rollout.max_response_tokens}:
        sys.exit("the two sides did not generate answers of the same length")

    def mean(steps: list[Row], part: str) -> float:
        return fmean(row[f"timing_s/{part}"] for row in steps[_WARM_UP:])

    step, peer = mean(ours.steps, "step"), mean(theirs.steps, "step")
    update_limit = needed_flops(job, scratch / "ours") / rate
    figure = f"{step:.2f} s a step, TRL {peer:.2f} s: {peer / step:.2f} x"
    report(name, figure)
    parts = {"generating": "gen", "update": "update_actor", "sync": "update_weights"}
    report("  of which", ", ".join(f"{label} {mean(ours.steps, part):.2f} s" for label, part in parts.items()))
    share, limit = update_limit / mean(ours.steps, "update_actor"), update_limit * 4 / 3
    memory = f"{ours.peak_bytes / 2**30:.2f} GiB, TRL {theirs.peak_bytes / 2**30:.2f} GiB"
    report(f"  arithmetic alone, at {rate / 1e9:.0f} GFLOP/s", f"{limit:.2f} s: {limit / step:.0%}")
    report("  the update alone", f"{share:.0%} of that rate, whose best product ran at {max(rates) / 1e9:.0f}")
    report("  peak host memory", memory)


def compare_quick_starts(scratch: Path, micro_batch: int | None, keys: list[str]) -> None:
    """Time both sides until they reach the reward. megarl runs its usual command, which validates; TRL only trains."""

    def learned(row: Row) -> bool:
        return bool(row["critic/score/mean"] >= _REWARD)

    recipe = load_recipe("quickstart", keys)
    rows = [json.loads(line) for line in Path(recipe.data.train[0]).read_text().splitlines()]
    for_trl = [f"data.train={write_prompts(scratch / 'sums.jsonl', rows)}", f"reward.function={REWARDS}:right_sum"]
    micro_batch = micro_batch or recipe.rollout.samples_per_prompt * recipe.run.prompts_per_step
    ours = watch([*MEGARL, "train", "quickstart", *keys], scratch / "ours", learned)
    theirs = watch([*_TRL, "quickstart", str(micro_batch), *keys, *for_trl], scratch / "theirs", learned)
    if not all(learned(run.steps[-1]) for run in (ours, theirs)):
        sys.exit(f"a side did not reach a reward of {_REWARD}")
    ratio = theirs.seconds / ours.seconds
    sides = [f"{run.seconds:.0f} s in {len(run.steps)} steps" for run in (ours, theirs)]
    report(f"Quick start, to a reward of {_REWARD}", f"{sides[0]}, TRL {sides[1]}: {ratio:.2f} x")
    for label, run in (("megarl", ours), ("TRL", theirs)):
        steps = sum(row["timing_s/step"] for row in run.steps)
        validating = sum(row["timing_s/testing"] for row in run.validations)
        report(
            f"  {label}",
            f"steps {steps:.0f} s, validating {validating:.0f} s, the rest {run.seconds - steps - validating:.0f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", choices=_WORKLOADS)
    parser.add_argument("--trl-micro-batch", type=int)
    parser.add_argument("keys", nargs="*")
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    begin("trl")
    for work in [given.only] if given.only else _WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            if work == "quickstart":
                compare_quick_starts(Path(scratch), given.trl_micro_batch, given.keys)
            else:
                compare_steps(Path(scratch), work, given.trl_micro_batch, given.keys)


if __name__ == "__main__":
    main()
