"""Run the quick start with and without LoRA, and compare rewards, time, and the peak memory of all processes.

python benchmarks/lora.py [key=value ...]     the keys apply to both runs
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import MEGARL, watch

LORA = ("actor.lora.rank=16", "actor.optimizer.lr=2e-4")


def measure(name: str, *keys: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        run = watch([*MEGARL, "train", "quickstart", *keys], Path(scratch, "run"))
    rewards = [row["critic/score/mean"] for row in run.steps]
    first, *_, last = (v for row in run.validations for key, v in row.items() if key.startswith("val-core/sums/reward"))
    print(
        f"{name:<5} reward {rewards[0]:.2f} to {fmean(rewards[-4:]):.2f}  held out {first:.2f} to {last:.2f}  "
        f"{run.seconds:.0f} s  {run.peak_bytes / 2**30:.2f} GiB",
        flush=True,
    )
    return run.peak_bytes


if __name__ == "__main__":
    full, lora = measure("full", *sys.argv[1:]), measure("LoRA", *LORA, *sys.argv[1:])
    print(f"LoRA's peak is {lora / full:.0%} of full training's")
