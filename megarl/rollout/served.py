"""What SGLang and vLLM have in common: ranks in processes of their own, whose receivers take commands."""

import asyncio
import contextlib
import importlib.util
import os
import sys
import traceback
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from megarl.cluster.object_store import ObjectReference
from megarl.cluster.ray.runtime import confine_ray_on_import
from megarl.cluster.workers import cancel_all
from megarl.errors import RunError
from megarl.rollout.engine import ABORT_INTERVAL_S, Engine, EngineSpec, Site
from megarl.rollout.metrics import LibraryMetrics
from megarl.rollout.requests import PartialCompletion, Request
from megarl.trajectory import Choices
from megarl.weights.sync.handover import half_the_threads
from megarl.weights.sync.receiver import InboxReader, Receiver, ReceiverSpec, StagingReceiver

Command = Literal["connect", "receive"]
Argument = list[str] | int  # every rank's link, or the number of a sync
_receivers: dict[nn.Module, InboxReader] = {}  # in a rank's process


class ServedEngine(Engine):
    def __init__(self, spec: EngineSpec, site: Site) -> None:
        super().__init__(spec.tokenizer)
        confine_ray_on_import()  # on one device this is the driver, whose next run may need the Ray that engines import
        site.scratch.mkdir()
        self._keeper = site.keeper
        self._metrics, self._unsent_links = LibraryMetrics(), list[str]()
        with self._metrics.capturing(site.scratch / "metrics") if spec.metrics else contextlib.nullcontext():
            self._launch(spec, site)

    def own_metrics(self) -> Iterable[Any]:
        return self._metrics.collect()

    async def connect(self, links: Sequence[Path]) -> None:
        self._unsent_links = list(map(str, links))  # until an update, the weights may have no memory

    async def _put(self, routes: Choices) -> ObjectReference[Choices]:
        """Store routes in a process that outlives the replica, so that its answers can be trained on if it is lost."""
        return await self._keeper.request("put", routes) if self._keeper else ObjectReference(routes)

    async def _receive(self, version: int, sync: int) -> None:
        await self._settle()
        if self._unsent_links:
            await self._command("connect", self._unsent_links)
            self._unsent_links = []
        await self._receive_and_flush(version, sync)

    async def _generate(self, request: Request, version: int) -> PartialCompletion:
        name = uuid.uuid4().hex  # SGLang aborts all requests whose names begin with the given one
        reply = asyncio.ensure_future(self._complete(request, version, name))
        try:
            return await asyncio.shield(reply)
        except asyncio.CancelledError:
            try:
                while not reply.done():
                    self._abort_request(name)
                    await asyncio.wait([reply], timeout=ABORT_INTERVAL_S)
            finally:
                await cancel_all([reply])
            raise

    @abstractmethod
    def _launch(self, spec: EngineSpec, site: Site) -> None: ...

    @abstractmethod
    async def _complete(self, request: Request, version: int, name: str) -> PartialCompletion:
        """Have the library run a request, under a name by which it can be aborted."""

    @abstractmethod
    def _abort_request(self, name: str) -> None: ...

    @abstractmethod
    async def _settle(self) -> None:
        """Wait until the library's scheduler, too, has let go of the requests that have ended."""

    @abstractmethod
    async def _receive_and_flush(self, version: int, sync: int) -> None:
        """Give the ranks the command to receive a sync, and then empty the prefix cache."""

    @abstractmethod
    async def _command(self, name: Command, argument: Argument) -> None:
        """Run `handle_weight_update` on every rank. Raises RunError with their failures."""


def handle_weight_update(
    model: nn.Module, rank: int, name: Command, argument: Any, rebuild: Callable[[], object]
) -> str | None:
    """Carry out a command inside an engine rank. `rebuild` renews what the library derives from weights.

    A failure is returned as text: SGLang would die of an exception, and vLLM would not wait for the other ranks.
    """
    try:
        match name:
            case "connect":
                link = ReceiverSpec.collect(Path(argument[rank]))
                _receivers[model] = StagingReceiver(model, link, *link.staged) if link.staged else Receiver(model, link)
            case "receive":
                with half_the_threads():
                    asyncio.run(_receivers[model].receive(argument))
                rebuild()
                _receivers[model].check()
    except Exception as error:
        return f"rank {rank}: {error if isinstance(error, RunError) else traceback.format_exc()}"
    return None


def expose_cuda_tools() -> None:
    """Put pip's `ninja` and CUDA libraries on the search paths, even if the environment was not activated.

    They build kernels with a bare `ninja`, and SGLang preloads a memory saver that needs libcudart before torch has it.
    """
    nvidia = importlib.util.find_spec("nvidia")
    libraries = [f"{root}/cu13/lib" for root in (nvidia and nvidia.submodule_search_locations) or ()]
    for variable, folders in (("PATH", [os.path.dirname(sys.executable)]), ("LD_LIBRARY_PATH", libraries)):
        if listed := dict.fromkeys(filter(None, [*os.environ.get(variable, "").split(os.pathsep), *folders])):
            os.environ[variable] = os.pathsep.join(listed)
