"""Time and memory to load a data file, at first and from the cache, each in a process of its own.

The rows are generated word problems of about 220 characters, and the tokenizer is SmolLM2's.

    python benchmarks/loading.py [FORMAT [LIMIT [ROWS ...]]]

By default: jsonl, a `data.max_prompt_tokens` of 1024, and 250,000 and 1,000,000 rows.
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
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
        {"question": [STORY.format(*own) for own in numbers], "answer": [a * b - c - d for a, b, c, d in numbers]}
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
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main(kind: str = "jsonl", limit: str = "1024", *sizes: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault(
            "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
        )
        os.environ.update(XDG_CACHE_HOME=folder, TOKENIZERS_PARALLELISM="true", HF_HUB_DISABLE_PROGRESS_BARS="1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            for rows in map(int, sizes or (250_000, 1_000_000)):
                fresh.submit(write, file := Path(folder, f"{rows}.{kind}"), rows).result()
                for attempt in ("at first", "cached"):
                    seconds, peak_gb = fresh.submit(load, file, int(limit)).result()
                    print(f"{rows:>9,} rows {attempt:<9} {seconds:6.1f} s  {peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
