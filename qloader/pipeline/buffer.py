"""The buffer of decoded rows: a ring that threads fill side by side and one thread gathers from."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from itertools import chain, pairwise
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from qloader.columns.block import Block, Column
from qloader.columns.values import copy_into, copy_objects, on_host, plain_type
from qloader.pipeline.threads import Crew
from qloader.profiling import label
from qloader.sources.stopping import Stopped

# Makes the array that numbers are gathered into, from its shape and dtype.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]

COPIERS = 8  # the most threads that share a gather
_BYTES_PER_COPIER = 3 << 20  # less than this is not worth handing to another thread
_CACHE_LINE = 64  # what it costs to fetch a shuffled row, however narrow
_GROWTH = 64  # so that the slots which are copied are few beside the new ones


class Ring:
    """Holds position p in slot p % capacity, from when it is put until it is released.

    Threads put positions in any order. The reader sees only the unbroken run from `start`, so
    neither the rows nor the first error that it meets depend on timing.
    """

    def __init__(self, crew: Crew, capacity: int, start: int, stop: int | None) -> None:
        self.capacity = capacity
        self.slots: Block | None = None  # made when the first block shows the columns
        self.filled = start  # the end of the unbroken run
        self.stop = stop  # None until a source of unknown length ends
        self._released = start
        self._islands: dict[int, int] = {}  # start to stop of the runs beyond `filled`
        self._errors: dict[int, BaseException] = {}
        self._crew = crew
        lock = threading.RLock()
        self._grown = crew.condition(lock)
        self._freed = crew.condition(lock)

    def fill(self, position: int, blocks: Iterable[Block]) -> None:
        """Put blocks in turn from `position`. An error takes their place and ends the thread."""
        try:
            for block in blocks:
                start, stop = position, position + len(block)
                while position < stop:
                    rows = slice(position - start, position - start + self._room(position))
                    piece = select(block, rows)
                    self._put(position, piece)
                    position += len(piece)
        except Stopped:
            raise
        except BaseException as error:
            with self._grown:
                self._errors[position] = error
                self._grown.notify()
            raise Stopped from None

    def end(self) -> None:
        """Say that a source of unknown length has no more rows."""
        with self._grown:
            self.stop = self.filled
            self._grown.notify()

    def wait(self, stop: int) -> int:
        """Wait for the positions up to `stop`, and return it, or the end if that comes first."""
        with self._grown:
            self._crew.wait(
                self._grown,
                lambda: (
                    self.filled >= stop or self.filled == self.stop or self.filled in self._errors
                ),
            )
            if self.filled < stop and self.filled in self._errors:
                raise self._errors.pop(self.filled)
            return min(self.filled, stop)

    def release(self, stop: int) -> None:
        """Let the positions before `stop` be overwritten."""
        with self._freed:
            self._released = stop
            self._freed.notify_all()

    def adopt(self, slots: Block) -> None:
        """Take slots that hold every position, in place of filling."""
        assert self.stop is not None
        self.slots, self.filled = slots, self.stop

    def _room(self, position: int) -> int:
        """How many consecutive slots are free from `position`, once any are."""
        with self._freed:
            self._crew.wait(self._freed, lambda: position < self._released + self.capacity)
            return self.capacity - max(position - self._released, position % self.capacity)

    def _put(self, position: int, block: Block) -> None:
        slot = position % self.capacity
        with self._grown:
            slots = self._slots_for(block, slot + len(block))
        with label("qloader.buffer"):
            _assign(slots, slot, block)
        with self._grown:
            self._islands[position] = position + len(block)
            while self.filled in self._islands:
                self.filled = self._islands.pop(self.filled)
                self._grown.notify()

    def _slots_for(self, like: Block, needed: int) -> Block:
        """Make the slots. A stream may be far shorter than the buffer, so there they grow."""
        if self.slots is not None and len(self.slots) >= needed:
            return self.slots
        rows = self.capacity
        while self.stop is None and rows // _GROWTH >= max(needed, 1):
            rows //= _GROWTH
        slots = _map(self.slots or like, lambda column: _empty(column, rows))
        if self.slots is not None:
            _assign(slots, 0, select(self.slots, slice(self.filled)))
        self.slots = slots
        return slots


def gather(
    block: Block, index: np.ndarray, allocate: Allocate, pool: Executor, is_reused: bool
) -> Block:
    """Copy the rows at `index` into memory of their own, and their objects if they come again."""
    copies: list[tuple[np.ndarray, np.ndarray]] = []

    def prepare(column: Column) -> Column:
        if isinstance(column, Tensor):
            return column[torch.from_numpy(index)]
        if column.dtype == object:
            return copy_objects(column[index]) if is_reused else column[index]
        out = allocate((len(index), *column.shape[1:]), plain_type(column.dtype))
        copies.append((column, out))
        return out

    def copy(job: tuple[np.ndarray, np.ndarray, slice]) -> None:
        column, out, rows = job
        column.take(index[rows], axis=0, out=out[rows], mode="clip")  # "raise" copies twice

    with label("qloader.gather"):
        gathered = _map(block, prepare)
        own, shared = [], []
        for column, out in copies:
            work = max(out.nbytes, len(out) * _CACHE_LINE)
            parts = min(max(work // _BYTES_PER_COPIER, 1), COPIERS)
            edges = pairwise(len(out) * part // parts for part in range(parts + 1))
            first, *others = ((column, out, slice(*edge)) for edge in edges)
            own.append(first)
            shared += others
        list(chain(map(copy, own), pool.map(copy, shared)))
    return gathered


def select(block: Block, rows: slice) -> Block:
    """A view of some of a block's rows."""
    return _map(block, lambda column: column[rows])


def _map(block: Block, change: Callable[[Column], Column]) -> Block:
    return Block(change(block.features), {name: change(x) for name, x in block.kept.items()})


def _empty(like: Column, rows: int) -> Column:
    like = on_host(like[:0])
    return np.empty((rows, *like.shape[1:]), like.dtype.newbyteorder("="))


def _assign(slots: Block, start: int, block: Block) -> None:
    """Copy to the host, as the ring is far larger than what the loader may hold on a GPU."""
    kept = ((slots.kept[name], column) for name, column in block.kept.items())
    for target, column in ((slots.features, block.features), *kept):
        copy_into(on_host(target)[start : start + len(block)], on_host(column))
