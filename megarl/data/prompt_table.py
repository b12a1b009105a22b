"""Prompts in one Arrow file, which is mapped and not read. A large one is kept for later runs."""

import array
import bisect
import contextlib
import hashlib
import itertools
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa

from megarl.data.overlap import Keys, prompt_key
from megarl.data.reading import Reading
from megarl.trajectory import Messages, Prompt

_SCHEMA = pa.schema([("tokens", pa.large_binary()), ("fields", pa.large_binary())])
_UNUSED_FOR_S = 30 * 86400
_SHOWN = 3
Encode = Callable[[Prompt], Prompt]  # gives it its tokens


class Entry(NamedTuple):
    origin: str
    prompt: Prompt  # it has no tokens if that is left until it is drawn
    size: int  # its tokens, or else the most that it can have, or the least if that is over the limit
    late: bool  # its tokens might have been left, so the digest holds its messages
    stated: tuple[Any, dict[str, Any]] | None = None  # as `Row.stated`


Block = Sequence[Entry]


@dataclass
class SourceSummary:
    """What became of the rows of one entry of `data.train` or `data.val`."""

    reading: Reading
    kept: int = 0
    dropped: int = 0  # as too long
    first_dropped: list[str] = field(default_factory=list)
    shortest_dropped: int = 0
    dropped_unread: bool = False  # one was so long that only its beginning was tokenised


class PromptTable(Sequence[Prompt]):
    def __init__(self, source: pa.NativeFile, encode: Encode) -> None:
        """Raises ArrowException if the file is not whole."""
        reader, self._encode = pa.ipc.open_file(source), encode
        *self._batches, last = (reader.get_batch(index) for index in range(reader.num_record_batches))
        self._starts = [0, *itertools.accumulate(map(len, self._batches))]
        self.longest: int  # no prompt has more tokens
        self.parts: list[SourceSummary]
        self.digests: dict[str, str]  # of the rows, for a checkpoint to tell whether they have changed
        self.keys: Keys  # of the prompts, to compare with another table's
        self.parts, self._probe_prompts, self.longest, self.digests, self.keys = pickle.loads(last["fields"][0].as_py())

    @property
    def probe_prompts(self) -> list[Prompt]:
        """For checks: the first of each data source and, of those tokenised, the shortest and the highest token's."""
        return [self[index] for index in self._probe_prompts]

    def conversations(self) -> Iterator[Messages]:
        return (pickle.loads(fields)[3] for batch in self._batches for fields in batch["fields"].to_pylist())

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self[own] for own in range(len(self))[index]]
        index = range(len(self))[index]
        number = bisect.bisect(self._starts, index) - 1
        tokens, fields = (own[index - self._starts[number]].as_py() for own in self._batches[number].columns)
        prompt = Prompt(np.frombuffer(tokens, np.int32).copy(), *pickle.loads(fields))
        return prompt if tokens else self._encode(prompt)


def write_table(sink: pa.NativeFile, parts: Iterable[tuple[Reading, Iterable[Block]]], limit: int) -> None:
    """Prompts of over `limit` tokens are left out. The last batch is the summary."""
    summary = _Summary()
    with pa.ipc.new_file(sink, _SCHEMA) as writer:
        for reading, blocks in parts:
            summary.parts.append(SourceSummary(reading))
            for block in blocks:
                kept = [entry.prompt for entry in summary.add(block, limit)]
                fields = [pickle.dumps((p.data_source, p.ground_truth, p.extra_info, p.messages, p.loop)) for p in kept]
                if kept:
                    writer.write(pa.record_batch([[prompt.tokens.tobytes() for prompt in kept], fields], _SCHEMA))
        writer.write(pa.record_batch([[b""], [pickle.dumps(summary.stored())]], _SCHEMA))


def in_memory(write: Callable[[pa.NativeFile], None], encode: Encode) -> PromptTable:
    write(sink := pa.BufferOutputStream())
    return PromptTable(pa.BufferReader(sink.getvalue()), encode)


def cached(key: str, write: Callable[[pa.NativeFile], None], encode: Encode) -> PromptTable:
    """Raises OSError if the cache cannot be written."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megarl" / "prompts"
    file = folder / f"{key}.arrow"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():  # its files hold pickles
        raise PermissionError(f"{folder} is another user's")
    with contextlib.suppress(OSError, pa.ArrowException):
        table = PromptTable(pa.memory_map(str(file)), encode)
        file.touch()
        return table
    for old in folder.iterdir():
        with contextlib.suppress(OSError):  # another run may be clearing too
            if time.time() - old.stat().st_mtime > _UNUSED_FOR_S:
                old.unlink()
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".partial", delete=False) as partial:
        try:
            write(pa.PythonFile(partial.file, "w"))
            partial.flush()
            os.fsync(partial.fileno())
            os.replace(partial.name, file)
        finally:
            Path(partial.name).unlink(missing_ok=True)
    return PromptTable(pa.memory_map(str(file)), encode)


class _Summary:
    def __init__(self) -> None:
        self.parts, self._count, self._longest, self._digest = list[SourceSummary](), 0, 0, hashlib.sha256()
        self._added_digest, self._keys = hashlib.sha256(), array.array("Q")
        self._firsts: dict[str, int] = {}
        self._extremes: list[tuple[int, int]] = []  # each a measure, and minus the row that has it

    def add(self, block: Block, limit: int) -> list[Entry]:
        part, kept = self.parts[-1], list[Entry]()
        for entry in block:
            origin, prompt, size, late, stated = entry
            if size > limit:
                part.dropped, part.shortest_dropped = part.dropped + 1, min(part.shortest_dropped or size, size)
                part.dropped_unread |= not len(prompt.tokens)
                part.first_dropped += [origin] * (len(part.first_dropped) < _SHOWN)
                continue
            self._firsts.setdefault(prompt.data_source, self._count + len(kept))
            content = repr(prompt.messages).encode() if late else prompt.tokens.tobytes()
            told = prompt.ground_truth, prompt.extra_info
            content += repr((prompt.data_source, *(stated or told))).encode()
            self._digest.update(len(content).to_bytes(8) + content)  # checkpoints hold it, so it cannot change
            if stated:
                self._added_digest.update(repr(told).encode())
            self._keys.append(prompt_key(prompt.messages))
            kept.append(entry)
        for row, (_, prompt, size, _, _) in enumerate(kept, self._count):
            self._longest = max(self._longest, size)
            if len(prompt.tokens):
                found = [(-size, -row), (int(prompt.tokens.max()), -row)]
                self._extremes = list(map(max, found, self._extremes or found))
        part.kept, self._count = part.kept + len(kept), self._count + len(kept)
        return kept

    def stored(self) -> tuple[list[SourceSummary], list[int], int, dict[str, str], Keys]:
        probe_prompts = sorted({*self._firsts.values(), *(-row for _, row in self._extremes)})
        digests = {"data.train": self._digest, "the other columns of data.train": self._added_digest}
        texts = {name: digest.hexdigest()[:32] for name, digest in digests.items()}
        return self.parts, probe_prompts, self._longest, texts, np.frombuffer(self._keys, np.uint64)
