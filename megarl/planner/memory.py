"""The bytes that one rank needs. docs/scale.md gives these formulas in words."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.config.engines import EngineCapabilities
from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.schema import LearnerConfig, LoraConfig
from megarl.data.packing import HEAD_CHUNK
from megarl.models.architecture import Architecture
from megarl.models.blocks.base import Layer, TrainingPass
from megarl.models.blocks.experts import MEGATRON_EXPERTS, MEGATRON_ROUTER_BIAS
from megarl.models.layout import Layout
from megarl.planner.shortcuts import Savings
from megarl.weights.adapters import adapter_of, factor_names
from megarl.weights.layouts.cuts import round_up
from megarl.weights.layouts.engines import ENGINE_LAYOUTS
from megarl.weights.layouts.fp8 import engine_with_scales, fp8_types, quantised_tensors
from megarl.weights.layouts.megatron import Coordinates, add_layer, megatron_vocab, stage_chunks
from megarl.weights.layouts.trainers import fsdp_layout, fsdp_shards

_PARAMETER_ALIGNMENT, _BUFFER_ALIGNMENT = 64, 128  # in Megatron's buffers, in elements
_PREFILL_TOKENS = 2048  # of the transformers engine's longest pass
_WHOLE_HEAD_BYTES = 16  # for each logit
_TOWER_LAYER_WIDTHS = 20  # that a layer of a vision tower keeps for each patch


class StateBytes(NamedTuple):
    """The bytes of a model's weights, gradients and optimizer state on one rank."""

    weights: int
    gradients: int
    optimizer: int


@dataclass(frozen=True)
class Rank:
    """The memory of one Megatron rank. All ranks of a pipeline stage need the same."""

    model: Architecture
    parallel: ParallelConfig
    devices: int
    stage: int
    itemsize: int
    lora: LoraConfig | None = None

    @functools.cached_property
    def chunks(self) -> list[range]:
        return stage_chunks(self.model, self.parallel, self.stage)

    def state(self, trained: bool) -> StateBytes:
        if not (trained and self.lora):
            return self._state(trained)
        layers = sum(map(len, self.chunks)) / len(self.model.layers)
        dense, routed = _adapter_elements(self.model, self.lora.model_dump_json())
        adapter = 4 * int((dense + routed / self.parallel.ep) * layers)
        return StateBytes(self._state(trained=False).weights + adapter, adapter, 2 * adapter)

    def _state(self, trained: bool) -> StateBytes:
        """Return the state's bytes without a LoRA adapter. They are exact, with the padding of Megatron's buffers."""
        alignment = _PARAMETER_ALIGNMENT if trained else 1
        model, copies = self.model, self.devices // self.parallel.pp
        dense_copies, constants = copies // self.parallel.tp, 0
        buffers: list[tuple[int, int]] = []  # their elements, and the ranks that divide their optimizer state
        for chunk in self.chunks:
            dense = experts = 0
            for number, count in Counter(model.first_alike[chunk.start : chunk.stop]).items():
                layer = _layer_elements(model, self.parallel.tp, self.parallel.ep, number, alignment)
                dense += count * layer.dense
                experts += count * layer.experts
                constants += count * 4 * layer.constants
            if model.tied and self.parallel.pp > 1:  # a shared table has a buffer to itself
                buffers += [(size, dense_copies) for size in self._tables(chunk)]
            else:
                dense += sum(round_up(size, alignment) for size in self._tables(chunk))
            if chunk.start == 0 and model.tower and model.tower.trained:
                dense += sum(round_up(math.prod(shape), alignment) for shape in model.tower.tensors.values())
            elif chunk.start == 0 and model.tower:
                constants += self.itemsize * model.tower.parameter_count()
            if chunk.stop == len(model.layers):  # the final norm
                dense += round_up(model.hidden, alignment)
            buffers += [(dense, dense_copies), (experts, copies // self.parallel.ep)]
        if not trained:
            return StateBytes(sum(size for size, _ in buffers) * self.itemsize + constants, 0, 0)
        padded = [(round_up(size, math.lcm(ranks, _BUFFER_ALIGNMENT)), ranks) for size, ranks in buffers]
        total, shard = sum(size for size, _ in padded), sum(size // ranks for size, ranks in padded)
        return StateBytes(total * self.itemsize + constants, 4 * total, (8 if self.itemsize == 4 else 12) * shard)

    def activations(self, work: "Workload") -> int:
        """Estimate the peak bytes during a pass of everything but the weights, gradients and optimizer state."""
        model, rows = self.model, work.tokens // self.parallel.cp
        distinct = {model.first_alike[number] for chunk in self.chunks for number in chunk}
        layers = {number: _layer_bytes(self, work, model.layers[number]) for number in distinct}
        between = model.hidden * self.itemsize / self.parallel.tp

        def kept(chunk: range) -> float:
            if work.recompute == "full":
                return len(chunk) * between
            return sum(layers[model.first_alike[number]].kept for number in chunk)

        busiest = max(layers.values())
        table = megatron_vocab(model, self.parallel.tp) // self.parallel.tp
        head = 0.0
        if self.stage == self.parallel.pp - 1:
            logits, most = 0 if model.scalar_head else rows * table, HEAD_CHUNK[work.device]
            # On a GPU only their gradient is ever written. torch's operators need them in fp32, and a copy.
            head = min(logits, most) * ((self.itemsize if work.trained else 0) if work.device == "cuda" else 8)
            if not work.savings.chunked_head:  # all logits and their log-softmax in fp32, and what entropy needs
                head = _WHOLE_HEAD_BYTES * logits
            head += rows * model.hidden * (8 + 2 * self.itemsize)
        tower_kept, tower_temporary = self._tower_bytes(work)
        if not work.trained:
            return int(max(rows * (0.6 * busiest.kept + busiest.scores + 2 * between), head, tower_temporary))
        stored = rows * self._in_flight(work.micro_batches) * sum(map(kept, self.chunks)) / len(self.chunks)
        gradient = 0 if self.lora else max((size for chunk in self.chunks for size in self._tables(chunk)), default=0)
        recomputed = busiest.kept if work.recompute == "full" else 0
        layer = rows * (busiest.temporary + recomputed) + (0 if self.lora else self._largest_stack_bytes(distinct))
        stored += tower_kept * self._in_flight(work.micro_batches)
        return int(stored + max(layer, head + gradient * self.itemsize, tower_temporary))

    def _tower_bytes(self, work: "Workload") -> tuple[int, int]:
        """Return what the vision tower keeps for a micro-batch, and what it needs besides for one image.

        The plan reads no data, so it supposes that every prompt is one image, and fills half of its sequence.
        """
        if (tower := self.model.tower) is None or self.stage:
            return 0, 0
        layer = _TOWER_LAYER_WIDTHS * tower.width * tower.patches_per_token * self.itemsize  # for each token
        features = work.tokens // 2 * (1 + tower.deepstack) * self.model.hidden * self.itemsize
        if not (tower.trained and work.trained):
            return features, work.longest // 2 * layer + features
        gradients = (4 + self.itemsize) * tower.parameter_count()
        if work.recompute == "full" and not isinstance(self, ShardedRank):
            return features, work.longest // 2 * layer * tower.depth + gradients
        own_tokens = max(work.tokens // (self.parallel.tp * self.parallel.cp), work.longest) // 2
        return features + own_tokens * layer * tower.depth, gradients

    def _largest_stack_bytes(self, layers: Iterable[int]) -> int:
        """Return the size of the larger stack of a layer's experts, whose gradient autograd must be handed whole."""
        experts = (_layer_elements(self.model, self.parallel.tp, self.parallel.ep, n, 1).experts for n in layers)
        return max(experts) * 2 // 3 * self.itemsize

    def _in_flight(self, micro_batches: int) -> int:
        """Return the most chunks whose forward pass is done and whose backward pass is not, at one time."""
        pp, vpp, later = self.parallel.pp, self.parallel.vpp, self.parallel.pp - 1 - self.stage
        if vpp == 1:
            return min(later + 1, micro_batches)
        return min(2 * later + (vpp - 1) * pp + 1, round_up(micro_batches, pp) * vpp)

    def _tables(self, chunk: range) -> list[int]:
        """Return the element counts of the embedding and the head, for those of them that the chunk has."""
        model, tp = self.model, self.parallel.tp
        table = megatron_vocab(model, tp) // tp * model.hidden
        tables = [table] if chunk.start == 0 else []
        if chunk.stop == len(model.layers) and not (model.tied and self.parallel.pp == 1):
            tables.append(model.hidden if model.scalar_head else table)
        return tables


@dataclass(frozen=True)
class ShardedRank(Rank):
    """The memory of one FSDP2 rank."""

    shards: int = 1

    def _state(self, trained: bool) -> StateBytes:
        held = sum(map(math.prod, fsdp_layout(self.model, 0, self.shards).shapes.values()))
        if not trained:
            return StateBytes(self.itemsize * held, 0, 0)
        frozen = sum(math.prod(self.model.tensors()[name]) for name in self.model.tower_constants)
        return StateBytes(4 * (held - frozen) + self.itemsize * frozen, 4 * (held - frozen), 8 * (held - frozen))

    def activations(self, work: "Workload") -> int:
        """Estimate the peak, with the weights that FSDP2 has gathered: the embedding, the head and two layers.

        Their gradients are whole too, until they are reduced.
        """
        tables = sum(self._tables(self.chunks[0]))
        layer = (self.model.language_model.parameter_count() - tables) // len(self.model.layers)
        if self.model.tower and self.model.tower.trained:  # it is gathered with them
            tables += self.model.tower.parameter_count()
        gradient = self.itemsize + 4 if work.trained and not self.lora else 0
        # The tables' gradients are divided last, when the pass holds nothing else.
        busiest = max(super().activations(work) + gradient * layer, gradient * tables)
        return busiest + self.itemsize * (tables + 2 * layer)

    def _largest_stack_bytes(self, layers: Iterable[int]) -> int:
        return 0  # it is part of the layer's whole gradient


def rank_of(model: Architecture, config: LearnerConfig, devices: int, stage: int, itemsize: int) -> Rank:
    common = model, config.parallel, devices, stage, itemsize, config.lora
    return ShardedRank(*common, fsdp_shards(config, devices)) if config.backend == "fsdp" else Rank(*common)


@dataclass(frozen=True)
class Workload:
    """The size and settings of the passes that a rank makes."""

    tokens: int  # in a micro-batch
    longest: int  # sequence
    micro_batches: int  # for each data-parallel copy
    recompute: str
    trained: bool
    device: str
    savings: Savings = field(default_factory=Savings)


class _LayerBytes(NamedTuple):
    """One layer's activation bytes, for each token on the rank."""

    kept: float  # for the backward pass
    temporary: float  # gradients and copies while it is the one at work
    scores: float  # the part of those that is eager attention's, which a pass without gradients needs too


def _layer_bytes(rank: Rank, work: Workload, layer: Layer) -> _LayerBytes:
    size, on_gpu = rank.itemsize, work.device == "cuda"
    lean = not isinstance(rank, ShardedRank)  # Megatron has megarl's own operators
    norm = 2 * size if on_gpu or (lean and size == 4) else 8 + size  # its input and output, and perhaps steps in fp32
    step = TrainingPass(
        size, rank.parallel.tp, rank.parallel.cp, norm, lean, work.recompute == "selective", on_gpu and size == 2
    )
    kept, temporary = layer.activations(step)
    masks = 0 if step.fused_kernels else 0.75 * size * work.longest  # which all layers share
    temporary_scores = 0
    if scores := work.savings.scores:
        kept += scores.kept(size) * layer.attention.heads * work.longest
        temporary_scores = scores.temporary(size) * layer.attention.heads * work.longest
    return _LayerBytes(kept, temporary + 2 * size * rank.model.hidden + masks + temporary_scores, temporary_scores)


class _LayerElements(NamedTuple):
    """The elements of one layer on one Megatron rank, by the kind of buffer that holds them."""

    dense: int
    experts: int
    constants: int


@functools.cache
def _layer_elements(model: Architecture, tp: int, ep: int, number: int, alignment: int) -> _LayerElements:
    layout = Layout(model.tensors())
    add_layer(layout, model, ParallelConfig(tp=tp, ep=ep), Coordinates(), number, "")
    dense = experts = constants = 0
    for name, shape in layout.shapes.items():
        if name == MEGATRON_ROUTER_BIAS:
            constants += math.prod(shape)
        elif name.startswith(MEGATRON_EXPERTS):
            experts += round_up(math.prod(shape), alignment)
        else:
            dense += round_up(math.prod(shape), alignment)
    return _LayerElements(dense, experts, constants)


@functools.cache
def _adapter_elements(model: Architecture, settings: str) -> tuple[int, int]:
    """Return the elements of a LoRA adapter that every rank has, and those that are divided with the experts."""
    config = LoraConfig.model_validate_json(settings)
    factors = adapter_of(model, config).tensors()
    routed = (name for matrix in model.expert_matrices() for name in factor_names(matrix) if name in factors)
    of_experts = sum(math.prod(factors[name]) for name in routed)
    return sum(map(math.prod, factors.values())) - of_experts, of_experts


@functools.cache
def engine_weights(
    model: Architecture, engine: EngineCapabilities, parallel: EngineParallel, dtype: str, fp8: bool = False
) -> int:
    """Return the bytes of weights on one rank of an engine."""
    quantised = quantised_tensors(model, parallel) if fp8 else frozenset()
    layout = engine_with_scales(ENGINE_LAYOUTS[engine.name](model, parallel, 0), quantised)
    sizes = fp8_types(model.types(dtype), quantised).parameter_bytes(layout)
    copies = sum(size for name, size in sizes.items() if any(mark in name for mark in engine.copied_parameters))
    total = sum(sizes.values()) + copies
    if engine.name in model.engines.own_loaders:  # the layout has whole tensors, which the loader then divides
        return total // parallel.tp
    return total


def decoding_bytes(model: Architecture, rows: int, prompt_tokens: int, itemsize: int) -> int:
    """Return what the transformers engine needs beside its weights and cache: for a prefill, or for sampling."""
    width = model.layers[-1].mlp.inference_elements()  # the last layer is typical: only the first few may be dense
    prefill = min(prompt_tokens, _PREFILL_TOKENS) * itemsize * (width + 3 * model.hidden)
    return max(prefill, 12 * rows * model.vocab)  # logits, log-probs and noise, in fp32


def cache_per_token(model: Architecture, engine: EngineCapabilities, parallel: EngineParallel, itemsize: int) -> int:
    """Return the bytes of KV cache for each token, on one rank of an engine."""
    if not engine.caches_latents:
        return itemsize * int(model.sum_over_layers(lambda layer: 2 * layer.attention.key_width()))
    return itemsize * model.cached_elements(parallel.tp // parallel.dp)
