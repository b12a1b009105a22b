"""The dense MLP on Megatron."""

import copy
from typing import Any

from megatron.core.transformer import TransformerConfig

from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.operators import swiglu
from megarl.models.blocks.mlp import Mlp


class MlpBuilder(BlockBuilder[Mlp]):
    def settings(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.block.width}

    def finish(self, layer: Any, number: int, config: TransformerConfig) -> None:
        """Use megarl's SwiGLU, which keeps less for the backward pass, unless the user asked for Megatron's fusion."""
        if config.bias_activation_fusion:
            return
        layer.mlp.activation_func = swiglu
        # With this switch, an MLP hands its activation both halves. It is set on a copy, as experts must not see it.
        layer.mlp.config = copy.copy(layer.mlp.config)
        layer.mlp.config.use_te_activation_func = True
