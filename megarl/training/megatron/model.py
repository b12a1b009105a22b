"""Megatron's GPT model, taking a pack and giving log-probs or values at its sampled tokens."""

import dataclasses

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.training.attention import PackedInputs
from megarl.training.learner import LearnerSpec
from megarl.training.log_probs import VocabShard, log_probs_and_entropy
from megarl.training.megatron.layers import PackCarrier, block_spec
from megarl.training.rows import select_rows
from megarl.weights.holders import megatron_vocab
from megarl.weights.layout import part


class PackedGPT(GPTModel):  # type: ignore[misc]
    """One chunk of a pipeline stage."""

    def __init__(self, config: TransformerConfig, spec: LearnerSpec, device: torch.device, chunk: int) -> None:
        model, tp, chunks = spec.architecture, config.tensor_model_parallel_size, spec.config.parallel.vpp
        vp_stage = chunk if chunks > 1 else None
        super().__init__(
            config,
            block_spec(config, model, spec.device, vp_stage),
            vocab_size=megatron_vocab(model, tp),
            max_sequence_length=model.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage() and chunk == 0,
            post_process=parallel_state.is_pipeline_last_stage() and chunk == chunks - 1,
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="rope",
            rotary_base=model.rope_theta,
            vp_stage=vp_stage,
        )
        self._scalar_head = model.scalar_head
        if model.scalar_head and self.post_process:
            # Every tensor-parallel rank applies it to the same gathered rows, so its gradient needs no reduction.
            self.output_layer = torch.nn.Linear(model.hidden, 1, bias=False)
            torch.nn.init.zeros_(self.output_layer.weight)
        frequencies = self.rotary_pos_emb.inv_freq
        if model.rope_scaling is not None:  # GPTModel passes on the factor only, and assumes Llama 3.1's other three
            frequencies = self.rotary_pos_emb._apply_scaling(frequencies, **dataclasses.asdict(model.rope_scaling))
        self._frequencies = frequencies.to(device).repeat(2)  # not a buffer, so that it stays fp32
        self._temperature = spec.sampling.temperature
        start, stop = part(self.vocab_size, parallel_state.get_tensor_model_parallel_rank(), tp)
        self._shard = VocabShard(
            start, min(stop, model.vocab) - start, parallel_state.get_tensor_model_parallel_group()
        )

    def forward(self, inputs: PackedInputs) -> Tensor:
        """Hidden states [rows, 1, hidden] for the next stage or, on the last, those that predict a sampled token."""
        hidden = self.embedding(inputs.tokens[None], None) if self.pre_process else None
        angles = torch.outer(inputs.positions.float(), self._frequencies)[:, None, None]
        output: Tensor = self.decoder(hidden, None, rotary_pos_emb=angles, packed_seq_params=PackCarrier(inputs=inputs))
        if not self.post_process:
            return output
        if self.config.sequence_parallel:
            # The head gives each rank its input's whole gradient, so the backward pass here must split, not sum.
            output = tensor_parallel.gather_from_sequence_parallel_region(output, tensor_parallel_output_grad=False)
        return select_rows(output.squeeze(1), inputs.predictors)

    def head(self, predicting: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Log-probs and entropy, or values; each [sampled], in fp32."""
        if self._scalar_head:
            return (predicting.float() @ self.output_layer.weight[0].float(),)
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return log_probs_and_entropy(predicting, weight, labels, self._temperature, self._shard)
