"""The groups that are under way for training: each is generated and scored as a task of its own."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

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
    task: asyncio.Task[list[Trajectory]]  # which scores them by the rules alone
    trajectories: list[Trajectory] | None = None  # with their whole rewards

    @property
    def scored(self) -> bool:
        return self.trajectories is not None

    @property
    def has_unequal_rewards(self) -> bool:
        return len({member.reward for member in self.trajectories or ()} - {None}) > 1


class Groups:
    """A set of groups that have been begun, and that no step has taken yet."""

    def __init__(
        self, episodes_of: Callable[[int, Prompt], list[Episode]], generate: RunEpisode, scoring: Scoring, per_step: int
    ) -> None:
        """`per_step` is the number of episodes in a step, of which `reward.max_failure_rate` is a share."""
        self.members: list[Group] = []  # in the order in which they were begun
        self._episodes_of, self._generate, self._scoring, self._per_step = episodes_of, generate, scoring, per_step
        self._failures = scoring.new_batch(per_step)
        self._changed = asyncio.Event()

    def begin(self, prompts: Mapping[int, Prompt], due: int) -> None:
        for number, prompt in prompts.items():
            episodes = self._episodes_of(number, prompt)
            task = asyncio.create_task(self._run(episodes))
            task.add_done_callback(lambda _: self._changed.set())
            self.members.append(Group(number, due, len(episodes), task))
        self._failures.total = max(sum(group.episodes for group in self.members), self._per_step)

    async def advance(self, enough: Callable[[], bool]) -> None:
        """Wait until some more groups are scored, and raise the error of any that failed.

        Scoring on the devices interrupts generation, so it waits until `enough()` have been generated.
        """
        while True:
            self._changed.clear()
            generated = {group: group.task.result() for group in self.members if group.task.done() and not group.scored}
            if generated and (not self._scoring.needs_devices or enough()):
                break
            await self._changed.wait()
        scored = iter(await self._scoring.on_devices(list(itertools.chain(*generated.values())), self._failures))
        for group in generated:
            group.trajectories = _with_baseline(list(itertools.islice(scored, group.episodes)))

    def take(self, groups: Collection[Group]) -> None:
        """Remove the groups that a step has used up, and report the failures since the step before."""
        taken = set(groups)
        self.members = [group for group in self.members if group not in taken]
        failures, self._failures = self._failures, self._scoring.new_batch(self._per_step)
        self._scoring.end_batch(failures)

    async def aclose(self) -> None:
        """Abort the groups that are left."""
        await cancel_all([group.task for group in self.members])

    async def _run(self, episodes: list[Episode]) -> list[Trajectory]:
        async def run(episode: Episode) -> Trajectory:
            trajectory = await self._scoring.by_rules(await self._generate(episode))
            return self._failures.noted(trajectory)

        return await together(map(run, episodes))


def _with_baseline(group: list[Trajectory]) -> list[Trajectory]:
    """Turn the reward of a group's greedy answer, if it has one, into the others' baseline, as ReMax needs."""
    *others, greedy = group
    if greedy.sample != GREEDY_SAMPLE:
        return group
    # Without its baseline an answer cannot be judged, so it fails along with the greedy one.
    return [replace(t, greedy_reward=greedy.reward, reward=None if greedy.reward is None else t.reward) for t in others]
