"""Finding tool calls in a turn. A parser gets its text, with special tokens but without the one that ended it."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megarl.agents.reasoning import split_reasoning
from megarl.agents.records import TOOL_NAME, Call, Message
from megarl.config.plugins import load_function
from megarl.data.tokenizer import Tools
from megarl.data.tool_text import takes_tools
from megarl.errors import InputError

Parser = Callable[[str, Tools], Message]
_HERMES_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_MAX_DEPTH = 32
# What a template holds, and the parser that this implies. The first that matches counts.
_SIGNS = {"<|channel|>": "gpt-oss", "<function=": "qwen3_coder", "<tool_call>": "hermes", "ipython": "llama3"}


def hermes(text: str, _tools: Tools) -> Message:
    """Hermes, Qwen2.5 and Qwen3: JSON between `<tool_call>` tags."""
    return Message(_HERMES_CALL.sub("", text), tuple(map(_named_call, _HERMES_CALL.findall(text))))


def llama3(text: str, _tools: Tools) -> Message:
    """The whole turn is one call in JSON, perhaps after `<|python_tag|>`."""
    before, tag, call = text.rpartition("<|python_tag|>")
    return Message(before, (_named_call(call),)) if tag or re.match(r'\s*\{\s*"(name|type)"', call) else Message(text)


def gpt_oss(text: str, _tools: Tools) -> Message:
    """Harmony: a series of messages, each on a channel. One with a recipient is a call, and ends the turn.

    openai-harmony cannot serve here, since it downloads its vocabulary and raises on a malformed turn.
    """
    content, reasoning, calls = list[str](), list[str](), []
    for message in text.split("<|start|>"):
        header, marker, body = message.removesuffix("<|end|>").partition("<|message|>")
        recipient = re.search(r"(?<!\S)to=(?:functions\.)?([^\s<]*)", header) if marker else None
        calls = [_call(recipient[1], body)] if recipient else []
        if not recipient:
            (reasoning if "<|channel|>analysis" in header else content).append(body if marker else header)
    return Message("\n".join(content), tuple(calls), "\n".join(reasoning))


def find_parser(name: str, template: str) -> Parser:
    """Its calls are safe to pass on, and none comes from inside reasoning."""
    if name == "auto":
        name = (
            next((own for sign, own in _SIGNS.items() if sign in template), "") if takes_tools(template) else "hermes"
        )
        if not name:
            raise InputError("cannot tell the format of tool calls from the model's chat template; set agent.parser")
    parser: Parser | None = {"hermes": hermes, "llama3": llama3, "gpt-oss": gpt_oss}.get(name)
    if parser is None:
        parser = load_function("agent.parser", name) if ":" in name else _from_sglang(name)
    return partial(_outside_reasoning, parser)


def _outside_reasoning(parser: Parser, text: str, tools: Tools) -> Message:
    said, thought = split_reasoning(text)
    message = parser(said, tools)
    return Message(
        message.content.strip(), tuple(map(_checked, message.calls)), f"{thought}\n{message.reasoning}".strip()
    )


def _from_sglang(name: str) -> Parser:
    from megarl.rollout.sglang.tool_calls import sglang_parser

    extract = sglang_parser(name)

    def parse(text: str, tools: Tools) -> Message:
        content, calls = extract(text, tools)
        return Message(content, tuple(_call(*call) for call in calls))

    return parse


def _named_call(text: str) -> Call:
    try:
        call = json.loads(text, strict=False)  # models write code with bare newlines
    except (ValueError, RecursionError) as error:
        return Call("", {}, f"the call is not valid JSON: {error!s:.200}")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call("", {}, 'the call must be a JSON object with a "name"')
    return _call(call["name"], call.get("arguments", call.get("parameters")))


def _call(name: str, arguments: Any) -> Call:
    try:
        arguments = json.loads(arguments.strip() or "{}", strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return Call(name, {}, f"the arguments are not valid JSON: {error!s:.200}")
    return Call(name, {} if arguments is None else arguments)


def _checked(call: Call) -> Call:
    if not TOOL_NAME.fullmatch(call.name):  # a template writes the name back
        return Call("invalid", {}, call.error or "that is not the name of a tool")
    if not isinstance(call.arguments, dict) or _nests_deeper(call.arguments, _MAX_DEPTH):
        return replace(call, arguments={}, error=f"the arguments must be a JSON object, at most {_MAX_DEPTH} deep")
    return call


def _nests_deeper(value: Any, depth: int) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_nests_deeper(member, depth - 1) for member in members)
