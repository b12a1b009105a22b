"""RL post-training for language models on Megatron-Core, SGLang and Ray.

The public names are those in `__all__`: here, and in `agents`, `algorithms`, `data`, `rewards` and `verl`. Every
other module is internal, and may change in any release. docs/configuration.md lists what is promised.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError, RunError, Stopped

if TYPE_CHECKING:
    from megarl.api import Result, train
    from megarl.trainer.progress import Progress
    from megarl.trajectory import Prompt, Trajectory

__all__ = ["InputError", "Progress", "Prompt", "Result", "RunError", "Stopped", "Trajectory", "train"]
_HOMES = {"train": "api", "Result": "api", "Progress": "api", "Prompt": "trajectory", "Trajectory": "trajectory"}


def __getattr__(name: str) -> Any:
    """On demand, since every worker and scorer imports this package."""
    if name not in _HOMES:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megarl.{_HOMES[name]}"), name)
