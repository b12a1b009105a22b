"""Ray's object store as the storage behind `ObjectReference`. Import this only after `import_ray`."""

from typing import Any

import ray


class RayObject:
    """A handle on one value in Ray's object store. The value is stored on the node that creates the handle."""

    def __init__(self, value: Any) -> None:
        self._reference: Any = ray.put(value)

    def get(self) -> Any:
        return self._reference.future().result()  # `ray.get` warns when it is called in an async actor
