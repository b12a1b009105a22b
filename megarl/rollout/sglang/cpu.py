"""SGLang's entry points for running on any CPU, with the same weight layout as on a GPU.

Every SGLang process loads these. They do nothing unless SGLANG_PLATFORM names this platform.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

PLATFORM = "megarl_cpu"

# SGLang 1.0.1 imports these whatever the model, and uses them for images alone. PyPI's torchvision needs CUDA's torch.
_IMAGE_MODULES = (
    "torchvision",
    "torchvision.io",
    "torchvision.transforms",
    "torchvision.transforms.functional",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # calls torchvision on import
)


def select_platform() -> str | None:
    if os.environ.get("SGLANG_PLATFORM") != PLATFORM:
        return None
    if "torchvision" not in sys.modules and importlib.util.find_spec("torchvision") is None:
        _declare_image_modules_absent()
    return "megarl.rollout.sglang.cpu_platform:SGLangCpuPlatform"


def register_hooks() -> None:
    if os.environ.get("SGLANG_PLATFORM") == PLATFORM:
        from megarl.rollout.sglang.cpu_platform import replace_native_code

        replace_native_code()


class _Absent(ModuleType):
    """A name that can be imported, and fails when it is called."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(f"{self.__name__} needs torchvision, which is not installed")


def _declare_image_modules_absent() -> None:
    from transformers.utils.import_utils import is_torchvision_available

    is_torchvision_available()  # it caches its answer, which must be the true one
    for name in _IMAGE_MODULES:
        module = sys.modules[name] = _Absent(name)
        module.__spec__, module.__path__ = importlib.machinery.ModuleSpec(name, None, is_package=True), []
