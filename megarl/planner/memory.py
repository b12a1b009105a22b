"""The bytes that one rank needs. docs/scale.md gives these formulas in words."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.schema import LearnerConfig, LoraConfig
from megarl.data.packing import HEAD_CHUNK
from megarl.models.architecture import Architecture
from megarl.planner.shortcuts import Savings
from megarl.weights.adapters import adapter_of
from megarl.weights.layout import Layout
from megarl.weights.layouts.cuts import round_up
from megarl.weights.layouts.engines import ENGINE_LAYOUTS
from megarl.weights.layouts.megatron import CONSTANT, EXPERT, Coordinates, add_layer, megatron_vocab, stage_chunks
from megarl.weights.layouts.trainers import fsdp_layout, fsdp_shards

_PARAMETER_ALIGNMENT, _BUFFER_ALIGNMENT = 64, 128  # in Megatron's buffers, in elements
_PREFILL_TOKENS = 2048  # of the transformers engine's longest pass
_WHOLE_HEAD_BYTES = 16  # for each logit


class StateBytes(NamedTuple):
    weights: int
    gradients: int
    optimizer: int


@dataclass(frozen=True)
class Rank:
    """Any rank of one pipeline stage; they all need the same."""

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
        layers = sum(map(len, self.chunks)) / self.model.layers
        adapter = 4 * int(adapter_of(self.model, self.lora).parameter_count() * layers)
        return StateBytes(self._state(trained=False).weights + adapter, adapter, 2 * adapter)

    def _state(self, trained: bool) -> StateBytes:
        """Exact, with the padding of Megatron's buffers."""
        alignment = _PARAMETER_ALIGNMENT if trained else 1
        model, copies = self.model, self.devices // self.parallel.pp
        dense_copies, constants = copies // self.parallel.tp, 0
        buffers: list[tuple[int, int]] = []  # their elements, and the ranks that divide their optimizer state
        for chunk in self.chunks:
            sparse = sum(layer in model.expert_layers for layer in chunk)
            kinds = [(len(chunk) - sparse, 0), (sparse, model.layers - 1)]
            sizes = [(n, _layer_elements(model, self.parallel.tp, self.parallel.ep, i, alignment)) for n, i in kinds]
            dense, experts, fixed = (sum(count * own[part] for count, own in sizes) for part in range(3))
            tables = self._tables(chunk)
            if model.tied and self.parallel.pp > 1:  # a shared table has a buffer to itself
                buffers, tables = buffers + [(size, dense_copies) for size in tables], []
            dense += sum(
                round_up(size, alignment) for size in (*tables, *[model.hidden] * (chunk.stop == model.layers))
            )
            buffers += [(dense, dense_copies), (experts, copies // self.parallel.ep)]
            constants += 4 * fixed
        if not trained:
            return StateBytes(sum(size for size, _ in buffers) * self.itemsize + constants, 0, 0)
        padded = [(round_up(size, math.lcm(ranks, _BUFFER_ALIGNMENT)), ranks) for size, ranks in buffers]
        total, own = sum(size for size, _ in padded), sum(size // ranks for size, ranks in padded)
        return StateBytes(total * self.itemsize + constants, 4 * total, (8 if self.itemsize == 4 else 12) * own)

    def activations(self, work: "Work") -> int:
        """An estimate of the peak of all else, during a pass."""
        model, rows = self.model, work.tokens // self.parallel.cp
        layers = [_layer_bytes(self, work, layer) for layer in (0, model.layers - 1)]
        between = model.hidden * self.itemsize / self.parallel.tp

        def kept(chunk: range) -> float:
            if work.recompute == "full":
                return len(chunk) * between
            return sum(layers[layer in model.expert_layers].kept for layer in chunk)

        busiest = max(layers[i in model.expert_layers] for chunk in self.chunks for i in (chunk[0], chunk[-1]))
        table = megatron_vocab(model, self.parallel.tp) // self.parallel.tp
        head = 0.0
        if self.stage == self.parallel.pp - 1:
            logits, most = 0 if model.scalar_head else rows * table, HEAD_CHUNK[work.device]
            beside = self.itemsize if work.trained else 0  # their gradient. torch's operators need an fp32 copy
            head = min(logits, most) * (4 + (beside if work.device == "cuda" else 4))
            if not work.savings.chunked_head:  # all logits and their log-softmax in fp32, and what entropy needs
                head = _WHOLE_HEAD_BYTES * logits
            head += rows * model.hidden * (8 + 2 * self.itemsize)
        if not work.trained:
            return int(max(rows * (0.6 * busiest.kept + busiest.scores + 2 * between), head))
        stored = rows * self._in_flight(work.micro_batches) * sum(map(kept, self.chunks)) / len(self.chunks)
        gradient = max((size for chunk in self.chunks for size in self._tables(chunk)), default=0) * (not self.lora)
        layer = rows * (busiest.passing + busiest.kept * (work.recompute == "full"))
        return int(stored + max(layer, head + gradient * self.itemsize))

    def _in_flight(self, micro_batches: int) -> int:
        """Chunks whose forward pass is done and whose backward pass is not, at most."""
        pp, vpp, later = self.parallel.pp, self.parallel.vpp, self.parallel.pp - 1 - self.stage
        if vpp == 1:
            return min(later + 1, micro_batches)
        return min(2 * later + (vpp - 1) * pp + 1, round_up(micro_batches, pp) * vpp)

    def _tables(self, chunk: range) -> list[int]:
        """The elements of the embedding and the head, where the chunk has them."""
        model, tp = self.model, self.parallel.tp
        table = megatron_vocab(model, tp) // tp * model.hidden
        has_head = chunk.stop == model.layers and not (model.tied and self.parallel.pp == 1)
        return [table] * (chunk.start == 0) + [model.hidden if model.scalar_head else table] * has_head


@dataclass(frozen=True)
class ShardedRank(Rank):
    """Under FSDP."""

    shards: int = 1

    def _state(self, trained: bool) -> StateBytes:
        own = sum(map(math.prod, fsdp_layout(self.model, 0, self.shards).shapes.values()))
        return StateBytes(4 * own, 4 * own, 8 * own) if trained else StateBytes(self.itemsize * own, 0, 0)

    def activations(self, work: "Work") -> int:
        """With what is gathered: the tables, and two layers. Their gradients are whole too, until they are divided."""
        tables = sum(self._tables(self.chunks[0]))
        layer = (self.model.parameter_count() - tables) // self.model.layers
        gradient = self.itemsize + 4 if work.trained and not self.lora else 0
        # The tables' gradients are divided last, when the pass holds nothing else.
        busiest = max(super().activations(work) + gradient * layer, gradient * tables)
        return busiest + self.itemsize * (tables + 2 * layer)


def rank_of(model: Architecture, config: LearnerConfig, devices: int, stage: int, itemsize: int) -> Rank:
    common = model, config.parallel, devices, stage, itemsize, config.lora
    return ShardedRank(*common, fsdp_shards(config, devices)) if config.backend == "fsdp" else Rank(*common)


@dataclass(frozen=True)
class Work:
    tokens: int  # in a micro-batch
    longest: int  # sequence
    micro_batches: int  # for each data-parallel copy
    recompute: str
    trained: bool
    device: str
    savings: Savings = field(default_factory=Savings)


class _LayerBytes(NamedTuple):
    """For each of a rank's rows."""

    kept: float  # for the backward pass
    passing: float  # gradients and copies while it is the one at work
    scores: float  # the part of those that is eager attention's, which a pass without gradients needs too


def _layer_bytes(rank: Rank, work: Work, layer: int) -> _LayerBytes:
    model, size, tp, cp = rank.model, rank.itemsize, rank.parallel.tp, rank.parallel.cp
    lean, on_gpu = not isinstance(rank, ShardedRank), work.device == "cuda"  # Megatron has megarl's own operators
    norm = 2 * size if on_gpu or (lean and size == 4) else 8 + size  # its input and output, and perhaps steps in fp32
    queries, keys = model.heads * model.head_dim / tp, max(model.kv_heads / tp, 1) * model.head_dim
    kept = 2 * norm * model.hidden / tp + size * (2 * queries + model.heads * model.value_dim / tp + 2 * cp * keys)
    kept += (norm - size if lean else 4 + size) * (queries + keys) * model.qk_norm
    if model.latent:
        kept += norm * ((model.latent.query_rank or 0) + model.latent.kv_rank) / tp
    if work.recompute == "selective":
        kept -= size * queries
    if experts := model.experts_in(layer):
        routed = size * (model.hidden + 5 * experts.width)
        mlp = (experts.chosen * routed + 5 * size * experts.shared_width + 4 * (model.hidden + 4 * experts.count)) / tp
    else:
        mlp = (3 if lean else 5) * size * model.intermediate / tp
    masks = 0 if on_gpu and size == 2 else 0.75 * size * work.longest  # which all layers share
    passing = max((2 / 3 if lean and not experts else 0.4) * mlp, size * (3 * queries + 4 * cp * keys))
    passing_scores = 0
    if scores := work.savings.scores:
        kept += scores.kept(size) * model.heads * work.longest
        passing_scores = scores.passing(size) * model.heads * work.longest
    return _LayerBytes(kept + mlp, passing + 2 * size * model.hidden + masks + passing_scores, passing_scores)


@functools.cache
def _layer_elements(model: Architecture, tp: int, ep: int, layer: int, alignment: int) -> tuple[int, int, int]:
    """In one rank's share of a layer: the dense parameters, the experts', and the constants."""
    layout, counts = Layout(model.tensors()), [0, 0, 0]
    add_layer(layout, model, ParallelConfig(tp=tp, ep=ep), Coordinates(), layer, "")
    for name, shape in layout.shapes.items():
        kind = 2 if name == CONSTANT else int(name.startswith(EXPERT))
        counts[kind] += round_up(math.prod(shape), 1 if kind == 2 else alignment)
    return counts[0], counts[1], counts[2]


@functools.cache
def engine_weights(model: Architecture, engine: str, parallel: EngineParallel, itemsize: int) -> int:
    shapes = ENGINE_LAYOUTS[engine](model.in_words(itemsize), parallel, 0).shapes
    twice = "kv_b_proj" if engine == "sglang" else "\0"  # SGLang derives a transposed copy
    elements = sum(math.prod(shape) * (1 + (twice in name)) for name, shape in shapes.items())
    return itemsize * elements // (parallel.tp if model.listed else 1)  # its own loader cuts those


def decoding_bytes(model: Architecture, rows: int, prompt_tokens: int, itemsize: int) -> int:
    """What the transformers engine needs beside its weights and cache: for a pass over prompts, or for sampling."""
    width = model.experts.chosen * (model.hidden + 3 * model.experts.width) if model.experts else 3 * model.intermediate
    prefill = min(prompt_tokens, _PREFILL_TOKENS) * itemsize * (width + 3 * model.hidden)
    return max(prefill, 12 * rows * model.vocab)  # logits, log-probs and noise, in fp32


def cache_per_token(model: Architecture, engine: str, parallel: EngineParallel, itemsize: int) -> int:
    if engine == "transformers":  # it keeps latent keys and values expanded
        return itemsize * model.layers * 2 * model.kv_heads * model.head_dim
    return itemsize * model.cached_elements(parallel.tp // parallel.dp)
