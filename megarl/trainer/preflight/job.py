"""A checked recipe with all that a run needs of its files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megarl.config.placement import Placement, place
from megarl.config.schema import Recipe
from megarl.data.prompt_table import PromptTable
from megarl.data.stream import PromptStream
from megarl.data.tokenizer import Tokenizer
from megarl.trajectory import Prompt, Sampling

if TYPE_CHECKING:
    from megarl.agents.runner import RunnerSpec
    from megarl.learners.learner import LearnerSpec
    from megarl.rollout.engine import EngineSpec


@dataclass(frozen=True)
class ServedJudgeSpec:
    engine: "EngineSpec"
    tokenizer: Tokenizer
    sampling: Sampling
    max_prompt_tokens: int


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: PromptTable
    val: PromptTable
    actor: "LearnerSpec"
    engine: "EngineSpec"
    new_stream: Callable[[], PromptStream[Prompt]]  # of `train`, from its start
    agents: "RunnerSpec | None" = None  # None: every episode is a single turn
    others: tuple["LearnerSpec", ...] = ()  # the reference, critic, reward model and judge, where they are needed
    reward_tokenizer: Tokenizer | None = None
    judge: ServedJudgeSpec | None = None

    @property
    def placement(self) -> Placement:
        return place(self.recipe)

    @property
    def probe_prompts(self) -> list[Prompt]:
        return self.train.probe_prompts + self.val.probe_prompts

    def resuming(self) -> "Job":
        """A checkpoint will fill the models that are trained. The reference still comes from `model.path`."""
        actor, *others = (replace(spec, resuming=not spec.frozen) for spec in (self.actor, *self.others))
        return replace(self, actor=actor, others=tuple(others))
