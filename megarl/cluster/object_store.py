"""Passing large values between processes by reference, through Ray's object store when the run uses Ray."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class StoredObject(Protocol):
    """A picklable handle on one value in an object store."""

    def get(self) -> Any: ...


class LocalObject:
    """A value in a process that is not connected to Ray. The handle simply carries the value with it."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self) -> Any:
        return self._value


_put: Callable[[Any], StoredObject] = LocalObject


def set_object_store(put: Callable[[Any], StoredObject]) -> None:
    """Choose how this process stores the values of new references.

    `megarl.cluster.ray` calls this in the driver when it connects to Ray or disconnects, and in each actor.
    """
    global _put
    _put = put


class ObjectReference(Generic[T]):
    """A handle on a value that can be sent to other processes without copying the value.

    Under Ray the value is serialised once, into the store of the node that made it, and fetched only where it is
    opened. It lasts while any process has this handle. A worker's method that is called with a reference as an
    argument receives the value itself.
    """

    def __init__(self, value: T) -> None:
        self._stored = _put(value)

    def open(self) -> T:
        """Return the value, fetching it from another node if necessary."""
        value: T = self._stored.get()
        return value
