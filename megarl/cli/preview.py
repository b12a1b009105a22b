"""`megarl preview`, and formatting its report. The data code is imported late, so that `megarl --help` is quick."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from megarl.cli.arguments import Overrides, RecipeName
from megarl.cli.pictures import picture_lines
from megarl.cli.terminal import printable
from megarl.errors import InputError

_LONGEST_VALUE = 300  # characters shown of a ground truth or `extra_info`


def preview(
    recipe: RecipeName,
    overrides: Overrides = None,
    sft: Annotated[bool, typer.Option("--sft", help="Preview `megarl sft`, and not `megarl train`.")] = False,
    pairs: Annotated[bool, typer.Option("--pairs", help="Preview the pairs of `megarl dpo`.")] = False,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    answer: Annotated[str | None, typer.Option(help="Score this text as the model's answer to each of them.")] = None,
    read_all: Annotated[bool, typer.Option("--all", help="Read every row of large files, not only the first.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what the model would read, and what an answer would score. Loads no weights."""
    from megarl.trainer.commands import load

    if (sft or pairs) and answer is not None:
        raise InputError(
            f"--answer has no effect with --{'sft' if sft else 'pairs'}, since that training scores nothing"
        )
    sft = sft or pairs
    loaded = load(recipe, overrides or [], "sft" if sft else "plan")
    from megarl.trainer.preview import preview as make_preview

    report = make_preview(loaded, sft, rows, answer, read_all, pairs)
    print(json.dumps(report, indent=2, default=str) if as_json else "\n".join(_lines(report, sft)))


def _lines(report: Mapping[str, Any], sft: bool) -> Iterator[str]:
    for number, row in enumerate(report["rows"], 1):
        yield from map(printable, _conversation(number, row) if sft else _prompt(number, row))
        for image in row.get("images", ()):
            yield printable(f"  {image['mark']}: {image['tokens']} tokens, from {image['file']}")
            if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
                yield from (f"  {line}" for line in picture_lines(image["thumbnail"]))
        yield ""
    lengths = dict(report["lengths"])
    limit, dropped = lengths.pop("limit"), sum(report["dropped"].values())
    rest = "" if report["read_all"] else " (the first of each entry; --all reads the rest)"
    yield f"Read {report['rows_read']} rows of data.train{rest}, and dropped {dropped}"
    spread = ", ".join(f"{name} {value}" for name, value in lengths.items())
    yield f"Tokens in the {'conversations' if sft else 'prompts'} that are kept: {spread}; the limit is {limit}"
    yield from map(printable, report["notices"])


def _prompt(number: int, row: Mapping[str, Any]) -> Iterator[str]:
    yield f"Row {number}: {row['prompt_tokens']} tokens, data_source {row['data_source']}"
    yield _quoted(row["prompt"], "  | ")
    yield f"  ground truth: {row['ground_truth']!r:.{_LONGEST_VALUE}}"
    if row["extra_info"]:
        yield f"  extra_info: {row['extra_info']!r:.{_LONGEST_VALUE}}"
    if "failure" in row:
        yield _quoted(f"scoring failed: {row['failure']}", "  ")
    elif "reward" in row:
        parts = ", ".join(f"{name} {value:g}" for name, value in row["reward_parts"].items())
        read_as = "" if row["answer"] is None else f"; the answer was read as {row['answer']!r:.{_LONGEST_VALUE}}"
        yield f"  reward: {row['reward']:g}{f' ({parts})' if parts else ''}{read_as}"


def _conversation(number: int, row: Mapping[str, Any]) -> Iterator[str]:
    for index, spans in enumerate(row["sequences"], 1):
        title = f"Row {(number + 1) // 2}, {row['side']}" if "side" in row else f"Row {number}"
        yield title + (f", sequence {index}" if len(row["sequences"]) > 1 else "")
        yield from (_quoted(span["text"], "  trained | " if span["trained"] else "     read | ") for span in spans)


def _quoted(text: str, margin: str) -> str:
    """Put `margin` before every line of a text, so that nothing in the data can pass for a line of the report."""
    return "\n".join(margin + line for line in text.split("\n"))
