"""Tool use for chat templates that do not support it: Hermes's format, written into ordinary messages."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from megarl.trajectory import Messages

_OFFER = """You can use these tools:
<tools>
{}
</tools>
To use one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>"""


def with_tools_as_text(messages: Messages, tools: Sequence[dict[str, Any]]) -> Messages:
    """Rewrite a conversation so that it needs no tool support from the template.

    The tools' schemas go into the system message, calls into their message's text, and outputs into a user message.
    """
    written: Messages = []
    for is_output, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_output:
            outputs = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            written.append({"role": "user", "content": "\n".join(outputs)})
        else:
            written += map(_without_calls, run)
    if not tools:
        return written
    offer = _OFFER.format("\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools))
    if written[0]["role"] == "system":
        offer = f"{written.pop(0)['content']}\n\n{offer}"
    return [{"role": "system", "content": offer}, *written]


def arguments_as_text(function: dict[str, Any]) -> str:
    """Return a tool call's arguments as JSON text. `function` is the part of the call that has its name."""
    arguments = function.get("arguments", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _without_calls(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": _content(message)}


def _content(message: dict[str, Any]) -> str:
    parts = [message.get("content")]
    for call in (call.get("function", call) for call in message.get("tool_calls") or []):
        name, arguments = json.dumps(call["name"]), arguments_as_text(call)
        parts.append(f'<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>')
    return "\n".join(filter(None, parts))
