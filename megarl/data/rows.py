"""What a data record means: verl's columns, or plain `prompt` and `answer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megarl.data.readers import read_files
from megarl.errors import InputError

DEFAULT_SOURCE = "default"


@dataclass(frozen=True)
class Row:
    origin: str  # the file and position
    prompt: str | list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    loop: str | None = None  # its `agent_name`


def read_rows(files: Sequence[str]) -> list[Row]:
    return [to_row(origin, record) for origin, record in read_files(files)]


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def to_row(origin: str, record: dict[str, Any]) -> Row:
    if record.get("prompt") is None:
        raise InputError(f"{origin}: there is no `prompt` column; the row has {', '.join(record) or 'nothing'}")
    if record.get("images") or record.get("videos"):
        raise InputError(f"{origin}: the row has images or videos, and vision models are not offered yet")
    check_prompt(origin, record["prompt"])
    reward_model, extra_info = record.get("reward_model") or {}, record.get("extra_info") or {}
    for column, value in (("reward_model", reward_model), ("extra_info", extra_info)):
        if not isinstance(value, dict):
            raise InputError(f"{origin}: `{column}` must be an object, and is a {type(value).__name__}")
    ground_truth = reward_model.get("ground_truth", record.get("answer"))
    source = str(record.get("data_source") or "").strip() or DEFAULT_SOURCE
    loop = str(record.get("agent_name") or "").strip() or None
    return Row(origin, record["prompt"], source, ground_truth, extra_info, loop)


def check_prompt(origin: str, prompt: Any, column: str = "prompt") -> None:
    if not isinstance(prompt, str | list):
        raise InputError(f"{origin}: `{column}` must be text or a list of messages, and is a {type(prompt).__name__}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise InputError(f"{origin}: `{column}` is empty")
    for number, message in enumerate(prompt if isinstance(prompt, list) else [], 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"{origin}: message {number} of `{column}` must be an object with `role` and `content`")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise InputError(f"{origin}: message {number} of `{column}` needs text as its `content`")
