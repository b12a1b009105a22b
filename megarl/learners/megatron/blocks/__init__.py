"""How Megatron builds each of the blocks in `megarl.models.blocks`.

To add a block, write a `BlockBuilder` for it, and add that to `_BUILDERS`.
"""

from collections.abc import Iterable
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megarl.learners.learner import LearnerSpec
from megarl.learners.megatron.blocks.attention import AttentionBuilder
from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.blocks.clamped_experts import ClampedExpertsBuilder
from megarl.learners.megatron.blocks.delta_net import DeltaNetBuilder
from megarl.learners.megatron.blocks.experts import ExpertsBuilder
from megarl.learners.megatron.blocks.latent_attention import LatentAttentionBuilder
from megarl.learners.megatron.blocks.mlp import MlpBuilder
from megarl.learners.megatron.layers import RMSNorm, uses_transformer_engine
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.base import Block, Layer
from megarl.models.blocks.clamped_experts import ClampedExperts
from megarl.models.blocks.delta_net import GatedDeltaNet
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.mlp import Mlp

_BUILDERS: dict[type[Block], type[BlockBuilder[Any]]] = {
    Attention: AttentionBuilder,
    LatentAttention: LatentAttentionBuilder,
    Mlp: MlpBuilder,
    Experts: ExpertsBuilder,
    ClampedExperts: ClampedExpertsBuilder,
    GatedDeltaNet: DeltaNetBuilder,
}


def builders_of(blocks: Iterable[Block], spec: LearnerSpec) -> list[BlockBuilder[Any]]:
    return [_BUILDERS[type(block)](block, spec) for block in blocks]


def decoder_spec(layers: Iterable[Layer], spec: LearnerSpec) -> TransformerBlockSubmodules:
    """Return Megatron's spec for a pipeline chunk that has these layers, and takes packed sequences."""
    final_norm: type = RMSNorm
    if uses_transformer_engine(spec):
        from megatron.core.extensions.transformer_engine import TENorm

        final_norm = TENorm
    layer_specs = []
    for layer in layers:
        layer_specs.append(layer_spec(layer, spec))
        for builder in builders_of(layer, spec):
            builder.adapt_to_packs(layer_specs[-1].submodules)
    return TransformerBlockSubmodules(layer_specs, layer_norm=final_norm)


def layer_spec(layer: Layer, spec: LearnerSpec) -> Any:
    """Return Megatron's spec for a layer with these blocks' parameters. It does not yet take packed sequences."""
    builders, fused = builders_of(layer, spec), uses_transformer_engine(spec)
    options: dict[str, Any] = {"moe_grouped_gemm": fused}
    for builder in builders:
        options |= builder.layer_spec_options()
    if fused:
        module_spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        module_spec = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
        module_spec.submodules.input_layernorm = module_spec.submodules.pre_mlp_layernorm = RMSNorm
    for builder in builders:
        builder.adapt_parameters(module_spec.submodules)
    return module_spec
