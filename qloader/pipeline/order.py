"""Which rows come when: pure arithmetic on the seed, the epoch, the layout and the arguments.

A rank's rows are its *share*. They are read as a sequence of *spans*, and a row's *position* is
its place in that sequence. Positions are cut into *windows* of whole batches that fit the buffer,
and a shuffle permutes each window.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from qloader.errors import InputError, whole_number
from qloader.sources.base import Table

# A table that can seek is cut into spans that are small enough to mix well and to keep every
# thread busy, and few enough to list at once.
_SPAN_BYTES = 8 << 20
_SPANS_PER_BUFFER = 256
_SPANS_PER_RANK = 64
_MAX_SPANS = 1 << 20

_INDEX_BYTES = 4  # what a row costs in a permutation, however narrow it is

_SHARES, _SPANS, _ROWS = range(3)  # the independent uses of the seed


@dataclass(frozen=True)
class Spans:
    """Runs of consecutive rows of a table, in reading order."""

    part: np.ndarray
    start: np.ndarray  # the first row, counted within the part
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray) -> "Spans":
        return Spans(self.part[index], self.start[index], self.rows[index])

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Each span's part, start and stop."""
        return zip(*(map(int, x) for x in (self.part, self.start, self.stop)), strict=True)

    @property
    def stop(self) -> np.ndarray:
        return self.start + self.rows

    @property
    def positions(self) -> np.ndarray:
        """The position of each span's first row."""
        return _starts(self.rows)

    def between(self, start: int, stop: int) -> "Spans":
        """The spans that hold exactly the positions from `start` to `stop`."""
        positions = self.positions
        low = np.clip(start - positions, 0, self.rows)
        high = np.clip(stop - positions, 0, self.rows)
        return Spans(self.part, self.start + low, high - low)[high > low]

    def source_rows(self, table: Table, positions: np.ndarray) -> np.ndarray:
        """The rows at these positions, counted over the whole table."""
        spans = np.searchsorted(self.positions, positions, side="right") - 1
        return positions + self._shifts(table)[spans]

    def in_source_order(self, table: Table) -> "Spans":
        return self[np.argsort(self._first_rows(table))]

    def joined(self, table: Table) -> "Spans":
        """The same positions in fewer spans: small neighbours become one, even across parts."""
        shift, stretch = self._shifts(table), self.positions // table.quick_rows
        firsts = np.flatnonzero(np.diff(shift, prepend=0) | np.diff(stretch, prepend=-1))
        return Spans(self.part[firsts], self.start[firsts], np.add.reduceat(self.rows, firsts))

    def _shifts(self, table: Table) -> np.ndarray:
        """What turns a position in each span into its row in the table."""
        return self._first_rows(table) - self.positions

    def _first_rows(self, table: Table) -> np.ndarray:
        return _starts(table.part_rows)[self.part] + self.start


@dataclass(frozen=True)
class Order:
    """One rank's order of rows and batches. `total` is always the rows of all ranks together."""

    batch_size: int = 64
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    buffer_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("seed", 0), ("buffer_bytes", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        for name in ("drop_last", "shuffle"):
            if (value := getattr(self, name)) not in (True, False):
                raise InputError(f"{name} must be True or False, not {value!r}.")
            object.__setattr__(self, name, bool(value))

    def share(self, total: int) -> range:
        """This rank's stretch of all the positions. The first ranks take one more than the rest."""
        each, extra = divmod(total, self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def batch_count(self, total: int) -> int:
        """How many batches every rank yields."""
        fewest, most = total // self.world_size, _ceil_div(total, self.world_size)
        if self.drop_last:
            return fewest // self.batch_size
        count = _ceil_div(most, self.batch_size)
        if count > fewest:
            raise InputError(
                f"{total} rows cannot give {self.world_size} ranks the same number of batches at "
                f"batch_size={self.batch_size} unless a row is dropped or repeated. "
                "Pass drop_last=True."
            )
        return count

    def batch_sizes(self, total: int | None, start: int, stop: int) -> list[int]:
        """The batches from position `start`, a batch's edge, to `stop`.

        `total` is given where the share ends at `stop`, and None where it goes on.
        """
        size = self.batch_size
        if total is None:
            return [size] * ((stop - start) // size)
        count = self.batch_count(total) - start // size
        edges = [min(start + batch * size, stop) for batch in range(count + 1)]
        if count > 1 and edges[-2] == stop:  # other ranks have one more row, and a batch for it
            edges[-2] -= size // 2
        return [high - low for low, high in pairwise(edges)]

    def buffer_rows(self, row_bytes: int) -> int:
        """How many rows the buffer holds. It is never less than a batch."""
        return max(self.buffer_bytes // max(row_bytes, _INDEX_BYTES), self.batch_size)

    def fits(self, table: Table) -> bool:
        """Whether this rank's whole share fits the buffer."""
        return len(self.share(total_rows(table))) <= self.buffer_rows(table.row_bytes)

    def window_rows(self, row_bytes: int, rows: int | None) -> int:
        """The size of the windows in a share of `rows` rows, or of unknown length."""
        limit = self.buffer_rows(row_bytes)
        batches = limit // self.batch_size
        if rows is not None:
            # Windows are equal, so that the last one is as well mixed as the others.
            needed = max(_ceil_div(rows, self.batch_size), 1)
            batches = needed if rows <= limit else _ceil_div(needed, _ceil_div(needed, batches))
        return batches * self.batch_size

    def spans(self, table: Table, epoch: int) -> Spans:
        """This rank's share, well mixed. The epoch changes the order, but never the rows."""
        total = total_rows(table)
        spans = self._cut(table, total)
        if self.shuffle:
            spans = spans[self._permutation(len(spans), _SHARES)]
        share = self.share(total)
        spans = spans.between(share.start, share.stop)
        if self.shuffle and not self.fits(table):
            spans = spans[self._permutation(len(spans), _SPANS, self.rank, epoch)]
        return spans

    def reads(self, table: Table, epoch: int) -> Spans:
        """The share as it is read. One that is shuffled whole need not be mixed on the way in."""
        spans = self.spans(table, epoch)
        return (spans.in_source_order(table) if self.fits(table) else spans).joined(table)

    def permutation(self, epoch: int, window: int, rows: int) -> np.ndarray:
        """The shuffled order of the rows in a window."""
        return self._permutation(rows, _ROWS, self.rank, epoch, window)

    def _cut(self, table: Table, total: int) -> Spans:
        """The whole table as spans, in its own order."""
        size = total
        if table.seeks:
            size = min(
                _SPAN_BYTES // max(table.row_bytes, 1),
                self.buffer_rows(table.row_bytes) // _SPANS_PER_BUFFER,
                total // (self.world_size * _SPANS_PER_RANK),
            )
        size = max(size, total // _MAX_SPANS, 1)
        counts = -(-table.part_rows // size)
        part = np.repeat(np.arange(len(counts)), counts)
        start = (np.arange(len(part)) - _starts(counts)[part]) * size
        return Spans(part, start, np.minimum(table.part_rows[part] - start, size))

    def _permutation(self, length: int, *key: int) -> np.ndarray:
        index = np.arange(length, dtype=np.min_scalar_type(length))
        np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key)).shuffle(index)
        return index


def total_rows(table: Table) -> int:
    return int(table.part_rows.sum())


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
