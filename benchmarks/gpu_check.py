"""Check megarl on one GPU within ten minutes: run the GPU tests, and train a 0.5B and a 4B model with random weights.

    make gpu-wheels                  # on any machine with a network; then copy this checkout, with wheels/
    python benchmarks/gpu_check.py   # on the GPU machine, which needs no network, Ray or engine

It installs nothing into the environment, and writes all that it finds to one file.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
_MODELS = ("0.5B", "4B")
_NEED_A_NETWORK = ("test_engines.py",)
_LIKE_THE_BENCHMARKS = ("test_planner.py",)  # skipped, as the benchmarks check the planner at real sizes
_NEED_AN_IDLE_GPU = ("test_memory.py", "test_room.py")  # they read the whole device's free memory
# The share of the time by which each part must have ended. A part that ends early leaves its time to the next.
_TESTS_END, _IDLE_TESTS_END, _FIRST_MODEL_ENDS = 0.4, 0.5, 0.65
_LATE = "It ran out of time; give more with --minutes"
_GRACE_S = 5  # for pytest to write its report, once it is interrupted
_MACHINE = """
import json, platform, torch
from importlib import metadata
versions = {one.name.lower().replace("_", "-"): one.version for one in reversed(list(metadata.distributions()))}
gpu = torch.cuda.get_device_properties(0)
names = ("torch", "transformers", "megatron-core", "transformer-engine", "apex")
facts = {"gpu": gpu.name, "gpu_bytes": gpu.total_memory, "cuda": torch.version.cuda}
facts["python"] = platform.python_version()
print(json.dumps(facts | {name: versions.get(name) for name in names}))
"""

Results = dict[str, Any]


class Runner:
    """Runs Python commands on the first GPU, with this checkout and the wheels on their path."""

    def __init__(self, scratch: Path, seconds: float) -> None:
        self.scratch, self._started, self._seconds = scratch, time.monotonic(), seconds
        path = [str(ROOT), str(scratch / "wheels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "NVIDIA_TF32_OVERRIDE": "0",
            "HF_HUB_OFFLINE": "1",
        }

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def run(self, commands: Mapping[str, Sequence[Any]], until: float) -> dict[str, str | None]:
        """Run the commands concurrently, and return each one's error text or None.

        Commands that are still running when the share `until` of the total time has passed are interrupted.
        """
        running, errors = {}, dict[str, str | None]()
        try:
            for name, arguments in commands.items():
                with self.log(name).open("w") as log:
                    options: Results = {"stdout": log, "stderr": log, "cwd": ROOT, "start_new_session": True}
                    running[name] = subprocess.Popen([sys.executable, *arguments], env=self._environment, **options)
            _wait(running, until * self._seconds - _GRACE_S - self.elapsed())
            late = {name: process for name, process in running.items() if process.poll() is None}
            for process in late.values():
                process.send_signal(signal.SIGINT)
            _wait(late, _GRACE_S)
        finally:
            for process in running.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        for name, process in running.items():
            status, text = process.wait(), self.log(name).read_text(errors="replace")[-4000:]
            failure = (text.strip() or f"it ended with status {status}") if status else None
            errors[name] = f"{text}\n{_LATE}" if name in late else failure
        return errors

    def log(self, name: str) -> Path:
        return self.scratch / f"{name}.log"


def _wait(processes: Mapping[str, subprocess.Popen[Any]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def examine_machine(runner: Runner, results: Results, folder: Path) -> bool:
    """Install the wheels into the scratch folder, and record the GPU and versions. Returns False if that fails."""
    steps: dict[str, list[Any]] = {"machine": ["-c", _MACHINE]}
    if wheels := sorted(folder.absolute().glob("*.whl")):
        install = ["-m", "pip", "install", "--no-index", "--no-deps", "--target", runner.scratch / "wheels", *wheels]
        steps = {"wheels": install, **steps}
    steps["imports (are the files of `make gpu-wheels` here?)"] = ["-c", "import pydantic, pytest_asyncio, megatron"]
    for name, command in steps.items():
        if error := runner.run({name: command}, _TESTS_END)[name]:
            results["errors"][name] = error
            return False
    results["machine"] = json.loads(runner.log("machine").read_text().splitlines()[-1])
    return True


def run_tests(runner: Runner, results: Results, files: Sequence[Path], until: float) -> None:
    options = ["-m", "gpu and not sglang and not vllm", "-p", "no:cacheprovider", "-o", "junit_family=xunit1"]
    reports = {file: runner.scratch / f"{file.stem}.xml" for file in files}
    commands = {file.name: ["-m", "pytest", file, *options, f"--junitxml={reports[file]}"] for file in files}
    errors = runner.run(commands, until)
    for file, report in reports.items():
        failed = False
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            if (name := case.get("name")) is None:  # it was interrupted
                continue
            problems = [(part.text or "")[-4000:] for part in case if part.tag in ("failure", "error")]
            outcome = "failed" if problems else "skipped" if case.find("skipped") is not None else "passed"
            results["tests"][outcome] += 1
            if problems:
                results["errors"][f"{file.name}::{name}"], failed = "\n".join(problems), True
            if figures := {one.get("name"): one.get("value") for one in case.iter("property")}:
                results["test_figures"][name] = figures
        if (error := errors[file.name]) and (not failed or error.endswith(_LATE)):
            results["errors"][file.name] = error


def run_benchmark(runner: Runner, results: Results, model: str, arguments: Sequence[str], until: float) -> None:
    output, name = runner.scratch / "figures.json", f"benchmark of {Path(model).name}"
    command = [ROOT / "benchmarks/gpu_step.py", model, *arguments, "--output", output]
    if error := runner.run({name: command}, until)[name]:
        results["errors"][name] = error
    else:
        results["benchmarks"][model] = json.loads(output.read_text())
        print(runner.log(name).read_text(errors="replace"), flush=True)


def check(runner: Runner, results: Results, models: Sequence[str], arguments: Sequence[str]) -> None:
    left_out = _NEED_A_NETWORK + _LIKE_THE_BENCHMARKS
    files = [file for file in sorted(ROOT.glob("tests/gpu/test_*.py")) if file.name not in left_out]
    run_tests(runner, results, [file for file in files if file.name not in _NEED_AN_IDLE_GPU], _TESTS_END)
    for file in (file for file in files if file.name in _NEED_AN_IDLE_GPU):
        run_tests(runner, results, [file], _IDLE_TESTS_END)
    print("tests:", ", ".join(f"{count} {outcome}" for outcome, count in results["tests"].items()), flush=True)
    for model, until in zip(models, (_FIRST_MODEL_ENDS, 1.0), strict=True):
        run_benchmark(runner, results, model, arguments, until)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--wheels", type=Path, help="the folder that `make gpu-wheels` filled, if it is not wheels/")
    parser.add_argument("--minutes", type=float, default=9.5, help="what has not ended by then is listed as an error")
    parser.add_argument("--models", nargs=2, default=_MODELS, metavar="MODEL", help="as gpu_step.py names them")
    parser.add_argument("arguments", nargs="*", help="for gpu_step.py, after --")
    args = parser.parse_args()
    if args.wheels and not args.wheels.is_dir():
        parser.error(f"--wheels: {args.wheels} is not a folder")
    for model in args.models:
        if model not in _MODELS and not Path(model).is_file():
            parser.error(f"--models: {model} is neither a config.json nor one of {', '.join(_MODELS)}")
    try:
        args.output.write_text("")
    except OSError as error:
        parser.error(f"cannot write --output: {error}")
    results: Results = {"errors": {}, "machine": {}, "tests": dict.fromkeys(("passed", "failed", "skipped"), 0)}
    results |= {"benchmarks": {}, "test_figures": {}}
    models = [str(Path(model).absolute()) if Path(model).is_file() else model for model in args.models]
    with tempfile.TemporaryDirectory(prefix="megarl-check-") as scratch:
        runner = Runner(Path(scratch), 60 * args.minutes)
        try:
            if examine_machine(runner, results, args.wheels or ROOT / "wheels"):
                check(runner, results, models, args.arguments)
        except BaseException as error:
            results["errors"]["the check was cut short"] = repr(error)
            raise
        finally:
            args.output.write_text(json.dumps(results | {"seconds": round(runner.elapsed())}, indent=2) + "\n")
    for name, text in results["errors"].items():
        print(f"FAILED {name}:", *text.strip().splitlines()[-1:])
    print(f"{len(results['errors'])} error(s) in {runner.elapsed():.0f} s; the results are in {args.output}")
    sys.exit(1 if results["errors"] else 0)


if __name__ == "__main__":
    main()
