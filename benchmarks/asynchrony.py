"""Compare synchronous and asynchronous training, when a tenth of the episodes take ten times as long as the rest.

python benchmarks/asynchrony.py [key=value ...]

A small random model generates on SGLang, in split placement. An episode's time is a wait in its scorer, as for a test
suite or a remote judge, so that the figure shows the scheduling and not how many cores there are.
"""

import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from measuring import MEGARL, save_tiny_model, watch

_EPISODE_S = 0.4
_WARM_UP, _STEPS = 6, 30


def slow_reward(solution_str: str, **_: Any) -> float:
    draw = zlib.crc32(solution_str.encode())
    time.sleep(_EPISODE_S * (10 if draw % 10 == 0 else 1))
    return draw % 7 / 7


def seconds_per_step(scratch: Path, staleness: int) -> float:
    overrides = {
        "model.path": scratch / "model",
        "data.val": "null",
        "rollout": "{engine: sglang, samples_per_prompt: 4, max_response_tokens: 8}",
        "reward.function": f"{Path(__file__).absolute()}:slow_reward",
        "reward.workers": 48,
        "cluster": "{placement: split, devices_per_node: 2}",
        "run": f"{{steps: {_WARM_UP + _STEPS + 2}, prompts_per_step: 4, save_every: 0, max_staleness: {staleness}}}",
    }
    arguments = [f"{key}={value}" for key, value in overrides.items()] + sys.argv[1:]
    rows = watch([*MEGARL, "train", "quickstart", *arguments], scratch / f"run-{staleness}").steps
    # The last steps of an asynchronous run start no generation, so counting them would make it look faster.
    return float(sum(row["timing_s/step"] for row in rows[_WARM_UP : _WARM_UP + _STEPS])) / _STEPS


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny_model(Path(scratch) / "model")
        times = [seconds_per_step(Path(scratch), staleness) for staleness in range(3)]
    for staleness, seconds in enumerate(times):
        print(f"run.max_staleness={staleness}  {seconds:.2f} s per step, {seconds / times[0]:.2f} x synchronous")


if __name__ == "__main__":
    main()
