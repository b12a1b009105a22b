"""Runners in processes of their own, each of which is replaced alone if it is lost."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from megarl.agents.runner import Runner, RunnerSpec
from megarl.agents.single_turn import Episode
from megarl.cluster.replaceable import MAX_REPLACEMENTS, Replaceable
from megarl.cluster.workers import Cluster, Process, Worker, cancel_all, together
from megarl.errors import RunError, WorkerLostError
from megarl.rollout.router import EnginesLostError, Router, WorkerRouter
from megarl.trajectory import Trajectory


@dataclass(frozen=True)
class EpisodeHosts:
    cluster: Cluster
    devices: Sequence[int]  # each gets a worker on its node
    notice: Callable[[str], None]  # is told of each worker that is lost or replaced


class EpisodeWorkers:
    """A lost worker's episodes start again from their prompts, on the others or, failing that, on its replacement."""

    def __init__(self, spec: RunnerSpec, router: Router, hosts: EpisodeHosts) -> None:
        self._spec, self._router, self._hosts = spec, router, hosts
        self._places = [
            Replaceable(_name(i), hosts.cluster, partial(self._spawn, i), partial(self._build, i), hosts.notice)
            for i in range(len(hosts.devices))
        ]
        self._watchers: dict[int, asyncio.Task[None]] = {}  # by the worker's number

    async def start(self) -> None:
        await together(place.start() for place in self._places)

    async def close(self) -> None:
        await cancel_all(list(self._watchers.values()))
        for place in self._places:
            await place.close()

    async def run(self, episode: Episode) -> Trajectory:
        losses = 0
        while True:
            place, runner = await self._choose(episode.group)
            try:
                trajectory = await runner.call(Runner.run, episode)
            except EnginesLostError:
                raise
            except WorkerLostError as error:
                _lose(place, runner, error)
                losses += 1
                if losses > MAX_REPLACEMENTS:  # the episode itself may be what kills them
                    raise WorkerLostError(
                        f"{losses} episode workers in a row were lost while they had one episode. Last, {error}"
                    ) from error
            else:
                place.mark_healthy()
                return trajectory

    async def _choose(self, group: int) -> tuple[Replaceable[Runner], Worker[Runner]]:
        """The group's own worker if it is running, and otherwise another."""
        while True:
            for place in self._places:
                place.raise_failure()
            usual = self._places[group % len(self._places)]
            if usual.worker is not None:
                return usual, usual.worker
            if running := [(place, place.worker) for place in self._places if place.worker is not None]:
                return running[group // len(self._places) % len(running)]
            await asyncio.wait([place.replace() for place in self._places], return_when=asyncio.FIRST_COMPLETED)

    def _spawn(self, number: int) -> list[Process]:
        return [self._hosts.cluster.process_beside(self._hosts.devices[number], _name(number))]

    async def _build(self, number: int, processes: Sequence[Process]) -> Worker[Runner]:
        (process,), name = processes, _name(number)
        router = await Worker.create(name, process, _as_it_is, self._router.for_worker(number, len(self._places)))
        runner = await Worker.create(name, process, Runner, self._spec, router)
        await runner.call(Runner.start)
        if number in self._watchers:
            await cancel_all([self._watchers[number]])
            self._hosts.notice(f"Replaced {name}")
        self._watchers[number] = asyncio.create_task(self._watch(self._places[number], runner, router))
        return runner

    async def _watch(self, place: Replaceable[Runner], runner: Worker[Runner], router: Worker[WorkerRouter]) -> None:
        """Keep the worker's router up to date. This also notices the loss of a worker that has no episode."""
        try:
            await self._router.keep_in_step(router)
        except RunError as error:
            _lose(place, runner, error)


def _name(number: int) -> str:
    return f"episode worker {number}"


def _as_it_is(router: WorkerRouter) -> WorkerRouter:
    return router


def _lose(place: Replaceable[Runner], runner: Worker[Runner], error: RunError) -> None:
    """Each of the worker's episodes notices the loss, and the first of them acts on it."""
    if place.worker is runner:
        place.lose(str(error))
        place.replace()
