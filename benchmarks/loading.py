"""Measure the time and memory to load a data file, the first time and from the cache. Each load has a new process.

The rows are generated word problems of about 220 characters, and the tokenizer is SmolLM2's.

    python benchmarks/loading.py [FORMAT [LIMIT [ROWS ...]]] [--against FOLDER] [--reader-only]

By default: jsonl, a `data.max_prompt_tokens` of 1024, and 250,000 and 1,000,000 rows.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

STORY = (
    "A farmer has {} crates with {} apples in each. She sells {} apples at the market on Monday, and gives {} more "
    "to her neighbours on Tuesday. How many apples does she have left for the rest of the week? Think first."
)


def write(file: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    numbers = [random.choices(range(2, 999), k=4) for _ in range(rows)]
    table = pa.table(
        {"question": [STORY.format(*row) for row in numbers], "answer": [a * b - c - d for a, b, c, d in numbers]}
    )
    if file.suffix in (".jsonl", ".json"):
        lines = map(json.dumps, table.to_pylist())
        file.write_text("\n".join(lines) if file.suffix == ".jsonl" else "[" + ",\n".join(lines) + "]")
    else:
        (pyarrow.parquet.write_table if file.suffix == ".parquet" else pyarrow.csv.write_csv)(table, file)


def load(file: Path, limit: int) -> tuple[float, float]:
    from megarl.config.loading import load_recipe
    from megarl.data.tokenizer import Tokenizer
    from megarl.trainer.preflight.prompts import PromptMaker, checked_files
    from megarl.weights.files.hub import download

    recipe = load_recipe("quickstart", [f"data.train={file}", f"data.max_prompt_tokens={limit}"])
    tokenizer = Tokenizer(download(recipe.model.path, "no tokenizer", allow_patterns=["*.json", "*.txt"]), {})
    started = time.perf_counter()
    PromptMaker(recipe, tokenizer, (), print, limit).of_files("data.train", checked_files(recipe, "train", 2000))
    return time.perf_counter() - started, peak_gb()


def read(file: Path, limit: int) -> tuple[float, float]:
    """Return the CPU seconds and peak GB to read the file's records. CPU time hardly depends on the machine's load."""
    from megarl.data.files.readers import read_records

    started = time.process_time()
    for _ in read_records(file):
        pass
    return time.process_time() - started, peak_gb()


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_in(
    checkout: Path, cache: Path, measure: Callable[[Path, int], tuple[float, float]], file: Path, limit: int
) -> tuple[float, float]:
    """Run `measure` with the megarl of `checkout`. The process must not have imported megarl yet."""
    sys.path.insert(0, str(checkout))
    os.environ["XDG_CACHE_HOME"] = str(cache)
    import megarl

    if not Path(megarl.__file__).is_relative_to(checkout):
        raise ValueError(f"{checkout} is not a checkout of megarl")
    return measure(file, limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", nargs="?", default="jsonl", choices=["jsonl", "json", "csv", "parquet"])
    parser.add_argument("limit", nargs="?", type=int, default=1024)
    parser.add_argument("rows", nargs="*", type=int, default=[250_000, 1_000_000])
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="another checkout, to load the same files")
    parser.add_argument("--reader-only", action="store_true", help="measure only the CPU time to read the records")
    args = parser.parse_args()
    checkouts = {"this checkout": Path(__file__).resolve().parents[1]}
    if args.against:
        checkouts[str(args.against)] = args.against.resolve()
    attempts = {"reading": read} if args.reader_only else {"at first": load, "cached": load}

    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    os.environ.update(TOKENIZERS_PARALLELISM="true", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        for rows in args.rows:
            file = Path(folder, f"{rows}.{args.format}")
            fresh.submit(write, file, rows).result()
            for attempt, measure in attempts.items():
                for number, (name, checkout) in enumerate(checkouts.items()):
                    cache = Path(folder, f"cache-{number}")
                    seconds, peak = fresh.submit(measure_in, checkout, cache, measure, file, args.limit).result()
                    print(f"{rows:>9,} rows {attempt:<9} {seconds:6.2f} s  {peak:.2f} GB  {name}", flush=True)


if __name__ == "__main__":
    main()
