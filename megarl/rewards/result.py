"""The result of scoring one answer."""

from typing import Literal, NamedTuple

Outage = Literal["certain", "possible"]


class Score(NamedTuple):
    value: float | None  # None: scoring failed
    metrics: dict[str, float]
    failure: str = ""
    answer: str | None = None
    raised: bool = False  # the failure was an exception or a crash, and not a time-out or a refusal to score
    outage: Outage | None = None  # whether a service that the scorer uses was down
