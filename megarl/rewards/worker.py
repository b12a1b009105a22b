"""A scoring process. Its standard input is a socket, on which it answers each pickled message with a `Score`."""

import asyncio
import ctypes
import functools
import inspect
import math
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from megarl.cluster.signals import stay_deaf_alone
from megarl.config.plugins import load_function
from megarl.errors import InputError
from megarl.rewards.scorers import evaluate

LENGTH_BYTES = 8
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_PR_SET_PDEATHSIG = 1


class Score(NamedTuple):
    value: float | None  # None: scoring failed
    metrics: dict[str, float]
    failure: str = ""
    answer: str | None = None


def frame(message: Any) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(LENGTH_BYTES) + payload


def serve() -> None:
    stay_deaf_alone()
    if sys.platform == "linux":  # a scorer in an endless loop would never notice that its driver is gone
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    function = None
    with asyncio.Runner() as runner:
        while size := int.from_bytes(requests.read(LENGTH_BYTES)):
            message = pickle.loads(requests.read(size))
            try:
                if function is None:
                    function, reply = _load(*message), Score(None, {})
                else:
                    result = function(**message)
                    reply = _interpret(runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
            except InputError as error:
                reply = Score(None, {}, str(error))
            except Exception:
                reply = Score(None, {}, traceback.format_exc())
            replies.write(frame(reply))
            replies.flush()


def _load(reference: str | None, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    if reference is None:
        return evaluate
    function = load_function("reward.function", reference)
    try:
        inspect.signature(function).bind(**dict.fromkeys(_ARGUMENTS), **kwargs)
    except TypeError as error:
        names = ", ".join([*_ARGUMENTS, *kwargs])
        raise InputError(f"reward.function={reference} must take the keywords {names}: {error}") from None
    return functools.partial(function, **kwargs)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _interpret(result: Any) -> Score:
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    value = _finite(fields.pop("score", None))
    if value is None:
        return Score(None, {}, f"it returned {result!r:.200}, not a finite number or a dict with one as `score`")
    answer = fields.pop("pred", None)  # verl's name for it
    metrics = {str(name): number for name, item in fields.items() if (number := _finite(item)) is not None}
    return Score(value, metrics, answer=None if answer is None else str(answer))


def _finite(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) or not math.isfinite(value) else float(value)
    except (TypeError, ValueError):
        return None
