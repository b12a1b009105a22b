"""Turns the rows of data files or of a generator into tokenised prompts, checked against the recipe's scorers."""

import contextlib
import gc
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import megarl.data
import megarl.rewards
from megarl.agents.environments.classes import seed_in
from megarl.agents.environments.verifiers import task_of, tasks_file
from megarl.agents.tools.toolbox import interaction_of
from megarl.config.agent import SINGLE_TURN, VERIFIERS
from megarl.config.schema import Recipe
from megarl.data.files.columns import Columns
from megarl.data.files.sources import Split, find_files
from megarl.data.images.settings import processor_of, reader_of
from megarl.data.prompt_table import Block, Entry, PromptTable, SourceSummary, cached, in_memory, write_table
from megarl.data.reading import ReadStats, dropped_notice, notices, with_images_read
from megarl.data.rows import Row, to_row
from megarl.data.shapes import check_zero_based_answer
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError, did_you_mean, located
from megarl.rewards.scorers import evaluate
from megarl.trajectory import Prompt
from megarl.weights.files.folder import fetch_config

Files = list[list[Path]]  # for each entry of `data.train` or `data.val`
_BLOCK_ROWS, _BLOCK_CHARS = 2048, 4 << 20
_CACHED_FROM_BYTES = 2 << 20
# So many first rows of each entry are always tokenised. A checkpoint's digest has their tokens, and later rows'
# messages.
_TOKENISED_ROWS = 16_384
_ROWS_TO_TRY = 100
_NO_TOKENS = np.empty(0, np.int32)


def checked_files(recipe: Recipe, split: Split, most: int | None = None) -> Files:
    """Return each entry's files, after checking its first `most` rows, or all.

    Raises InputError, counting all bad rows.
    """
    files = [_files_of(recipe, source, split) for source in getattr(recipe.data, split) or []]
    recipe = scored_as(recipe, split)
    for entry in files:
        reading = new_reading(recipe)
        for number, _ in enumerate(_rows(entry, recipe, reading), 1):
            if most is not None and number >= most and (reading.drops_bad_rows or not reading.bad):
                break
        reading.check()
    return files


def _files_of(recipe: Recipe, source: str, split: Split) -> list[Path]:
    if not source.startswith(f"{VERIFIERS}://"):
        return find_files(source, split)
    with located(source):
        return [tasks_file(source, recipe.agent, recipe.sandbox)]


def scored_as(recipe: Recipe, split: Split) -> Recipe:
    """Return the recipe without the built-in scorers, if distillation has no use for them on this split's rows.

    Without an advantage, training scores nothing. Validation does if a built-in scorer can take any of its first rows.
    """
    if recipe.algorithm.trains_on_reward or not recipe.reward.uses_built_in:
        return recipe
    unscored = recipe.model_copy(update={"reward": recipe.reward.model_copy(update={"rule_weight": 0.0})})
    if split == "train":
        return unscored
    for source in recipe.data.val or []:
        for row in itertools.islice(_rows(_files_of(recipe, source, split), unscored, ReadStats()), _ROWS_TO_TRY):
            with contextlib.suppress(InputError):
                _checked(row, recipe)
                return recipe
    return unscored if recipe.data.val else recipe


def new_reading(recipe: Recipe) -> ReadStats:
    return ReadStats(drops_bad_rows=recipe.data.bad_rows == "drop")


def columns_of(recipe: Recipe, supervised: bool = False) -> Columns:
    data = recipe.data
    columns = Columns(data.prompt_column, data.answer_column, supervised, data.prompt_template, data.default_source)
    optional = recipe.agent.has_environment and not supervised
    return replace(columns, prompt_is_optional=optional, image=data.image_column, reader=reader_of(recipe))


def tokenizer_of(recipe: Recipe, folder: Path, notice: Callable[[str], None]) -> Tokenizer:
    """Return the actor's tokenizer, with the recipe's chat template and its arguments. Raises InputError."""
    images = processor_of(recipe, _processor_folder(recipe, folder)) if recipe.model.takes_images else None
    tokenizer = Tokenizer(folder, recipe.data.chat_template_args, recipe.model.chat_template, images)
    if not images and (unused := _keys_for_images(recipe)):
        notice(f"The run has no images, so it does not use {', '.join(unused)}")
    words = set(re.findall(r"\w+", tokenizer.template))
    for name in (name for name in recipe.data.chat_template_args if name not in words):
        notice(
            f"Warning: the chat template does not read data.chat_template_args.{name}{did_you_mean(name, words, 0.8)}"
        )
    return tokenizer


def _processor_folder(recipe: Recipe, tokenizer_folder: Path) -> Path:
    """Return the folder with the image processor. An adapter's may have a tokenizer, and only its base a config."""
    return tokenizer_folder if (tokenizer_folder / "config.json").is_file() else fetch_config(recipe.model.path)


def _keys_for_images(recipe: Recipe) -> list[str]:
    model, data = recipe.model, recipe.data
    given = {"model.freeze": not model.freeze, "model.image_processor_args": model.image_processor_args}
    return [key for key, value in (given | {"data.image_column": data.image_column}).items() if value]


@dataclass(frozen=True)
class PromptMaker:
    recipe: Recipe
    tokenizer: Tokenizer
    tools: Tools
    notice: Callable[[str], None]
    harmless_tokens: int = 0  # a late row that cannot have more is tokenised only when it is drawn
    most_rows: int | None = None  # that are read of each entry, for a preview

    def of_files(self, key: str, files: Files) -> PromptTable:
        """Return the files' prompts, less those over the length limit. A prompt is measured with the tools' schemas."""
        recipe = scored_as(self.recipe, "train" if key == "data.train" else "val")
        table, limit = replace(self, recipe=recipe)._table(files), recipe.data.max_prompt_tokens
        readings = [part.reading for part in table.parts]
        for reading in readings:
            reading.check()
        for text in notices(key, readings, "which reach the reward in extra_info"):
            self.notice(text)
        weighted = key == "data.train" and self.recipe.data.weights is not None
        if weighted:
            for name, part in zip(self.recipe.data.train, table.parts, strict=True):
                _check_some_are_left(name, [part], limit)
        _check_some_are_left(key, table.parts, limit)
        if dropped := sum(part.dropped for part in table.parts):
            first = [origin for part in table.parts for origin in part.first_dropped]
            if self.recipe.data.overlong_prompts == "refuse":
                raise InputError(
                    f"{first[0]}: this and {dropped - 1} more prompt(s) are over data.max_prompt_tokens={limit}; raise "
                    "that, or set data.overlong_prompts=drop (in verl's keys, data.filter_overlong_prompts=True)"
                )
            self.notice(dropped_notice(key, dropped, len(table), f"over data.max_prompt_tokens={limit}", first))
        return table

    def _table(self, files: Files) -> PromptTable:
        def write(sink: Any) -> None:
            readings = [new_reading(self.recipe) for _ in files]
            parts = zip(readings, map(self._blocks, files, readings), strict=True)
            write_table(sink, parts, self.recipe.data.max_prompt_tokens)

        if (
            self.most_rows is None
            and not self.tokenizer.images  # an image's file may change while the data file does not
            and sum(file.stat().st_size for entry in files for file in entry) >= _CACHED_FROM_BYTES
        ):
            gc.freeze()  # a million rows set off many full collections, and each would walk all of torch's objects
            try:
                return cached(self._cache_key(files), write, self._tokenised)
            except OSError as error:
                self.notice(f"Warning: the prompts cannot be cached, and are kept in memory: {error}")
            finally:
                gc.unfreeze()
        return in_memory(write, self._tokenised)

    def _blocks(self, files: list[Path], reading: ReadStats) -> Iterator[Block]:
        """Yield the rows' entries in blocks. One block is tokenised on a thread while the next is read and rendered."""
        with ThreadPoolExecutor(1) as thread:
            waiting, early, limit = [], _TOKENISED_ROWS, self.recipe.data.max_prompt_tokens
            for block in _in_blocks(itertools.islice(_rows(files, self.recipe, reading), self.most_rows)):
                lazy = {id(row) for row in block[max(early, 0) :] if self._is_harmless(row)}
                now, texts = self._rendered([row for row in block if id(row) not in lazy], reading)
                good = lazy | set(map(id, now))
                rows = [row for row in block if id(row) in good]
                past = {id(row): self.tokenizer.tokens_past(text, limit) for row, text in zip(now, texts, strict=True)}
                sizes = [self.harmless_tokens if id(row) in lazy else past[id(row)] for row in rows]
                texts = [text for row, text in zip(now, texts, strict=True) if past[id(row)] is None]
                made = thread.submit(self.tokenizer.encoded, [row for row in now if past[id(row)] is None], texts)
                waiting.append(self._entries(rows, sizes, early, made))
                early -= len(rows)
                if len(waiting) > 1:
                    yield list(waiting.pop(0))
            yield from map(list, waiting)

    def _rendered(self, rows: list[Row], reading: ReadStats) -> tuple[list[Row], list[str]]:
        """Return the rows that the chat template accepts, and their texts. The others are counted as bad."""
        with contextlib.suppress(InputError):
            return rows, self.tokenizer.rendered(rows, self.tools)
        taken, texts = [], []
        for row in rows:
            try:
                texts += self.tokenizer.rendered([row], self.tools)
                taken.append(row)
            except InputError as error:
                reading.reject(error)
        return taken, texts

    def _is_harmless(self, row: Row) -> bool:
        bound = self.tokenizer.token_upper_bound(row, self.tools)
        return bound is not None and bound <= self.harmless_tokens

    def _entries(
        self, rows: list[Row], sizes: list[int | None], early: int, made: Future[list[Prompt]]
    ) -> Iterator[Entry]:
        """Yield a table entry for each row.

        `made` has the prompts of the rows whose size is None. The others are tokenised only when they are drawn, or are
        far too long.
        """
        prompts = iter(made.result())
        for index, (row, bound) in enumerate(zip(rows, sizes, strict=True)):
            prompt = next(prompts) if bound is None else row.as_prompt(_NO_TOKENS)
            size = len(prompt.tokens) if bound is None else bound
            yield Entry(row.origin, prompt, size, index >= early, row.stated)

    def _tokenised(self, prompt: Prompt) -> Prompt:
        origin = f"the prompt {prompt.messages[-1]['content'][:200]!r}"
        row = Row(origin, prompt.messages, prompt.data_source, prompt.ground_truth, prompt.extra_info, prompt.loop)
        (made,) = self.tokenizer.prompts([row], self.tools)
        if len(made.tokens) > self.harmless_tokens:
            raise InputError(f"{origin}: the chat template makes {len(made.tokens)} tokens of it; remove that row")
        return replace(prompt, tokens=made.tokens)

    def _cache_key(self, files: Files) -> str:
        """Return a hash of everything that decides the prompt table, including the code that makes it."""
        data, agent, digest = self.recipe.data, self.recipe.agent, hashlib.sha256(self.tokenizer.fingerprint())
        settings = data.max_prompt_tokens, data.bad_rows, columns_of(self.recipe), self.recipe.reward.uses_built_in
        loops = agent.default_loop, agent.loop_names, agent.multi_turn, agent.interactions, bool(agent.env)
        digest.update(repr((settings, loops, self.tools, self.harmless_tokens, files)).encode())
        for file in (
            Path(__file__),
            *sorted(Path(megarl.rewards.__file__).parent.glob("*.py")),  # which decide what ground truth is bad
            *sorted(Path(megarl.data.__file__).parent.rglob("*.py")),
            *itertools.chain(*files),
        ):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()[:32]

    def of_record(self, record: dict[str, Any], limit: int) -> Prompt | None:
        origin, reader = "a row of data.generator", reader_of(self.recipe)
        columns = Columns(prompt_is_optional=self.recipe.agent.has_environment, reader=reader)
        record = with_images_read(origin, record, columns, reader and replace(reader, folder=Path()))
        rows = [_checked(to_row(origin, record, columns), scored_as(self.recipe, "train"))]
        texts = self.tokenizer.rendered(rows, self.tools)
        if self.tokenizer.tokens_past(texts[0], limit):
            self.notice(f"Dropped a row of data.generator: it has {len(texts[0])} characters, and {limit} tokens fit")
            return None
        (prompt,) = self.tokenizer.encoded(rows, texts)
        if len(prompt.tokens) > limit:
            self.notice(f"Dropped a row of data.generator: it has {len(prompt.tokens)} tokens, and {limit} fit")
            return None
        return prompt


def _check_some_are_left(name: str, parts: list[SourceSummary], limit: int) -> None:
    if parts and not any(part.kept for part in parts):
        shortest = min(part.shortest_dropped for part in parts)
        more = " or more" if any(part.dropped_unread for part in parts) else ""
        raise InputError(
            f"every prompt of {name} is over data.max_prompt_tokens={limit}; the shortest has {shortest}{more}"
        )


def _rows(files: list[Path], recipe: Recipe, reading: ReadStats) -> Iterator[Row]:
    columns = columns_of(recipe)
    return reading.rows(files, columns, lambda origin, record: _checked(to_row(origin, record, columns), recipe))


def _in_blocks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    block, size = list[Row](), 0
    for row in rows:
        block.append(row)
        size += len(row.prompt) if isinstance(row.prompt, str) else sum(len(m.get("content") or "") for m in row.prompt)
        if len(block) == _BLOCK_ROWS or size > _BLOCK_CHARS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _checked(row: Row, recipe: Recipe) -> Row:
    """Check a row against the recipe's loops and scorers. Return it with its agent loop set, or None for one turn."""
    agent = recipe.agent
    try:
        if row.loop is not None and row.loop not in agent.loop_names:
            raise InputError(
                f"`agent_name` is {row.loop!r}; use one of {', '.join(agent.loop_names)}, or add it to agent.loops"
            )
        loop = row.loop or agent.default_loop
        if loop != SINGLE_TURN and agent.multi_turn:
            interaction_of(agent, row.extra_info)
        if loop == VERIFIERS and agent.verifiers:
            task_of(row.extra_info)
        elif agent.env and loop != SINGLE_TURN:
            seed_in(row.extra_info)
        elif not row.prompt:
            raise InputError("there is no `prompt`, and no environment gives this row one")
        if recipe.reward.uses_built_in:
            if row.stated and "choice_labels" in row.extra_info and "choice_labels" not in row.stated[1]:
                shown = zip(row.extra_info["choice_labels"], row.extra_info["choices"], strict=True)
                check_zero_based_answer(row.ground_truth, dict(shown))
            evaluate(
                data_source=row.data_source, solution_str="", ground_truth=row.ground_truth, extra_info=row.extra_info
            )
    except InputError as error:
        raise type(error)(f"{row.origin}: {error}") from None
    decided = loop if loop != SINGLE_TURN and agent.multi_turn else None  # with no tools, the tool loop is one turn
    return row if decided == row.loop else replace(row, loop=decided)
