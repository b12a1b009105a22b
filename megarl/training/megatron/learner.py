"""One Megatron rank: its chunks of the model, its optimizer and the pipeline schedule."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megarl.config.fields import Offloaded
from megarl.data.packing import Pack
from megarl.training.learner import Learner, LearnerSpec, OptimizerShard, PackLoss
from megarl.training.megatron.config import transformer_config
from megarl.training.megatron.cpu import ConstructionMode
from megarl.training.megatron.layers import FUSED_NAMES
from megarl.training.megatron.model import PackedGPT
from megarl.training.megatron.optimizer import ShardedAdam
from megarl.training.megatron.router import RouterTally
from megarl.training.world import World
from megarl.weights.layout import check_shapes
from megarl.weights.loading import load_weights
from megarl.weights.megatron_layout import CONSTANT, EXPERT, megatron_coordinates, megatron_copies, megatron_layout


class MegatronLearner(Learner):
    def __init__(self, spec: LearnerSpec, world: World) -> None:
        super().__init__(spec, world.device)
        self._chunks: list[PackedGPT] = []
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
        self.layout, self.copies = megatron_layout(*position), megatron_copies(*position)
        self.constants = {name for name in self.layout.shapes if name.endswith(CONSTANT)}
        config = transformer_config(spec)
        with ConstructionMode() if spec.device == "cpu" else contextlib.nullcontext():
            built = (PackedGPT(config, spec, self.device, chunk) for chunk in range(parallel.vpp))
            self._models = self._chunks = [chunk.to(self.device) for chunk in built]
            check_shapes(self.layout.shapes, {name: own.shape for name, own in self.parameters().items()}, "Megatron")
            if spec.frozen:
                self._load()
            else:
                self._optimizer = ShardedAdam(spec, self._chunks, self.device, self._load)
                self._models = self._optimizer.models

    def _load(self) -> None:
        if not self.spec.resuming:
            load_weights(self.spec.model, self.layout, self.parameters())

    @property
    def updates(self) -> int:
        return self._optimizer.updates

    @updates.setter
    def updates(self, count: int) -> None:
        self._optimizer.updates = count

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        names = {parameter: name for name, parameter in self.parameters().items()}
        for parameter, span, _, _, states in self._optimizer.shards:
            own = {kind: state for kind, state in states.items() if kind != "step"}
            yield OptimizerShard(names[parameter], span.start, span.stop, own)

    def close(self) -> None:
        for chunk in self._chunks:  # a token dispatcher keeps its last graph, in a cycle that Python cannot collect
            del chunk.decoder
        if self._owns_groups:
            parallel_state.destroy_model_parallel()

    def parameters(self) -> dict[str, Tensor]:
        parameters, earlier = dict[str, Tensor](), 0
        for chunk in self._chunks:
            constants = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(CONSTANT)]
            for name, parameter in (*chunk.named_parameters(), *constants):
                parameters[layout_name(name, earlier, self.layout.shapes)] = parameter
            earlier += len(chunk.decoder.layers)
        return parameters

    def _run(self, packs: list[Pack], loss: PackLoss, backward: bool) -> dict[str, float]:
        tally = RouterTally(self.device)

        def forward(queue: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, int, None]]]:
            packed = next(queue)
            carrier = self._chunks[self._models.index(model)].carrier(packed, tally)
            return model(carrier), lambda hidden: (
                loss(packed, self._chunks[-1].head(hidden, carrier)),
                0,  # a token count to divide by, which weighted losses do not need
                None,
            )

        if backward:
            self._optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(packs) for _ in self._models],
            model=self._models,
            num_microbatches=len(packs),
            seq_length=self.spec.config.max_tokens_per_microbatch,  # unused: stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not backward,
        )
        return tally.metrics(self.spec) if backward and self.spec.architecture.experts else {}

    def _grad_norm(self) -> float:
        return self._optimizer.grad_norm()

    def _step(self, lr: float, grad_scale: float) -> None:
        self._optimizer.step(lr, grad_scale)

    def _tensors(self, kind: Offloaded) -> Iterable[Tensor]:
        if kind == "weights":
            return self.parameters().values()
        if self.spec.frozen:
            return ()
        return self._optimizer.on_device if kind == "optimizer" else [own.grad_data for own in self._optimizer.buffers]


def layout_name(name: str, earlier_layers: int, known: Collection[str]) -> str:
    name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) + earlier_layers), name)
    name = re.sub(r"mlp\.experts\.(linear_fc\d\.weight)(\d+)$", rf"{EXPERT}\2.\1", name)  # Transformer Engine's
    for plain, fused in FUSED_NAMES.items():
        if name not in known and name.endswith(f".{plain}"):
            return name.removesuffix(plain) + fused
    return name
