"""Reading a data set's messages, in OpenAI's or ShareGPT's form, into `role` and `content` for a chat template."""

import json
import re
from typing import Any

from megarl.data.cells import as_text, parse_if_json, parse_json_cell
from megarl.data.images.reader import IMAGE_PARTS, NO_IMAGES
from megarl.data.images.records import not_supported
from megarl.errors import InputError
from megarl.trajectory import Messages

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    **{role: role for role in ("developer", "ipython", "environment")},  # some templates have these of their own
}
_MASKS = ("loss_mask", "step_loss_mask", "weight", "train", "training", "train_on_turn")
_OPENS_MESSAGES = re.compile(
    rf"""\s*\[\s*\{{\s*(["']content["']\s*:|[^{{}}]{{0,200}}["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["'])""",
    re.IGNORECASE,
)
_OPENS_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']\s*:""")
_LIST_END = re.compile(r"\}\s*\]")


def as_messages(prompt: str | Messages) -> Messages:
    """Return a prompt as a list of messages. Plain text becomes one user message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def read_prompt(value: Any, column: str) -> str | Messages:
    """Read a cell as a prompt: plain text, or a list of messages, which may be stored as JSON text.

    Messages are converted to OpenAI's form. Raises InputError, which names `column`.
    """
    if isinstance(value, str):
        value = _messages_in(value, column)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        value = as_text(value)
    if not isinstance(value, str | list):
        raise InputError(f"`{column}` must be text or a list of messages, and is a {type(value).__name__}")
    if not (value.strip() if isinstance(value, str) else value):
        raise InputError(f"`{column}` is empty")
    if isinstance(value, str):
        return value
    return [_message(given, f"message {number} of `{column}`") for number, given in enumerate(value, 1)]


def is_trained(message: dict[str, Any]) -> bool:
    """Return whether SFT trains on a message: it is the assistant's, and has no mask such as `weight` set to 0.

    Raises InputError for a mask that is neither 0 nor 1.
    """
    if message["role"] != "assistant":
        return False
    masks = {key: message[key] for key in _MASKS if message.get(key) is not None}
    for key, mask in masks.items():
        if mask not in (0, 1):
            raise InputError(f"a message's `{key}` must be 0 or 1, and is {mask!r:.100}")
    return all(masks.values())


def _messages_in(text: str, column: str) -> str | list[Any]:
    """Parse a text if all of it is a list of messages, and otherwise return it: a question may begin with JSON."""
    surely = _OPENS_MESSAGES.match(text)
    if not surely and not _OPENS_OBJECTS.match(text):
        return text
    if not text.rstrip().endswith("]") and (not surely or _LIST_END.search(text)):
        return text
    try:
        found = parse_json_cell(text, column)
    except InputError:
        if surely:
            raise
        return text
    is_message = (isinstance(item, dict) and _has_role(item) and _has_text(item) for item in found)
    return found if isinstance(found, list) and any(is_message) else text


def _has_role(message: dict[str, Any]) -> bool:
    return isinstance(message.get("role", message.get("from")), str)


def _has_text(message: dict[str, Any]) -> bool:
    return any(key in message for key in ("content", "value", "tool_calls"))


def _message(given: Any, where: str) -> dict[str, Any]:
    """Convert one message to OpenAI's form, with text as its content. `where` names it in errors."""
    if not isinstance(given, dict) or not _has_role(given):
        raise InputError(f"{where} must be an object with `role` and `content`")
    names = {} if "role" in given else {"from": "role", "value": "content"}  # ShareGPT's
    message: dict[str, Any] = {names.get(key) or key: value for key, value in given.items()}
    role = message["role"].strip().casefold()
    if role not in _ROLES:
        raise InputError(f"{where} has the role {message['role']!r:.100}; use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    if role == "function_call":  # LLaMA-Factory's turn with calls
        calls = parse_if_json(message.get("content"), "function_call", "{", "[")
        message |= {"content": "", "tool_calls": list(map(_as_call, calls if isinstance(calls, list) else [calls]))}
    elif message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older form
        message["tool_calls"] = [_as_call(parse_if_json(message.pop("function_call"), "function_call", "{"))]
    if message.get("tool_calls"):
        message["tool_calls"] = _calls(parse_if_json(message["tool_calls"], "tool_calls", "["), where)
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        message |= _from_parts(content, where)
    elif message["role"] == "tool" and isinstance(content, dict | list):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif not isinstance(content, str) and (content is not None or not message.get("tool_calls")):
        raise InputError(f"{where} needs text as its `content`")
    return message


def _from_parts(parts: list[dict[str, Any]], where: str) -> dict[str, str]:
    """Join content parts into a message's `content`, and its `reasoning_content` if any part is reasoning."""
    texts, thoughts = [], []
    for part in parts:
        kind = str(part["type"])
        if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        elif kind in IMAGE_PARTS:  # a run that takes images has replaced it with a mark by now
            raise InputError(NO_IMAGES)
        elif medium := re.search("video|audio", kind):
            raise InputError(not_supported(medium[0]))
        else:
            raise InputError(f"{where} has a part of type {kind!r:.100} with no text that megarl can read")
    return {"content": "".join(texts)} | ({"reasoning_content": "".join(thoughts)} if thoughts else {})


def _as_call(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Validate tool calls, and decode their arguments. OpenAI gives JSON text, which a template would encode again."""
    objects = isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
    if not objects or not all(isinstance(call.get("function", call), dict) for call in calls):
        raise InputError(f"{where} must have a list of objects as its `tool_calls`")
    return [
        call | {"function": _with_arguments(call["function"])} if "function" in call else _with_arguments(call)
        for call in calls
    ]


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    text = function.get("arguments")
    if not isinstance(text, str):
        return function
    arguments = parse_if_json(text.strip() or "{}", "arguments", "{")
    if not isinstance(arguments, dict):
        raise InputError(f"a tool call's `arguments` must be a JSON object, and are {text!r:.100}")
    return function | {"arguments": arguments}
