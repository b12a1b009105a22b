"""Values that pass between processes by reference."""

import sys
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ObjectReference(Generic[T]):
    """Under Ray the value is serialised once, into the store of the node that made it, and fetched only where it is
    opened. It lasts while any process has this handle. As an argument of a worker's method it arrives opened.
    """

    def __init__(self, value: T) -> None:
        ray = sys.modules.get("ray")
        self._by_reference = bool(ray and ray.is_initialized())
        self._held: Any = ray.put(value) if ray and self._by_reference else value

    def open(self) -> T:
        value: T = self._held.future().result() if self._by_reference else self._held  # `ray.get` warns in an actor
        return value
