"""Writing and reading the trained models' part of a checkpoint: a folder of weights and optimizer state for each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from megarl.cluster.workers import WorkerGroup
from megarl.errors import InputError
from megarl.learners.group import LearnerGroup
from megarl.learners.state_files import StateFiles
from megarl.trainer.export import write_adapter_settings
from megarl.trainer.session import AsyncSession, on_devices
from megarl.weights.files.carrying import remember_origin
from megarl.weights.files.hugging_face import copy_settings
from megarl.weights.files.megatron import write_index
from megarl.weights.files.megatron_index import Chunk

Chunks = dict[str, list[Chunk]]  # by role: where each piece of each tensor was written


class ModelFiles:
    """Saves and loads the weights and optimizer state of a session's trained models.

    `load` and `begin_save` need the actor's weights and optimizer on the devices.
    """

    def __init__(self, models: Mapping[str, tuple[LearnerGroup, WorkerGroup[StateFiles]]], ranks_on_node: int) -> None:
        self._models, self._ranks_on_node = models, ranks_on_node

    @classmethod
    async def start(cls, session: AsyncSession) -> Self:
        """Create a worker for checkpoint files in the process of each rank of each trained model."""
        models = {}
        for group in session.trained:
            role = group.spec.role.name
            ranks = await WorkerGroup.create(f"{role} rank", group.ranks.processes, StateFiles, group.residents())
            models[role] = group, ranks
        return cls(models, session.recipe.cluster.devices_per_node)

    async def check_shared(self, folder: Path, name: str) -> None:
        """Raise InputError, calling the folder `name`, unless every rank's node can see it."""
        for _, ranks in self._models.values():
            seen = zip(ranks.processes, await ranks.call(StateFiles.sees, folder), strict=True)
            if blind := sorted({process.node.address for process, sees in seen if not sees}):
                raise InputError(f"{name} must be on a shared disk; {', '.join(blind)} cannot see it")

    async def load(self, folder: Path, updates: Mapping[str, int]) -> None:
        """Load each trained model's weights and optimizer state. Raises DamagedError if a file is damaged.

        `updates` has the number of optimizer updates that each role had made.
        """
        for role, (group, ranks) in self._models.items():
            async with on_devices(group, "weights", "optimizer"):
                await ranks.call(StateFiles.load, folder / role, updates[role])

    async def begin_save(self, folder: Path, in_background: bool) -> dict[str, int]:
        """Start writing, and return each role's number of optimizer updates. The models may then change again."""
        updates = {}
        for role, (group, ranks) in self._models.items():
            (folder / role).mkdir()
            async with on_devices(group, "weights", "optimizer"):
                counts = await ranks.call(StateFiles.begin_save, folder / role, in_background, self._ranks_on_node)
            updates[role] = max(counts)
        return updates

    async def finish_save(self) -> Chunks:
        """Wait until every rank has written its file, and return where each role's tensor chunks were written."""
        return {
            role: [chunk for written in await ranks.call(StateFiles.finish_save) for chunk in written]
            for role, (_, ranks) in self._models.items()
        }

    def write_indexes(self, folder: Path, chunks: Chunks, earlier: Path | None = None) -> None:
        """Complete each model's folder with the index of its tensors, its `config.json` and its tokenizer.

        The actor's also gets the tensors that are carried along, which it shares with an `earlier` checkpoint.
        """
        for role, (group, _) in self._models.items():
            spec = group.spec
            write_index(folder / role, spec.saved, chunks[role])
            if spec.config.lora:
                write_adapter_settings(spec, folder / role)
            elif not spec.architecture.scalar_head:
                remember_origin(spec.model, folder / role, earlier / role if earlier else None)
            copy_settings(spec.model, folder / role, spec.dtype, spec.architecture.scalar_head)
