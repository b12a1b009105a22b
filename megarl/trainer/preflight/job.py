"""The records that preflight produces: a checked recipe with its data, and the specs from which workers start."""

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
    """An LLM judge that megarl serves itself: its engine, and how its prompts are tokenised and answered."""

    engine: "EngineSpec"
    tokenizer: Tokenizer
    sampling: Sampling
    max_prompt_tokens: int


@dataclass(frozen=True)
class SessionSpec:
    """All that is needed to start a session's workers."""

    recipe: Recipe
    placement: Placement
    actor: "LearnerSpec"
    others: tuple["LearnerSpec", ...] = ()
    engine: "EngineSpec | None" = None  # None: the session only trains
    judge: "EngineSpec | None" = None
    agents: "RunnerSpec | None" = None

    def resuming(self) -> "SessionSpec":
        """Return the spec for a run whose trained models a checkpoint will fill, and so need not be loaded."""
        actor, *others = (replace(spec, resuming=not spec.frozen) for spec in (self.actor, *self.others))
        return replace(self, actor=actor, others=tuple(others))


@dataclass(frozen=True)
class Job:
    """An RL recipe that has passed its checks, with its tokenised prompts and the specs of its workers."""

    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: PromptTable
    val: PromptTable
    actor: "LearnerSpec"
    engine: "EngineSpec"
    new_stream: Callable[[], PromptStream[Prompt]]  # of `train`, from its start
    agents: "RunnerSpec | None" = None  # None: every episode is a single turn
    others: tuple["LearnerSpec", ...] = ()  # any reference, teachers, critic, reward model and judge
    reward_tokenizer: Tokenizer | None = None
    judge: ServedJudgeSpec | None = None

    @property
    def placement(self) -> Placement:
        return place(self.recipe)

    @property
    def probe_prompts(self) -> list[Prompt]:
        return self.train.probe_prompts + self.val.probe_prompts

    @property
    def scored_prompts(self) -> list[Prompt]:
        """Those of `probe_prompts` whose answers get a reward. Distillation alone scores only validation's."""
        return self.probe_prompts if self.recipe.algorithm.trains_on_reward else self.val.probe_prompts

    @property
    def val_sampling(self) -> Sampling:
        rollout, val = self.recipe.rollout, self.recipe.rollout.val
        settings = val.model_dump(include={"temperature", "top_p", "top_k"})
        return replace(self.actor.sampling.greedy(), max_tokens=rollout.val_response_tokens, **settings)

    @property
    def session(self) -> SessionSpec:
        judge = self.judge.engine if self.judge else None
        return SessionSpec(self.recipe, self.placement, self.actor, self.others, self.engine, judge, self.agents)
