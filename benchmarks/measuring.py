"""Helpers that the benchmarks share: workloads, timing and memory measurement, and running a command."""

import contextlib
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from unittest.mock import patch

import psutil

from megarl.cluster.devices import give_back_free_memory, tune_this_process, usable_cores
from megarl.config.loading import load_recipe
from megarl.report.files import metric_lines

if TYPE_CHECKING:
    from megarl.trainer.preflight.job import Job

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARDS = Path(__file__).absolute().with_name("rewards.py")
MEGARL = (sys.executable, "-m", "megarl")
# For `replaced`: no sample shares a token with another.
UNSHARED = {"data.prefixes._shared_tokens": lambda *_: 0}

Row = dict[str, Any]


def begin(*packages: str) -> None:
    """Set this process up as a run's driver, and print the hardware and the packages' versions."""
    tune_this_process()
    import torch

    names = [line.split(": ")[1] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    hardware = [f"{usable_cores()} cores of {names[0] if names else platform.machine()}"]
    hardware += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    versions = [f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "megatron-core", *packages)]
    print(f"# {', '.join(hardware)}; Python {platform.python_version()}, {', '.join(versions)}", flush=True)


def report(name: str, figure: str) -> None:
    """Print one line of a benchmark's results."""
    print(f"{name:<44} {figure}", flush=True)


@contextlib.contextmanager
def replaced(names: Mapping[str, Any]) -> Iterator[None]:
    """Inside the block, put other objects in the place of these names of megarl's, to turn an optimisation off."""
    with contextlib.ExitStack() as stack:
        for name, replacement in names.items():
            stack.enter_context(patch(f"megarl.{name}", replacement))
        yield


def clock() -> float:
    """Return the time in seconds, after waiting for the GPU, if there is one, to finish its queued work."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class PeakMemory:
    """Measures how far peak memory rises during a `with` block, and stores the bytes in `rise`.

    On a CPU it measures the resident memory of this process and of `pids`. On a GPU it measures this process's tensors.
    """

    def __init__(self, pids: Sequence[int] = ()) -> None:
        self._pids, self.rise = [os.getpid(), *pids], 0

    def __enter__(self) -> Self:
        import torch

        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        give_back_free_memory("cpu")  # otherwise the block could reuse freed memory, and show no rise
        for pid in self._pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the kernel's record of the peak
        self._before = self._peak()
        return self

    def __exit__(self, *_: object) -> None:
        self.rise = self._peak() - self._before

    def _peak(self) -> int:
        import torch

        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated()
        return sum(memory_of(pid, "VmHWM") for pid in self._pids)


class Quiet:
    """A `Progress` that prints nothing, and records the time at which each step ended."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def notice(self, message: str) -> None:
        pass

    def phase(self, name: str) -> None:
        pass

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        self.ends.append(time.monotonic())


def gsm8k_job(scratch: Path, shape: tuple[int, int, int], steps: int, keys: Sequence[str]) -> "Job":
    """Prepare a job on `gsm8k_recipe`, to be run in this process. `shape` is (prompts, samples, tokens)."""
    from megarl.trainer.preflight.prepare import prepare

    return prepare(load_recipe(gsm8k_recipe(scratch, *shape, steps), [f"run.dir={scratch}/run", *keys]), print)


def matrix_rates(device: str, dtype: str) -> list[float]:
    """Multiply large square matrices for a few seconds, and return each product's FLOP/s by the fastest route."""
    import torch

    from megarl.learners.flops import product_rates
    from megarl.operators.cpu_routes import MANY_ROWS

    if (device, dtype) != ("cpu", "float32"):
        size, repeats = (8192, 200) if device == "cuda" else (2048, 25)
        return product_rates(torch.device(device), getattr(torch, dtype), size, repeats)
    matrix, rates = torch.rand(2048, 2048), {name: list[float]() for name in MANY_ROWS}
    for _ in range(15):
        for name, route in MANY_ROWS.items():
            started = time.perf_counter()
            route(matrix, matrix.T)
            rates[name].append(2 * len(matrix) ** 3 / (time.perf_counter() - started))
    return max(rates.values(), key=statistics.median)


def gsm8k_recipe(scratch: Path, prompts: int, samples: int, tokens: int, steps: int) -> str:
    """Write a recipe for GSM8K's first rows, and return its path. Answers have a fixed length, and rewards all vary."""
    import pyarrow.parquet

    file = Path(os.environ.get("MEGARL_GSM8K_DIR", "data/gsm8k"), "train.parquet")
    if not file.is_file():
        sys.exit(f"{file} is missing; run tools/prepare_gsm8k.py, or set MEGARL_GSM8K_DIR")
    rows = pyarrow.parquet.read_table(file).slice(0, prompts * steps).to_pylist()
    recipe = {
        "model": {"path": SMOLLM},
        "data": {"train": write_prompts(scratch / "gsm8k.jsonl", rows), "shuffle": False},
        "rollout": {"samples_per_prompt": samples, "max_response_tokens": tokens, "ignore_eos": True},
        "reward": {"function": f"{REWARDS}:varied"},
        "run": {"steps": steps, "prompts_per_step": prompts, "save_every": 0},
    }
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    return str(scratch / "recipe.yaml")


def write_prompts(file: Path, rows: Sequence[Row]) -> str:
    """Write rows in verl's format as JSONL with `prompt` and `answer`, which TRL can read too, and return the path."""
    plain = [{"prompt": row["prompt"], "answer": row["reward_model"]["ground_truth"]} for row in rows]
    file.write_text("".join(json.dumps(row) + "\n" for row in plain))
    return str(file)


def save_tiny_model(folder: Path) -> Path:
    """Save a two-layer Llama with random weights and SmolLM2's tokenizer, and return its folder."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    save_random_model(folder, "llama", tie_word_embeddings=True, **sizes)
    return folder


def save_random_model(folder: Path, model_type: str, **settings: Any) -> int:
    """Save a model with random weights and SmolLM2's tokenizer, and return the size of its vocabulary."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


@dataclass
class Run:
    """What `watch` recorded about one run: its metrics, time and memory."""

    steps: list[Row] = field(default_factory=list)  # from step 1 on
    validations: list[Row] = field(default_factory=list)
    seconds: float = 0.0  # from the command to its last step
    peak_bytes: int = 0  # the sum of each process's peak resident memory
    resident: dict[int, int] = field(default_factory=dict)  # by step: the resident bytes of all processes at its end


def watch(command: Sequence[str], folder: Path, until: Callable[[Row], bool] = lambda _: False) -> Run:
    """Run a command with `run.dir=folder` and record it, until it ends or `until` is true of a step's metrics."""
    run, peaks, started = Run(), dict[int, int](), time.perf_counter()
    log = folder.with_suffix(".log")
    with log.open("w") as output, psutil.Popen([*command, f"run.dir={folder}"], stdout=output, stderr=output) as root:
        while True:
            ended = root.poll() is not None
            pids = []
            with contextlib.suppress(psutil.Error):
                pids = [process.pid for process in (root, *root.children(recursive=True))]
            peaks |= {pid: max(peaks.get(pid, 0), memory_of(pid, "VmHWM")) for pid in pids}
            rows = [row for row, _ in metric_lines(folder) if row] if (folder / "metrics.jsonl").exists() else []
            if len(steps := [row for row in rows if row["step"]]) > len(run.steps):
                run.steps, run.seconds = steps, time.perf_counter() - started
                run.validations = [row for row in rows if "timing_s/testing" in row]
                run.resident[len(steps)] = sum(memory_of(pid, "VmRSS") for pid in pids)
            if enough := any(map(until, run.steps)):
                root.kill()
            if ended or enough:
                break
            time.sleep(0.25)
    if root.returncode and not enough:
        sys.exit(f"{log.read_text()[-3000:]}\n{' '.join(command)} failed")
    run.peak_bytes = sum(peaks.values())
    return run


def memory_of(pid: int, kind: str) -> int:
    """Return a process's resident bytes, now (`VmRSS`) or at their peak (`VmHWM`). It is 0 if the process has ended."""
    with contextlib.suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith(kind)).split()[1])
    return 0
