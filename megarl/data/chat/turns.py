"""The exact text of an assistant's turn under a chat template, for SFT targets, prefilled prompts and parsing."""

import re
import secrets
from functools import cached_property
from typing import Any, NamedTuple

from megarl.data.chat import probes
from megarl.data.chat.endings import Endings
from megarl.data.chat.reasoning import REASONING_FIELDS, THINK, reasoning_in_field, take_reasoning, with_think_tags
from megarl.data.chat.template import ChatTemplate, Tools
from megarl.errors import InputError
from megarl.trajectory import Messages, prefill_of

_PREFILL_END = f"h{secrets.token_hex(8)}"  # marks where a prefilled answer stops
_LONGEST_TAIL = 100  # characters of reasoning marks and space at the end of a generation prompt
# Harmony and its kin give each part of a turn a header that holds words as well as special tokens.
_HEADER = re.compile(r"(?:\A|<\|start\|>)(?:(?!<\|start\|>|<\|message\|>).){0,200}<\|message\|>|<\|start\|>assistant")


class WrittenTurn(NamedTuple):
    """One assistant turn as text, split into the model's input and the target that it should generate."""

    context: str  # what the model reads
    text: str  # what it then generates, through its end token


class _GenerationPrompt(NamedTuple):
    """A rendered conversation that ends with the template's generation prompt."""

    text: str
    header: str  # the text without the reasoning marks at its end
    opens_reasoning: bool  # the text ends inside the reasoning, as after `<think>`


class TurnFormat:
    """Renders assistant turns exactly as the model would generate them after its template's generation prompt."""

    def __init__(self, template: ChatTemplate, endings: Endings, eos: str) -> None:
        self.template, self.endings, self.marks = template, endings, template.marks
        self._last_tokens = tuple(filter(None, (*endings.of_answers, *endings.of_calls, eos)))
        opening, closing = re.escape(self.marks.opening), re.escape(self.marks.closing)
        empty = rf"(?:{opening}\s*)?{closing}" if self.marks.closes_only_reasoning else rf"{opening}\s*{closing}"
        self._empty_reasoning = re.compile(rf"\A\s*{empty}")
        self._marks_at_end = re.compile(rf"(?:{empty}|(?P<open>{opening}))\s*\Z")

    def written(self, history: Messages, message: dict[str, Any], tools: Tools = ()) -> WrittenTurn:
        """Render an assistant's message as a training target, with the context that precedes it.

        The target includes the message's reasoning even if the template would remove it, and ends with the end token.
        """
        context, text = self._render_turn(history, message, tools)
        text = text.rstrip().removesuffix(self.endings.surplus).rstrip()
        if not text.endswith(self._last_tokens):
            text += self.endings.after_calls if message.get("tool_calls") else self.endings.after_answer
        return WrittenTurn(context, text)

    def prompt(self, messages: Messages, tools: Tools = ()) -> str:
        """Render the prompt that the model continues. A last assistant message is left open, as a prefill."""
        prefill = prefill_of(messages)
        if prefill is None:
            return self.template.render(messages, True, tools)
        *history, last = messages
        if history and not prefill and reasoning_in_field(last) is None:
            return self.template.render(history, True, tools)
        if history and (begun := self._unfinished_reasoning(prefill)) is not None:
            return "".join(self._reasoning_begun(self._generation_prompt(history, tools), begun))
        marked = last | {"content": prefill + _PREFILL_END}
        text = self.template.render([*history, marked], False, tools)
        if history:
            before, has_reasoning = self._generation_prompt(history, tools), take_reasoning(last, self.marks)[0]
            # An answer without reasoning needs none of the opening that the generation prompt may have.
            if has_reasoning or not text.startswith(before.header if before.opens_reasoning else before.text):
                text = "".join(self._render_turn(history, marked, tools))
        if _PREFILL_END not in text:
            raise InputError("the chat template does not write the assistant's last message, so it cannot be continued")
        return text.rpartition(_PREFILL_END)[0]

    def begun(self, end_of_prompt: str, prefill: str | None) -> str:
        """Return the start of the model's turn that is already in its prompt: a prefill, or an opening `<think>`."""
        if prefill:
            begun = self._unfinished_reasoning(prefill)
            return prefill if begun is None else self.marks.opening + begun
        opened = [marks.opening for marks in (self.marks, THINK) if end_of_prompt.rstrip().endswith(marks.opening)]
        return opened[0] if opened else ""

    def without_frame(self, text: str) -> str:
        """Return generated text without the headers and tags that the template puts around an answer."""
        if "<|message|>" in self._frame_tags:
            text = _HEADER.sub("", text)
        for tag in self._frame_tags:
            text = text.replace(tag, "")
        return text

    @cached_property
    def _frame_tags(self) -> set[str]:
        before = self.template.probe([probes.USER_MESSAGE], True).rpartition(probes.QUESTION)[2]
        reasoned = probes.ASSISTANT_MESSAGE | dict.fromkeys(REASONING_FIELDS, probes.THOUGHT)
        turn = self.template.probe([probes.USER_MESSAGE, reasoned]).rpartition(probes.QUESTION)[2]
        return set(probes.TAG.findall(turn.removeprefix(self._split(before).header)))

    def _render_turn(self, history: Messages, message: dict[str, Any], tools: Tools) -> WrittenTurn:
        """Render a message as `written` does, but leave its ending as the template wrote it."""
        before, marks = self._generation_prompt(history, tools), self.marks
        if marks == THINK and self.template.reasoning_field is None:
            message = with_think_tags(message)
        thought, plain = take_reasoning(message, marks)
        whole = self._after_header(before, history, message, tools)
        prefilled = before.text.removeprefix(before.header)
        reasoned = whole.partition(marks.closing)[0] if marks.closing in whole else ""
        keeps_thought = thought is None or thought.strip() in reasoned
        if keeps_thought and whole.startswith(prefilled):
            return WrittenTurn(before.text, whole.removeprefix(prefilled))

        if thought is None or not thought.strip():
            answer = self._empty_reasoning.sub("", whole)
            if before.opens_reasoning:
                return WrittenTurn(before.text, marks.closing + answer)
            return WrittenTurn(before.text, answer.lstrip() if before.text[-1].isspace() else answer)
        if keeps_thought:
            rest = whole.lstrip().removeprefix(marks.opening)
        else:
            answer = self._empty_reasoning.sub("", self._after_header(before, history, plain, tools))
            if marks == THINK:
                rest = thought + marks.closing + answer
            else:
                rest = f"\n{thought.strip()}\n{marks.closing}{answer.lstrip()}"
        return self._reasoning_begun(before, rest)

    def _reasoning_begun(self, before: _GenerationPrompt, rest: str) -> WrittenTurn:
        """Return a turn in which `rest` follows the delimiter that opens reasoning.

        If the generation prompt skips reasoning with an empty block, that block is removed from the context.
        """
        if not before.opens_reasoning:
            return WrittenTurn(before.header, self.marks.opening + rest)
        return WrittenTurn(before.text, rest.lstrip("\n") if before.text.endswith("\n") else rest)

    def _after_header(self, before: _GenerationPrompt, history: Messages, message: dict[str, Any], tools: Tools) -> str:
        """Return the template's text for the message alone, without the history and the assistant's header.

        If adding the message changes how the template renders the history, a short probe history is used in its place.
        """
        text = self.template.render([*history, message], False, tools)
        if text.startswith(before.header):
            return text.removeprefix(before.header)
        short = [probes.USER_MESSAGE]
        header = self._generation_prompt(short, tools).header.rpartition(probes.QUESTION)[2]
        text = self.template.render([*short, message], False, tools).partition(probes.QUESTION)[2]
        if not text.startswith(header):
            raise InputError(f"the chat template does not write message {len(history) + 1} after its generation prompt")
        return text.removeprefix(header)

    def _generation_prompt(self, history: Messages, tools: Tools) -> _GenerationPrompt:
        return self._split(self.template.render(history, True, tools))

    def _split(self, text: str) -> _GenerationPrompt:
        found = self._marks_at_end.search(text, max(0, len(text) - _LONGEST_TAIL))
        return _GenerationPrompt(text, text[: found.start()] if found else text, bool(found and found["open"]))

    def _unfinished_reasoning(self, prefill: str) -> str | None:
        """Return the text after the opening delimiter if the prefill stops inside its reasoning, and otherwise None."""
        for marks in (self.marks, THINK):
            if prefill.lstrip().startswith(marks.opening) and marks.closing not in prefill:
                return prefill.partition(marks.opening)[2]
        return None
