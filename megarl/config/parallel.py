"""A model's parallel sizes, and how its layers are divided along the pipeline."""

from typing import NamedTuple, Self

from pydantic import Field, model_validator

from megarl.config.fields import (
    Devices,
    Layers,
    Section,
)


class EngineParallel(NamedTuple):
    """A replica's `tp` devices form `ep` groups for its experts, and `dp` groups for its attention."""

    tp: int = 1
    ep: int = 1
    dp: int = 1


class ParallelConfig(Section):
    tp: Devices = Field(1, description="Tensor parallel size, with sequence parallelism.")
    pp: Devices = Field(1, description="Pipeline stages. The devices left over are data parallel.")
    vpp: Layers = Field(1, description="Chunks of layers on each stage. Above 1, the pipeline is interleaved.")
    first_layers: Layers | None = Field(
        None, description="Layers in the chunk with the embedding. null: an even share."
    )
    last_layers: Layers | None = Field(None, description="Layers in the chunk with the head. null: an even share.")
    cp: Devices = Field(1, description="Context parallel size: the ranks that share each micro-batch's tokens.")
    ep: Devices = Field(1, description="Ranks that divide a layer's experts. It must divide a stage's devices.")

    @property
    def copy_size(self) -> int:
        """The devices of one data-parallel copy."""
        return self.tp * self.cp * self.pp

    @property
    def row_multiple(self) -> int:
        """A micro-batch is padded to this, since its rows are cut evenly."""
        return self.tp * self.cp

    @model_validator(mode="after")
    def _has_a_pipeline(self) -> Self:
        for name, neutral in (("vpp", 1), ("first_layers", None), ("last_layers", None)):
            if self.pp == 1 and getattr(self, name) != neutral:
                raise ValueError(f"{name} has no effect at pp=1; set it to {neutral or 'null'}")
        return self

    def chunks(self, layers: int) -> list[int]:
        """Each chunk's layers, in the model's order; chunk i lies on stage i % pp. Raises ValueError.

        What does not divide evenly goes to the last chunk least, and then to the first, since they have other work.
        """
        count = self.pp * self.vpp
        sizes = {index: size for index, size in ((0, self.first_layers), (count - 1, self.last_layers)) if size}
        free = [index for index in dict.fromkeys([*range(1, count - 1), 0, count - 1]) if index not in sizes]
        left = layers - sum(sizes.values())
        if left < len(free) or (left and not free):
            raise ValueError(f"{left} of the model's {layers} layers are left for {len(free)} chunk(s)")
        sizes |= {index: (left + len(free) - 1 - order) // len(free) for order, index in enumerate(free)}
        return [sizes[index] for index in range(count)]
