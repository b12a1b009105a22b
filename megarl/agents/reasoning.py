"""Telling what a model thinks, between `<think>` tags, from what it says."""

import re

from megarl.data.tokenizer import Tokenizer
from megarl.trajectory import Ints

_THOUGHT = re.compile(r"<think>(.*?)(?:</think>|\Z)", re.DOTALL)
_TAIL_TOKENS = 16


def with_opening_tag(tokenizer: Tokenizer, context: Ints, text: str) -> str:
    """Some templates write the tag themselves, at the end of the prompt."""
    opened = tokenizer.decode(context[-_TAIL_TOKENS:], special=True).rstrip().endswith("<think>")
    return f"<think>{text}" if opened else text


def split_reasoning(text: str) -> tuple[str, str]:
    """What is said, and what is thought. A thought that is never closed runs to the end."""
    if "</think>" in text and "<think>" not in text.partition("</think>")[0]:
        text = f"<think>{text}"
    return _THOUGHT.sub("", text), "\n".join(_THOUGHT.findall(text)).strip()
