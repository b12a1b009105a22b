"""One Megatron rank: its chunks of the model, its optimizer and the pipeline schedule."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megarl.data.packing import Pack
from megarl.learners.head import LOG_PROBS, Readout
from megarl.learners.learner import Learner, LearnerSpec, OffloadPart, PackLoss
from megarl.learners.lora import Adapter, Holders
from megarl.learners.megatron.blocks.experts import StackedExperts
from megarl.learners.megatron.config import transformer_config
from megarl.learners.megatron.cpu import ConstructionMode
from megarl.learners.megatron.layers import FUSED_NAMES, free_dummy_gradients
from megarl.learners.megatron.lora import attach
from megarl.learners.megatron.model import PackedGPT
from megarl.learners.megatron.optimizer import ShardedAdam
from megarl.learners.megatron.router import RouterTally
from megarl.learners.optimizer import ParameterShards
from megarl.learners.world import World
from megarl.models.blocks.experts import MEGATRON_ROUTER_BIAS
from megarl.models.layout import Layout, check_shapes
from megarl.weights.layouts.megatron import (
    Coordinates,
    megatron_coordinates,
    megatron_copies,
    megatron_layout,
)


class MegatronLearner(Learner):
    def __init__(self, spec: LearnerSpec, world: World) -> None:
        super().__init__(spec, world.device)
        self._chunks: list[PackedGPT] = []
        self._router_tally = RouterTally(self.device)
        self._owns_groups = not parallel_state.model_parallel_is_initialized()  # roles in one process share them
        parallel = spec.config.parallel
        if self._owns_groups:
            parallel_state.initialize_model_parallel(
                parallel.tp,
                parallel.pp,
                parallel.vpp if parallel.vpp > 1 else None,
                context_parallel_size=parallel.cp,
                expert_model_parallel_size=parallel.ep,
                expert_tensor_parallel_size=1,
                create_gloo_process_groups=False,  # only Megatron's own checkpoints use them
                distributed_timeout_minutes=math.ceil(world.timeout.total_seconds() / 60),
            )
            tensor_parallel.model_parallel_cuda_manual_seed(0)  # Megatron needs its generators; nothing here is random
        try:
            self._build(world)
        except BaseException:
            self.close()  # or the next learner in this process would take the groups for its own
            raise

    def _build(self, world: World) -> None:
        spec, parallel = self.spec, self.spec.config.parallel
        position = spec.architecture, parallel, megatron_coordinates(world.rank, world.size, parallel)
        layout, config = megatron_layout(*position), transformer_config(spec)
        with ConstructionMode() if spec.device == "cpu" else contextlib.nullcontext():
            built = (PackedGPT(config, spec, self.device, chunk) for chunk in range(parallel.vpp))
            self._models = self._chunks = [chunk.to(self.device) for chunk in built]
            owners = dict(self._owners(layout))
            parameters = {name: getattr(*owner) for name, owner in owners.items()}
            check_shapes(layout.shapes, {name: tensor.shape for name, tensor in parameters.items()}, "Megatron")
            constants = {name for name in layout.shapes if name.endswith(MEGATRON_ROUTER_BIAS)}
            constants |= spec.architecture.tower_constants & layout.shapes.keys()
            self.parameter_shards = ParameterShards(layout, parameters, megatron_copies(*position), constants)
            if (encoder := self._chunks[0].encoder) and not encoder.tower.trained:
                del self._chunks[0].vision  # so that Megatron gives it no gradient buffer. The encoder keeps it
            if spec.trains_weights:
                self.optimizer = self._optimizer = ShardedAdam(
                    spec, self._chunks, self.device, self.parameter_shards, self._load
                )
                self._models = self._optimizer.models
                return
        self._load(self.parameter_shards)
        if spec.config.lora:
            self._adapt({name: module for name, (module, _) in owners.items()})

    def _owners(self, layout: Layout) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
        """Yield each parameter's name in the layout, with the module and attribute that hold it."""
        earlier = 0
        for chunk in self._chunks:
            constants = [name for name, _ in chunk.named_buffers() if name.endswith(MEGATRON_ROUTER_BIAS)]
            for name in (*dict(chunk.named_parameters()), *constants):
                module, _, attribute = name.rpartition(".")
                yield layout_name(name, earlier, layout.shapes), (chunk.get_submodule(module), attribute)
            earlier += len(chunk.decoder.layers)

    def _adapt(self, modules: Mapping[str, nn.Module]) -> None:
        spec, stage = self.spec, parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        at = Coordinates(
            pp=parallel_state.get_pipeline_model_parallel_rank(), ep=parallel_state.get_expert_model_parallel_rank()
        )
        uncut = megatron_layout(spec.architecture, spec.config.parallel.model_copy(update={"tp": 1}), at)
        holders = Holders(stage, parallel_state.get_expert_data_parallel_group())
        self.adapter = Adapter(
            spec.architecture, self.parameter_shards.layout, uncut, spec.config, spec.seed, self.device, holders
        )
        self.optimizer = self.adapter.optimizer
        for chunk in self._chunks:
            chunk.requires_grad_(False)
        for name, term in self.adapter.terms.items():
            attach(modules[name], term, self._chunks[0].config.sequence_parallel)
        for name, expert_term in self.adapter.expert_terms.items():
            cast(StackedExperts, modules[name]).low_rank[name.rpartition(".")[2]] = expert_term

    def close(self) -> None:
        if hasattr(self, "optimizer"):
            self.optimizer.wait_for_weights()
        for chunk in self._chunks:  # a token dispatcher keeps its last graph, in a cycle that Python cannot collect
            del chunk.decoder
        if self._owns_groups:
            parallel_state.destroy_model_parallel()

    def offload(self, part: OffloadPart) -> None:
        free_dummy_gradients()
        super().offload(part)

    def _zero_grad(self) -> None:
        super()._zero_grad()
        self._router_tally = RouterTally(self.device)
        if self.spec.trains_weights:
            self._optimizer.zero_grad()

    def _model_metrics(self, scale: float) -> dict[str, float]:
        return self._router_tally.metrics(self.spec, scale) if self.spec.architecture.expert_layers else {}

    def _head_rows(self) -> range:
        last = self._chunks[-1]
        return range(last.shard.start, last.shard.start + last.shard.size) if last.post_process else range(0)

    def _run(
        self, packs: list[Pack], loss: PackLoss, backward: bool, reduce: bool = False, readout: Readout = LOG_PROBS
    ) -> None:
        def forward(queue: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, int, None]]]:
            packed = next(queue)
            carrier = self._chunks[self._models.index(model)].carrier(packed, self._router_tally)

            def finish(hidden: Tensor) -> tuple[Tensor, int, None]:
                """Return the micro-batch's loss.

                Megatron also wants a token count, which weighted losses do not need.
                """
                self.require()
                return loss(packed, self._chunks[-1].head(hidden, carrier, readout)), 0, None

            return model(carrier), finish

        accumulating = backward and not reduce and self.spec.trains_weights
        with self._optimizer.without_reduction() if accumulating else contextlib.nullcontext():
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[iter(packs) for _ in self._models],
                model=self._models,
                num_microbatches=len(packs),
                seq_length=self.spec.config.token_cap(),  # unused: stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not backward,
            )


def layout_name(name: str, earlier_layers: int, known: Collection[str]) -> str:
    """Return the layout's name for a parameter of a pipeline chunk that comes after `earlier_layers` on its rank."""
    name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) + earlier_layers), name)
    for plain, fused in FUSED_NAMES.items():
        if name not in known and name.endswith(f".{plain}"):
            return name.removesuffix(plain) + fused
    return name
