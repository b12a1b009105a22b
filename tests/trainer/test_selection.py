"""Which groups a step takes, whatever the order in which they finish. A test ends each group by hand."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from megarl.agents.single_turn import Episode
from megarl.config.loading import load_recipe
from megarl.data.stream import PromptStream
from megarl.trainer.loops.experience import _timings
from megarl.trainer.loops.groups import Groups
from megarl.trainer.loops.scoring import Failures
from megarl.trainer.loops.selection import FirstDrawn, first_finished

import tiny


class Rig:
    """Groups of two, whose rewards differ if `useful` says so of their number."""

    def __init__(self, useful, *keys):
        self.recipe, self._useful = load_recipe("quickstart", keys), useful
        self.stream = PromptStream(range(1000), [1000], self.recipe.data, 0)
        self.running, self.aborted = {}, set()
        self.scoring = SimpleNamespace(
            needs_devices=False,
            by_rules=self._unchanged,
            by_group=self._unchanged,
            on_shared_devices=self._unchanged,
            new_batch=lambda total: Failures(total, 1.0),
            end_batch=lambda _: None,
        )

    def groups(self):
        return Groups(lambda n, _: [Episode(None, n, i, None, ()) for i in range(2)], self._generate, self.scoring, 8)

    async def finish(self, *numbers):
        for number in numbers:
            self.running.pop(number).set()
        for _ in range(20):
            await asyncio.sleep(0)

    async def _generate(self, episode):
        try:
            await self.running.setdefault(episode.group, asyncio.Event()).wait()
        except asyncio.CancelledError:
            self.aborted.add(episode.group)
            self.running.pop(episode.group, None)
            raise
        return tiny.trajectory(
            [1], [2], episode.group, episode.sample, reward=episode.sample * self._useful(episode.group)
        )

    async def _unchanged(self, given, *_):
        return given


def numbers(groups):
    return [group.number for group in groups]


async def test_a_uniform_group_is_replaced_at_once_and_a_spare_one_is_aborted_and_drawn_again():
    rig = Rig(lambda number: number not in (1, 2), "algorithm.max_sampling_rounds=8")
    sampler = FirstDrawn(rig.recipe, 1, rig.stream, rig.groups(), in_rounds=False)
    await rig.finish()
    await rig.finish(1, 2)
    assert sorted(rig.running) == [0, 3, 4, 5]  # while 0 and 3 are still under way
    await rig.finish(3)
    assert sorted(rig.running) == [0, 4, 5, 6]  # only one in three has been useful so far
    await rig.finish(0, 4, 5)
    selection = await sampler.task
    assert (numbers(selection.chosen), numbers(selection.sampled), rig.aborted) == ([0, 3, 4, 5], [*range(6)], {6})
    assert list(rig.stream.draw(2)) == [6, 7]


@pytest.mark.parametrize("seed", range(10))
async def test_the_steps_prompts_and_ordered_parts_do_not_depend_on_what_finishes_first(seed, monkeypatch):
    monkeypatch.setattr("megarl.trainer.loops.selection._FEWEST_TOKENS", 9 if seed == 1 else 1)  # a group has 3
    random, useful = np.random.default_rng(seed), [n for n in range(200) if n % 3 and n % 7]
    rig = Rig(useful.__contains__, "algorithm.max_sampling_rounds=8", "run.prompts_per_step=16")
    for step in range(3):
        sampler = FirstDrawn(rig.recipe, step, rig.stream, rig.groups(), in_rounds=False)

        async def take(fixed_order, sampler=sampler):
            return [numbers(part) async for part in sampler.early(fixed_order)]

        await rig.finish()
        parts = asyncio.ensure_future(take(fixed_order=seed % 2))
        while not sampler.task.done():
            await rig.finish(*random.permutation(list(rig.running))[:1])
        expected, early = useful[16 * step : 16 * step + 16], await parts
        assert numbers(sampler.task.result().chosen) == expected
        if seed == 1:
            assert early == [expected[first : first + 3] for first in range(0, 15, 3)]
        elif seed % 2:
            assert early == [expected[first : first + 2] for first in range(0, 14, 2)]
        else:
            assert early and len(given := [n for part in early for n in part]) == len(set(given) & set(expected))


@pytest.mark.parametrize("placement", ["colocated", "split"])
@pytest.mark.parametrize(("extra", "bound"), [(1, 1), (4, 1), (3, 3), (12, 3)])
async def test_carried_groups_are_taken_in_time_even_if_the_oldest_always_finish_last(extra, bound, placement):
    cluster = f"cluster={{placement: {placement}, devices_per_node: 2}}"
    rig = Rig(lambda _: True, cluster, f"rollout.extra_prompts={extra}", f"run.max_staleness={bound}")
    groups, begun, ages = rig.groups(), {}, {}
    for step in range(1, 10):
        selecting = asyncio.ensure_future(first_finished(rig.recipe, step, 9, rig.stream, groups))
        await rig.finish()
        while not selecting.done():
            begun = dict.fromkeys(rig.running, step) | begun
            await rig.finish(max(rig.running))
        begun = dict.fromkeys(rig.running, step) | begun
        if placement == "split" and step < 9:  # the engines have the next step's groups during the update
            assert len(groups.members) >= 4
        ages |= {number: step - begun[number] for number in numbers(selecting.result().chosen)}
    assert sorted(ages) == list(range(36)) and max(ages.values()) == bound and not groups.members


async def test_the_failure_rate_is_a_share_of_the_episodes_that_ended_and_not_of_those_under_way():
    rig = Rig(lambda _: True, "rollout.extra_prompts=12")
    rig.scoring.end_batch = lambda failures: totals.append(failures.total)
    groups, totals = rig.groups(), []
    for step, finishing in ((1, range(4)), (2, range(4, 14))):
        selecting = asyncio.ensure_future(first_finished(rig.recipe, step, 9, rig.stream, groups))
        await rig.finish()
        await rig.finish(*finishing)
        await selecting
    await groups.aclose()
    assert totals == [8, 20]


async def test_a_steps_tail_is_its_wait_for_the_slowest_tenth_of_its_episodes(monkeypatch):
    now = 0.0
    for module in ("groups", "selection"):
        monkeypatch.setattr(f"megarl.trainer.loops.{module}.time", SimpleNamespace(perf_counter=lambda: now))
    rig = Rig(lambda _: True, "run.prompts_per_step=10")
    sampler = FirstDrawn(rig.recipe, 1, rig.stream, rig.groups(), False)
    await rig.finish()
    now = 3.0
    await rig.finish(*range(1, 10))
    now = 10.0
    await rig.finish(0)
    assert _timings(await sampler.task, 1.0) == {"timing_s/gen": 9, "timing_s/gen_tail": 7}
