"""AdamW whose state stays in host memory. Gradients come to it, and weights go back, a piece at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megarl.config.schema import OptimizerConfig

_PIECE_ELEMENTS = 1 << 24


class HostAdam:
    def __init__(self, config: OptimizerConfig, device: torch.device) -> None:
        self._config = config
        self._staging = torch.empty(2, _PIECE_ELEMENTS, pin_memory=device.type == "cuda")

    @torch.no_grad()
    def update(
        self, weights: Tensor, grad: Tensor, states: Mapping[str, Tensor], lr: float, decay: float, earlier: int
    ) -> None:
        """All are flat. Without a `param` among the states, the weights are their own master copy."""
        for start in range(0, len(grad), self._staging.shape[1]):
            piece = slice(start, start + self._staging.shape[1])
            staged_grad, staged_weights = self._staging[:, : len(grad[piece])]
            master = states["param"][piece] if "param" in states else staged_weights.copy_(weights[piece])
            adamw(
                [master],
                [staged_grad.copy_(grad[piece])],
                [states["exp_avg"][piece]],
                [states["exp_avg_sq"][piece]],
                [],
                [torch.tensor(float(earlier))],
                fused=True,
                amsgrad=False,
                beta1=self._config.betas[0],
                beta2=self._config.betas[1],
                lr=lr,
                weight_decay=decay,
                eps=self._config.eps,
                maximize=False,
            )
            weights[piece].copy_(master)
