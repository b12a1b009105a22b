"""The custom weight loader, which runs inside every SGLang rank and drives that rank's `Receiver`.

SGLang 1.0.1 moves each value of an update to the device, gives the loader no way to reply, and dies if it raises.
So a command travels as JSON in a tensor's name, and failures come back as a file that rank 0 writes.
"""

import json
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from megarl.rollout.served import handle_weight_update
from megarl.rollout.sglang.cpu_decoding import forget_weights

_TOWER_EPSILON = 1e-6


def run_command(model: nn.Module, named_tensors: list[tuple[str, Tensor]]) -> None:
    from sglang.srt.distributed.parallel_state import get_tp_group

    (name, argument, failure_file), group = json.loads(named_tensors[0][0]), get_tp_group()
    forget_weights()
    failure = handle_weight_update(model, group.rank_in_group, name, argument, partial(_rebuild, model))
    failures = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group.cpu_group)
    if group.rank_in_group == 0 and any(failures):
        Path(failure_file).write_text("; ".join(f"SGLang {text}" for text in failures if text))


def _rebuild(model: nn.Module) -> None:
    """Renew what SGLang derives from the weights, which it does itself only after its own loader."""
    from sglang.srt.layers.layernorm import GemmaRMSNorm
    from sglang.srt.model_loader.loader import post_load_weights

    post_load_weights(model)
    for module in model.modules():
        if isinstance(module, GemmaRMSNorm):  # it keeps 1 + its weight, for the norm that is fused with an all-reduce
            module.refresh_gemma_weight()
    # SGLang 1.0.1 gives a Qwen tower's norms the language model's epsilon. transformers' always have this one.
    if hasattr(model, "visual"):
        for module in model.get_submodule("visual").modules():
            for name in vars(module).keys() & {"eps", "variance_epsilon"}:
                setattr(module, name, _TOWER_EPSILON)
