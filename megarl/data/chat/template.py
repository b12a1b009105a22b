"""Rendering messages with a chat template, after adapting them to the form that it expects so that none is dropped."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from megarl.data.chat import probes
from megarl.data.chat.probes import (
    ANSWER,
    ASSISTANT_MESSAGE,
    THOUGHT,
    TOOL_CALL_MESSAGE,
    TOOL_OUTPUT_MESSAGE,
    USER_MESSAGE,
)
from megarl.data.chat.reasoning import (
    KNOWN_DELIMITERS,
    REASONING_FIELDS,
    THINK,
    ReasoningDelimiters,
    reasoning_in_field,
    take_reasoning,
)
from megarl.data.chat.tool_text import arguments_as_text, with_tools_as_text
from megarl.data.images.text import ImageText
from megarl.errors import InputError
from megarl.trajectory import Messages

Tools = Sequence[dict[str, Any]]  # schemas, as OpenAI writes them


class _CallForm(NamedTuple):
    """The form in which a template expects a message with tool calls. DeepSeek's templates need both flags."""

    arguments_as_text: bool
    no_content: bool  # the template writes the calls only if the content is None

    def applied(self, message: dict[str, Any]) -> dict[str, Any]:
        if not message.get("tool_calls"):
            return message
        calls = list(map(_with_arguments_as_text, message["tool_calls"])) if self.arguments_as_text else None
        content = message.get("content") or (None if self.no_content else "")
        return message | {"content": content, "tool_calls": calls or message["tool_calls"]}


class ChatTemplate:
    """A model's chat template, with what probe conversations have shown about its tools, roles and reasoning."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], images: ImageText | None = None) -> None:
        """`tokenizer` is a transformers tokenizer that has a chat template. `arguments` are passed to that template."""
        self._tokenizer, self._arguments, self._images = tokenizer, arguments, images
        self._checked_shapes: set[int] = set()

    def render(self, messages: Messages, for_generation: bool, tools: Tools = ()) -> str:
        """Render messages as text. With `for_generation`, add the generation prompt. Raises InputError."""
        if for_generation:
            self._check_all_are_written(messages, tools)
        return self._render(messages, for_generation, tools)

    def render_prompts(self, conversations: Sequence[Messages]) -> list[str]:
        """Render many conversations in one call, each with the generation prompt and no tools. Raises InputError."""
        if self._images:
            return [self.render(messages, True) for messages in conversations]
        for messages in conversations:
            self._check_all_are_written(messages, ())
        texts: list[str] = self._apply([self._adapted(messages, ()) for messages in conversations], True, ())
        return texts

    def probe(self, messages: Messages, for_generation: bool = False, tools: Tools = ()) -> str:
        """Render messages as `render` does, but return "" if the template refuses them."""
        try:
            return self._render(messages, for_generation, tools)
        except InputError:
            return ""

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template can write tool schemas, calls and outputs. If not, megarl writes them as plain text."""
        return self._call_form is not None and probes.TOOL in self._probe_as_given([USER_MESSAGE], True, probes.TOOLS)

    def drops_text_beside_calls(self, tools: Tools) -> bool:
        """Return whether a message with both text and tool calls loses its text, as with Llama 3.1's template."""
        return self._drops_text_beside_calls and (self.supports_tools or not tools)

    @cached_property
    def _drops_text_beside_calls(self) -> bool:
        written = self.probe([USER_MESSAGE, TOOL_CALL_MESSAGE | {"content": ANSWER}])
        return probes.ARGUMENT in written and ANSWER not in written

    @cached_property
    def marks(self) -> ReasoningDelimiters:
        """The reasoning delimiters that the template or the vocabulary has, or else `<think>` tags."""
        source, vocabulary = str(self._tokenizer.chat_template), self._tokenizer.get_added_vocab()
        in_template = [marks for sign, marks in KNOWN_DELIMITERS.items() if sign in source]
        if in_template or THINK.closing in source:
            return in_template[0] if in_template else THINK
        in_vocabulary = [marks for sign, marks in KNOWN_DELIMITERS.items() if sign in vocabulary]
        return self._written_marks() or (in_vocabulary[0] if in_vocabulary else THINK)

    @cached_property
    def reasoning_field(self) -> str | None:
        """The message key from which the template reads reasoning, such as `reasoning_content`, or None."""
        reads = (key for key in REASONING_FIELDS if THOUGHT in self._answer_with({key: THOUGHT}))
        return next(reads, None)

    def _written_marks(self) -> ReasoningDelimiters | None:
        """Return the tags that the template puts on either side of reasoning, or None if it has none."""
        before, _, after = self._answer_with(dict.fromkeys(REASONING_FIELDS, THOUGHT)).partition(THOUGHT)
        openings, closings = probes.TAG.findall(before), probes.TAG.findall(after.partition(ANSWER)[0])
        return ReasoningDelimiters(openings[-1], closings[0]) if openings and closings else None

    def _answer_with(self, fields: dict[str, str]) -> str:
        """Return what the template writes after a question, for an assistant message with these fields."""
        return self._probe_as_given([USER_MESSAGE, ASSISTANT_MESSAGE | fields]).rpartition(probes.QUESTION)[2]

    @cached_property
    def _reads_think_tags(self) -> bool:
        """Whether the template treats `<think>` tags in a message's content as reasoning, not as part of the answer."""
        written = self._answer_with({"content": f"{THINK.opening}{THOUGHT}{THINK.closing}{ANSWER}"})
        return self.marks == THINK and (self.reasoning_field is None or written.count(THINK.closing) == 1)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether content must be a list of parts. Some vision models' templates write nothing for a plain string."""

        def writes(message: dict[str, Any]) -> bool:
            try:
                return probes.QUESTION in self._apply([message], True, ())
            except InputError:
                return False

        return not writes(USER_MESSAGE) and writes(_in_parts(USER_MESSAGE))

    @cached_property
    def _system_roles(self) -> set[str]:
        """The subset of the roles `system` and `developer` that the template writes."""
        return {
            role
            for role in ("system", "developer")
            if probes.RULES in self._probe_as_given([{"role": role, "content": probes.RULES}, USER_MESSAGE], True)
        }

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """The form in which the template writes a tool call and its output, or None if it cannot."""
        for no_content, as_text in itertools.product((False, True), repeat=2):
            form = _CallForm(as_text, no_content)
            written = self._probe_as_given(
                [USER_MESSAGE, form.applied(TOOL_CALL_MESSAGE), TOOL_OUTPUT_MESSAGE], True, probes.TOOLS
            )
            if probes.ARGUMENT in written and probes.OUTPUT in written:
                return form
        return None

    def _probe_as_given(self, messages: Messages, for_generation: bool = False, tools: Tools = ()) -> str:
        """Render messages without adapting their roles, calls or reasoning. Return "" if the template refuses them."""
        try:
            return str(
                self._apply(list(map(_in_parts, messages)) if self._wants_parts else messages, for_generation, tools)
            )
        except InputError:
            return ""

    def _render(self, messages: Messages, for_generation: bool, tools: Tools) -> str:
        listed = tools if tools and self.supports_tools else ()
        adapted = self._adapted(messages, tools)
        apply = partial(self._apply, for_generation=for_generation, tools=listed)
        return self._images.render(adapted, apply) if self._images else str(apply(adapted))

    def _adapted(self, messages: Messages, tools: Tools) -> Messages:
        """Rewrite the messages' reasoning, tool calls, system prompt and content into the template's own forms."""
        if tools or any(message["role"] != "user" for message in messages):
            messages = list(map(self._adapt_reasoning, messages))
            messages = self._adapt_system_prompt(self._adapt_tool_calls(messages, tools))
        return list(map(_in_parts, messages)) if self._wants_parts else messages

    def _adapt_reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return the message with its reasoning under the key that this template reads."""
        if message["role"] != "assistant":
            return message
        thought, plain = take_reasoning(message, self.marks)
        if thought is None or (reasoning_in_field(message) is None and self._reads_think_tags):
            return message
        field = self.reasoning_field or REASONING_FIELDS[0]
        if reasoning_in_field(message) is not None:
            return message | {field: thought}
        return plain | {"content": plain["content"].lstrip()} | ({field: thought.strip()} if thought.strip() else {})

    def _adapt_tool_calls(self, messages: Messages, tools: Tools) -> Messages:
        if not tools and not any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            return messages
        if self._call_form is None or (tools and not self.supports_tools):
            return with_tools_as_text(messages, tools)
        return list(map(self._call_form.applied, messages))

    def _adapt_system_prompt(self, messages: Messages) -> Messages:
        """Give the system prompt a role that the template writes.

        If it has none, prepend it to the first user message.
        """
        first, *rest = messages
        if first["role"] not in ("system", "developer") or first["role"] in self._system_roles:
            return messages
        if "system" in self._system_roles:
            return [first | {"role": "system"}, *rest]
        if rest and rest[0]["role"] == "user":
            return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
        return [first | {"role": "user"}, *rest]

    def _check_all_are_written(self, messages: Messages, tools: Tools) -> None:
        """Raise InputError if the template would drop a message, as templates do with roles that they do not know.

        Each sequence of roles is checked only once.
        """
        shape = hash((bool(tools), *(message["role"] for message in messages)))
        if shape in self._checked_shapes:
            return
        words = {index: f"zq{index}qz" for index, message in enumerate(messages) if not message.get("tool_calls")}
        marked = [message | {"content": words[i]} if i in words else message for i, message in enumerate(messages)]
        written = set(re.findall(r"zq\d+qz", self._render(marked, True, tools)))
        for index, word in words.items():
            if word not in written:
                raise InputError(
                    f"the chat template leaves out message {index + 1}, whose role is {messages[index]['role']}; "
                    "change the message, or give another template with model.chat_template"
                )
        self._checked_shapes.add(shape)

    def _apply(self, messages: Messages | list[Messages], for_generation: bool, tools: Tools) -> Any:
        arguments = {**self._arguments, **({"tools": list(tools)} if tools else {})}
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_generation, **arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed: {error}") from None


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message.get("content") or ""}]}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    return {"type": "function"} | call | {"function": function | {"arguments": arguments_as_text(function)}}
