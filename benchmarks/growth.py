"""Measure how time and memory grow with ten times the batch, and how memory grows over a long run.

python benchmarks/growth.py [key=value ...]
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import MEGARL, REWARDS, Run, begin, gsm8k_recipe, report, save_tiny_model, watch

_STEPS = 200


def compare_batches(scratch: Path, keys: list[str]) -> None:
    """Compare a step of 40 prompts with one of 4. A batch's memory is the peak above a run with a minimal batch."""

    def step(*shape: int) -> Run:
        recipe = gsm8k_recipe(scratch, *shape, steps=2)  # type: ignore[misc]
        return watch([*MEGARL, "train", recipe, *keys], scratch / f"run-{shape[0]}", until=lambda _: True)

    least, small, large = step(1, 2, 2), step(4, 8, 32), step(40, 8, 32)
    tokens, seconds = (
        large.steps[0][name] / small.steps[0][name] for name in ("perf/total_num_tokens", "timing_s/step")
    )
    memory = (large.peak_bytes - least.peak_bytes) / max(small.peak_bytes - least.peak_bytes, 1)
    peaks = ", ".join(f"{run.peak_bytes / 2**30:.2f}" for run in (least, small, large))
    report("GSM8K, 40 prompts against 4", f"{tokens:.1f} x the tokens")
    report("  a step's time", f"{seconds:.1f} x")
    report("  the batch's host memory", f"{memory:.1f} x (peaks of {peaks} GiB)")


def watch_long_run(scratch: Path, keys: list[str]) -> None:
    import torch

    settings = [
        f"model.path={save_tiny_model(scratch / 'model')}",
        f"reward.function={REWARDS}:varied",
        f"cluster.devices_per_node={min(torch.cuda.device_count() or 2, 2)}",
        # One extra step, since the last step's processes end before they are measured.
        f"run={{steps: {_STEPS + 1}, prompts_per_step: 2, save_every: 25}}",
        "rollout={samples_per_prompt: 4, max_response_tokens: 8}",
        "data.val=null",
    ]
    resident = watch([*MEGARL, "train", "quickstart", *settings, *keys], scratch / "long").resident
    early, late = (fmean(size for step, size in resident.items() if last - 50 < step <= last) for last in (100, _STEPS))
    figure = f"{early / 2**20:.0f} MiB in steps 51-100, {late / 2**20:.0f} in the last 50"
    report(f"A tiny model for {_STEPS} steps", figure)


if __name__ == "__main__":
    begin()
    with tempfile.TemporaryDirectory() as folder:
        compare_batches(Path(folder), sys.argv[1:])
        watch_long_run(Path(folder), sys.argv[1:])
