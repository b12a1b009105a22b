"""Megatron's own GPT model, optimizer template and checkpoint functions, with none of megarl's layouts."""

import importlib
import sys


class StockMegatron:
    """Lives beside a learner, whose process groups it uses."""

    def __init__(self, learner):
        import torch
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel

        from megarl.training.megatron import cpu
        from megarl.training.megatron.layers import _plain_layer, _with_bias

        importlib.import_module("megatron.core.dist_checkpointing.strategies.torch")
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.core.dist_checkpointing") and vars(module).get("torch") is torch:
                module.torch = cpu._redirected_torch()
        self.learner, model = learner, learner.spec.architecture
        layer = _plain_layer(model)  # the local spec, with a norm that takes sequence parallelism
        if model.output_bias:
            attention = layer.submodules.self_attention.submodules
            attention.linear_proj = _with_bias(attention.linear_proj)
        from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

        layers = [layer] * len(learner._chunks[0].decoder.layers)
        with cpu.ConstructionMode():
            self.model = GPTModel(
                learner._chunks[0].config,
                TransformerBlockSubmodules(layers, layer_norm=layer.submodules.input_layernorm),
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

        from megarl.training.megatron.learner import _layout_name

        wanted = self.model.sharded_state_dict(metadata=self.metadata)
        for entry in wanted.values():
            if prefix and hasattr(entry, "key") and not isinstance(entry, ShardedObject):
                entry.key = prefix + entry.key
        self.model.load_state_dict(dist_checkpointing.load(wanted, str(folder)))
        return {_layout_name(name, 0): p.detach().float().numpy().copy() for name, p in self.model.named_parameters()}

    def save(self, folder):
        from megatron.core import dist_checkpointing

        dist_checkpointing.save(self.model.sharded_state_dict(metadata=self.metadata), str(folder))
