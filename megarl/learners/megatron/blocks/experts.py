"""The mixture of experts on Megatron: its experts and token dispatcher, with megarl's router."""

from typing import Any, TypeVar

from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.combining import use_ordered_sums
from megarl.learners.megatron.layers import ReplicatedLinear, uses_transformer_engine
from megarl.learners.megatron.router import ExpertRouter
from megarl.models.blocks.experts import Experts

E = TypeVar("E", bound=Experts)


class ExpertsBuilder(BlockBuilder[E]):
    def settings(self) -> dict[str, Any]:
        experts, parallel = self.block, self.spec.config.parallel
        has_experts = [int(layer.mlp.expert_count > 0) for layer in self.spec.architecture.layers]
        return {
            "num_moe_experts": experts.count,
            "moe_router_topk": experts.chosen,
            "moe_router_pre_softmax": True,  # unused, as Megatron's router is, but one expert a token demands it
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_ffn_hidden_size": experts.width,
            "moe_shared_expert_intermediate_size": experts.shared_width or None,
            "moe_layer_freq": 1 if all(has_experts) else has_experts,
            "moe_grouped_gemm": uses_transformer_engine(self.spec),
            "expert_model_parallel_size": parallel.ep,
            "sequence_parallel": parallel.tp > 1,
        } | ({"moe_shared_expert_overlap": False} if experts.shared_gated else {})  # it would pass by the gate

    def layer_spec_options(self) -> dict[str, Any]:
        return {"num_experts": self.block.count}

    def finish(self, layer: Any, number: int, config: TransformerConfig) -> None:
        use_ordered_sums()
        layer.mlp.router = ExpertRouter(config, self.block, number, self.spec.config.aux_loss_coef)
        if self.block.shared_gated:
            layer.mlp.shared_experts.gate = ReplicatedLinear(config, 1)
            layer.mlp.shared_experts.register_forward_hook(_gate_output)
        layer.register_forward_pre_hook(_hand_routing_to_router, with_kwargs=True)
        for parameter in layer.mlp.experts.parameters():
            parameter.allreduce = False  # at ep=1 Megatron would not sum their gradients over tensor ranks


def _hand_routing_to_router(layer: Any, _: Any, arguments: dict[str, Any]) -> None:
    layer.mlp.router.routing = arguments["packed_seq_params"].routing


def _gate_output(shared_expert: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    gate: Tensor = shared_expert.gate(inputs[0])[0]
    return output * gate.sigmoid()
