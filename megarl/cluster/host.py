"""The server side of a worker process: it holds objects by key, and runs the driver's calls to their methods."""

import gc
import inspect
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.cluster.collector import few_collections
from megarl.cluster.object_store import ObjectReference
from megarl.errors import InputError, RunError, WorkerLostError


@dataclass(frozen=True)
class HostedObject:
    """A placeholder in a call's arguments that the worker process replaces with one of the objects that it holds."""

    key: int


class Host:
    """Holds the objects of one worker process, and creates, calls and closes them for the driver.

    Every method is async so that, in a Ray actor, all of them run on one thread for the life of the process.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)  # before the first call imports torch, which reads some of it
        self._objects: dict[int, Any] = {}

    async def create(self, key: int, factory: Callable[..., Any], args: Sequence[Any]) -> None:
        with few_collections():
            self._objects[key] = await self._run(factory, args)

    async def call(self, key: int, method: str, args: Sequence[Any]) -> Any:
        return await self._run(getattr(self._objects[key], method), args)

    async def put(self, value: Any) -> ObjectReference[Any]:
        """Put a value in the object store on behalf of another process, and return its reference.

        A reference is lost with the process that made it, so a replaceable worker asks a longer-lived one to make it.
        """
        return ObjectReference(value)

    async def clear(self, keys: Collection[int] | None = None) -> None:
        """Drop the objects with these keys, or all of them, newest first. Those with a `close` method are closed."""
        for key in [key for key in reversed(self._objects) if keys is None or key in keys]:
            hosted = self._objects.pop(key, None)
            if hasattr(hosted, "close"):
                await self._run(hosted.close, ())
            del hosted
        gc.collect()  # models are in reference cycles, which would keep their memory and their process groups' threads

    def _resolved(self, arg: Any) -> Any:
        """Return the object or value that an argument refers to, or the argument itself if it is no reference."""
        if isinstance(arg, HostedObject):
            return self._objects[arg.key]
        if isinstance(arg, ObjectReference):
            return arg.open()
        return arg

    async def _run(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        try:
            result = function(*map(self._resolved, args))
            return await result if inspect.isawaitable(result) else result
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:
            raise portable(error) from error


def portable(error: BaseException) -> InputError | RunError:
    """Return an error that can be pickled: megarl's own as it is, and any other as a RunError with its traceback."""
    if isinstance(error, InputError | RunError):
        return error
    network = any(kind.__name__ == "DistError" for kind in type(error).__mro__)  # torch's, for NCCL and its stores
    return (WorkerLostError if network else RunError)("".join(traceback.format_exception(error)).rstrip())
