"""Objects that tests put inside worker processes, to look at what lives there."""

import asyncio
import itertools
import os
import tempfile
import time
from pathlib import Path

from megarl.errors import InputError


class LearnerProbe:
    def __init__(self, learner):
        self.learner = learner

    def weights(self):
        self.learner.require()
        return {
            name: p.detach().float().cpu().numpy().copy()
            for name, p in self.learner.parameter_shards.parameters.items()
        }

    def served(self):
        """The weights as engines get them, with any adapter merged in."""
        self.learner.require()
        read, shapes = self.learner.reader(), self.learner.parameter_shards.layout.shapes
        return {name: read(name, tuple((0, n) for n in shape)).clone().numpy() for name, shape in shapes.items()}

    def trained_weights(self):
        self.learner.require()
        return {
            name: p.detach().float().cpu().numpy().copy()
            for name, p in self.learner.optimizer.parameter_shards.parameters.items()
        }

    def set_adapter(self, factors):
        for name, parameter in self.learner.optimizer.parameter_shards.parameters.items():
            parameter.copy_(factors[name].detach())

    def gradients(self):
        """Of the latest update. Each data-parallel rank holds a share of the sum, so those are gathered first."""
        import torch.distributed as dist

        if not hasattr(self.learner, "_optimizer"):  # FSDP, or an adapter
            trained = self.learner.optimizer
            return {name: trained._gradient(name).cpu().numpy().copy() for name in trained._weights}
        for buffer in self.learner._optimizer.buffers:
            for bucket, group in ((bucket, buffer.data_parallel_group) for bucket in buffer.buckets):
                shares = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(shares, shares[group.rank()].clone(), group=group)
        return {
            name: p.main_grad.cpu().numpy().copy()
            for name, p in self.learner.parameter_shards.parameters.items()
            if p.requires_grad
        }

    def norm_of_constant_gradient(self, value):
        for gradient in self.learner.optimizer.gradients():
            gradient.fill_(value)
        return self.learner.optimizer.grad_norm()

    def storage_bytes(self):
        """Counted from the library's own objects, not from the learner's list of what it offloads."""
        if not hasattr(self.learner, "_optimizer") and not self.learner.spec.frozen:  # FSDP, or an adapter
            trained, fsdp = self.learner.optimizer, hasattr(self.learner, "_sharded")
            modules = [self.learner._model] if fsdp else self.learner._chunks
            tensors = {
                "weights": [p.to_local() if fsdp else p for module in modules for p in module.parameters()],
                "gradients": list(map(trained._gradient, trained._weights)),
                "optimizer": [t for state in trained._states.values() for t in state.values()],
            }
            return {name: sum(map(len, {t.untyped_storage() for t in found})) for name, found in tensors.items()}
        chunks = self.learner._chunks
        parameters = [p for chunk in chunks for p in chunk.parameters()]
        tensors = {"weights": parameters + [buffer for chunk in chunks for buffer in chunk.buffers()]}
        if not self.learner.spec.frozen:
            adams = [link.optimizer for link in self.learner._optimizer._megatron.chained_optimizers if link.optimizer]
            masters = [p for adam in adams for group in adam.param_groups for p in group["params"]]
            states = [t for adam in adams for state in adam.state.values() for key, t in state.items() if key != "step"]
            copies = masters if self.learner.spec.dtype != "float32" else []  # or they are views of the weights
            tensors |= {"gradients": [p.main_grad for p in parameters], "optimizer": copies + states}
        return {name: sum(map(len, {t.untyped_storage() for t in found})) for name, found in tensors.items()}

    def peak_bytes(self, micro_batches, objective):
        """The most that torch's allocator held during an update, beyond what it held before."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            self.learner.forward_backward(micro_batches, objective, last=True)
            self.learner.optim_step(lr=0.0, scale=1.0)
            self._finish_gathering()
        changes = sorted(
            (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
        )
        return max(itertools.accumulate(size for _, size in changes))

    def kept_bytes(self, micro_batches, objective):
        """What a GPU's allocator holds when the head begins, beyond what it held before the pass."""
        import torch

        marks, head = [], self.learner._chunks[-1].head
        self.learner._chunks[-1].head = lambda *args: marks.append(torch.cuda.memory_allocated()) or head(*args)
        before = torch.cuda.memory_allocated()
        self.learner.forward_backward(micro_batches, objective, last=False)
        return marks[0] - before

    def megatron_settings(self, *names):
        return [getattr(self.learner._chunks[0].config, name) for name in names]

    def flash_attention(self):
        return self.learner._flash_attention

    def operators(self, method, *args):
        """The names of torch's operators that the call runs."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            getattr(self.learner, method)(*args)
            self._finish_gathering()
        return {event.name() for event in profile.profiler.kineto_results.events()}

    def _finish_gathering(self):
        """A gloo collective that ends after the profiler has stopped writes into the profiler's freed memory."""
        self.learner.require()

    def host_addresses(self):
        owners = self.learner._offloaders.values()
        return [host.data_ptr() for owner in owners for hosts in owner._host.values() for host in hosts]

    def libraries(self):
        names = [name for name, _ in self.learner._chunks[0].named_parameters()]
        adam = type(self.learner._optimizer.adams[0]).__module__.partition(".")[0]
        return {"fused_layers": any(name.endswith("layer_norm_weight") for name in names), "adam": adam}

    def dtypes(self):
        parameter = next(iter(self.learner.parameter_shards.parameters.values()))
        return str(parameter.dtype), str(parameter.main_grad.dtype)


def _portable(tensor):
    """A copy that can be pickled: FP8 becomes its bytes."""
    import torch

    return (tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).clone()


class EngineProbe:
    def __init__(self, engine):
        self.engine = engine

    def library(self):
        return type(self.engine).__module__.split(".")[2]

    def refuse_next_flush(self):
        """They refuse while requests are queued, which megarl never allows, so the refusal is put in their mouths."""
        if self.library() == "vllm":

            async def refusal():
                del self.engine._llm.reset_prefix_cache
                return False

            self.engine._llm.reset_prefix_cache = refusal
            return
        manager = self.engine._manager
        update = manager.update_weights_from_tensor

        async def refusing(message):
            if not message.flush_cache:
                return await update(message)
            del manager.update_weights_from_tensor
            return False, "the cache was not flushed"

        manager.update_weights_from_tensor = refusing

    def count_cached_tokens(self):
        """Records how many of each request's tokens SGLang takes from its prefix cache."""
        manager, self._cached = self.engine._manager, []
        generate = manager.generate_request

        async def counting(asking, connection):
            async for reply in generate(asking, connection):
                if reply["output_ids"]:  # a group's prompt may be computed beforehand, by a request for no token
                    self._cached.append(reply["meta_info"]["cached_tokens"])
                yield reply

        manager.generate_request = counting

    async def sleep_while_waking(self):
        """Returns whether the engine is awake afterwards, and the memory that it holds."""
        await self.engine.release_kv_cache()
        await asyncio.gather(self.engine.wake(), self.engine.sleep())
        return self.engine.status()[1], sorted(self.engine._held)

    def cached_tokens(self):
        counts, self._cached[:] = self._cached.copy(), []
        return counts

    def corrupt_version(self, faulty):
        receive = self.engine._receive

        async def corrupting(version, sync):
            await receive(version, sync)
            if version == faulty:
                self.engine._model.model.norm.weight.neg_()

        self.engine._receive = corrupting

    async def weights(self):
        """Each rank's live tensors. SGLang's ranks write theirs to files, through a call of SGLang's own."""
        if self.library() == "transformers":
            return [{name: tensor.clone() for name, tensor in self.engine._model.state_dict().items()}]
        from safetensors.torch import load_file

        with tempfile.TemporaryDirectory() as folder:
            options = {"path": folder, "pattern": None, "max_size": None}
            saving = self.engine._messages.RpcReqInput(method="save_sharded_model", parameters=options)
            reply = await self.engine._manager.collective_rpc(saving)
            assert reply.success, reply.message
            files = sorted(Path(folder).glob("model-rank-*.safetensors"))
            return [{name: _portable(tensor) for name, tensor in load_file(file).items()} for file in files]

    def buffer_bytes(self):
        return {name: buffer.numpy().tobytes() for name, buffer in self.engine._model.named_buffers() if "bias" in name}

    def child_pids(self):
        processes = self.engine._processes if self.library() == "vllm" else self.engine._server.processes
        return sorted(process.pid for process in processes.all)


class SenderProbe:
    def __init__(self, sender):
        self.sender = sender

    def set_patience(self, seconds):
        self.sender._patience_s = seconds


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
    columns = ()

    def __call__(self, outputs, columns, sequence):
        from megarl.algorithms.objectives import TokenTerms

        return TokenTerms(outputs[0] * float("nan"), {}, {}, {})
