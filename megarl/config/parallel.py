"""A model's parallel sizes."""

from typing import Annotated

from pydantic import Field

from megarl.config.fields import Count, Section, only


class ParallelConfig(Section):
    tp: Count = Field(1, description="Tensor parallel size, with sequence parallelism.")
    pp: Count = Field(1, description="Pipeline stages. The devices left over are data parallel.")
    vpp: Annotated[int, only(1, "interleaved pipelines are not offered yet")] = Field(1, description="Only 1.")
    cp: Annotated[int, only(1, "context parallelism is not offered yet")] = Field(1, description="Only 1.")
    ep: Annotated[int, only(1, "expert parallelism is not offered yet")] = Field(1, description="Only 1.")
