"""AdamW on flat tensors, with its state beside them or in host memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megarl.config.schema import OptimizerConfig

_PIECE_ELEMENTS = 1 << 24
MOMENTS = ("exp_avg", "exp_avg_sq")
Moments = Mapping[str, Tensor]


def adam_step(
    parts: Sequence[tuple[Tensor, Tensor, Moments]], config: OptimizerConfig, lr: float, decay: float, earlier: int
) -> None:
    """Make one AdamW update of each (weights, gradient, moments), all on one device. `earlier` updates came before."""
    if not parts:
        return
    weights, grads, states = map(list, zip(*parts, strict=True))
    adamw(
        weights,
        grads,
        [moments["exp_avg"] for moments in states],
        [moments["exp_avg_sq"] for moments in states],
        [],
        list(torch.full((len(parts),), float(earlier), device=weights[0].device)),
        fused=True,
        amsgrad=False,
        beta1=config.betas[0],
        beta2=config.betas[1],
        lr=lr,
        weight_decay=decay,
        eps=config.eps,
        maximize=False,
    )


class HostAdam:
    """AdamW with its state in host memory. Gradients are copied to the host, and weights back, a piece at a time."""

    def __init__(self, config: OptimizerConfig, device: torch.device) -> None:
        self._config = config
        self._staging = torch.empty(2, _PIECE_ELEMENTS, pin_memory=device.type == "cuda")

    @torch.no_grad()
    def update(self, weights: Tensor, grad: Tensor, states: Moments, lr: float, decay: float, earlier: int) -> None:
        """Update one flat range of weights. If `states` has no `param`, the weights are their own fp32 master copy."""
        for start in range(0, len(grad), self._staging.shape[1]):
            piece = slice(start, start + self._staging.shape[1])
            staged_grad, staged_weights = self._staging[:, : len(grad[piece])]
            master = states["param"][piece] if "param" in states else staged_weights.copy_(weights[piece])
            moments = {kind: states[kind][piece] for kind in MOMENTS}
            adam_step([(master, staged_grad.copy_(grad[piece]), moments)], self._config, lr, decay, earlier)
            weights[piece].copy_(master)
