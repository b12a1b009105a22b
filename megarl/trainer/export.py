"""Writing the actor as a Hugging Face folder. It is one more transfer plan, whose targets are files."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from megarl.cluster.workers import WorkerGroup
from megarl.config.schema import ClusterConfig
from megarl.hybrid_engine.startup import bucket_elements
from megarl.training.group import LearnerGroup, learner_layouts
from megarl.training.learner import Learner
from megarl.training.world import World
from megarl.weights.architecture import Shape
from megarl.weights.buckets import unpack
from megarl.weights.exchange import Exchange
from megarl.weights.folder import INDEX, SINGLE_FILE, read_json
from megarl.weights.holders import whole_layout
from megarl.weights.plan import Round, plan_transfer

_FILE_BYTES = 4 << 30
_COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
)


class FileWriter:
    """A rank's part in an export. It holds one file's tensors on the host at a time."""

    def __init__(self, learner: Learner, world: World) -> None:
        self._learner, self._group = learner, world.new_group()

    def write(self, rounds: Sequence[Round], shapes: Mapping[str, Shape], path: Path | None) -> None:
        self._learner.require("weights")
        exchange = Exchange(self._learner.parameters(), rounds, self._group)
        tensors = {name: torch.empty(shape, dtype=exchange.inbox.data.dtype) for name, shape in shapes.items()}
        for index, step in enumerate(rounds):
            exchange.run(index)
            unpack(exchange.inbox.data, step.unpack, tensors)
        if path is not None:
            save_file(tensors, path, metadata={"format": "pt"})


async def export_actor(
    actor: LearnerGroup, cluster: ClusterConfig, folder: Path, file_bytes: int = _FILE_BYTES
) -> None:
    """The folder appears only when it is whole."""
    spec, devices = actor.spec, cluster.devices
    model, itemsize = spec.model.architecture, getattr(torch, spec.dtype).itemsize
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()

    files = _divide(model.tensors(), file_bytes // itemsize)
    writers = await WorkerGroup.create("actor rank", actor.ranks.processes, FileWriter, actor.residents())
    sources, names = learner_layouts(spec, devices), list(files)
    for first in range(0, len(names), devices):
        wave = [*names[first : first + devices], *[""] * devices][:devices]
        targets = [whole_layout(model, files.get(name, [])) for name in wave]
        plan = plan_transfer(sources, targets, cluster.devices_per_node, bucket_elements(cluster, spec.dtype))
        paths = [partial / name if name else None for name in wave]
        await writers.scatter(FileWriter.write, zip(plan, [target.shapes for target in targets], paths, strict=True))

    if len(files) > 1:
        total = sum(map(math.prod, model.tensors().values())) * itemsize
        weight_map = {tensor: name for name, tensors in files.items() for tensor in tensors}
        _write_json(partial / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    _copy_settings(spec.model.path, partial, spec.dtype)
    partial.rename(folder)


def _divide(tensors: Mapping[str, Shape], file_elements: int) -> dict[str, list[str]]:
    """Tensor names by file name."""
    files: list[list[str]] = []
    used = 0
    for name, shape in tensors.items():
        if not files or used + math.prod(shape) > file_elements:
            files.append([])
            used = 0
        files[-1].append(name)
        used += math.prod(shape)
    if len(files) == 1:
        return {SINGLE_FILE: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": names for number, names in enumerate(files, 1)}


def _copy_settings(source: Path, folder: Path, dtype: str) -> None:
    for file in (file for pattern in _COMPANIONS for file in source.glob(pattern) if file.is_file()):
        shutil.copyfile(file, folder / file.name)
    config = read_json(source / "config.json")
    _write_json(folder / "config.json", config | {key: dtype for key in ("dtype", "torch_dtype") if key in config})


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
