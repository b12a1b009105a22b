"""Running reward functions in child processes, so that they can use signals and one that hangs can be killed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from megarl.cluster.child import CallTimeoutError, Child, ChildLostError
from megarl.config.agent import SandboxConfig
from megarl.config.reward import RewardConfig
from megarl.errors import InputError, RunError
from megarl.rewards.result import Score
from megarl.rewards.terms import RewardFunctions
from megarl.trajectory import Prompt, Trajectory


class RewardPool:
    """A pool of `reward.workers` processes that score responses with the recipe's reward functions."""

    def __init__(self, config: RewardConfig, sandbox: SandboxConfig | None = None) -> None:
        self._config, self._wants_trajectory = config, False
        self._scorers = [Child(RewardFunctions, config, sandbox or SandboxConfig()) for _ in range(config.workers)]
        self._free: asyncio.LifoQueue[Child] = asyncio.LifoQueue()
        for scorer in reversed(self._scorers):
            self._free.put_nowait(scorer)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the pool open for the block, and stop its processes afterwards.

        One process starts at once, so that a reward function that cannot be loaded stops the run early.
        """
        try:
            try:
                self._wants_trajectory = await self._scorers[0].call("wants_trajectory", timeout_s=60)
            except ChildLostError as error:
                raise InputError(f"while it imported the reward functions, the scorer's process {error}") from None
            yield
        finally:
            for scorer in self._scorers:
                scorer.stop()

    async def score(self, prompt: Prompt, solution: str, trajectory: Trajectory | None = None) -> Score:
        """Score one response in a free process. A timeout, a crash or an exception gives a `Score` whose value is None.

        The built-in scorers read only the last turn, since an answer in a tool's output is not the model's.
        """
        last_turn = trajectory.last_words if trajectory else solution
        arguments = prompt.row, solution, last_turn, trajectory if self._wants_trajectory else None
        scorer = await self._free.get()
        try:
            return await self._score_on(scorer, arguments)
        except CallTimeoutError as error:
            return Score(None, {}, f"the scorer {error}", outage="possible")
        except ChildLostError as error:
            return Score(None, {}, f"the scorer {error}", raised=True)
        except (InputError, RunError) as error:
            return Score(None, {}, str(error), raised=True)
        except asyncio.CancelledError:
            scorer.stop()  # or the next sample would spend its deadline waiting for this one
            raise
        finally:
            self._free.put_nowait(scorer)

    async def _score_on(self, scorer: Child, arguments: Sequence[Any]) -> Score:
        """Score in the given process, and retry once in a new one if it dies. A timeout is not retried.

        A process may be killed, or run out of memory, through no fault of the answer.
        """
        try:
            score: Score = await scorer.call("score", *arguments, timeout_s=self._config.timeout_s)
        except CallTimeoutError:
            raise
        except ChildLostError:
            score = await scorer.call("score", *arguments, timeout_s=self._config.timeout_s)
        return score
