"""Assembling megarl's parts for a test."""

import contextlib
import gc
import hashlib
import json
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors import deserialize

from megarl.algorithms.algorithm import Algorithm
from megarl.cluster.workers import Worker, WorkerGroup, wait_for_all
from megarl.config.parallel import EngineParallel
from megarl.config.placement import Placement
from megarl.config.schema import AlgorithmConfig, LearnerConfig
from megarl.errors import Stopped
from megarl.hybrid_engine.sender import Sender
from megarl.hybrid_engine.startup import start_learners, start_workers
from megarl.learners.learner import LearnerSpec
from megarl.learners.state_files import StateFiles
from megarl.models.families.settings import NotOnMegatronError
from megarl.models.layout import slices
from megarl.rollout.engine import EngineSpec
from megarl.trainer.checkpoints.manifest import read_manifest
from megarl.trainer.commands import prepared
from megarl.trainer.logs.rollouts import find_rollouts, load_rollouts
from megarl.trainer.stopping import Stop
from megarl.trajectory import Sampling
from megarl.weights.adapters import adapter_layout
from megarl.weights.files.folder import find_architecture, open_folder
from megarl.weights.files.hugging_face import copy_settings
from megarl.weights.files.megatron import write_index
from megarl.weights.layouts.cuts import whole_layout
from megarl.weights.layouts.megatron import megatron_coordinates, megatron_layout
from megarl.weights.layouts.trainers import trainer_layouts
from megarl.weights.sync.buckets import as_matrix
from megarl.weights.sync.spec import SyncSpec

from probes import LearnerProbe
from tiny import EOS

TEMPERATURE = 0.7
SAMPLING = Sampling(TEMPERATURE, 30, (EOS,))


def open_model(folder, backend="megatron"):
    """The folder as that back end reads it, or as FSDP2 does if Megatron cannot train it."""
    try:
        architecture = find_architecture(str(folder), "critic.path", backend)
    except NotOnMegatronError:
        architecture = find_architecture(str(folder), "critic.path", "fsdp")
    return open_folder(str(folder), architecture)


def learner_spec(folder, tp=1, pp=1, dtype="float32", device="cpu", **config):
    """`pp` is a size, or any keys of `parallel`."""
    parallel = {"tp": tp} | (pp if isinstance(pp, dict) else {"pp": pp})
    learner = LearnerConfig(parallel=parallel, **config)
    return LearnerSpec(open_model(folder, learner.backend), learner, dtype, device, SAMPLING)


def unclipped_spec(folder, **layout):
    """A learner whose gradient is still whole after its update."""
    return learner_spec(folder, optimizer={"max_grad_norm": None}, **layout)


def engine_spec(learner, tp=1, engine="transformers", fp8=False, **args):
    """`tp` is a size, or all three."""
    model, parallel = learner.model, EngineParallel(*tp) if isinstance(tp, tuple) else EngineParallel(tp)
    parallel = parallel._replace(dp_head="enable_dp_lm_head" in args, whole_mlps="moe_dense_tp_size" in args)
    options = {"routes": model.architecture.expert_count > 0, "fp8": fp8, "images": learner.images}
    return EngineSpec(
        engine,
        model.path,
        model.architecture_in_run,
        learner.dtype,
        learner.device,
        parallel,
        128,
        0.3,
        args,
        **options,
    )


def sync_spec(learner, engine):
    """The spec of a sync on one device."""
    placement = Placement(1, {"actor": range(1)})
    return SyncSpec(learner.architecture, learner.dtype, placement, learner.config, EngineParallel(1), engine)


@contextlib.asynccontextmanager
async def cleared(processes):
    """Leaves shared processes empty for the next test. `processes` may grow meanwhile."""
    try:
        yield
    finally:
        await wait_for_all("clear", {str(i): _clear(p) for i, p in enumerate(dict.fromkeys(processes))}, 60)


async def _clear(process):
    """What outlives the clearing is imported code. Once frozen, it costs the next clearing's collection nothing."""
    await process.request("clear")
    await Worker.create("freezing", process, gc.freeze)


@contextlib.asynccontextmanager
async def learners_on(cluster, devices, actor, others=(), teacher_devices=0):
    total = devices + teacher_devices
    pools = {"actor": range(devices)} | ({"teacher": range(devices, total)} if teacher_devices else {})
    async with cleared(cluster.processes[:total]):
        yield await start_learners(cluster, Placement(total, pools), actor, others)


@contextlib.asynccontextmanager
async def actor_on(cluster, devices, spec):
    async with learners_on(cluster, devices, spec) as (actor, _):
        yield actor


@contextlib.asynccontextmanager
async def parts_on(cluster, devices, spec, engine, tp=1, split=0, notice=print, bucket_mib=0.05, **engine_args):
    """By default with buckets so small that a sync takes many rounds. `split` further devices generate."""
    pools = {"actor": range(devices)} | ({"rollout": range(devices, devices + split)} if split else {})
    processes = list(cluster.processes[: devices + split])

    async def end_the_engines_processes():
        """On a cluster that tests share, each would otherwise keep half a gigabyte until the last test."""
        if own_processes := [process for process in processes if process not in cluster.processes]:
            await cluster.end(own_processes)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(end_the_engines_processes)
        await stack.enter_async_context(cleared(processes))
        placement = Placement(devices + split, pools)
        parts = await start_workers(
            cluster, placement, spec, engine_spec(spec, tp, engine, **engine_args), bucket_mib=bucket_mib, notice=notice
        )
        try:
            yield parts
        finally:
            await parts.aclose()
            processes += parts.hybrid_engine.engines.processes


@contextlib.asynccontextmanager
async def training_step(hybrid_engine):
    """The trainer holds the devices inside the block, and its weights are published if the block succeeds."""
    async with hybrid_engine.training():
        yield
        await hybrid_engine.publish()


async def sync_rounds(hybrid_engine):
    (rounds,) = set(await hybrid_engine.sync.senders.call(Sender.rounds))
    return rounds


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def probe(group, kind=LearnerProbe):
    return await WorkerGroup.create("probe", group.processes, kind, [(worker,) for worker in group.workers])


def largest_errors(spec, by_rank, expected, adapter=False, stock=False):
    """For each canonical tensor, the largest difference from `expected` in any rank's copy of any part of it."""
    errors = {}
    layouts = trainer_layouts(spec.architecture, len(by_rank), spec.config)
    if stock:  # Megatron's own model has parameters for each expert
        places = (megatron_coordinates(rank, len(by_rank), spec.config.parallel) for rank in range(len(by_rank)))
        layouts = [megatron_layout(spec.architecture, spec.config.parallel, at, as_stored=True) for at in places]
    if adapter:  # under FSDP every rank has all of it
        whole = [whole_layout(spec.architecture)] * len(by_rank)
        layouts = [adapter_layout(spec.saved, own) for own in (whole if spec.config.backend == "fsdp" else layouts)]
    constants = spec.architecture.constants()
    for layout, found in zip(layouts, by_rank, strict=True):
        for piece in (piece for piece in layout.pieces if piece.tensor in expected or piece.tensor not in constants):
            ours = found[piece.parameter][slices(piece.locate(piece.box))]
            error = np.nan_to_num(
                np.abs(ours - as_matrix(expected[piece.tensor]).numpy()[slices(piece.box)]), nan=np.inf
            )
            errors[piece.tensor] = max(errors.get(piece.tensor, 0.0), float(error.max()))
    assert errors.keys() == expected.keys()
    return errors


def canonical(spec, *by_rank):
    """The parameters of a learner's ranks, as the model's canonical tensors."""
    tensors = {name: torch.empty(shape) for name, shape in spec.architecture.tensors().items()}
    for layout, parameters in zip(trainer_layouts(spec.architecture, len(by_rank), spec.config), by_rank, strict=True):
        for piece in layout.pieces:
            values = parameters[piece.parameter][slices(piece.locate(piece.box))]
            tensors[piece.tensor][slices(piece.box)] = torch.tensor(values)
    return tensors


async def grpo_update(actor, batch, lr=1e-3):
    algorithm = Algorithm(AlgorithmConfig(), SAMPLING.max_tokens)
    return await actor.train(algorithm.updates(algorithm.with_advantages(batch), 1), algorithm.objective, lr)


async def gradient_error(actor, expected):
    """The largest, relative to its tensor's largest gradient, with that tensor's name."""
    found = await (await probe(actor.ranks)).call(LearnerProbe.gradients)
    errors = largest_errors(actor.spec, found, expected, adapter=actor.spec.config.lora is not None)
    return max((error / max(float(expected[name].abs().max()), 1e-12), name) for name, error in errors.items())


async def state_files(actor):
    return await WorkerGroup.create("rank", actor.ranks.processes, StateFiles, actor.residents())


async def save(actor, folder, while_writing=None):
    folder.mkdir()
    files = await state_files(actor)
    (updates,) = set(await files.call(StateFiles.begin_save, folder, while_writing is not None, 1))
    result = while_writing and await while_writing
    write_index(folder, actor.spec.saved, [c for rank in await files.call(StateFiles.finish_save) for c in rank])
    copy_settings(actor.spec.model, folder)
    return updates, result


class Notices(list):
    """A run's progress, of which only the notices are kept."""

    notice = list.append

    def phase(self, name):
        pass

    def step(self, step, total, metrics):
        pass


async def train(recipe, notices=None, stop=None, command="train"):
    notices = Notices() if notices is None else notices
    await prepared(recipe, command, notices, stop or Stop())
    return "\n".join(notices)


def gpu_case(label, model, *keys, devices=1):
    """A test's parameters: a tiny model's name, and the recipe keys for a run on so many GPUs."""
    keys = [*keys, f"cluster.devices_per_node={devices}"]
    return pytest.param(model, keys, id=label, marks=pytest.mark.gpu(count=devices))


def column(folder, name):
    return [row[name] for row in read_jsonl(folder / "metrics.jsonl") if name in row]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stored_tensors(folder):
    """As the safetensors library reads them: each tensor's type, shape and bytes."""
    found = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in deserialize(file.read_bytes())}
    assert found
    return found


class Meter(dict):
    """A conversion's bytes done and bytes announced, by phase."""

    def begin(self, phase, total_bytes):
        self[phase], self._phase = ([], total_bytes), phase

    def advance(self, size_bytes):
        self[self._phase][0].append(size_bytes)


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("checkpoints/step_*"))


def outcome(folder):
    """All of a finished run that must not depend on where it was stopped: everything but times."""
    last = folder / f"checkpoints/step_{saved_steps(folder)[-1]}"
    files = [*folder.glob("samples/*"), *folder.glob("rollouts/*")]
    assert any(folder.glob("hf/model*.safetensors"))
    return {
        "model": [digest(file.read_bytes()) for file in sorted(folder.glob("hf/model*.safetensors"))],
        "metrics": [
            {name: value for name, value in row.items() if not name.startswith(("timing_s/", "perf/", "sync/"))}
            for row in read_jsonl(folder / "metrics.jsonl")
        ],
        "samples": {file.name: digest(file.read_bytes()) for file in files if file.suffix == ".jsonl"},
        "files": sorted(file.name for file in files),
        "critic and optimizers": {str(f.relative_to(last)): digest(f.read_bytes()) for f in last.rglob("*.distcp")},
    }


def digest(data):
    return hashlib.sha256(data).hexdigest()


def rollouts(folder):
    return {step: load_rollouts(file) for step, file in find_rollouts(folder).items()}


async def stop_after(step, recipe, command="train"):
    """Trains until `step` has been logged, stops there, and returns the state in its checkpoint."""
    stop, last = Stop(), step

    class Stopping(Notices):
        def step(self, step, total, metrics):
            if metrics and step == last:
                stop.request("the test")

    with pytest.raises(Stopped, match=f"after step {step}"):
        await train(recipe, Stopping(), stop, command)
    return read_manifest(Path(recipe.run.dir, f"checkpoints/step_{step}")).state
