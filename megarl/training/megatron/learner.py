"""One Megatron rank: the model, its gradient buffers, the distributed optimizer and the pipeline schedule."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megarl.data.packing import Pack
from megarl.training.attention import PackedInputs
from megarl.training.learner import Learner, LearnerSpec, OptimizerShard, PackLoss, Part
from megarl.training.megatron.config import optimizer_config, transformer_config
from megarl.training.megatron.cpu import ConstructionMode
from megarl.training.megatron.layers import FUSED_NAMES
from megarl.training.megatron.model import PackedGPT
from megarl.training.world import World
from megarl.weights.holders import megatron_copies, megatron_layout
from megarl.weights.layout import check_shapes
from megarl.weights.loading import load_weights


class MegatronLearner(Learner):
    def __init__(self, spec: LearnerSpec, world: World) -> None:
        super().__init__(spec, world.device)
        self._owns_groups = not parallel_state.model_parallel_is_initialized()  # roles in one process share them
        parallel = spec.config.parallel
        if self._owns_groups:
            minutes, vpp = math.ceil(world.timeout.total_seconds() / 60), parallel.vpp if parallel.vpp > 1 else None
            parallel_state.initialize_model_parallel(parallel.tp, parallel.pp, vpp, distributed_timeout_minutes=minutes)
            tensor_parallel.model_parallel_cuda_manual_seed(0)  # Megatron needs its generators; nothing here is random
        config = transformer_config(spec)
        with ConstructionMode() if spec.device == "cpu" else contextlib.nullcontext():
            built = (PackedGPT(config, spec, self.device, chunk) for chunk in range(parallel.vpp))
            self._models = self._chunks = [chunk.to(self.device, config.params_dtype) for chunk in built]
            self._load()  # before the optimizer takes its master copies
            if not spec.frozen:
                self._add_optimizer()

    def _add_optimizer(self) -> None:
        reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self._models = [DistributedDataParallel(chunk.config, reduction, chunk) for chunk in self._chunks]
        self._optimizer = get_megatron_optimizer(optimizer_config(self.spec), self._models)
        self._adams = [link.optimizer for link in self._optimizer.chained_optimizers]
        for adam in self._adams:
            for group in adam.param_groups:
                # Only Megatron's own scheduler applies the multiplier that exempts norms and biases.
                group["weight_decay"] = self.spec.config.optimizer.weight_decay * group["wd_mult"]
                if isinstance(adam, torch.optim.AdamW):  # Megatron's choice without Transformer Engine or Apex
                    group["fused"] = True
                for shard in group["params"]:  # Adam would wait for its first update, and a checkpoint may come sooner
                    adam.state[shard].update(exp_avg=torch.zeros_like(shard), exp_avg_sq=torch.zeros_like(shard))
        self.updates = 0

    @property
    def updates(self) -> int:
        return self._updates

    @updates.setter
    def updates(self, count: int) -> None:
        """torch's AdamW counts for each parameter, and Transformer Engine's and Apex's for each group."""
        self._updates = count
        for adam in self._adams:
            if isinstance(adam, torch.optim.AdamW):
                for shard, state in adam.state.items():
                    state["step"] = torch.tensor(count, dtype=torch.float32, device=shard.device)
            else:
                for group in adam.param_groups:
                    group["step"] = count

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        names = {parameter: name for name, parameter in self.parameters().items()}
        for link in self._optimizer.chained_optimizers:
            for parameter, (group, index) in link.model_param_group_index_map.items():
                span = link._get_model_param_range_map(parameter)["param"]
                master = link.optimizer.param_groups[group]["params"][index]
                states = {kind: link.optimizer.state[master][kind] for kind in ("exp_avg", "exp_avg_sq")}
                own = {} if parameter.dtype == torch.float32 else {"param": master}
                yield OptimizerShard(names[parameter], span.start, span.end, states | own)

    def close(self) -> None:
        if self._owns_groups:
            parallel_state.destroy_model_parallel()

    def parameters(self) -> dict[str, Tensor]:
        parameters, earlier = dict[str, Tensor](), 0
        for chunk in self._chunks:
            parameters |= {_layout_name(name, earlier): parameter for name, parameter in chunk.named_parameters()}
            earlier += len(chunk.decoder.layers)
        return parameters

    def _load(self) -> None:
        parallel, parameters = self.spec.config.parallel, self.parameters()
        rank, stage = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_pipeline_model_parallel_rank()
        position = self.spec.architecture, parallel, rank, stage
        self.layout, self.copies = megatron_layout(*position), megatron_copies(*position)
        check_shapes(self.layout.shapes, {name: parameter.shape for name, parameter in parameters.items()}, "Megatron")
        if not self.spec.resuming:
            load_weights(self.spec.model, self.layout, parameters)

    def _run(self, packs: list[Pack], loss: PackLoss, backward: bool) -> None:
        def forward(queue: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, int, None]]]:
            packed = next(queue)
            inputs = PackedInputs.of(packed, self.device)
            return model(inputs), lambda hidden: (
                loss(packed, self._chunks[-1].head(hidden, inputs.labels)),
                0,  # a token count to divide by, which weighted losses do not need
                None,
            )

        if backward:
            for model in self._models:
                model.zero_grad_buffer()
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

    def _grad_norm(self) -> float:
        self._optimizer.prepare_grads()
        return float(self._optimizer.get_grad_norm())

    def _step(self, lr: float, grad_scale: float) -> None:
        groups = [group for adam in self._adams for group in adam.param_groups]
        for group in groups:
            group["lr"] = lr
        if grad_scale < 1:
            torch._foreach_mul_([shard.grad for group in groups for shard in group["params"]], grad_scale)
        self._optimizer.step_with_ready_grads()
        self._updates += 1

    def _tensors(self, part: Part) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
        if part == "weights":
            return self.parameters().values(), ()
        if self.spec.frozen:
            return (), ()
        shards = [shard for adam in self._adams for group in adam.param_groups for shard in group["params"]]
        masters = shards if self.spec.dtype != "float32" else []  # in fp32 they are views of the weights
        states = [value for adam in self._adams for state in adam.state.values() for value in state.values()]
        moments = [value for value in states if isinstance(value, Tensor) and value.ndim]
        return masters + moments, [buffer.grad_data for model in self._models for buffer in model.buffers]


def _layout_name(name: str, earlier_layers: int) -> str:
    name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) + earlier_layers), name)
    for plain, fused in FUSED_NAMES.items():
        if name.endswith(f".{plain}"):
            return name.removesuffix(plain) + fused
    return name
