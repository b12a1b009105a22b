"""The result of scoring one answer."""

from typing import Literal, NamedTuple

Outage = Literal["certain", "possible"]


class Score(NamedTuple):
    """The reward for one response with its metrics, or the reason why scoring failed."""

    value: float | None  # None: scoring failed
    metrics: dict[str, float]
    failure: str = ""  # why scoring failed
    answer: str | None = None  # what the scorer extracted (its `pred`), for majority votes
    raised: bool = False  # the failure was an exception or a crash, and not a time-out or a refusal to score
    outage: Outage | None = None  # whether a service that the scorer uses was down
