"""A reward model: a one-label sequence classifier, scored on a frozen learner."""

from collections.abc import Sequence

import numpy as np

from megarl.data.tokenizer import Tokenizer
from megarl.learners.group import LearnerGroup
from megarl.trajectory import Prompt, Trajectory, as_if_sampled, before_answer
from megarl.weights.files.folder import read_json

_NEXT = np.zeros(1, np.int32)  # the head reads the row that would predict this token: the text's last


class RewardModel:
    def __init__(self, learner: LearnerGroup, tokenizer: Tokenizer) -> None:
        self.learner, self._tokenizer = learner, tokenizer
        self._padding = read_json(learner.spec.model.path / "config.json").get("pad_token_id")

    async def scores(self, batch: Sequence[Trajectory]) -> list[float | None]:
        """Each last turn is read with its prompt, in the reward model's own template. None: too long, or not finite."""
        inputs = list(map(self._input, batch))
        fitting = [item for item in inputs if len(item.prompt.tokens) <= self.learner.spec.max_tokens]
        found = {item: float(own[0]) for item, own in zip(fitting, await self.learner.outputs(fitting), strict=True)}
        return [found[item] if np.isfinite(found.get(item, np.nan)) else None for item in inputs]

    def _input(self, trajectory: Trajectory) -> Trajectory:
        asked = before_answer(trajectory.prompt.messages)
        messages = [*asked, {"role": "assistant", "content": trajectory.last_words}]
        text = self._tokenizer.render("reward.model", messages, for_generation=False)
        tokens, _ = self._tokenizer.encode_with_offsets("reward.model", text)
        # transformers scores the last token that is not padding, and an end token often doubles as that.
        tokens = tokens[: int(np.flatnonzero(tokens != self._padding).max(initial=0)) + 1]
        return as_if_sampled(Prompt(tokens), _NEXT, group=trajectory.group, sample=trajectory.sample)
