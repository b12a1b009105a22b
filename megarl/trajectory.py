"""The records that everything passes around."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length", "turns", "error"]


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data file, rendered and tokenised."""

    tokens: Ints
    data_source: str = ""
    ground_truth: Any = None
    extra_info: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)  # for a model that has another template


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The engine and the trainer read the same one."""

    temperature: float  # 0 is greedy
    max_tokens: int
    stop_tokens: tuple[int, ...]  # empty: always generate `max_tokens`


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One attempt at a prompt, unpadded. Shapes are [response] (all tokens after the prompt) or [sampled]."""

    prompt: Prompt
    group: int  # attempts with the same group are compared with each other
    sample: int
    response: Ints  # [response]
    sampled: NDArray[np.bool_]  # [response]: True where the policy chose the token
    engine_log_probs: Floats  # [sampled]
    versions: Ints  # [sampled]: the weights that chose the token
    finish: Finish

    # Set by scoring.
    reward: float | None = None  # None: scoring failed, which is not a reward of 0
    reward_metrics: dict[str, float] = field(default_factory=dict)
    answer: str | None = None  # what the scorer took the final answer to be
    greedy_reward: float | None = None  # of a greedy answer to the same prompt, if the algorithm asks for one

    # Set on the way to an update, if the algorithm needs them. Each array is [sampled].
    old_log_probs: Floats | None = None  # the trainer's, before this step's updates
    reference_log_probs: Floats | None = None
    values: Floats | None = None  # the critic's, of the state before each token
    advantages: Floats | None = None
    returns: Floats | None = None  # what the critic should have said
    token_weight: float = 0.0  # what each sampled token's loss is multiplied by

    @property
    def sampled_count(self) -> int:
        return len(self.engine_log_probs)


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for trajectory in trajectories:
        groups[trajectory.group].append(trajectory)
    return [groups[number] for number in sorted(groups)]
