"""The bytes on each device, as torch's caching allocator would hold them.

A request of more than 1 MiB takes the smallest cached block that fits, or else a new segment. `empty_cache` gives
back only segments that are wholly free, so a small tensor carved out of a large freed one pins all of it. With
expandable segments, free memory is given back wherever it lies. Smaller requests are counted, and never cached.
"""

import bisect
import collections
import itertools
import os
import threading

MIB = 1 << 20
_ROUNDING = 512


def _round_up(size, multiple):
    return -(-size // multiple) * multiple


class Block:
    """A range of a segment, linked to its neighbours there."""

    __slots__ = ("after", "before", "cached", "expandable", "number", "size")
    _numbers = itertools.count()

    def __init__(self, size, before=None, after=None, expandable=False):
        self.size, self.before, self.after, self.expandable = size, before, after, expandable
        self.cached, self.number = False, next(self._numbers)

    def __lt__(self, other):
        return (self.size, self.number) < (other.size, other.number)


class Allocator:
    def __init__(self):
        self._lock = threading.RLock()
        self._returned = collections.deque()  # the garbage collector frees at any moment, also inside `allocate`
        self._cache = []  # sorted by size
        self._cached_expandable = 0
        self._allocated = self._reserved = self.peak_allocated = self.peak_reserved = 0

    def allocate(self, size):
        size = _round_up(size, _ROUNDING)
        with self._lock:
            self._take_back()
            if expandable_segments():
                block, reused = Block(size, expandable=True), min(size, self._cached_expandable)
                self._cached_expandable -= reused
                self._reserved += size - reused
            elif size <= MIB:
                block = Block(size)
                self._reserved += size
            else:
                block = self._carve(size)
            self._allocated += block.size
            self.peak_allocated = max(self.peak_allocated, self._allocated)
            self.peak_reserved = max(self.peak_reserved, self._reserved)
            return block

    def free(self, block):
        self._returned.append(block)

    def allocated(self):
        with self._lock:
            self._take_back()
            return self._allocated

    def reserved(self):
        with self._lock:
            self._take_back()
            return self._reserved

    def empty_cache(self):
        with self._lock:
            self._take_back()
            whole = {block for block in self._cache if block.before is None and block.after is None}
            self._cache = [block for block in self._cache if block not in whole]
            self._reserved -= sum(block.size for block in whole) + self._cached_expandable
            self._cached_expandable = 0

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated(), self.reserved()

    def _carve(self, size):
        index = bisect.bisect_left(self._cache, size, key=lambda block: block.size)
        if index < len(self._cache):
            block = self._cache.pop(index)
            block.cached = False
        else:
            block = Block(20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB))
            self._reserved += block.size
        if block.size - size > MIB:
            rest = Block(block.size - size, block, block.after)
            if block.after is not None:
                block.after.before = rest
            block.size, block.after = size, rest
            self._keep(rest)
        return block

    def _take_back(self):
        while self._returned:
            block = self._returned.popleft()
            self._allocated -= block.size
            if block.expandable:
                self._cached_expandable += block.size
            elif block.size <= MIB:
                self._reserved -= block.size
            else:
                self._keep(self._merged_with_cached_neighbours(block))

    def _merged_with_cached_neighbours(self, block):
        if (before := block.before) is not None and before.cached:
            self._cache.remove(before)
            block.size, block.before = block.size + before.size, before.before
        if (after := block.after) is not None and after.cached:
            self._cache.remove(after)
            block.size, block.after = block.size + after.size, after.after
        if block.before is not None:
            block.before.after = block
        if block.after is not None:
            block.after.before = block
        return block

    def _keep(self, block):
        block.cached = True
        bisect.insort(self._cache, block)


allocators = collections.defaultdict(Allocator)  # by device index
_settings = {}


def configure(text):
    """Takes the allocator's options, in the form of PYTORCH_ALLOC_CONF."""
    _settings.setdefault("expandable_segments", "False")
    _settings.update(option.split(":", 1) for option in text.replace(" ", "").split(",") if ":" in option)
    if _settings["expandable_segments"] not in ("True", "False"):
        raise ValueError("Expected 'True' or 'False' for expandable_segments")


def expandable_segments():
    if not _settings:  # torch reads the environment once, when it first needs it
        configure(os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", "")))
    return _settings["expandable_segments"] == "True"
