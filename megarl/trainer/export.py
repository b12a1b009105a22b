"""Writing the actor as a Hugging Face folder. It is one more transfer plan, whose targets are files."""

import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from megarl.cluster.workers import WorkerGroup
from megarl.config.schema import ClusterConfig
from megarl.training.group import LearnerGroup
from megarl.training.learner import Learner
from megarl.training.world import World
from megarl.weights.architecture import ROUTER_BIAS, Shape
from megarl.weights.buckets import unpack
from megarl.weights.durable import publish_folder
from megarl.weights.exchange import Exchange
from megarl.weights.hf_files import FILE_BYTES, copy_settings, plan_files
from megarl.weights.holders import whole_layout
from megarl.weights.megatron_layout import megatron_layouts
from megarl.weights.plan import Round, plan_transfer


class FileWriter:
    """A rank's part in an export. It holds one file's tensors on the host at a time."""

    def __init__(self, learner: Learner, world: World) -> None:
        self._learner, self._group = learner, world.exchange_group

    def write(self, rounds: Sequence[Round], shapes: Mapping[str, Shape], path: Path | None) -> None:
        self._learner.require("weights")
        exchange = Exchange(self._learner.parameters(), rounds, self._group)
        tensors = {name: torch.empty(shape, dtype=exchange.inbox.data.dtype) for name, shape in shapes.items()}
        for index, step in enumerate(rounds):
            exchange.run(index)
            unpack(exchange.inbox.data, step.unpack, tensors)
        if path is not None:
            tensors |= {name: words.view(torch.float32) for name, words in tensors.items() if ROUTER_BIAS in name}
            save_file(tensors, path, metadata={"format": "pt"})


async def export_actor(actor: LearnerGroup, cluster: ClusterConfig, folder: Path, file_bytes: int = FILE_BYTES) -> None:
    """The folder appears only when it is whole."""
    spec, devices = actor.spec, len(actor.ranks.workers)
    itemsize = getattr(torch, spec.dtype).itemsize
    model = spec.model.architecture.in_words(itemsize)
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()

    sizes = {name: math.prod(shape) * itemsize for name, shape in model.tensors().items()}
    files = plan_files(partial, sizes, file_bytes)
    writers = await WorkerGroup.create("actor rank", actor.ranks.processes, FileWriter, actor.residents())
    sources, names = megatron_layouts(model, devices, spec.config.parallel), list(files)
    nodes = [process.node.number for process in actor.ranks.processes]
    for first in range(0, len(names), devices):
        wave = [*names[first : first + devices], *[""] * devices][:devices]
        targets = [whole_layout(model, files.get(name, [])) for name in wave]
        plan = plan_transfer(sources, targets, nodes, int(cluster.bucket_mib * 2**20) // itemsize)
        paths = [partial / name if name else None for name in wave]
        await writers.scatter(FileWriter.write, zip(plan, [target.shapes for target in targets], paths, strict=True))
    copy_settings(spec.model, partial, spec.dtype)
    publish_folder(partial, folder)
