"""Keep a pool that does not fit the buffer on the disk.

The pool's row groups are decoded once, and each block is cut into the pieces that its windows
want. The files have no names, so the system frees them however the process ends. They hold only
what this process has just written, and nobody else can open them.
"""

import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate, chain, count, pairwise
from typing import IO, NamedTuple

import numpy as np

from qloader.data.columns.batches import pick_rows
from qloader.data.columns.block import Block
from qloader.data.sources.chain import Piece
from qloader.data.sources.table import Table
from qloader.data.spans import Rows, Spans, count_below, edges_of, joined
from qloader.errors import InputError
from qloader.support.ranges import steps

Folder = str | os.PathLike[str] | None

_ADVICE = 'Pass cache_dir= a folder with room, or shuffle="buffer" to mix within memory only.'


class Stored(NamedTuple):
    """A block on disk."""

    slot: int  # where its rows start in their window
    rows: int
    file: int
    offset: int
    sizes: list[int]  # of its arrays, and last of the pickle that holds the rest


class Spill:
    """The windows of one pool. Each thread has a file, which takes one write at a time."""

    def __init__(self, table: Table, windows: Sequence[Rows], folder: Folder, files: int) -> None:
        self._table, self._windows, self._folder = table, windows, folder
        with _naming(folder):
            self._files = [tempfile.TemporaryFile(dir=folder) for _ in range(files)]  # noqa: SIM115
        for file in self._files:
            weakref.finalize(self, _discard, file)
        self._locks = [threading.Lock() for _ in range(files)]
        self._turns = count()
        self.stored: list[list[Stored]] = [[] for _ in windows]

    def write(self, piece: Piece) -> None:
        """Convert and store those rows of a piece that the windows want."""
        first, last = int(piece.numbers[0]), int(piece.numbers[-1])
        for parts in self._wanted(first, last + 1):
            numbers = np.asarray(joined([self._windows[window][a:b] for window, a, b in parts]))
            places = count_below(piece.numbers, numbers)  # a piece may pass over row groups
            block = self._table.convert(Piece(numbers, pick_rows(piece.batch, places)))
            self._table.chain.check_mapping(numbers)
            self._store(replace(block, numbers=Spans.between(0, len(block))), parts)

    def _wanted(self, start: int, stop: int) -> Iterator[list[tuple[int, int, int]]]:
        """Each window's slots for a range of rows, grouped into about a block at a time."""
        step, parts, size = self._table.converter.block_rows, [], 0
        for window, rows in enumerate(self._windows):
            low, high = count_below(rows, [start, stop]).tolist()
            for first, last in steps(low, high, step):  # a view may repeat rows
                parts.append((window, first, last))
                if (size := size + last - first) >= step:
                    yield parts
                    parts, size = [], 0
        if parts:
            yield parts

    def _store(self, block: Block, parts: list[tuple[int, int, int]]) -> None:
        """One write for all the parts, as each call hands the GIL to another thread."""
        edges = edges_of([high - low for _, low, high in parts]).tolist()
        contents = [_buffers(block[start:stop]) for start, stop in pairwise(edges)]
        data = b"".join(chain.from_iterable(contents))
        file = self._files[index := next(self._turns) % len(self._files)]
        with self._locks[index], _naming(self._folder):
            offset = file.seek(0, os.SEEK_END)
            file.write(data)
            file.flush()
        for (window, low, high), buffers in zip(parts, contents, strict=True):
            sizes = list(map(len, buffers))
            self.stored[window].append(Stored(low, high - low, index, offset, sizes))
            offset += sum(sizes)

    def read(self, blocks: Sequence[Stored]) -> Iterator[Block]:
        for _, _, index, offset, sizes in blocks:
            with self._locks[index]:
                self._files[index].seek(offset)
                data = memoryview(self._files[index].read(sum(sizes)))
            *arrays, rest = (data[a:b] for a, b in pairwise(accumulate(sizes, initial=0)))
            yield pickle.loads(rest, buffers=arrays)


def _buffers(block: Block) -> list[memoryview]:
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(block, protocol=5, buffer_callback=arrays.append)
    return [*(array.raw() for array in arrays), memoryview(rest)]


def require_room(name: str, needed: int, folder: Folder) -> None:
    with _naming(folder):
        free = shutil.disk_usage(folder or tempfile.gettempdir()).free
    if needed > free:
        raise InputError(
            f"To reorder {name} takes {needed:,} bytes of disk, but "
            f"{folder or tempfile.gettempdir()} has {free:,} free. {_ADVICE}"
        )


@contextmanager
def _naming(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = folder or tempfile.gettempdir()
        raise InputError(f"Cannot write to {where} ({error.strerror}). {_ADVICE}") from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # what could not be written is not wanted any more
        file.close()
