"""Reads and tokenises the conversations of `megarl sft`, and leaves out those that are too long for the model."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megarl.config.schema import Recipe
from megarl.data.conversations import Conversation, conversations_of
from megarl.data.files.sources import Split
from megarl.data.overlap import Keys, prompt_key
from megarl.data.reading import ReadStats, dropped_notice, notices
from megarl.data.supervised import loses_text, to_samples
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.sample import Sample
from megarl.trainer.preflight.prompts import columns_of, new_reading

Example = list[Sample]  # one conversation


class ReadEntry(NamedTuple):
    """The conversations that one entry of `data.train` or `data.val` names."""

    conversations: list[Conversation]
    reading: ReadStats


class Examples(NamedTuple):
    all: list[Example]
    sizes: list[int]  # how many each entry gave
    keys: Keys  # of their prompts
    too_long: int


def read_entries(recipe: Recipe, split: Split, most_rows: int | None = None) -> list[ReadEntry]:
    """Read the conversations of each entry of `data.train` or `data.val`. Raises InputError."""
    entries = []
    for source in getattr(recipe.data, split) or []:
        reading = new_reading(recipe)
        conversations = conversations_of(source, columns_of(recipe, supervised=True), split, reading)
        entries.append(ReadEntry(list(itertools.islice(conversations, most_rows)), reading))
        reading.check()
    return entries


def length_of(example: Example) -> int:
    """Return the number of tokens in the example's longest sequence."""
    return max(sample.length for sample in example)


@dataclass(frozen=True)
class ExampleMaker:
    tokenizer: Tokenizer
    tools: Tools  # for rows that list none
    max_tokens: int
    notice: Callable[[str], None]

    def of_entries(self, key: str, entries: list[ReadEntry]) -> Examples:
        """Tokenise the entries' conversations, leaving out those that are too long with a notice. Raises InputError."""
        examples, sizes, keys, too_long = list[Example](), [], [], []
        for entry in entries:
            earlier = len(examples)
            for conversation, example in self._tokenised(entry):
                if not example:
                    too_long.append(conversation.origin)
                else:
                    examples.append(example)
                    keys.append(prompt_key(conversation.messages[: conversation.trained[-1]]))
            entry.reading.check()
            sizes.append(len(examples) - earlier)
        for text in notices(key, [entry.reading for entry in entries], "which are not trained on"):
            self.notice(text)
        limit = f"over the {self.max_tokens} tokens that actor.max_tokens_per_microbatch and the model allow"
        if too_long and not examples:
            raise InputError(f"every conversation of {key} is {limit}")
        if too_long:
            self.notice(dropped_notice(key, len(too_long), len(examples), limit, too_long))
        return Examples(examples, sizes, np.array(keys, np.uint64), len(too_long))

    def _tokenised(self, entry: ReadEntry) -> Iterator[tuple[Conversation, Example]]:
        """Yield each good conversation with its example, which is empty if the conversation is too long."""
        for conversation in entry.conversations:
            try:
                example = to_samples(conversation, self.tokenizer, self.tools, self.max_tokens)
            except InputError as error:
                entry.reading.reject(error)
                continue
            if loses_text(conversation, self.tokenizer, self.tools):
                entry.reading.remarks["the chat template leaves out the assistant's text beside a tool call"] += 1
            yield conversation, example
