"""The engines by name: how to check and start each. `config/engines.py` says what each can do."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.rollout.engine import Engine, EngineSpec, Site
from megarl.rollout.sglang import settings as sglang_settings
from megarl.rollout.sglang.engine import SGLangEngine, start_server
from megarl.rollout.transformers import engine as transformers_engine
from megarl.rollout.vllm import settings as vllm_settings
from megarl.rollout.vllm.engine import VLLMEngine


@dataclass(frozen=True)
class EngineBackend:
    check: Callable[[EngineSpec], None]  # raises InputError, and starts nothing
    build: Callable[[EngineSpec, Site], Engine]
    follow: Callable[[EngineSpec, Site], object] | None = None  # runs a replica's ranks on a further node


ENGINES = {
    "sglang": EngineBackend(sglang_settings.check, SGLangEngine, follow=start_server),
    "vllm": EngineBackend(vllm_settings.check, VLLMEngine),
    "transformers": EngineBackend(transformers_engine.check, transformers_engine.TransformersEngine),
}
