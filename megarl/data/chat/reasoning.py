"""Telling a model's reasoning from its answer, in a message and in generated text."""

import functools
import re
from dataclasses import dataclass
from typing import Any

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # the keys of a message that templates read


@dataclass(frozen=True)
class ReasoningDelimiters:
    """The texts that open and close reasoning."""

    opening: str
    closing: str
    closes_only_reasoning: bool = True  # False where the same token also closes other parts of a turn

    def split(self, text: str) -> tuple[str, str]:
        """A turn without its reasoning, and that reasoning. Reasoning that is never closed runs to the end."""
        head, closing, _ = text.partition(self.closing)
        if closing and self.closes_only_reasoning and self.opening not in head:
            text = self.opening + text
        return self._block.sub("", text), "\n".join(self._block.findall(text)).strip()

    @functools.cached_property
    def _block(self) -> re.Pattern[str]:
        return re.compile(rf"{re.escape(self.opening)}(.*?)(?:{re.escape(self.closing)}|\Z)", re.DOTALL)


THINK = ReasoningDelimiters("<think>", "</think>")
HARMONY = ReasoningDelimiters("<|channel|>analysis<|message|>", "<|end|>", closes_only_reasoning=False)
# Each after a text that shows a template or a vocabulary to use it.
KNOWN_MARKS = {
    "<|channel|>": HARMONY,
    "to=self": ReasoningDelimiters("to=self<|message|>", "<|eom|>", closes_only_reasoning=False),
    "<|content_thinking|>": ReasoningDelimiters("<|content_thinking|>", "<|end_message|>", closes_only_reasoning=False),
    "<|channel>": ReasoningDelimiters("<|channel>thought", "<channel|>"),
    "[THINK]": ReasoningDelimiters("[THINK]", "[/THINK]"),
    "<|START_THINKING|>": ReasoningDelimiters("<|START_THINKING|>", "<|END_THINKING|>"),
    "<seed:think>": ReasoningDelimiters("<seed:think>", "</seed:think>"),
    "\u25c1think\u25b7": ReasoningDelimiters("\u25c1think\u25b7", "\u25c1/think\u25b7"),
}


def split_reasoning(text: str, marks: ReasoningDelimiters = THINK) -> tuple[str, str]:
    """What is said and what is thought. `<think>` counts beside any other marks, since prompts teach it to models."""
    said, thought = marks.split(text)
    if marks == THINK:
        return said, thought
    said, in_tags = THINK.split(said)
    return said, f"{thought}\n{in_tags}".strip()


def reasoning_in_field(message: dict[str, Any]) -> str | None:
    return next((message[key] for key in REASONING_FIELDS if message.get(key) and isinstance(message[key], str)), None)


def take_reasoning(message: dict[str, Any], marks: ReasoningDelimiters) -> tuple[str | None, dict[str, Any]]:
    """An assistant message's reasoning, from a field or from the start of its content, and the message without it."""
    plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if (thought := reasoning_in_field(message)) is not None:
        return thought, plain
    for pair in (marks, THINK):
        head, closing, answer = (message.get("content") or "").partition(pair.closing)
        opened = head.lstrip().startswith(pair.opening)
        # Data from a model whose template opens the reasoning has only the closing mark.
        if closing and (opened or (pair == marks == THINK and pair.opening not in head)):
            return head.partition(pair.opening)[2] if opened else head, plain | {"content": answer}
    return None, message


def with_think_tags(message: dict[str, Any]) -> dict[str, Any]:
    """The message with a field's reasoning at the start of its content, for a template that reads no such field."""
    if (thought := reasoning_in_field(message)) is None:
        return message
    plain = take_reasoning(message, THINK)[1]
    return plain | {"content": f"<think>\n{thought.strip()}\n</think>\n\n{plain.get('content') or ''}"}
