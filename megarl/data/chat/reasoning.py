"""Separating a model's reasoning from its answer, in a message and in generated text."""

import functools
import re
from dataclasses import dataclass
from typing import Any

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # the keys of a message that templates read


@dataclass(frozen=True)
class ReasoningDelimiters:
    """The delimiters that open and close a model's reasoning, such as `<think>` and `</think>`."""

    opening: str
    closing: str
    closes_only_reasoning: bool = True  # False where the same token also closes other parts of a turn

    def split(self, text: str) -> tuple[str, str]:
        """Return a turn's text without its reasoning, and that reasoning. Unclosed reasoning runs to the end."""
        head, closing, _ = text.partition(self.closing)
        if closing and self.closes_only_reasoning and self.opening not in head:
            text = self.opening + text
        return self._block.sub("", text), "\n".join(self._block.findall(text)).strip()

    @functools.cached_property
    def _block(self) -> re.Pattern[str]:
        return re.compile(rf"{re.escape(self.opening)}(.*?)(?:{re.escape(self.closing)}|\Z)", re.DOTALL)


THINK = ReasoningDelimiters("<think>", "</think>")
HARMONY = ReasoningDelimiters("<|channel|>analysis<|message|>", "<|end|>", closes_only_reasoning=False)
# Each key is a string whose presence in a template or a vocabulary shows that the model uses those delimiters.
KNOWN_DELIMITERS = {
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
    """Split a turn's text into its answer and its reasoning.

    `<think>` tags count as well as `marks`, since prompts teach them to models that have other delimiters.
    """
    answer, thought = marks.split(text)
    if marks == THINK:
        return answer, thought
    answer, in_tags = THINK.split(answer)
    return answer, f"{thought}\n{in_tags}".strip()


def reasoning_in_field(message: dict[str, Any]) -> str | None:
    """Return the reasoning that a message holds in a field such as `reasoning_content`, or None."""
    return next((message[key] for key in REASONING_FIELDS if message.get(key) and isinstance(message[key], str)), None)


def take_reasoning(message: dict[str, Any], marks: ReasoningDelimiters) -> tuple[str | None, dict[str, Any]]:
    """Return an assistant message's reasoning, or None, and the message without it.

    The reasoning comes from a field of the message, or from the start of its content.
    """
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
    """Move a message's reasoning from its field into `<think>` tags, for a template that reads no such field."""
    if (thought := reasoning_in_field(message)) is None:
        return message
    plain = take_reasoning(message, THINK)[1]
    return plain | {"content": f"<think>\n{thought.strip()}\n</think>\n\n{plain.get('content') or ''}"}
