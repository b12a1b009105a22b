"""RL post-training for language models on Megatron-Core, SGLang and Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError, RunError

if TYPE_CHECKING:
    from megarl.api import Result, train

__all__ = ["InputError", "Result", "RunError", "train"]


def __getattr__(name: str) -> Any:
    """On demand, since every worker and scorer imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    return getattr(importlib.import_module("megarl.api"), name)
