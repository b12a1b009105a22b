"""Converting between Hugging Face and Megatron folders, a chunk at a time on a few threads."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from megarl.errors import InputError, RunError
from megarl.models.layout import Box, Layout, extent, row_blocks, slices, volume
from megarl.models.stored_form import Place
from megarl.weights.files.carrying import open_carried, remember_origin
from megarl.weights.files.durable import flush, flush_folder
from megarl.weights.files.folder import ModelFolder, open_folder
from megarl.weights.files.hugging_face import FILE_BYTES, SafetensorsFiles, copy_settings
from megarl.weights.files.loading import Loader, loader
from megarl.weights.files.megatron import CHUNK_BYTES, Region, write_chunks, write_index
from megarl.weights.files.megatron_index import written_format
from megarl.weights.layouts.cuts import whole_layout

R = TypeVar("R")
_THREADS = 4
_PARTIAL = ".megarl.partial"


class Meter(Protocol):
    """Receives a conversion's progress."""

    def begin(self, phase: str, total_bytes: int) -> None: ...

    def advance(self, size_bytes: int) -> None:
        """Count this many more bytes as done. It may be called from any thread."""


@dataclass(frozen=True)
class _Slab:
    """Some rows of one parameter."""

    parameter: str
    box: Box
    layout: Layout
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return volume(self.box) * self.dtype.itemsize


class _Reader:
    """Reads slabs for one thread. It reuses one buffer, because malloc would keep a gigabyte of freed ones."""

    def __init__(self, load: Loader) -> None:
        self._load, self._buffer = load, bytearray()

    def read(self, slab: _Slab) -> Tensor:
        if len(self._buffer) < slab.size_bytes:
            self._buffer = bytearray(slab.size_bytes)
        rows = torch.frombuffer(self._buffer, dtype=slab.dtype, count=volume(slab.box)).view(extent(slab.box))
        self._load(slab.layout, {slab.parameter: rows})
        return rows


def to_megatron(source: ModelFolder, output: Path, meter: Meter, verify: bool = False) -> None:
    model, load = source.architecture, loader(source)
    stored = written_format(model)
    _check_types(source)

    def regions(slabs: Iterable[_Slab]) -> Iterator[Region]:
        reader = _Reader(load)
        for slab in slabs:
            key, box = stored.place(slab.parameter, slab.box)
            yield Region(key, box, reader.read(slab).view(extent(box)))

    with _new_folder(output) as folder:
        files = _in_threads(
            "converting",
            _slabs(stored.layout, source),
            meter,
            lambda number, slabs: write_chunks(folder / f"__0_{number}.distcp", regions(slabs)),
        )
        write_index(folder, model, [chunk for chunks in files for chunk in chunks])
        remember_origin(source, folder)
        copy_settings(source, folder)
        if verify:
            compare(source, open_folder(str(folder), model), meter)


def to_hugging_face(
    source: ModelFolder, output: Path, meter: Meter, verify: bool = False, file_bytes: int = FILE_BYTES
) -> None:
    model, load = source.architecture, loader(source)
    places = source.export_form.tensors(model).places

    def write(_: int, slabs: Iterable[_Slab]) -> None:
        reader = _Reader(load)
        for slab in slabs:
            rows = reader.read(slab)
            first = places[slab.layout.pieces[0].tensor]
            if first.transposed:
                files.write(first, 0, rows)
                continue
            for piece in slab.layout.pieces:
                files.write(places[piece.tensor], piece.box[0][0], rows[slices(piece.locate(piece.box))])

    with _new_folder(output) as folder:
        files = SafetensorsFiles(folder, source, file_bytes)
        _in_threads("converting", _slabs(written_format(model).layout, source, places), meter, write)
        copy_settings(source, folder)
        if verify:
            compare(source, open_folder(str(folder), model), meter)


def compare(source: ModelFolder, copy: ModelFolder, meter: Meter) -> None:
    """Raise RunError unless two folders have the same bits.

    It reads by Hugging Face tensor, which is not how a conversion goes through them.
    """
    loaders = loader(source), loader(copy)

    def check(_: int, slabs: Iterable[_Slab]) -> None:
        readers = [_Reader(load) for load in loaders]
        for slab in slabs:
            ours, theirs = (reader.read(slab).view(torch.uint8) for reader in readers)
            if source.dtypes[slab.parameter] != copy.dtypes[slab.parameter] or not torch.equal(ours, theirs):
                raise RunError(f"verification failed: {slab.parameter} differs from {source.path}'s")

    _in_threads("verifying", _slabs(whole_layout(source.architecture), source), meter, check)
    with open_carried(source) as ours, open_carried(copy) as theirs:
        for name in source.carried:
            if name not in copy.carried or not torch.equal(_bytes(ours(name)), _bytes(theirs(name))):
                raise RunError(f"verification failed: {name} differs from {source.path}'s")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)


def _check_types(source: ModelFolder) -> None:
    first: dict[str, str] = {}
    stored = written_format(source.architecture)
    for piece in stored.layout.pieces:
        other = first.setdefault(stored.key(piece.parameter), piece.tensor)
        if source.dtypes[other] != source.dtypes[piece.tensor]:
            raise InputError(
                f"{source.path} stores {other} as {source.dtypes[other]} and {piece.tensor} as "
                f"{source.dtypes[piece.tensor]}, and Megatron keeps them in one tensor; save the model in one type"
            )


def _slabs(layout: Layout, source: ModelFolder, places: Mapping[str, Place] | None = None) -> list[_Slab]:
    """Cut the layout's parameters into slabs. An expert's matrix that `places` has transposed stays whole."""
    slabs = []
    for parameter, parameter_layout in layout.by_parameter().items():
        dtype = getattr(torch, source.dtypes[parameter_layout.pieces[0].tensor])
        whole = tuple((0, size) for size in layout.shapes[parameter])
        transposed = places is not None and places[parameter_layout.pieces[0].tensor].transposed
        for box in [whole] if transposed else row_blocks(whole, CHUNK_BYTES // dtype.itemsize):
            slabs.append(_Slab(parameter, box, parameter_layout.cropped(parameter, box), dtype))
    return slabs


def _in_threads(phase: str, slabs: list[_Slab], meter: Meter, work: Callable[[int, Iterable[_Slab]], R]) -> list[R]:
    """Run `work` on a few threads, giving each its number and its share of the slabs.

    A failure or an interrupt ends them all after their current slab.
    """
    meter.begin(phase, sum(slab.size_bytes for slab in slabs))
    ended = threading.Event()

    def share(number: int) -> Iterator[_Slab]:
        for slab in slabs[number::_THREADS]:
            if not ended.is_set():
                yield slab
                meter.advance(slab.size_bytes)

    def run(number: int) -> R:
        try:
            return work(number, share(number))
        except BaseException:
            ended.set()
            raise

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            return list(pool.map(run, range(_THREADS)))
        finally:
            ended.set()


@contextlib.contextmanager
def _new_folder(output: Path) -> Iterator[Path]:
    """Yield a folder to write into, whose files move to `output` on success.

    It is inside `output`, which may be a mount point. `config.json` moves last, so that a half-written folder is never
    taken for a model.
    """
    existed, partial = output.exists(), output / _PARTIAL
    if existed and (not output.is_dir() or any(path != partial for path in output.iterdir())):
        raise InputError(f"{output} already exists and is not an empty folder; choose another --output")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error}") from None
    try:
        yield partial
        flush_folder(partial)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(output / path.name)
        flush(output)
    except OSError as error:
        raise RunError(f"cannot write to {output}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if not existed and not any(output.iterdir()):
            output.rmdir()
