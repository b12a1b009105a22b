"""Saving and loading one rank's part of a checkpoint.

Each rank writes and reads its own boxes, with no communication.
"""

import asyncio
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from megarl.cluster.memory import free_host_bytes
from megarl.errors import RunError
from megarl.learners.learner import Learner
from megarl.learners.world import World
from megarl.models.layout import extent, flat_boxes, volume
from megarl.weights.files.megatron import ChunkReader, Region, Regions, on_host, split_region, write_chunks
from megarl.weights.files.megatron_index import OPTIMIZER, Chunk, found_format, written_format

_MASTER = f"{OPTIMIZER}param."


class StateFiles:
    def __init__(self, learner: Learner, world: World) -> None:
        self._learner, self._file = learner, f"__{world.rank}_0.distcp"
        self._regions = Regions(learner.optimizer.parameter_shards.layout, written_format(learner.spec.saved))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._written: Future[list[Chunk]] = Future()

    def sees(self, folder: Path) -> bool:
        return folder.is_dir()

    def begin_save(self, folder: Path, in_background: bool, ranks_on_node: int) -> int:
        """Start writing this rank's file, and return Adam's number of updates. On return the learner may change."""
        self._learner.require("weights", "optimizer")
        regions = [chunk for region in self._own_share() for chunk in split_region(region)]
        # The other ranks are asking the same, and the run itself needs room to go on.
        if in_background and 2 * ranks_on_node * sum(region.view.nbytes for region in regions) < free_host_bytes():
            copies = [region._replace(view=on_host(region.view, copy=True)) for region in reversed(regions)]
            self._written = self._thread.submit(_write, folder / self._file, _drained(copies))
        else:
            self._written = Future()
            self._written.set_result(_write(folder / self._file, regions))
        return self._learner.optimizer.updates

    async def finish_save(self) -> list[Chunk]:
        return await asyncio.wrap_future(self._written)

    def load(self, folder: Path, updates: int) -> None:
        """Replace all of the learner's state with a checkpoint's. After a DamagedError, another one can be tried."""
        self._learner.require("weights", "optimizer")
        reader = ChunkReader(folder)
        # Weights in fp32 are their own master copy, and a run may resume in another type than it was saved in.
        exact = _MASTER if any(key.startswith(_MASTER) for key in reader.tensors) else ""
        layout, parameters, _, constants = self._learner.optimizer.parameter_shards
        stored = Regions(layout, found_format(self._learner.spec.saved, reader.tensors))
        regions: list[Region] = []
        for name, parameter in parameters.items():
            is_master = parameter.dtype == torch.float32 and name not in constants
            regions += stored.of(name, parameter, prefix=exact if is_master else "")
        for shard in self._learner.optimizer.optimizer_shards():
            for kind, flat in shard.states.items():
                prefix = exact if kind == "param" else f"{OPTIMIZER}{kind}."
                regions += _flat_regions(
                    stored, shard.parameter, parameters[shard.parameter], shard.start, flat, prefix
                )
        reader.fill(regions)
        self._learner.optimizer.resume_at(updates)

    def close(self) -> None:
        self._thread.shutdown()

    def _own_share(self) -> Iterator[Region]:
        """Yield the regions that this rank saves.

        Data-parallel ranks divide the weights as they divide the optimizer.
        """
        _, parameters, copies, constants = self._learner.optimizer.parameter_shards
        for name in sorted(constants - copies):
            yield from self._regions.of(name, parameters[name])
        for name, start, stop, states in self._learner.optimizer.optimizer_shards():
            if name not in copies:
                parameter = parameters[name].detach()
                yield from _flat_regions(self._regions, name, parameter, start, parameter.view(-1)[start:stop], "")
                for kind, flat in states.items():
                    yield from _flat_regions(self._regions, name, parameter, start, flat, f"{OPTIMIZER}{kind}.")


def _flat_regions(
    stored: Regions, name: str, parameter: Tensor, start: int, flat: Tensor, prefix: str
) -> Iterator[Region]:
    """Yield the stored regions of `flat`, which corresponds to the flattened parameter from element `start` on."""
    boxes = list(flat_boxes(tuple(parameter.shape), start, start + len(flat)))
    for box, part in zip(boxes, flat.detach().split([volume(box) for box in boxes]), strict=True):
        yield from stored.of(name, part.view(extent(box)), box, prefix)


def _drained(regions: list[Region]) -> Iterator[Region]:
    """Yield the regions while removing them from the list, so that each host copy is freed once it is written."""
    while regions:
        yield regions.pop()


def _write(file: Path, regions: Iterable[Region]) -> list[Chunk]:
    try:
        return write_chunks(file, regions)
    except OSError as error:
        raise RunError(f"cannot write {file}: {error}") from None
