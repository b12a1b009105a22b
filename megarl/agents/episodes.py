"""The driver's way to run any episode: a single turn by itself, and the others on its runners."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

from megarl.agents.runner import Runner, RunnerSpec
from megarl.agents.single_turn import Episode, single_turn
from megarl.cluster.workers import Process, WorkerGroup
from megarl.rollout.router import Router
from megarl.trajectory import Trajectory

RunEpisode = Callable[[Episode], Awaitable[Trajectory]]


@contextlib.asynccontextmanager
async def open_episodes(
    spec: RunnerSpec | None, router: Router, processes: Sequence[Process] = ()
) -> AsyncIterator[RunEpisode]:
    """With no `processes`, episodes run in this one. A group stays with one runner, and so with one replica."""
    if spec is None:
        yield partial(single_turn, router=router)
        return
    async with contextlib.AsyncExitStack() as stack:
        runners: list[RunEpisode]
        if processes:
            args = [(spec, router.for_worker(index, len(processes))) for index in range(len(processes))]
            group = await WorkerGroup.create("episode worker", processes, Runner, args)
            await group.call(Runner.start)
            runners = [partial(worker.call, Runner.run) for worker in group.workers]
        else:
            runner = Runner(spec, router)
            stack.push_async_callback(runner.close)
            await runner.start()
            runners = [runner.run]
        gc.freeze()  # thousands of episodes set off full collections, each of which would walk all of torch's objects
        stack.callback(gc.unfreeze)
        at_once = spec.config.episodes_at_once(len(runners))
        slots = asyncio.Semaphore(at_once) if at_once else contextlib.nullcontext()

        async def run(episode: Episode) -> Trajectory:
            if episode.prompt.loop is None:
                return await single_turn(episode, router)
            async with slots:
                return await runners[episode.group % len(runners)](episode)

        yield run
