"""Reading and writing Megatron's distributed format a chunk at a time, with no process group.

Megatron's own `save` wants every tensor at once, and gathers the optimizer over the data-parallel ranks before it can
be resharded. Here each holder moves only the boxes that it has.
"""

import io
import json
import os
import pickle
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarl.errors import DamagedError, RunError
from megarl.models.architecture import TensorSet
from megarl.models.layout import Box, Layout, extent, intersect, overlaps, row_blocks, shifted, slices, volume
from megarl.weights.files.megatron_index import METADATA, Chunk, StoredFormat, read_index, written_format

CHUNK_BYTES = 16 << 20


class Region(NamedTuple):
    """A view of a holder's memory, and the stored box that it corresponds to."""

    key: str
    box: Box
    view: Tensor


class Regions:
    """Maps a holder's parameters to the keys and boxes at which a checkpoint stores them."""

    def __init__(self, layout: Layout, stored: StoredFormat) -> None:
        self._stored, self._overlaps = stored, overlaps(layout, stored.layout)

    def of(self, parameter: str, view: Tensor, held: Box | None = None, prefix: str = "") -> Iterator[Region]:
        """Yield a parameter's stored regions, without padding. `view` is the box `held` of it, or all of it."""
        held = held or tuple((0, size) for size in view.shape)
        for overlap in self._overlaps.get(parameter, ()):
            if part := intersect(overlap.box, held):
                key, box = self._stored.place(overlap.other, shifted(part, overlap.box, overlap.other_box))
                yield Region(prefix + key, box, view.detach()[slices(part, held)].view(extent(box)))


def split_region(region: Region) -> Iterator[Region]:
    """Split a region into chunks, whose size bounds the memory that a reader or writer needs."""
    for box in row_blocks(region.box, CHUNK_BYTES // region.view.itemsize):
        yield Region(region.key, box, region.view[slices(box, region.box)])


def write_chunks(file: Path, regions: Iterable[Region]) -> list[Chunk]:
    """Write each region as one chunk of a `.distcp` file, and flush the file to the disk."""
    chunks = []
    with file.open("wb") as stream:
        for key, box, view in regions:
            start = stream.tell()
            _archive(on_host(view), stream)
            dtype = str(view.dtype).removeprefix("torch.")
            chunks.append(Chunk(key, box, dtype, file.name, start, stream.tell() - start))
        stream.flush()
        os.fsync(stream.fileno())
    return chunks


def on_host(view: Tensor, copy: bool = False) -> Tensor:
    """Return the view on the host, with a storage of its own size, since `torch.save` writes a whole storage."""
    alone = view.is_contiguous() and view.nbytes == view.untyped_storage().nbytes()
    return view.to("cpu", copy=copy or not alone, memory_format=torch.contiguous_format)


def write_index(folder: Path, model: TensorSet, chunks: Iterable[Chunk]) -> None:
    """Write the metadata that makes the folder a checkpoint. The chunks must fill each of their tensors."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries: dict[str, Any] = {}
    spans = {}
    for key, (shape, key_chunks) in _by_key(model, chunks).items():
        boxes = [
            dcp.ChunkStorageMetadata(torch.Size(a for a, _ in c.box), torch.Size(extent(c.box))) for c in key_chunks
        ]
        entries[key] = dcp.TensorStorageMetadata(
            dcp.TensorProperties(getattr(torch, key_chunks[0].dtype)), shape, boxes
        )
        for chunk, box in zip(key_chunks, boxes, strict=True):
            spans[dcp.MetadataIndex(key, box.offsets)] = _StorageInfo(chunk.file, chunk.offset, chunk.length)
    empty = _archived([None])
    for key in written_format(model).extra_state_keys():
        entries[key] = dcp.BytesStorageMetadata()
        spans[dcp.MetadataIndex(key)] = _StorageInfo("extra_state.distcp", 0, len(empty))
    (folder / "extra_state.distcp").write_bytes(empty)
    (folder / "common.pt").write_bytes(_archived({}))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    (folder / METADATA).write_bytes(pickle.dumps(dcp.Metadata(entries, planner_data={}, storage_data=spans)))


class ChunkReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self.tensors = folder, read_index(folder)
        self._bounds: dict[str, NDArray[np.int64]] = {}  # of each key's chunks, [chunks, axes, 2]

    def fill(self, regions: Iterable[Region]) -> None:
        """Copy the stored values into each region. Each chunk that is needed is read once, and its checksum checked."""
        wanted: dict[Chunk, list[tuple[Region, Box]]] = defaultdict(list)
        for region in regions:
            parts = [(chunk, box) for chunk in self._meeting(region) if (box := intersect(region.box, chunk.box))]
            if sum(volume(box) for _, box in parts) != volume(region.box):
                raise DamagedError(f"{self._folder} does not hold all of {region.key}")
            for chunk, box in parts:
                wanted[chunk].append((region, box))
        for chunk, uses in wanted.items():
            stored = self._read(chunk)
            for region, box in uses:
                region.view[slices(box, region.box)].copy_(stored[slices(box, chunk.box)])

    def _meeting(self, region: Region) -> list[Chunk]:
        """Return the chunks that overlap a region. It uses numpy, since stacked experts have tens of thousands."""
        chunks = self.tensors[region.key].chunks if region.key in self.tensors else []
        if not chunks:
            return []
        if region.key not in self._bounds:
            self._bounds[region.key] = np.array([chunk.box for chunk in chunks])
        bounds, (starts, stops) = self._bounds[region.key], np.array(region.box).T
        return [chunks[i] for i in np.flatnonzero(((bounds[..., 0] < stops) & (bounds[..., 1] > starts)).all(1))]

    def _read(self, chunk: Chunk) -> Tensor:
        file = self._folder / chunk.file
        span = _Span(file, chunk.offset, chunk.length)
        try:
            stream = cast(IO[bytes], span)
            checksum = _data_checksum(stream)
            stream.seek(0)
            tensor: Tensor = torch.load(stream, map_location="cpu", weights_only=True)
            memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            if checksum not in (0, zlib.crc32(memory.numpy().data)):  # torch writes 0 if told to skip checksums
                raise ValueError("its checksum is wrong")
            return tensor.view(extent(chunk.box))
        except Exception as error:  # a broken archive can raise anything
            # A passing fault of the file system, or a lack of memory, must not condemn a good checkpoint.
            if span.failure or isinstance(error, MemoryError) or "allocate" in str(error):
                raise RunError(f"cannot read {file}: {span.failure or error}") from None
            raise DamagedError(f"{file} is damaged where it holds {chunk.key}: {error}") from None
        finally:
            span.close()


def _data_checksum(stream: IO[bytes]) -> int:
    """Return the CRC-32 that the archive gives for its tensor.

    torch checks none, so the small records are checked here.
    """
    with zipfile.ZipFile(stream) as archive:
        (data,) = (record for record in archive.infolist() if record.filename.endswith("/data/0"))
        for record in archive.infolist():
            if record is not data and record.CRC:
                archive.read(record)
    return data.CRC


class _Span(io.RawIOBase):
    """A byte range of a file, as a file object.

    It remembers a read error, which its readers would disguise as theirs.
    """

    def __init__(self, path: Path, offset: int, length: int) -> None:
        self._path, self._offset, self._length, self._position = path, offset, length, 0
        self._descriptor: int | None = None
        self.failure: OSError | None = None

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(position + (0, self._position, self._length)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._length - self._position, 0)]
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY) if self._descriptor is None else self._descriptor
            count = os.preadv(self._descriptor, [room], self._offset + self._position)
        except OSError as error:
            self.failure = error
            raise
        self._position += count
        return count

    def close(self) -> None:
        if self._descriptor is not None and not self.closed:
            os.close(self._descriptor)
        super().close()


def _archive(content: object, stream: IO[bytes]) -> None:
    try:
        torch.save(content, stream)
    except RuntimeError as error:
        # When torch closes its archive after a failed write, it hides the cause behind an error of its own.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _archived(content: object) -> bytes:
    stream = io.BytesIO()
    _archive(content, stream)
    return stream.getvalue()


def _by_key(model: TensorSet, chunks: Iterable[Chunk]) -> Mapping[str, tuple[torch.Size, list[Chunk]]]:
    shapes, found = written_format(model).shapes(), defaultdict(list)
    for chunk in chunks:
        found[chunk.key].append(chunk)
    tensors = {}
    for key in shapes | found:
        shape = torch.Size(shapes[key.split(".", 3)[3] if key.startswith("optimizer.") else key])
        if (written := sum(volume(chunk.box) for chunk in found[key])) != shape.numel():
            raise ValueError(f"{written} of the {shape.numel()} elements of {key} were written")
        tensors[key] = shape, found[key]
    return tensors
