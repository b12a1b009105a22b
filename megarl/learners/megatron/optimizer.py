"""Megatron's gradient buffers and distributed optimizer, with Adam's state on the device or on the host."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megarl.cluster.devices import give_back_free_memory
from megarl.learners.adam import HostAdam
from megarl.learners.learner import LearnerSpec
from megarl.learners.megatron.gathering import Gathering
from megarl.learners.offload import Offloader
from megarl.learners.optimizer import Optimizer, OptimizerShard, ParameterShards

_ALIGNMENT = 64


class Shard(NamedTuple):
    """The part of a flattened parameter that this rank updates."""

    parameter: Tensor
    span: slice
    master: Tensor  # Megatron's fp32 stand-in for it, which is given its gradient
    group: dict[str, Any]
    states: dict[str, Tensor]


class ShardedAdam(Optimizer):
    """Megatron's distributed optimizer, which divides Adam's state among the data-parallel ranks."""

    def __init__(
        self,
        spec: LearnerSpec,
        chunks: Sequence[Any],
        device: torch.device,
        parameter_shards: ParameterShards,
        load: Callable[[ParameterShards], None],
    ) -> None:
        """Build the gradient buffers and the optimizer. `load` is called to fill the weights, which start at zero.

        What is freed on the way goes back to the device at once. In torch's cache the next tensors would be carved out
        of it, and the rest of it could then be neither used nor given back.
        """
        super().__init__()
        self.parameter_shards = parameter_shards
        for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
            # They would otherwise live on while Megatron allocates the buffer that takes their place.
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        give_back_free_memory(device.type)
        self.models = [DistributedDataParallel(chunk.config, _reduction_config(spec), chunk) for chunk in chunks]
        waiting = [model.no_sync for model in self.models]  # so that only the last micro-batch's backward pass reduces
        chunks[0].config.no_sync_func = waiting if len(waiting) > 1 else waiting[0]
        self._gathering = Gathering(self.models)
        self.buffers = [buffer for model in self.models for buffer in (*model.buffers, *model.expert_parallel_buffers)]
        load(parameter_shards)
        gradients = Offloader()  # they make way for the master copies, which Megatron always makes on the device
        gradients.offload([], discard=self.gradients())
        give_back_free_memory(device.type)
        self._megatron = get_megatron_optimizer(_optimizer_config(spec), self.models, use_gloo_process_groups=False)
        self._chained = [chained for chained in self._megatron.chained_optimizers if not chained.is_stub_optimizer]
        self.adams = [chained.optimizer for chained in self._chained]
        for adam in self.adams:
            for group in adam.param_groups:
                # Only Megatron's own scheduler applies the multiplier that exempts norms and biases.
                group["weight_decay"] = spec.config.optimizer.weight_decay * group["wd_mult"]
                if isinstance(adam, torch.optim.AdamW):  # Megatron's choice without Transformer Engine or Apex
                    group["fused"] = True
        self.shards = sorted(self._find_shards(), key=lambda shard: len(shard.master) % _ALIGNMENT > 0)
        self._host = HostAdam(spec.config.optimizer, device) if spec.config.adam_on_host else None
        kinds = ["exp_avg", "exp_avg_sq"] if spec.dtype == "float32" else ["param", "exp_avg", "exp_avg_sq"]
        states = []
        for kind in kinds:
            states.append(self._allocate(kind, torch.device("cpu") if self._host else device))
            give_back_free_memory(device.type)  # Megatron's own master copies
        self.on_device = [] if self._host else states
        self.resume_at(0)
        gradients.restore()

    def _find_shards(self) -> Iterator[Shard]:
        for chained in self._chained:
            for parameter, (number, index) in chained.model_param_group_index_map.items():
                span = chained._get_model_param_range_map(parameter)["param"]
                group = chained.optimizer.param_groups[number]
                master = group["params"][index]
                yield Shard(parameter, slice(span.start, span.end), master, group, chained.optimizer.state[master])

    def _allocate(self, kind: str, device: torch.device) -> Tensor:
        """Allocate one kind of Adam state for all shards, as one block, so that it is offloaded in few copies.

        Adam itself would allocate nothing until its first update.
        """
        block = torch.zeros(
            sum(buffer.numel // buffer.data_parallel_world_size for buffer in self.buffers), device=device
        )
        sizes = [len(shard.master) for shard in self.shards]
        for shard, view in zip(self.shards, block[: sum(sizes)].split(sizes), strict=True):
            shard.states[kind] = view
            if kind == "param":
                view.copy_(shard.master)
                if self._host:
                    shard.master.untyped_storage().resize_(0)
                else:
                    shard.master.data = view
        return block

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        names = {parameter: name for name, parameter in self.parameter_shards.parameters.items()}
        for parameter, span, _, _, states in self.shards:
            saved_states = {kind: state for kind, state in states.items() if kind != "step"}
            yield OptimizerShard(names[parameter], span.start, span.stop, saved_states)

    def gradients(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self.buffers]

    def resume_at(self, updates: int) -> None:
        """Set Adam's step count. torch keeps one for each parameter, and Transformer Engine and Apex for each group."""
        self.updates = updates
        for adam in self.adams:
            if isinstance(adam, torch.optim.AdamW):
                for master, state in adam.state.items():
                    state["step"] = torch.tensor(updates, dtype=torch.float32, device=master.device)
            else:
                for group in adam.param_groups:
                    group["step"] = updates

    def zero_grad(self) -> None:
        for model in self.models:
            model.zero_grad_buffer()
        self._megatron.zero_grad()

    @contextlib.contextmanager
    def without_reduction(self) -> Iterator[None]:
        """Inside the block, Megatron's schedules only add to each rank's own gradient, even in the last micro-batch."""
        config = self.models[0].config
        hooks = config.no_sync_func, config.finalize_model_grads_func
        config.no_sync_func = config.finalize_model_grads_func = None
        try:
            with contextlib.ExitStack() as stack:
                for model in self.models:
                    stack.enter_context(model.no_sync())
                yield
        finally:
            config.no_sync_func, config.finalize_model_grads_func = hooks

    def grad_norm(self) -> float:
        self._megatron.prepare_grads()
        return float(self._megatron.get_grad_norm())

    def step(self, lr: float, grad_scale: float) -> None:
        if grad_scale != 1 and self.shards:
            torch._foreach_mul_([shard.master.grad for shard in self.shards], grad_scale)  # type: ignore[misc]
        if self._host is None:
            for group in (group for adam in self.adams for group in adam.param_groups):
                group["lr"] = lr
            self._megatron.step_with_ready_grads()
        else:
            for parameter, span, master, group, states in self.shards:
                assert master.grad is not None
                weights = parameter.detach().view(-1)[span]
                self._host.update(weights, master.grad, states, lr, group["weight_decay"], self.updates)
        self._gathering.start()
        self.updates += 1

    def wait_for_weights(self) -> None:
        self._gathering.finish()


def _reduction_config(spec: LearnerSpec) -> DistributedDataParallelConfig:
    mib = spec.config.grad_bucket_mib
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        bucket_size=None if mib is None else math.ceil(mib * 2**20 / 4),
    )


def _optimizer_config(spec: LearnerSpec) -> OptimizerConfig:
    adam = spec.config.optimizer
    return OptimizerConfig(
        optimizer="adam",
        lr=adam.lr,
        weight_decay=adam.weight_decay,
        adam_beta1=adam.betas[0],
        adam_beta2=adam.betas[1],
        adam_eps=adam.eps,
        bf16=spec.dtype == "bfloat16",
        params_dtype=getattr(torch, spec.dtype),
        overlap_param_gather=True,
        use_distributed_optimizer=True,
    )
