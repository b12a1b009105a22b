"""Exporting the actor as a Hugging Face folder. It uses the weight sync's planner, with files as the targets."""

import asyncio
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.learners.group import LearnerGroup
from megarl.learners.learner import Learner, LearnerSpec
from megarl.learners.world import World
from megarl.models.architecture import TensorSet
from megarl.models.dtypes import TensorTypes
from megarl.models.layout import Layout, Shape
from megarl.trainer.stopping import to_the_end
from megarl.weights.adapters import adapter_layout, exported_factor_name, peft_form, peft_settings
from megarl.weights.files.carrying import write_carried
from megarl.weights.files.companions import copy_companions
from megarl.weights.files.durable import publish_folder
from megarl.weights.files.folder import ModelFolder
from megarl.weights.files.hugging_face import FILE_BYTES, copy_settings, plan_files, storing, write_file_index
from megarl.weights.files.json_files import write_json
from megarl.weights.files.peft_adapter import ADAPTER_CONFIG, ADAPTER_FILE
from megarl.weights.files.writing import save_tensors
from megarl.weights.layouts.cuts import whole_layout
from megarl.weights.layouts.trainers import trainer_layouts
from megarl.weights.sync.buckets import reader, unpack
from megarl.weights.sync.exchange import Exchange
from megarl.weights.sync.plan import Round, plan_transfer


class FileWriter:
    """A rank's part in an export. It holds one file's tensors on the host at a time."""

    def __init__(self, learner: Learner, world: World) -> None:
        self._learner, self._group = learner, world.exchange_group

    def write(
        self, rounds: Sequence[Round], shapes: Mapping[str, Shape], types: TensorTypes, path: Path | None, adapter: bool
    ) -> list[str]:
        """Run an export's rounds and, if this rank has a `path`, save its tensors there. Return the saved names."""
        learner, spec = self._learner, self._learner.spec
        learner.require("weights")
        read = reader(learner.optimizer.parameter_shards.parameters) if adapter else learner.reader()
        exchange = Exchange(read, rounds, self._group, learner.device)
        tensors = {name: torch.empty(shape, dtype=getattr(torch, types.of(name))) for name, shape in shapes.items()}
        for index, step in enumerate(rounds):
            exchange.run(index)
            unpack(exchange.inbox(index).data, step.unpack, tensors)
        if path is not None:
            if adapter:
                form = peft_form(spec.architecture, _exported(spec).export_form)
                tensors = {exported_factor_name(name, form): tensor for name, tensor in tensors.items()}
            else:
                tensors = _as_stored(spec, tensors)
            save_tensors(tensors, path)
        return list(tensors)


async def export_actor(actor: LearnerGroup, cluster: ClusterConfig, folder: Path, file_bytes: int = FILE_BYTES) -> None:
    """Write the actor as a Hugging Face folder, which appears only when it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        await write_actor(actor, cluster, partial, file_bytes)
        publish_folder(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


async def write_actor(actor: LearnerGroup, cluster: ClusterConfig, partial: Path, file_bytes: int = FILE_BYTES) -> None:
    """Fill the existing folder `partial` with the actor's weights or LoRA adapter, its settings and its tokenizer."""
    spec, lora, model = actor.spec, actor.spec.config.lora, actor.spec.architecture
    writers = await WorkerGroup.create("actor rank", actor.ranks.processes, FileWriter, actor.residents())
    sources = trainer_layouts(model, len(writers.workers), spec.config)
    bucket = int(cluster.bucket_mib_on(spec.device) * 2**20)
    if lora is None or lora.export == "merged":
        types = model.types(spec.dtype)
        sizes = types.parameter_bytes(whole_layout(spec.changing))
        plan = plan_files(_exported(spec), spec.changing, sizes, file_bytes)
        files = await _write(writers, model, types, sources, plan.trained, partial, bucket)
        carried_bytes = await to_the_end(asyncio.to_thread(write_carried, spec.model, partial, plan.carried))
        write_file_index(partial, files | plan.carried, sum(sizes.values()) + carried_bytes)
        copy_settings(spec.model, partial, spec.dtype, model.scalar_head)
    # If model.path is itself an adapter, no stored model can be named as the new adapter's base.
    if lora is not None and spec.model.adapter is None:
        place = partial / "adapter" if lora.export == "merged" else partial
        place.mkdir(exist_ok=True)
        held = {base: adapter_layout(spec.saved, base) for base in dict.fromkeys(sources)}
        files = {ADAPTER_FILE: list(spec.saved.tensors())}
        await _write(
            writers, spec.saved, TensorTypes("float32"), [held[base] for base in sources], files, place, bucket
        )
        write_adapter_settings(spec, place)
        copy_companions(spec.model, place)


def write_adapter_settings(spec: LearnerSpec, folder: Path) -> None:
    """Write PEFT's `adapter_config.json` for the learner's LoRA adapter."""
    assert spec.config.lora is not None
    form = peft_form(spec.architecture, _exported(spec).export_form)
    write_json(folder / ADAPTER_CONFIG, peft_settings(spec.architecture, spec.config.lora, spec.model.name, form))


def _as_stored(spec: LearnerSpec, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give the language model's and the vision tower's tensors the names and shapes of the Hugging Face export."""
    shapes, names = spec.architecture.tower_shapes, spec.model.tower_names
    stored = {names[name]: tensor.view(shapes[name]) for name, tensor in tensors.items() if name in shapes}
    convert = storing(spec.model.path, spec.architecture.language_model, _exported(spec).export_form)
    stored |= convert({name: tensor for name, tensor in tensors.items() if name not in shapes})
    return {name: tensor.contiguous() for name, tensor in stored.items()}


def _exported(spec: LearnerSpec) -> ModelFolder:
    """Return the folder whose form the export has. A new classifier is text-only, and carries nothing along."""
    return replace(spec.model, form=None, carried={}) if spec.classifier else spec.model


async def _write(
    writers: WorkerGroup[FileWriter],
    model: TensorSet,
    types: TensorTypes,
    sources: list[Layout],
    files: dict[str, list[str]],
    folder: Path,
    bucket_bytes: int,
) -> dict[str, list[str]]:
    """Write the files in waves, one for each rank at a time. Return the names of the tensors in each file."""
    nodes, names, written = [process.node.number for process in writers.processes], list(files), dict[str, list[str]]()
    for first in range(0, len(names), len(nodes)):
        wave = [*names[first : first + len(nodes)], *[""] * len(nodes)][: len(nodes)]
        targets = [whole_layout(model, files.get(name, [])) for name in wave]
        plan = plan_transfer(sources, targets, types, nodes, bucket_bytes)
        arguments = [
            (rounds, target.shapes, types, folder / name if name else None, ADAPTER_FILE in files)
            for rounds, target, name in zip(plan, targets, wave, strict=True)
        ]
        written |= dict(zip(wave, await writers.scatter(FileWriter.write, arguments), strict=True))
    return {name: written[name] for name in names}
