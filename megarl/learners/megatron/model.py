"""Megatron's GPT model, taking a pack and giving log-probs or values at its sampled tokens."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.cluster.transfers import to_device
from megarl.data.packing import ContextShare, Pack, context_share, routes_of
from megarl.data.prefixes import Indices
from megarl.learners.attention import PackedInputs
from megarl.learners.head import Readout, read_head
from megarl.learners.learner import LearnerSpec
from megarl.learners.log_probs import ValueHead, VocabShard
from megarl.learners.megatron.blocks import builders_of, decoder_spec
from megarl.learners.megatron.layers import PackCarrier, Rotation
from megarl.learners.megatron.router import RouterTally, Routing
from megarl.learners.positions import pack_positions
from megarl.learners.rotary import rotary_frequencies
from megarl.learners.rows import select_rows
from megarl.models.architecture import NativeModel
from megarl.models.layout import part
from megarl.operators.vision import ImageEncoder
from megarl.weights.layouts.megatron import megatron_vocab, stage_chunks

if TYPE_CHECKING:
    from megarl.learners.megatron.vision import TowerPass


class PackedGPT(GPTModel):  # type: ignore[misc]
    """One virtual chunk of a pipeline stage: Megatron's `GPTModel`, changed to take packed sequences."""

    def __init__(self, config: TransformerConfig, spec: LearnerSpec, device: torch.device, chunk: int) -> None:
        model, parallel = spec.architecture, spec.config.parallel
        assert isinstance(model, NativeModel)
        layers = stage_chunks(model, parallel, parallel_state.get_pipeline_model_parallel_rank())[chunk]
        super().__init__(
            config,
            decoder_spec([model.layers[number] for number in layers], spec),
            vocab_size=megatron_vocab(model, parallel.tp),
            max_sequence_length=model.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage() and chunk == 0,
            post_process=parallel_state.is_pipeline_last_stage() and chunk == parallel.vpp - 1,
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",  # the carrier has the angles
            vp_stage=chunk if parallel.vpp > 1 else None,
        )
        self._model, self._device, self._temperature = model, device, spec.sampling.temperature
        # transformers rounds the scale to the weights' type, and Gemma was trained so.
        self._embedding_scale = torch.tensor(model.embedding_scale, dtype=config.params_dtype).item()
        if model.scalar_head and self.post_process:
            # Every tensor-parallel rank applies it to the same gathered rows, so its gradient needs no reduction.
            self.output_layer = ValueHead(model.hidden, config.params_dtype)
        self._routed = [number for number in layers if number in model.expert_layers]
        for number, layer in zip(layers, self.decoder.layers, strict=True):
            for builder in builders_of(model.layers[number], spec):
                builder.finish(layer, number, config)
        ropes = {model.layers[number].attention.rope for number in layers}
        # These are not buffers, so that they stay in fp32.
        self._frequencies = {rope: rotary_frequencies(rope).to(device).repeat(2) for rope in ropes}
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._context_group = parallel_state.get_context_parallel_group()
        start, stop = part(self.vocab_size, self._tensor_group.rank(), parallel.tp)
        self.shard = VocabShard(start, min(stop, model.vocab) - start, self._tensor_group)
        self._spec = spec
        self.encoder: ImageEncoder | None = None
        if model.tower and self.pre_process:
            from megarl.learners.megatron.vision import build_tower  # which imports transformers

            self.vision = build_tower(spec, device)
            self.encoder = spec.image_encoder(self.vision)
            for number, layer in enumerate(self.decoder.layers[: model.tower.deepstack]):
                layer.register_forward_hook(functools.partial(_add_deepstack, number), with_kwargs=True)

    def carrier(self, packed: Pack, tally: RouterTally) -> PackCarrier:
        """Put a pack on the device, with the RoPE angles and expert routes that this chunk's layers need."""
        share = context_share(packed, self._context_group.rank(), self._context_group.size())
        inputs = PackedInputs.of(share, self._device)
        positions = self._positions(share, inputs)
        rotations = {
            rope: Rotation((positions * frequencies)[:, None, None], self.config.params_dtype)
            for rope, frequencies in self._frequencies.items()
            if rope.width or positions.shape[1] == 1
        }
        routing = self._routing(packed, share, tally) if self._routed else None
        return PackCarrier(inputs=inputs, rotations=rotations, routing=routing, tower_pass=self._tower_pass(share))

    def _positions(self, share: ContextShare, inputs: PackedInputs) -> Tensor:
        """Return each row's position, [rows, 1], or under multimodal RoPE its position for each frequency."""
        tower = self._model.tower
        if tower is None or (by_axis := pack_positions(share.pack, tower, self._spec.images)) is None:
            return inputs.positions.float()[:, None]
        axes = to_device(np.array(tower.rope_axes * 2), self._device)
        return to_device(np.ascontiguousarray(by_axis.T[share.rows]), self._device).float().index_select(1, axes)

    def _tower_pass(self, share: ContextShare) -> "TowerPass | None":
        if self.encoder is None:
            return None
        from megarl.learners.megatron.vision import TowerPass

        rows = self._own_rows(share) if self.config.sequence_parallel else share.rows
        return TowerPass(self.encoder, share.pack.tokens, rows, self._spec.config.recompute == "full")

    def _own_rows(self, share: ContextShare) -> Indices:
        """Return where in the pack the rows lie that this rank has under sequence parallelism."""
        return share.rows[slice(*part(len(share.rows), self._tensor_group.rank(), self._tensor_group.size()))]

    def _routing(self, packed: Pack, share: ContextShare, tally: RouterTally) -> Routing:
        rows = self._own_rows(share)
        first = self._model.expert_layers.index(self._routed[0])
        routes, replayed = routes_of(packed, slice(first, first + len(self._routed))), {}
        if routes is not None:
            replayed = dict(zip(self._routed, to_device(routes[rows], self._device).unbind(1), strict=True))
        weight = packed.total_weight / len(self._model.expert_layers)
        return Routing(to_device(rows < packed.real_rows, self._device), replayed, weight, tally)

    def forward(self, carrier: PackCarrier) -> Tensor:
        """Return hidden states [rows, 1, hidden] for the next stage or, on the last, the rows that the head needs."""
        hidden = self.embedding(carrier.inputs.tokens[None], None) if self.pre_process else None
        if hidden is not None and self._embedding_scale != 1:
            hidden = hidden * self._embedding_scale
        if hidden is not None and carrier.tower_pass:
            hidden = carrier.tower_pass.spliced(hidden)
        if hidden is not None and torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # or under LoRA, recomputed layers would get no backward pass
        output: Tensor = self.decoder(hidden, None, packed_seq_params=carrier)
        if not self.post_process:
            return output
        if self.config.sequence_parallel:
            # The head gives each rank its input's whole gradient, so the backward pass here must split, not sum.
            output = tensor_parallel.gather_from_sequence_parallel_region(output, tensor_parallel_output_grad=False)
        return select_rows(output.squeeze(1), carrier.inputs.predictors)

    def head(self, predicting: Tensor, carrier: PackCarrier, readout: Readout) -> tuple[Tensor, ...]:
        """Return values, or log-probs and entropy with what else `readout` asks for, for the whole pack."""
        if self._model.scalar_head:
            outputs: tuple[Tensor, ...] = (self.output_layer(predicting)[:, 0],)
        else:
            weight = self.shared_embedding_or_output_weight() if self._model.tied else self.output_layer.weight
            outputs = read_head(predicting, weight, carrier.inputs, self._temperature, self.shard, readout)
        if self._context_group.size() == 1:
            return outputs
        # Every context rank computes the whole loss, which may look at whole sequences, and takes its own gradient.
        placed = (
            output.new_zeros(carrier.inputs.predictions, *output.shape[1:]).index_copy(0, carrier.inputs.places, output)
            for output in outputs
        )
        return tuple(tensor_parallel.reduce_from_tensor_model_parallel_region(x, self._context_group) for x in placed)


def _add_deepstack(number: int, _: Any, __: Any, options: dict[str, Any], output: tuple[Tensor, Any]) -> Any:
    return options["packed_seq_params"].tower_pass.with_deepstack(number, output[0]), *output[1:]
