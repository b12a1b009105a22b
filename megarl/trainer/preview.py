"""A preview of what a run would read from its data, and of an answer's score. It loads no weights or workers."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megarl.agents.history import with_first_observation
from megarl.agents.tools.host import ToolInfo
from megarl.agents.tools.toolbox import describe_tools, first_observations, schemas_of
from megarl.config.plugins import forget_user_code
from megarl.config.schema import Recipe
from megarl.data.chat.reasoning import THINK
from megarl.data.images.decoding import thumbnail_url
from megarl.data.images.settings import with_images_decided
from megarl.data.overlap import overlap_warnings
from megarl.data.prefixes import count_rows
from megarl.data.reading import ReadStats, unused_columns
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.images import images_in
from megarl.rewards.result import Score
from megarl.sample import Sample
from megarl.trainer.logs.reward_parts import with_rule_part
from megarl.trainer.preflight.examples import Example, ExampleMaker, length_of, read_entries
from megarl.trainer.preflight.pairs import PairMaker, read_pairs
from megarl.trainer.preflight.prompts import PromptMaker, checked_files, tokenizer_of
from megarl.trajectory import Ints, Prompt, prefill_of
from megarl.weights.files.folder import fetch_settings, find_architecture

ROWS_READ = 5000  # rows read from each entry of `data.train` and `data.val`, unless all are asked for
Report = dict[str, Any]
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class _Preview:
    recipe: Recipe
    tokenizer: Tokenizer
    infos: Sequence[ToolInfo]
    context: int | None  # the model's context length, in tokens
    most_rows: int | None
    notice: Callable[[str], None]

    @property
    def tools(self) -> Tools:
        return schemas_of(self.infos)

    def of_prompts(self, shown: int, answer: str | None) -> Report:
        """Build the report on RL data. With `answer`, also score that text against each of the rows shown."""
        recipe = self.recipe
        maker = PromptMaker(recipe, self.tokenizer, self.tools, self.notice, most_rows=self.most_rows)
        train = maker.of_files("data.train", checked_files(recipe, "train", 1))
        val = maker.of_files("data.val", checked_files(recipe, "val", 1))
        for text in overlap_warnings(train.keys, val.keys):
            self.notice(text)
        response = recipe.rollout.max_response_tokens
        if self.context is not None and max(train.longest, val.longest) + response > self.context:
            self.notice(
                f"Warning: the longest prompt and rollout.max_response_tokens={response} pass the model's "
                f"{self.context} tokens, so the run would be refused"
            )
        prompts = self._as_opened(train[:shown])
        rows = [self._prompt_row(prompt) for prompt in prompts]
        if answer is not None:
            scores = asyncio.run(self._scores(prompts, answer))
            rows = [row | self._reward_fields(score) for row, score in zip(rows, scores, strict=True)]
        lengths = _length_percentiles([len(prompt.tokens) for prompt in train], recipe.data.max_prompt_tokens)
        too_long = sum(part.dropped for part in train.parts)
        return self._report(rows, lengths, [part.reading for part in train.parts], too_long)

    def of_conversations(self, shown: int) -> Report:
        """Build the report on SFT data, which shows the parts of each conversation that are trained."""
        limit = self.recipe.actor.longest_conversation(self.context)
        maker = ExampleMaker(self.tokenizer, self.tools, limit, self.notice)
        entries = read_entries(self.recipe, "train", self.most_rows)
        train = maker.of_entries("data.train", entries)
        val = maker.of_entries("data.val", read_entries(self.recipe, "val", self.most_rows))
        for text in overlap_warnings(train.keys, val.keys):
            self.notice(text)
        rows = [self._example_row(example) for example in train.all[:shown]]
        lengths = _length_percentiles(list(map(length_of, train.all)), limit)
        return self._report(rows, lengths, [entry.reading for entry in entries], train.too_long)

    def of_pairs(self, shown: int) -> Report:
        """Build the report on preference data, in which a pair's two answers each have a row."""
        maker = PairMaker(self.recipe, self.tokenizer, self.tools, self.context, self.notice)
        entries = read_pairs(self.recipe, "train", self.most_rows)
        train = maker.of("data.train", entries)
        val = maker.of("data.val", read_pairs(self.recipe, "val", self.most_rows))
        for text in overlap_warnings(train.keys, val.keys):
            self.notice(text)
        answers = (item for pair in train.all[:shown] for item in pair._asdict().items())
        rows = [self._example_row(answer) | {"side": side} for side, answer in answers]
        sizes, limit = [count_rows(pair.samples) for pair in train.all], self.recipe.actor.longest_conversation(None)
        return self._report(
            rows, _length_percentiles(sizes, limit), [reading for _, reading in entries], train.too_long
        )

    def _as_opened(self, prompts: list[Prompt]) -> list[Prompt]:
        """Return the prompts with the first observation that an environment or an interaction adds to each."""
        agent = self.recipe.agent
        if not (agent.env or agent.interactions):
            return prompts
        observations = asyncio.run(
            first_observations(agent, self.recipe.sandbox, self.infos, prompts, self.tokenizer.image_reader)
        )
        if any(observations):
            self.notice("The lengths are those of the rows alone, without their first observations")
        opened = []
        for prompt, observation in zip(prompts, observations, strict=True):
            if observation:
                messages = with_first_observation(prompt.messages, observation)
                tokens = self.tokenizer.encode_untrusted("the first observation", messages, self.tools)
                prompt = replace(
                    prompt, tokens=tokens, messages=messages, is_text=prompt.is_text and len(messages) == 1
                )
            opened.append(prompt)
        return opened

    def _report(self, rows: list[Report], lengths: Report, readings: list[ReadStats], too_long: int) -> Report:
        dropped = {"bad": sum(reading.bad for reading in readings), "too_long": too_long}
        return {
            "rows": rows,
            "rows_read": sum(reading.good + reading.bad for reading in readings),
            "read_all": self.most_rows is None or all(stats.good + stats.bad < self.most_rows for stats in readings),
            "lengths": lengths,
            "unused_columns": unused_columns(readings),
            "dropped": {reason: count for reason, count in dropped.items() if count},
        }

    def _prompt_row(self, prompt: Prompt) -> Report:
        text = self.tokenizer.decode(prompt.tokens, special=True)
        return {"prompt": text, "prompt_tokens": len(prompt.tokens), **prompt.row, **self._images(prompt.tokens)}

    def _images(self, *texts: Ints) -> Report:
        """Describe the images among these tokens, in a run that takes any. An observation's file is soon deleted."""
        if (reader := self.tokenizer.image_reader) is None:
            return {}
        described = [
            {"mark": key.mark, "width": key.width, "height": key.height, "tokens": len(rows)}
            | {
                "file": os.path.realpath(reader.store.find(key) or ""),
                "thumbnail": thumbnail_url(reader.store.open(key)),
            }
            for tokens in texts
            for key, rows in images_in(tokens)
        ]
        return {"images": described}

    def _example_row(self, example: Example) -> Report:
        sequences = list(map(self._spans, example))
        return {
            "prompt": sequences[0][0]["text"],
            "prompt_tokens": len(example[0].prompt),
            "ground_truth": None,
            "trained": [span["text"] for spans in sequences for span in spans if span["trained"]],
            "sequences": sequences,
            **self._images(*(part for sample in example for part in (sample.prompt, sample.response))),
        }

    def _spans(self, sample: Sample) -> list[Report]:
        """Return a sample's text as spans, cut wherever training starts or stops. The first span is never trained."""
        tokens = np.append(sample.prompt, sample.response)
        ends = len(sample.prompt) + np.flatnonzero(np.diff(sample.mask, prepend=False))
        edges, spans = [0, 0, *ends, len(tokens)], []
        for number, (before, start, stop) in enumerate(zip(edges, edges[1:], edges[2:], strict=False)):
            # Each is decoded after the one before it, since a tokenizer may drop a space at the start of a text.
            earlier, both = (self.tokenizer.decode(tokens[before:end], special=True) for end in (start, stop))
            spans.append({"text": both[len(earlier) :], "trained": number % 2 == 1})
        return spans

    def _reward_fields(self, score: Score) -> Report:
        if score.value is None:
            return {"reward": None, "reward_parts": {}, "failure": score.failure}
        parts = with_rule_part(score.value, score.metrics, self.recipe.reward)
        return {"reward": score.value, "reward_parts": parts, "answer": score.answer}

    async def _scores(self, prompts: Sequence[Prompt], answer: str) -> list[Score]:
        """Score `answer` against each prompt, leaving out any reward model or served judge, which need weights."""
        from megarl.trainer.loops.rule_scoring import running_scorers

        reward = self.recipe.reward
        if reward.model is not None:
            self.notice("The reward leaves out reward.model, which needs its weights")
        if reward.judge is not None and reward.judge.url is None:
            self.notice("The reward leaves out reward.judge, which needs its weights")
        tokens = self.tokenizer.encode(answer)
        turns = (self.tokenizer.turn_text(prompt.tokens, tokens, prefill_of(prompt.messages)) for prompt in prompts)
        if any(thought and not said.strip() for said, thought in map(self.tokenizer.answer_and_reasoning, turns)):
            closing = self.tokenizer.turns.marks.closing if self.tokenizer.templated else THINK.closing
            self.notice(
                "All of --answer is reasoning, which the built-in scorers do not read. The prompt may open it: "
                f"write {closing} before the answer, as the model would"
            )
        async with running_scorers(self.recipe, self.tokenizer) as scoring:
            return [await scoring.score_text(prompt, answer) for prompt in prompts]


def preview(recipe: Recipe, sft: bool, shown: int, answer: str | None, read_all: bool, pairs: bool = False) -> Report:
    """Return a report with the first `shown` usable rows of `data.train`, statistics, and the run's warnings.

    Unless `read_all`, it covers only `ROWS_READ` rows of each data entry. Raises InputError for data that a run would
    refuse.
    """
    forget_user_code()
    recipe, notices = with_images_decided(recipe), list[str]()
    tokenizer = tokenizer_of(recipe, fetch_settings(recipe.model.path), notices.append)
    try:
        model = recipe.model
        context = find_architecture(model.path, "model.path", recipe.actor.backend, model.override_config).context
    except InputError as error:
        context = None
        notices.append(f"Warning: the run would be refused: {error}")
    infos = describe_tools(recipe.agent, recipe.sandbox)
    made = _Preview(recipe, tokenizer, infos, context, None if read_all else ROWS_READ, notices.append)
    try:
        if pairs or sft:
            return (made.of_pairs(shown) if pairs else made.of_conversations(shown)) | {"notices": notices}
        return made.of_prompts(shown, answer) | {"notices": notices}
    finally:
        if tokenizer.image_reader:
            tokenizer.image_reader.store.clear()


def _length_percentiles(lengths: Sequence[int], limit: int) -> Report:
    values = np.percentile(lengths, list(_PERCENTILES.values()), method="nearest")
    return {name: int(value) for name, value in zip(_PERCENTILES, values, strict=True)} | {"limit": limit}
