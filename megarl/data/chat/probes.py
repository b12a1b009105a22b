"""The small conversations that show what a chat template writes. Each text is a word that no template holds."""

import re
from typing import Any

QUESTION, FOLLOW_UP, ANSWER, THOUGHT, RULES = "zqasked", "zqfollowed", "zqanswered", "zqthought", "zqruled"
TOOL, ARGUMENT, OUTPUT = "zqtool", "zqargued", "zqreturned"
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how templates spell the tokens around a message

USER_MESSAGE: dict[str, Any] = {"role": "user", "content": QUESTION}
ASKING_AGAIN: dict[str, Any] = {"role": "user", "content": FOLLOW_UP}
ANSWERING: dict[str, Any] = {"role": "assistant", "content": ANSWER}
CALL_ARGUMENTS = {"text": ARGUMENT}
TOOL_CALL_MESSAGE: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "c00000000", "type": "function", "function": {"name": TOOL, "arguments": CALL_ARGUMENTS}}],
}
RETURNING: dict[str, Any] = {"role": "tool", "content": OUTPUT, "name": TOOL, "tool_call_id": "c00000000"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "?"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "?", "parameters": _PARAMETERS}}]
