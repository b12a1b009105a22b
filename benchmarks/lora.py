"""The quick start with and without LoRA: rewards, time, and the peak memory of all of its processes together.

python benchmarks/lora.py [key=value ...]     the keys apply to both runs
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil

LORA = ("actor.lora.rank=16", "actor.optimizer.lr=2e-4")


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def measure(name: str, *keys: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "megarl", "train", "quickstart", f"run.dir={folder}", *keys]
        started, peak = time.perf_counter(), 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                peak = max(peak, resident_bytes(run))
                time.sleep(0.05)
        if run.returncode:
            sys.exit(f"the {name} run failed")
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    rewards = [row["critic/score/mean"] for row in rows[1:]]
    first, *_, last = (value for row in rows for key, value in row.items() if key.startswith("val-core/sums/reward"))
    print(
        f"{name:<5} reward {rewards[0]:.2f} to {fmean(rewards[-4:]):.2f}  held out {first:.2f} to {last:.2f}  "
        f"{time.perf_counter() - started:.0f} s  {peak / 2**30:.2f} GiB",
        flush=True,
    )
    return peak


if __name__ == "__main__":
    full, lora = measure("full", *sys.argv[1:]), measure("LoRA", *LORA, *sys.argv[1:])
    print(f"LoRA's peak is {lora / full:.0%} of full training's")
    sys.exit(lora > 0.6 * full)
