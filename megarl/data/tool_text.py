"""Tools for a chat template that has no place for them: Hermes's format, written into ordinary messages."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from megarl.trajectory import Messages

_OFFER = """You can use these tools:
<tools>
{}
</tools>
To use one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>"""


def takes_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", template))


def with_tools_as_text(messages: Messages, tools: Sequence[dict[str, Any]]) -> Messages:
    has_system = messages[0]["role"] == "system"
    offer = _OFFER.format("\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools))
    written = [{"role": "system", "content": f"{messages[0]['content']}\n\n{offer}" if has_system else offer}]
    for is_output, run in itertools.groupby(messages[has_system:], lambda message: message["role"] == "tool"):
        if is_output:
            outputs = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            written.append({"role": "user", "content": "\n".join(outputs)})
        else:
            written += [{"role": message["role"], "content": _content(message)} for message in run]
    return written


def _content(message: dict[str, Any]) -> str:
    parts = [message.get("content")]
    for call in (call.get("function", call) for call in message.get("tool_calls") or []):
        arguments = call.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        parts.append(f'<tool_call>{{"name": {json.dumps(call["name"])}, "arguments": {text}}}</tool_call>')
    return "\n".join(filter(None, parts))
