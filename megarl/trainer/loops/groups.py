"""The groups that are under way for training: each is generated and scored as a task of its own."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from megarl.agents.episodes import RunEpisode
from megarl.agents.single_turn import Episode
from megarl.cluster.workers import cancel_all, together
from megarl.trainer.loops.scoring import Scoring
from megarl.trajectory import Prompt, Trajectory

GREEDY_SAMPLE = 1 << 30  # the number of a group's greedy answer, which is a baseline and is not trained on


@dataclass(eq=False)
class Group:
    """The answers to one prompt."""

    number: int  # of its draw
    due: int  # the last step that may train on it
    episodes: int
    task: asyncio.Task[list[Trajectory]]  # generates and scores them, but not with models on the actor's devices
    ends: list[float]  # when each episode had been generated and scored by the rules, by time.perf_counter
    scored: bool = False
    trajectories: list[Trajectory] = field(default_factory=list)  # once it is scored, with their whole rewards
    has_unequal_rewards: bool = False


class Groups:
    """A set of groups that have been begun, and that no step has taken yet."""

    def __init__(
        self, episodes_of: Callable[[int, Prompt], list[Episode]], generate: RunEpisode, scoring: Scoring, per_step: int
    ) -> None:
        """`per_step` is a step's number of episodes.

        `reward.max_failure_rate` is a share of that number, or of the episodes that have ended if those are more.
        """
        self.members: list[Group] = []  # in the order in which they were begun
        self._episodes_of, self._generate, self._scoring, self._per_step = episodes_of, generate, scoring, per_step
        self._failures, self._ended = scoring.new_batch(per_step), 0  # of the episodes since the last `take`
        self.unscored = 0  # the number of members that are not yet scored
        self._generated: list[Group] = []  # the unscored members whose task has ended
        self._changed = asyncio.Event()

    def begin(self, prompts: Mapping[int, Prompt], due: int) -> None:
        for number, prompt in prompts.items():
            episodes, ends = self._episodes_of(number, prompt), list[float]()
            group = Group(number, due, len(episodes), asyncio.create_task(self._run(episodes, ends)), ends)
            group.task.add_done_callback(partial(self._note_end, group))
            self.members.append(group)
            self.unscored += 1

    async def advance(self, enough: Callable[[], bool]) -> list[Group]:
        """Wait until some more groups are scored, and return them. Raises the error of any that failed.

        Scoring on the actor's devices interrupts generation, so it waits until `enough()` have been generated.
        """
        while True:
            self._changed.clear()
            # A model's batch must not depend on the order of arrival. Otherwise it is quicker to look at no others.
            ended = self.members if self._scoring.needs_devices else self._generated
            generated = {group: group.task.result() for group in ended if not group.scored and group.task.done()}
            if generated and (not self._scoring.needs_devices or enough()):
                break
            await self._changed.wait()
        self._generated = []
        scored = iter(await self._scoring.on_shared_devices(list(itertools.chain(*generated.values())), self._noted))
        for group in generated:
            group.trajectories = _with_baseline(list(itertools.islice(scored, group.episodes)))
            group.scored, group.has_unequal_rewards = True, len({t.reward for t in group.trajectories} - {None}) > 1
        self.unscored -= len(generated)
        return list(generated)

    def take(self, groups: Collection[Group]) -> None:
        """Remove the groups that a step has used up, and report the failures since the step before."""
        taken = set(groups)
        self.members = [group for group in self.members if group not in taken]
        failures, self._failures, self._ended = self._failures, self._scoring.new_batch(self._per_step), 0
        self._scoring.end_batch(failures)

    async def aclose(self) -> None:
        """Abort the groups that are left."""
        await cancel_all([group.task for group in self.members])

    def _note_end(self, group: Group, _: object) -> None:
        self._generated.append(group)
        self._changed.set()

    async def _run(self, episodes: list[Episode], ends: list[float]) -> list[Trajectory]:
        async def run(episode: Episode) -> Trajectory:
            trajectory = await self._scoring.by_rules(await self._generate(episode))
            ends.append(time.perf_counter())
            self._ended += 1
            self._failures.total = max(self._ended, self._per_step)
            return self._noted(trajectory)

        return await self._scoring.by_group(await together(map(run, episodes)), self._noted)

    def _noted(self, trajectory: Trajectory) -> Trajectory:
        """Count a failure for the step that is under way now, which need not be the one that began the group."""
        return self._failures.noted(trajectory)


def _with_baseline(group: list[Trajectory]) -> list[Trajectory]:
    """Turn the reward of a group's greedy answer, if it has one, into the others' baseline, as ReMax needs."""
    *others, greedy = group
    if greedy.sample != GREEDY_SAMPLE:
        return group
    # Without its baseline an answer cannot be judged, so it fails along with the greedy one.
    return [replace(t, greedy_reward=greedy.reward, reward=None if greedy.reward is None else t.reward) for t in others]
