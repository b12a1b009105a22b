"""The code that runs inside a scoring process: it loads the recipe's reward functions, and sums them by weight."""

import asyncio
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from megarl.cluster.tracebacks import traceback_text
from megarl.config.agent import SandboxConfig
from megarl.config.plugins import load_function, short_reference
from megarl.config.reward import RewardConfig
from megarl.errors import InputError, shortened
from megarl.rewards.outages import outage_of
from megarl.rewards.result import Score
from megarl.rewards.scorers import SANDBOX, evaluate
from megarl.rewards.signatures import RewardSignature, read_signature
from megarl.trajectory import Trajectory, before_answer

_ANSWER_CHARS, _NAME_CHARS = 10_000, 200  # how much is kept of a `pred`, and of a metric's name


class Needs(NamedTuple):
    """Which forms of an answer the reward functions read. Each costs time to decode or to send."""

    solution: bool = True
    last_turn: bool = True
    trajectory: bool = False
    columns: bool = False
    answers: bool = True  # some function scores one answer at a time
    groups: bool = False  # some function scores a whole group at once


class _Term(NamedTuple):
    """One reward function, with its weight in the total reward."""

    function: Callable[..., Any]
    weight: float
    signature: RewardSignature
    built_in: bool = False


class RewardFunctions:
    """The recipe's reward functions, loaded in a scoring process: the main one ("rule") and those in `reward.terms`."""

    def __init__(self, config: RewardConfig, sandbox: SandboxConfig) -> None:
        SANDBOX.set(sandbox)  # so that a built-in scorer finds it, even when a user's function calls one
        terms: dict[str, _Term] = {}
        if config.function is not None:
            terms["rule"] = _load("reward.function", config.function, config.kwargs, config.scorer_weight)
        elif config.uses_built_in:
            terms["rule"] = _Term(evaluate, config.scorer_weight, read_signature("", evaluate, ()), built_in=True)
        for name, term in config.terms.items():
            terms[name] = _load(f"reward.terms.{name}.function", term.function, term.kwargs, term.weight)
        self._of_answers = {name: term for name, term in terms.items() if not term.signature.scores_groups}
        self._of_groups = {name: term for name, term in terms.items() if term.signature.scores_groups}
        self._rule_alone = config.rule_is_alone
        self._has_other_parts = bool(self._of_answers or config.model or config.judge)
        self._runner, self._episode_info = asyncio.Runner(), config.episode_info
        if config.episode_info and "rule" in self._of_groups:
            raise InputError("reward.episode_info is for a function of one answer; this one can take `trajectories`")

    def needs(self) -> Needs:
        terms = self._of_answers.values()
        return Needs(
            solution=any(not term.built_in for term in terms),
            last_turn=any(term.built_in for term in terms),
            trajectory=self._episode_info or any(term.signature.names("trajectory") for term in terms),
            columns=any(term.signature.reads_columns for term in terms),
            answers=bool(terms),
            groups=bool(self._of_groups),
        )

    def score(self, row: dict[str, Any], solution: str, last_turn: str, trajectory: Trajectory | None) -> Score:
        """Return the weighted sum of the functions of one answer. If any fails, so does the whole score."""
        return _or_failure(self._summed, row, solution, last_turn, trajectory)

    def score_group(self, group: Sequence[Trajectory], solutions: Sequence[str]) -> Score:
        """Return, as the score's `members`, each answer's weighted sum of the functions that score a group at once."""
        return _or_failure(self._summed_for_group, group, solutions)

    def _summed(self, row: dict[str, Any], solution: str, last_turn: str, trajectory: Trajectory | None) -> Score:
        total = Score(0.0, {})
        for name, term in self._of_answers.items():
            text = last_turn if term.built_in else solution
            more = _episode_info(trajectory) if self._episode_info and name == "rule" else {}
            offered = row | {"extra_info": row["extra_info"] | more, "solution_str": text, "completion": text}
            if term.signature.names("trajectory"):
                offered["trajectory"] = trajectory
            total = total.joined(self._as_part(name, term, _interpret(self._call(term, offered))))
            if total.value is None:
                break
        return total

    def _summed_for_group(self, group: Sequence[Trajectory], solutions: Sequence[str]) -> Score:
        """As in TRL, a function returns None for an answer that it does not apply to."""
        parts: list[list[Score]] = [[] for _ in group]
        for name, term in self._of_groups.items():
            logged: dict[str, Any] = {}
            offered = _group_arguments(group, solutions) | {"log_metric": logged.__setitem__}
            results = _one_for_each(self._call(term, offered), len(group), term.signature.label)
            for answer_parts, result in zip(parts, results, strict=True):
                if result is not None:
                    score = _interpret(result)
                    score = score._replace(metrics=finite_numbers(logged) | score.metrics)
                    answer_parts.append(self._as_part(name, term, score))
        unscored = Score(0.0, {}) if self._has_other_parts else Score(None, {}, "every reward function returned None")
        members = (functools.reduce(Score.joined, answer_parts or [unscored]) for answer_parts in parts)
        return Score(0.0, {}, members=tuple(members))

    def _call(self, term: _Term, offered: Mapping[str, Any]) -> Any:
        result = term.function(**term.signature.arguments(offered))
        return self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result

    def _as_part(self, name: str, term: _Term, score: Score) -> Score:
        """Weight one function's score, and name its metrics after its term."""
        if score.value is None:
            return score
        prefix = "" if name == "rule" else f"{name}/"
        metrics = {prefix + key: item for key, item in score.metrics.items()}
        if not self._rule_alone:
            metrics[name] = score.value
        return score._replace(value=term.weight * score.value, metrics=metrics)


def _or_failure(scoring: Callable[..., Score], *arguments: Any) -> Score:
    try:
        return scoring(*arguments)
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        return Score(None, {}, traceback_text(error), raised=True, outage=outage_of(error))


def _group_arguments(group: Sequence[Trajectory], solutions: Sequence[str]) -> dict[str, Any]:
    """Return what a function of a group can take: a list for each column, and TRL's and verl's names for the rest."""
    rows = [trajectory.prompt.columns for trajectory in group]
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    plurals = {f"{name}s": columns[name] for name in ("data_source", "ground_truth", "extra_info")}
    prompts = columns.pop("prompt")
    return {
        **plurals,
        **columns,
        "prompts": prompts,
        "completions": list(map(_trl_completion, group, solutions)),
        "completion_ids": [trajectory.response.tolist() for trajectory in group],
        "solution_strs": list(solutions),
        "trajectories": list(group),
    }


def _trl_completion(trajectory: Trajectory, solution: str) -> Any:
    """Return an answer in its prompt's form, as TRL does: as text, or as the messages that follow the prompt."""
    if trajectory.prompt.is_text:
        return solution
    if trajectory.turns:
        return trajectory.messages[len(before_answer(trajectory.prompt.messages)) :]
    return [{"role": "assistant", "content": solution}]


def _one_for_each(result: Any, count: int, label: str) -> list[Any]:
    if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set):
        result = scores = list(result)
        if len(scores) == count:
            return scores
    raise InputError(f"{label} must return a list with a score for each of its {count} answer(s), not {result!r:.200}")


def finite(value: Any) -> float | None:
    """Return `value` as a float if it is a finite number, and otherwise None. Text is never a number."""
    try:
        return None if isinstance(value, str | bytes) or not math.isfinite(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def finite_numbers(fields: Mapping[Any, Any]) -> dict[str, float]:
    """Return the entries of `fields` whose values are finite numbers, with overlong names shortened."""
    numbers = {shortened(str(name), _NAME_CHARS): finite(item) for name, item in fields.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _load(key: str, reference: str, kwargs: Mapping[str, Any], weight: float) -> _Term:
    function = load_function(key, reference)
    signature = read_signature(f"{key}={short_reference(reference)}", function, kwargs)
    return _Term(functools.partial(function, **kwargs), weight, signature)


def _episode_info(trajectory: Trajectory | None) -> dict[str, Any]:
    """Return the per-turn fields that verl's agent loop adds to a reward function's `extra_info`."""
    turns = trajectory.turns if trajectory else ()
    new_messages = trajectory.messages[len(before_answer(trajectory.prompt.messages)) :] if trajectory else []
    calls = [bool(message.get("tool_calls")) for message in new_messages if message["role"] == "assistant"]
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
    """Convert what a reward function returned, a number or a dict with `score`, to a `Score`."""
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    value = finite(fields.pop("score", None))
    if value is None:
        return Score(None, {}, f"it returned {result!r:.200}, not a finite number or a dict with one as `score`")
    answer = fields.pop("pred", None)  # verl's name for the extracted answer
    return Score(
        value, finite_numbers(fields), answer=None if answer is None else shortened(str(answer), _ANSWER_CHARS)
    )
