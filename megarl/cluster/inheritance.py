"""The state that each new process of a run takes over from its parent: the user's source files and secret masks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from megarl.config import secrets
from megarl.config.streams import guard_streams
from megarl.config.user_sources import SOURCES


@dataclass(frozen=True, repr=False)
class InheritedState:
    """The user's source files and the masks for secrets, as a parent process passes them to a new one.

    Build this in the parent, and call `adopt` in the new process before any of the user's code runs there.
    """

    user_sources: Mapping[str, bytes] = field(default_factory=SOURCES.copy)
    secret_masks: Mapping[str, str] = field(default_factory=secrets.remembered)

    def adopt(self) -> None:
        SOURCES.update(self.user_sources)
        secrets.remember(self.secret_masks)
        guard_streams(are_logs=True)  # or a scorer that prints would fail once the run's pipe is closed
