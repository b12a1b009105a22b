"""Measure the update on agent episodes whose segments share their history, and the driver's time to build the trees.

python benchmarks/prefix_trees.py --against FOLDER    the update, here and in another checkout of megarl
python benchmarks/prefix_trees.py                     the driver's time

An episode has a system prompt of 1,000 tokens, a short question, and 8 sampled turns of 100 tokens. Each turn is a new
segment, which repeats the history before it. The tokens are random. Both checkouts replay one file of such episodes.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from megarl.config.loading import load_recipe
from megarl.data.batching import split_batch
from megarl.data.prefixes import count_rows
from megarl.learners.flops import update_work
from megarl.planner.models import recipe_models
from megarl.sample import Sample
from megarl.trainer.logs.rollouts import save_rollouts
from megarl.trajectory import Prompt, Trajectory

from measuring import begin, report, watch

_SYSTEM, _QUESTION, _TURNS, _TURN, _GROUP, _VOCAB = 1000, 16, 8, 100, 4, 49152
# SmolLM2's <|im_start|>. After a random first token, fp32 rounding alone moves the gradient by up to 2e-3.
_FIRST_TOKEN = 1
# Both checkouts sum the gradient's norm in fp64, since an earlier one's fp32 sum loses small elements on a CPU.
_MEGARL_WITH_EXACT_NORMS = (
    sys.executable,
    "-c",
    "import functools, runpy, torch; "
    "torch.norm = functools.partial(torch.norm, dtype=torch.float64); "
    "runpy.run_module('megarl', run_name='__main__')",
)


def episodes(groups: int) -> list[Trajectory]:
    random, batch = np.random.default_rng(0), []
    system = random.integers(_VOCAB, size=_SYSTEM, dtype=np.int32)
    system[0] = _FIRST_TOKEN
    for group in range(groups):
        prompt = Prompt(np.append(system, random.integers(_VOCAB, size=_QUESTION, dtype=np.int32)))
        for sample in range(_GROUP):
            whole = np.append(prompt.tokens, random.integers(_VOCAB, size=_TURNS * _TURN, dtype=np.int32))
            ends = len(prompt.tokens) + _TURN * np.arange(1, _TURNS + 1)
            response = np.concatenate([whole[:end] for end in ends])[len(prompt.tokens) :]
            sampled = np.concatenate([np.arange(end) >= end - _TURN for end in ends])[len(prompt.tokens) :]
            restarts = tuple((ends.cumsum()[:-1] - len(prompt.tokens)).tolist())
            engine = np.full(_TURNS * _TURN, -10, np.float32), np.zeros(_TURNS * _TURN, np.int32)
            fields = prompt, group, sample, response, sampled, *engine
            batch.append(Trajectory(*fields, "stop", restarts=restarts, reward=random.random()))
    return batch


def compare_updates(scratch: Path, other: Path, groups: int) -> None:
    save_rollouts(scratch / "rollouts", 1, episodes(groups))
    keys = [f"run.replay={scratch}/rollouts", "run={steps: 1, save_every: 0}", "rollout.max_response_tokens=1800"]
    runs = []
    for name, checkout in (("ours", Path(__file__).absolute().parents[1]), ("theirs", other.absolute())):
        os.environ["PYTHONPATH"] = str(checkout)
        os.chdir(checkout)
        runs.append(watch([*_MEGARL_WITH_EXACT_NORMS, "train", "quickstart", *keys], scratch / name).steps[0])
    ours, theirs = (run["timing_s/update_actor"] for run in runs)
    report(
        f"The update on {groups} groups of {_GROUP} episodes",
        f"{ours:.1f} s, theirs {theirs:.1f} s: {theirs / ours:.2f} x",
    )
    report("  computed tokens", json.dumps(runs[0]["perf/computed_tokens"]))
    if not math.isclose(*(run["actor/grad_norm"] for run in runs), rel_tol=1e-4):
        sys.exit(f"the gradients' norms differ: {[run['actor/grad_norm'] for run in runs]}")


def time_the_driver() -> None:
    """Deal trajectories of 4,096 tokens to 64 ranks: 8 system prompts, groups of 16, and answers that begin alike."""
    random = np.random.default_rng(0)
    systems = random.integers(100_000, size=(8, 1000), dtype=np.int32)
    work = update_work(recipe_models(load_recipe("deepseek_v3_671b"))["actor"])
    for size in (4096, 8192, 16384, 32768):
        samples = []
        for group in range(size // 16):
            prompt = np.append(
                systems[group % 8], random.integers(100_000, size=random.integers(50, 500), dtype=np.int32)
            )
            answers = random.integers(100_000, size=(16, 4096 - len(prompt)), dtype=np.int32)
            answers[:, :6] %= 2
            samples += [Sample(prompt, answer) for answer in answers]
        started = time.perf_counter()
        shares = split_batch(samples, 64, 16384, 1, work=work)
        seconds, rows = time.perf_counter() - started, [sum(map(count_rows, share)) for share in shares]
        spread, share = max(rows) / np.mean(rows), sum(rows) / (size * 4095)
        report(
            f"Trees for {size} trajectories",
            f"{seconds:.2f} s; {share:.0%} of the tokens; heaviest rank {spread:.3f} x the mean",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--groups", type=int, default=2)
    arguments = parser.parse_args()
    begin()
    if arguments.against is None:
        time_the_driver()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare_updates(Path(scratch), arguments.against, arguments.groups)
