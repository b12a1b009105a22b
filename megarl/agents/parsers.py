"""Choosing the parser for a model's tool calls, and validating the calls that it finds."""

from dataclasses import replace
from functools import partial
from typing import Any

from megarl.agents.call_formats import PARSERS, Parser, json_call
from megarl.agents.records import TOOL_NAME, Call, Message
from megarl.config.plugins import load_function
from megarl.data.chat import probes
from megarl.data.chat.reasoning import HARMONY, THINK, ReasoningDelimiters, split_reasoning
from megarl.data.chat.turns import TurnFormat
from megarl.data.tokenizer import Tools
from megarl.errors import InputError

_MAX_DEPTH = 32


def parser_for(turns: TurnFormat) -> str:
    """Return the name of the built-in parser that can read a tool call as the model's chat template writes it.

    Raises InputError if none can.
    """
    if not turns.template.supports_tools:
        return "hermes"  # megarl then adds the tools to the prompt in Hermes's format
    text = turns.written([probes.USER_MESSAGE], probes.TOOL_CALL_MESSAGE, probes.TOOLS).text
    for end in (*turns.endings.of_calls, *turns.endings.of_answers, turns.endings.after_calls):
        text = text.partition(end)[0] if end else text
    for name in PARSERS:
        calls = find_parser(name, turns.marks)(text, probes.TOOLS).calls
        if [(call.name, call.arguments) for call in calls] == [(probes.TOOL, probes.CALL_ARGUMENTS)]:
            return name
    raise InputError(
        "no built-in parser reads tool calls as the model's chat template writes them; "
        "set agent.parser to one of SGLang's, or to FILE.py:NAME"
    )


def find_parser(name: str, marks: ReasoningDelimiters = THINK) -> Parser:
    """Return the tool-call parser called `name`: a built-in one, the user's `FILE.py:NAME`, or one of SGLang's.

    The returned parser validates each call's name and arguments, and ignores calls inside the model's reasoning, which
    `marks` delimit.
    """
    parser = PARSERS.get(name) or (load_function("agent.parser", name) if ":" in name else _from_sglang(name))
    # A Harmony parser separates the reasoning channel itself, since a call can be on any channel.
    return partial(_parse_outside_reasoning, parser, THINK if marks == HARMONY else marks)


def _parse_outside_reasoning(parser: Parser, marks: ReasoningDelimiters, text: str, tools: Tools) -> Message:
    answer, reasoning = split_reasoning(text, marks)
    message = parser(answer, tools)
    return Message(
        message.content.strip(), tuple(map(_validated, message.calls)), f"{reasoning}\n{message.reasoning}".strip()
    )


def _from_sglang(name: str) -> Parser:
    from megarl.rollout.sglang.tool_calls import sglang_parser

    extract = sglang_parser(name)

    def parse(text: str, tools: Tools) -> Message:
        content, calls = extract(text, tools)
        return Message(content, tuple(json_call(*call) for call in calls))

    return parse


def _validated(call: Call) -> Call:
    """Return the call unchanged if it is safe to pass on, and otherwise a harmless one whose `error` says why."""
    if not TOOL_NAME.fullmatch(call.name):  # the chat template will write the name into the next prompt
        return Call("invalid", {}, call.error or "that is not the name of a tool")
    if not isinstance(call.arguments, dict) or _nests_deeper(call.arguments, _MAX_DEPTH):
        return replace(call, arguments={}, error=f"the arguments must be a JSON object, at most {_MAX_DEPTH} deep")
    return call


def _nests_deeper(value: Any, depth: int) -> bool:
    if depth < 0:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_nests_deeper(member, depth - 1) for member in value)
