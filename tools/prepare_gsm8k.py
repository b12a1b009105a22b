#!/usr/bin/env python3
"""Write GSM8K (OpenAI, MIT licence) as train.parquet and test.parquet, in verl's columns."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.cli.terminal import printable
from megarl.data.files.readers import read_records
from megarl.errors import InputError
from megarl.rewards.numbers import as_number

SOURCE = "openai/gsm8k"
# The same instruction as verl's, so that scores are comparable.
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def download(split: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(SOURCE, f"main/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's errors
        raise InputError(
            f"cannot download {SOURCE} ({type(error).__name__}); give the original JSONL files with --train and --test"
        ) from None


def convert(file: Path, split: str) -> list[dict[str, Any]]:
    rows = [_row(origin, record, split, index) for index, (origin, record) in enumerate(read_records(file))]
    if not rows:
        raise InputError(f"{file} has no rows")
    return rows


def _row(origin: str, record: dict[str, Any], split: str, index: int) -> dict[str, Any]:
    question, answer = record.get("question"), record.get("answer")
    if not isinstance(question, str) or not isinstance(answer, str):
        raise InputError(f"{origin}: a row needs `question` and `answer` as text")
    _, marker, final = answer.rpartition("####")
    if not marker or as_number(final) is None:
        raise InputError(f"{origin}: `answer` must end in #### and a number")
    return {
        "data_source": SOURCE,
        "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": final.strip().replace(",", "")},
        "extra_info": {"split": split, "index": index, "answer": answer, "question": question},
    }


def _for_sft(row: dict[str, Any]) -> dict[str, Any]:
    """Return an SFT row whose response is the worked solution, without its `<<...>>` calculator annotations."""
    return {"prompt": row["prompt"], "response": re.sub(r"<<.*?>>", "", row["extra_info"]["answer"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="With neither file given, both come from the hub.")
    parser.add_argument("--train", type=Path, metavar="JSONL", help="the original training split")
    parser.add_argument("--test", type=Path, metavar="JSONL", help="the original test split")
    parser.add_argument("--output", type=Path, default=Path("data/gsm8k"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--sft", action="store_true", help="write SPLIT_sft.parquet instead: prompt and response")
    args = parser.parse_args()
    try:
        files = {split: file for split in ("train", "test") if (file := getattr(args, split))}
        files = files or {split: download(split) for split in ("train", "test")}
        splits = {split: convert(file, split) for split, file in files.items()}
        args.output.mkdir(parents=True, exist_ok=True)
        for split, rows in splits.items():
            file = args.output / (f"{split}_sft.parquet" if args.sft else f"{split}.parquet")
            pq.write_table(pa.Table.from_pylist(list(map(_for_sft, rows)) if args.sft else rows), file)
            print(f"Wrote {len(rows)} rows to {file}")
    except (InputError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
