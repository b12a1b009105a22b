"""How long the report of a long run takes to write, and to open in Chromium. It needs playwright and `chromium`."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from megarl.report.page import write_comparison

from measuring import begin, report

_METRICS = Path(__file__).parents[1] / "tests/promised/metrics.txt"
_SAMPLED_STEPS, _SAMPLES, _WORDS = 50, 256, 600
_DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def write_run(folder: Path, steps: int, seed: int) -> None:
    """Write a run that has every metric in every step, as noise, and more samples than a report holds."""
    random, names = np.random.default_rng(seed), [name for name in _METRICS.read_text().split() if name != "step"]
    (folder / "samples").mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for step, values in enumerate(random.random((steps, len(names))).tolist(), 1):
            print(json.dumps({"step": step, **dict(zip(names, values, strict=True))}), file=file)
    text = " ".join(map(str, random.integers(10_000, size=_WORDS)))
    rows = ({"prompt": text[:500], "response": text, "reward": i % 2, "group": i // 8} for i in range(_SAMPLES))
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    for step in range(1, steps, steps // _SAMPLED_STEPS):
        for split in ("train", "val"):
            (folder / f"samples/{split}_{step}.jsonl").write_text(lines)


def seconds_to_open(file: Path) -> float:
    """Return the median time of three loads, each until the charts and samples are painted."""
    seconds = []
    with sync_playwright() as driver:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        for _ in range(3):
            page, started = browser.new_page(), time.perf_counter()
            page.goto(file.as_uri())
            page.evaluate(_DRAWN)
            seconds.append(time.perf_counter() - started)
            assert page.locator("figure").count() and page.locator(".sample").count()
            page.close()
        browser.close()
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = max(parser.parse_args().steps, _SAMPLED_STEPS)
    begin("playwright")
    with tempfile.TemporaryDirectory() as scratch:
        folders, file = [Path(scratch, name) for name in "abc"], Path(scratch, "report.html")
        for seed, folder in enumerate(folders):
            write_run(folder, steps, seed)
        for count in (1, 3):
            started = time.perf_counter()
            write_comparison(folders[:count], file)
            written = f"{file.stat().st_size / 2**20:.0f} MiB, written in {time.perf_counter() - started:.1f} s"
            report(f"{count} run(s) of {steps} steps", f"opens in {seconds_to_open(file):.2f} s; {written}")


if __name__ == "__main__":
    main()
