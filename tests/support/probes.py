"""Objects that tests put inside worker processes, to look at what lives there."""

import os
import time

from megarl.errors import InputError


class LearnerProbe:
    def __init__(self, learner):
        self.learner = learner

    def weights(self):
        return {name: p.detach().float().cpu().numpy().copy() for name, p in self.learner.parameters().items()}

    def gradients(self):
        """Of the latest update. Each data-parallel rank holds a share of the sum, so those are gathered first."""
        import torch.distributed as dist
        from megatron.core import parallel_state

        group = parallel_state.get_data_parallel_group()
        for bucket in (
            bucket for model in self.learner._models for buffer in model.buffers for bucket in buffer.buckets
        ):
            shares = list(bucket.grad_data.chunk(group.size()))
            dist.all_gather(shares, shares[group.rank()].clone(), group=group)
        return {name: p.main_grad.cpu().numpy().copy() for name, p in self.learner.parameters().items()}

    def storage_bytes(self):
        """Counted from Megatron's own objects, not from the learner's list of what it offloads."""
        parameters = list(self.learner.parameters().values())
        adam = self.learner._optimizer.chained_optimizers[0].optimizer
        tensors = {
            "weights": parameters,
            "gradients": [p.main_grad for p in parameters],
            "masters": [p for group in adam.param_groups for p in group["params"]],
            "moments": [state[key] for state in adam.state.values() for key in ("exp_avg", "exp_avg_sq")],
        }
        return {name: sum(map(len, {t.untyped_storage() for t in found})) for name, found in tensors.items()}

    def host_addresses(self):
        owners = self.learner._offloaders.values()
        return [host.data_ptr() for owner in owners for hosts in owner._host.values() for host in hosts]

    def libraries(self):
        names = [name for name, _ in self.learner._chunks[0].named_parameters()]
        adam = type(self.learner._adams[0]).__module__.partition(".")[0]
        return {"fused_layers": any(name.endswith("layer_norm_weight") for name in names), "adam": adam}

    def dtypes(self):
        parameter = next(iter(self.learner.parameters().values()))
        return str(parameter.dtype), str(parameter.main_grad.dtype)


class EngineProbe:
    def __init__(self, engine):
        self.engine = engine

    def refuse_next_flush(self):
        """SGLang refuses while requests are queued, which megarl never allows, so the refusal is put in its mouth."""
        manager = self.engine._manager
        update = manager.update_weights_from_tensor

        async def refusing(message):
            if not message.flush_cache:
                return await update(message)
            del manager.update_weights_from_tensor
            return False, "the cache was not flushed"

        manager.update_weights_from_tensor = refusing

    def corrupt_version(self, faulty):
        finish = self.engine._finish_update

        async def corrupting(version):
            await finish(version)
            if version == faulty:
                self.engine._model.model.norm.weight.neg_()

        self.engine._finish_update = corrupting

    def child_pids(self):
        return sorted(process.pid for process in self.engine._server._processes)


class Subject:
    """A worker that misbehaves on request."""

    def __init__(self, rank):
        self.rank = rank

    def describe(self, *args):
        return self.rank, os.getpid(), args

    def environment(self, name):
        return os.environ.get(name)

    def misbehave(self, how):
        if how == "raise":
            raise ValueError("the first error")
        if how == "refuse":
            raise InputError("a bad input")
        if how == "exit":
            os._exit(3)
        if how == "hang":
            time.sleep(600)


class NanObjective:
    fields = ()

    def __call__(self, outputs, fields, sequence):
        from megarl.algorithms.objectives import TokenTerms

        return TokenTerms(outputs[0] * float("nan"), {}, {}, {})
