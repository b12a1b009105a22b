"""Whether a rank's GPU has room for what a sleeping engine is about to take back.

Without it the libraries' allocators end the process, and the run would restart its workers only to fail again.
"""

import torch
from torch import nn

from megarl.errors import RunError

_WORDS = {"weights": "weights", "cache": "KV cache"}


def parameter_bytes(model: nn.Module) -> int:
    """Return the bytes of a model's distinct parameters. It reads no values, so the engine may be asleep."""
    return sum({parameter.data_ptr(): parameter.nbytes for parameter in model.parameters()}.values())


def free_gpu_bytes(device: torch.device) -> int | None:
    """Return the GPU's free memory, or None on a CPU, where pages come back as they are written."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def check_room(part: str, needed: int, device: torch.device) -> None:
    """Raise RunError unless `needed` bytes are free.

    They leave out CUDA graphs and padding, so a wake that could work is never refused.
    """
    free = free_gpu_bytes(device)
    if free is not None and free < needed:
        raise RunError(
            f"the engine cannot wake: it needs {needed / 2**20:,.2f} MiB for its {_WORDS[part]}, and its GPU has "
            f"{free / 2**20:,.2f} MiB free. Lower rollout.memory_fraction (for a judge, reward.judge.memory_fraction), "
            "or set offload=true for the models that share the GPU"
        )
