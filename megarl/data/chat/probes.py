"""Small probe conversations, which are rendered to discover what a chat template writes.

Each message's text is a nonsense word that no template contains, so it can be found again in the output.
"""

import re
from typing import Any

QUESTION, FOLLOW_UP, ANSWER, THOUGHT, RULES = "zqasked", "zqfollowed", "zqanswered", "zqthought", "zqruled"
TOOL, ARGUMENT, OUTPUT = "zqtool", "zqargued", "zqreturned"
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how templates spell the tokens around a message

USER_MESSAGE: dict[str, Any] = {"role": "user", "content": QUESTION}
FOLLOW_UP_MESSAGE: dict[str, Any] = {"role": "user", "content": FOLLOW_UP}
ASSISTANT_MESSAGE: dict[str, Any] = {"role": "assistant", "content": ANSWER}
CALL_ARGUMENTS = {"text": ARGUMENT}
TOOL_CALL_MESSAGE: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "c00000000", "type": "function", "function": {"name": TOOL, "arguments": CALL_ARGUMENTS}}],
}
TOOL_OUTPUT_MESSAGE: dict[str, Any] = {"role": "tool", "content": OUTPUT, "name": TOOL, "tool_call_id": "c00000000"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "?"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "?", "parameters": _PARAMETERS}}]
