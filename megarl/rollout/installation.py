"""The error for an engine that is installed, but not for the kind of device that a run has."""

import contextlib
from collections.abc import Iterator

from megarl.errors import InputError


class EngineImportError(InputError):
    """An engine cannot be imported here. A job's container may have one that can."""


@contextlib.contextmanager
def importing_engine(name: str, device: str) -> Iterator[None]:
    """Turn a failed import in the block into an EngineImportError, as when a CPU's installation is asked for CUDA."""
    try:
        yield
    except ImportError as error:
        advice = f"in a new environment, run `make install DEVICE={device} ENGINE={name}`"
        raise EngineImportError(f"rollout.engine={name} cannot be imported for {device} ({error}); {advice}") from None
