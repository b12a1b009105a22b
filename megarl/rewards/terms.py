"""What runs in a scoring process: the recipe's scorers, and their weighted sum."""

import asyncio
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from megarl.cluster.tracebacks import traceback_text
from megarl.config.agent import SandboxConfig
from megarl.config.plugins import load_function
from megarl.config.reward import RewardConfig
from megarl.errors import InputError, shortened
from megarl.rewards.outages import outage_of
from megarl.rewards.result import Score
from megarl.rewards.scorers import SANDBOX, evaluate
from megarl.trajectory import Trajectory

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_ANSWER_CHARS, _NAME_CHARS = 10_000, 200  # that are kept of a `pred`, and of a metric's name


class _Term(NamedTuple):
    function: Callable[..., Any]
    weight: float
    built_in: bool = False
    wants_trajectory: bool = False


class Scorers:
    def __init__(self, config: RewardConfig, sandbox: SandboxConfig) -> None:
        SANDBOX.set(sandbox)  # also for a user's function that calls a built-in one
        self._terms: dict[str, _Term] = {}
        if config.function is not None:
            self._terms["rule"] = _load("reward.function", config.function, config.kwargs, config.scorer_weight)
        elif config.uses_built_in:
            self._terms["rule"] = _Term(evaluate, config.scorer_weight, True)
        for name, term in config.terms.items():
            self._terms[name] = _load(f"reward.terms.{name}.function", term.function, term.kwargs, term.weight)
        self._rule_alone = not (config.terms or config.model or config.judge) and config.scorer_weight == 1
        self._runner, self._episode_info = asyncio.Runner(), config.episode_info

    def wants_trajectory(self) -> bool:
        return self._episode_info or any(term.wants_trajectory for term in self._terms.values())

    def score(self, row: dict[str, Any], solution: str, last_turn: str, trajectory: Trajectory | None) -> Score:
        try:
            return self._summed(row, solution, last_turn, trajectory)
        except (InputError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            return Score(None, {}, traceback_text(error), raised=True, outage=outage_of(error))

    def _summed(self, row: dict[str, Any], solution: str, last_turn: str, trajectory: Trajectory | None) -> Score:
        total, metrics, answer = 0.0, dict[str, float](), None
        for name, term in self._terms.items():
            text = last_turn if term.built_in else solution
            more = _episode_info(trajectory) if self._episode_info and name == "rule" else {}
            result = term.function(
                **row | {"extra_info": row["extra_info"] | more},
                solution_str=text,
                **({"trajectory": trajectory} if term.wants_trajectory else {}),
            )
            own = _interpret(self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
            if own.value is None:
                return own
            total, answer = total + term.weight * own.value, answer or own.answer
            metrics |= own.metrics if name == "rule" else {f"{name}/{key}": item for key, item in own.metrics.items()}
            metrics |= {} if self._rule_alone else {name: own.value}
        return Score(total, metrics, answer=answer)


def finite(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) or not math.isfinite(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def finite_numbers(fields: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {shortened(str(name), _NAME_CHARS): finite(item) for name, item in fields.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _load(key: str, reference: str, kwargs: Mapping[str, Any], weight: float) -> _Term:
    function = load_function(key, reference)
    signature = inspect.signature(function)
    wants_trajectory = "trajectory" in signature.parameters
    names = [*_ARGUMENTS, *(["trajectory"] if wants_trajectory else [])]
    try:
        signature.bind(**dict.fromkeys(names), **kwargs)
    except TypeError as error:
        raise InputError(f"{key}={reference} must take the keywords {', '.join([*names, *kwargs])}: {error}") from None
    return _Term(functools.partial(function, **kwargs), weight, wants_trajectory=wants_trajectory)


def _episode_info(trajectory: Trajectory | None) -> dict[str, Any]:
    turns, said = (trajectory.turns, trajectory.messages[len(trajectory.prompt.messages) :]) if trajectory else ((), [])
    calls = [bool(message.get("tool_calls")) for message in said if message["role"] == "assistant"]
    rewards = list(zip(calls, (turn.reward for turn in turns), strict=False))
    return {
        "num_turns": trajectory.verl_turns if trajectory else 2,
        "rollout_reward_scores": {},
        "tool_rewards": [reward for called, reward in rewards if called],
        "turn_scores": [reward for called, reward in rewards if not called],
    }


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _interpret(result: Any) -> Score:
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    value = finite(fields.pop("score", None))
    if value is None:
        return Score(None, {}, f"it returned {result!r:.200}, not a finite number or a dict with one as `score`")
    answer = fields.pop("pred", None)  # verl's name for it
    return Score(
        value, finite_numbers(fields), answer=None if answer is None else shortened(str(answer), _ANSWER_CHARS)
    )
