"""What runs inside a worker process: a table of objects, and calls to them."""

import gc
import inspect
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.cluster.object_store import ObjectReference
from megarl.errors import InputError, RunError, WorkerLostError


@dataclass(frozen=True)
class Resident:
    """As an argument, stands for another object in the same process."""

    key: int


class Host:
    """Every method is async so that, as a Ray actor, all of them run on one thread for the process's life."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)  # before the first call imports torch, which reads some of it
        self._objects: dict[int, Any] = {}

    async def create(self, key: int, factory: Callable[..., Any], args: Sequence[Any]) -> None:
        self._objects[key] = await self._run(factory, args)

    async def call(self, key: int, method: str, args: Sequence[Any]) -> Any:
        return await self._run(getattr(self._objects[key], method), args)

    async def put(self, value: Any) -> ObjectReference[Any]:
        """Hold a value for another process. A stash is lost with the process that made it."""
        return ObjectReference(value)

    async def clear(self, keys: Collection[int] | None = None) -> None:
        """Drop these objects or else all, newest first, closing those that have a `close`."""
        for key in [key for key in reversed(self._objects) if keys is None or key in keys]:
            resident = self._objects.pop(key, None)
            if hasattr(resident, "close"):
                await self._run(resident.close, ())
            del resident
        gc.collect()  # models lie in reference cycles, and keep their memory and their process groups' threads

    def _resolved(self, arg: Any) -> Any:
        return (
            self._objects[arg.key]
            if isinstance(arg, Resident)
            else arg.open()
            if isinstance(arg, ObjectReference)
            else arg
        )

    async def _run(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        try:
            result = function(*map(self._resolved, args))
            return await result if inspect.isawaitable(result) else result
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:  # as text, since not every exception survives pickling
            network = any(kind.__name__ == "DistError" for kind in type(error).__mro__)  # torch's, for NCCL and stores
            raise (WorkerLostError if network else RunError)(traceback.format_exc().rstrip()) from error
