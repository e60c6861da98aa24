"""The host's half of a pass: decode a rank's rows and gather them, in order, into stages.

Nothing here touches a GPU unless the source's own columns lie there.
"""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qloader.columns.block import Block
from qloader.errors import InputError
from qloader.pipeline.advice import layout_problem
from qloader.pipeline.buffer import COPIERS, Allocate, Ring, gather, select
from qloader.pipeline.decoders import affordable_decoders, decoded, start_decoders
from qloader.pipeline.order import Order, total_rows
from qloader.pipeline.threads import Crew
from qloader.sources.base import Stream, Table

# A stage is large enough to hide what it costs in Python, and small enough to hold a few.
_STAGE_BYTES = 28 << 20  # four, and three chunks of states, fit 512 MiB of a GPU
_STAGE_VALUES = 16 << 20  # which the checks may widen
_STAGE_BATCHES = 1024


@dataclass(frozen=True, slots=True)
class Stage:
    """Some consecutive batches of a pass, in memory of their own.

    A resumed pass has the same stages as an unbroken one, so whatever is computed from a stage
    is the same to the last bit.
    """

    block: Block
    sizes: list[int]  # the rows in each batch
    skip: int  # how many of the batches were handed out before the checkpoint
    source_rows: Callable[[], np.ndarray]  # each row's number in the source, for errors


class _Cut(NamedTuple):
    """A stage that is yet to be gathered. Its rows last only until the next cut is drawn."""

    batch: int  # the number of its first batch
    sizes: list[int]
    block: Block
    slots: np.ndarray  # its rows in the block
    source_rows: Callable[[], np.ndarray]


@dataclass(frozen=True)
class _Grid:
    """The edges of stages and windows, which are the same wherever a pass starts."""

    batch_size: int
    stage_batches: int  # a power of two
    window: int  # rows
    ramp: bool  # whether stages start at one batch and double, so that slow rows come early

    def window_at(self, position: int) -> range:
        start = position - position % self.window
        return range(start, start + self.window)

    def stage_at(self, position: int) -> range:
        batches = self.stage_batches
        if self.ramp:
            batches = min(_power_of_two(position // self.batch_size), batches)
        rows = batches * self.batch_size
        start, window = position - position % rows, self.window_at(position)
        return range(max(start, window.start), min(start + rows, window.stop))


class Reader:
    """Reads a source pass after pass, and keeps a share that fits the buffer between them."""

    def __init__(self, source: Table | Stream) -> None:
        self.source = source
        self._held: dict[Order, Block] = {}
        self._warned = False

    def batch_count(self, order: Order) -> int | None:
        """The batches in an epoch, if the source can tell. Raises if ranks would differ."""
        source = self.source
        if isinstance(source, Table):
            return order.batch_count(total_rows(source))
        order = _stream_order(source, order)
        if source.batched:
            return source.length
        if source.length is not None:
            return order.batch_count(source.length)
        if order.world_size > 1 and order.batch_size == 1 and not order.drop_last:
            raise InputError(
                f"{source.name} has no length, so at batch_size=1 the ranks could end on "
                "different steps. Pass drop_last=True."
            )
        return None

    def warn_of_layout(self, order: Order) -> None:
        """Warn, once, where the data's layout keeps this order from mixing or evening the rows."""
        if not self._warned and (problem := layout_problem(self.source, order)):
            self._warned = True
            warnings.warn(problem, stacklevel=4)

    def stages(
        self, order: Order, epoch: int, batch: int, crew: Crew, allocate: Allocate = np.empty
    ) -> Iterator[Stage]:
        """Yield an epoch from its batch number `batch` on. Decoding runs in the crew's threads."""
        source = self.source
        if isinstance(source, Table):
            if batch == self.batch_count(order):
                return
            cuts = self._cut_table(source, order, epoch, batch, crew)
        elif source.batched:
            cuts = _cut_batches(source, epoch)
        else:
            cuts = _cut_stream(source, _stream_order(source, order), epoch, crew)

        count, is_reused = 0, isinstance(source, Table) and source.stable
        with ThreadPoolExecutor(COPIERS, "qloader.gather") as pool:
            for cut in cuts:
                count = cut.batch + len(cut.sizes)
                if count > batch:
                    skip = max(batch - cut.batch, 0)
                    yield Stage(
                        gather(cut.block, cut.slots, allocate, pool, is_reused),
                        cut.sizes,
                        skip,
                        cut.source_rows,
                    )
        if count < batch:
            raise InputError(
                f"The checkpoint was saved after batch {batch}, but {source.name} has only {count}."
            )

    def _cut_table(
        self, table: Table, order: Order, epoch: int, batch: int, crew: Crew
    ) -> Iterator[_Cut]:
        total = total_rows(table)
        rows = len(order.share(total))
        spans = order.reads(table, epoch)
        window = order.window_rows(table.row_bytes, rows)
        grid = _Grid(order.batch_size, _stage_batches(table, order), window, not table.stable)

        start = grid.stage_at(min(batch * order.batch_size, rows - 1)).start
        first_needed = grid.window_at(start).start if order.shuffle else start
        # One window is filled while the other is handed out, unless a decoder needs that memory.
        decoders = affordable_decoders(table, order)
        ring = Ring(crew, min(2 * window if decoders else window, rows), first_needed, rows)
        source_rows = partial(spans.source_rows, table)
        if table.resident:
            ring.adopt(Block(np.empty((0, 0)), {}))  # the ring only counts positions
            for cut in _cut_ring(ring, grid, order, epoch, start, lambda: total, source_rows):
                block, slots = table.find(cut.source_rows())
                yield cut._replace(block=block, slots=slots)
            return
        if held := self._held.get(order):
            ring.adopt(held)
        else:
            start_decoders(table, spans, first_needed, ring, crew, max(decoders, 1))

        try:
            yield from _cut_ring(ring, grid, order, epoch, start, lambda: total, source_rows)
        finally:  # a pass that is cut short may still have decoded everything
            is_whole = first_needed == 0 and ring.filled == rows
            if is_whole and ring.slots and table.stable and order.fits(table):
                self._held = {order: ring.slots}


def _cut_stream(stream: Stream, order: Order, epoch: int, crew: Crew) -> Iterator[_Cut]:
    """Deal a stream's rows to the ranks in turn, as there is no telling where halves would end."""
    total = 0

    def own_blocks() -> Iterator[Block]:
        nonlocal total
        for block in decoded(partial(stream.read, epoch)):
            yield select(block, slice((order.rank - total) % order.world_size, None, step))
            total += len(block)
        if stream.length not in (None, total):
            warnings.warn(
                f"{stream.name} gave {total} rows, but its length is {stream.length}, "
                "so len(loader) is wrong.",
                stacklevel=1,
            )
        ring.end()

    step = order.world_size
    stage_batches = _stage_batches(stream, order)
    window = stage_batches * order.batch_size
    if order.shuffle:
        window = order.window_rows(stream.row_bytes, None)
    ring = Ring(crew, 2 * window, 0, None)
    crew.spawn("qloader.decode", lambda: ring.fill(0, own_blocks()))
    grid = _Grid(order.batch_size, stage_batches, window, ramp=True)
    return _cut_ring(ring, grid, order, epoch, 0, lambda: total, lambda at: at * step + order.rank)


def _cut_batches(stream: Stream, epoch: int) -> Iterator[_Cut]:
    """Make a stage of each of the user's own batches."""
    row = 0
    for batch, block in enumerate(decoded(partial(stream.read, epoch))):
        rows = len(block)
        yield _Cut(batch, [rows], block, np.arange(rows), partial(np.arange, row, row + rows))
        row += rows


def _cut_ring(
    ring: Ring,
    grid: _Grid,
    order: Order,
    epoch: int,
    start: int,
    total: Callable[[], int],
    source_rows: Callable[[np.ndarray], np.ndarray],
) -> Iterator[_Cut]:
    """Cut stages from position `start` on. `total` is called only once the ring has ended."""
    permuted, permutation = None, np.empty(0, np.uint8)
    while True:
        stage, window = grid.stage_at(start), grid.window_at(start)
        needed = window if order.shuffle else stage
        if order.shuffle and window != permuted:
            # Where the length is known, this overlaps the decoding.
            stop = ring.wait(window.stop) if ring.stop is None else min(ring.stop, window.stop)
            permutation = order.permutation(epoch, window.start // grid.window, stop - window.start)
            permuted = window

        if (end := ring.stop) is None:
            end = ring.wait(needed.stop + 1)  # one more row tells whether these are the last
        else:
            ring.wait(needed.stop)
        is_last = end <= stage.stop
        stop = min(stage.stop, end)
        sizes = order.batch_sizes(total() if is_last else None, start, stop)
        if sizes:
            positions = np.arange(start, start + sum(sizes))
            if order.shuffle:
                offsets = permutation[start - window.start :][: len(positions)]
                positions = np.add(offsets, window.start, dtype=np.int64)
            assert ring.slots is not None
            yield _Cut(
                start // order.batch_size,
                sizes,
                ring.slots,
                positions - (window.start - window.start % ring.capacity),
                partial(source_rows, positions),
            )
        if is_last:
            return
        if stop == needed.stop:
            ring.release(stop)
        start = stop


def _stream_order(stream: Stream, order: Order) -> Order:
    """A stream that holds one rank's rows is not split again."""
    return replace(order, rank=0, world_size=1) if stream.already_split or stream.batched else order


def _stage_batches(source: Table | Stream, order: Order) -> int:
    rows = min(_STAGE_BYTES, order.buffer_bytes // 16) // max(source.row_bytes, 1)
    rows = min(rows, _STAGE_VALUES // max(source.width, 1))
    return min(_power_of_two(rows // order.batch_size), _STAGE_BATCHES)


def _power_of_two(limit: int) -> int:
    """The largest power of two up to `limit`, and at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
