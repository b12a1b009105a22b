"""Megatron's own GPT model, optimizer template and checkpoint functions, with none of megarl's layouts."""

import copy
import importlib
import sys

_LATENT_KEYS = {f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")}


class StockMegatron:
    """Lives beside a learner, whose process groups it uses."""

    def __init__(self, learner):
        import torch
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel
        from megatron.core.transformer.identity_op import IdentityOp
        from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

        from megarl.learners.megatron import cpu
        from megarl.learners.megatron.blocks import layer_spec
        from megarl.learners.megatron.layers import RMSNorm
        from megarl.models.blocks.latent_attention import LatentAttention

        importlib.import_module("megatron.core.dist_checkpointing.strategies.torch")
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.core.dist_checkpointing") and vars(module).get("torch") is torch:
                module.torch = cpu._redirected_torch()
        self.learner, model = learner, learner.spec.architecture

        latent = isinstance(model.layers[0].attention, LatentAttention)
        (chunk,) = learner._chunks
        # The local spec, with a norm that takes sequence parallelism, and under Transformer Engine's keys.
        layers = [layer_spec(model.layers[layer.layer_number - 1], learner.spec) for layer in chunk.decoder.layers]
        for layer, built in (
            (spec.submodules, built) for spec, built in zip(layers, chunk.decoder.layers, strict=True)
        ):
            # It has no weights, and the plain one refuses latent attention and context parallelism.
            layer.self_attention.submodules.core_attention = IdentityOp
            if hasattr(built.mlp, "router"):
                layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
            if latent:
                layer.sharded_state_dict_keys_map = _LATENT_KEYS | (
                    {} if hasattr(built.mlp, "router") else {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
                )
                attention = layer.self_attention.submodules
                attention.q_layernorm = attention.kv_layernorm = RMSNorm
        config = copy.copy(chunk.config)
        config.no_sync_func = None  # it is bound to the learner, which Megatron would copy with the config
        config.qk_layernorm |= latent
        config.moe_router_enable_expert_bias = bool(model.constants())
        with cpu.ConstructionMode():
            self.model = GPTModel(
                config,
                TransformerBlockSubmodules(layers, layer_norm=RMSNorm),
                vocab_size=learner._chunks[0].vocab_size,
                max_sequence_length=model.max_positions,
                pre_process=parallel_state.is_pipeline_first_stage(),
                post_process=parallel_state.is_pipeline_last_stage(),
                share_embeddings_and_output_weights=model.tied,
                position_embedding_type="rope",
            )
        self.metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}

    def load(self, folder, prefix=""):
        """The parameters as Megatron reads them from under this prefix, by the learner's names."""
        from megatron.core import dist_checkpointing
        from megatron.core.dist_checkpointing.mapping import ShardedObject

        from megarl.learners.megatron.learner import layout_name

        wanted = self.model.sharded_state_dict(metadata=self.metadata)
        for name, entry in wanted.items():
            if prefix and hasattr(entry, "key") and not isinstance(entry, ShardedObject) and "expert_bias" not in name:
                entry.key = prefix + entry.key
        self.model.load_state_dict(dist_checkpointing.load(wanted, str(folder)))
        found = {name: t for name, t in self.model.state_dict().items() if "_extra_state" not in name and t is not None}
        return {
            layout_name(name, 0, self.learner.parameter_shards.layout.shapes): t.float().numpy().copy()
            for name, t in found.items()
        }

    def save(self, folder):
        from megatron.core import dist_checkpointing

        dist_checkpointing.save(self.model.sharded_state_dict(metadata=self.metadata), str(folder))
