"""The host's half of a pass: decode a rank's rows and gather them, in order, into stages.

Nothing here touches a GPU unless the source's own columns lie there.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from qloader.columns.block import Block
from qloader.errors import InputError
from qloader.pipeline.buffer import COPIERS, Allocate, Ring, gather, select
from qloader.pipeline.order import Order, Spans, total_rows
from qloader.pipeline.threads import Ahead, Crew
from qloader.profiling import label
from qloader.sources.base import Stream, Table

# A stage is large enough to hide what it costs in Python, and small enough to hold a few.
_STAGE_BYTES = 16 << 20
_STAGE_BATCHES = 1024

_MAX_DECODERS = 16
_DECODER_BYTES = 48 << 20  # what a thread may hold while it decodes, unless the table says more
_BLOCKS_BYTES = 16 << 20  # the part of that in blocks
_PARTS_TO_MIX = 4  # a window of fewer parts than this gives lopsided batches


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

    def warn_if_unmixed(self, order: Order) -> None:
        """Warn, once, if the parts are too large for a shuffle to mix them."""
        table = self.source
        if self._warned or not order.shuffle or not isinstance(table, Table):
            return
        if table.seeks or order.fits(table):
            return
        typical = int(np.average(table.part_rows, weights=table.part_rows))
        held = order.buffer_rows(table.row_bytes)
        if typical * _PARTS_TO_MIX > held:
            self._warned = True
            warnings.warn(
                f"{table.name} has row groups of about {typical} rows and the buffer holds {held}, "
                "so shuffle=True mixes only rows that lie close together. Raise buffer_bytes, or "
                "rewrite the data: pyarrow.dataset.write_dataset(pyarrow.dataset.dataset(old, "
                "partitioning='hive'), "
                f"new, format='parquet', max_rows_per_group={max(held // 64, 1)})",
                stacklevel=4,
            )

    def warn_if_uneven(self, order: Order) -> None:
        """Warn, once, if the ranks' batches cannot be made equal in number."""
        stream = self.source
        is_split = isinstance(stream, Stream) and stream.already_split and not stream.batched
        if is_split and order.world_size > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{stream.name} is already split by rank, so a rank with more rows gets more "
                "batches, which hangs DistributedDataParallel. To have them evened, pass the "
                "stream from before the split. If they are even, pass rank=0, world_size=1.",
                stacklevel=4,
            )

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

        count = 0
        with ThreadPoolExecutor(COPIERS, "qloader.gather") as pool:
            for cut in cuts:
                count = cut.batch + len(cut.sizes)
                if count > batch:
                    skip = max(batch - cut.batch, 0)
                    yield Stage(
                        gather(cut.block, cut.slots, allocate, pool),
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
        decoders = _affordable_decoders(table, order)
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
            _decode(table, spans, first_needed, ring, crew, max(decoders, 1))

        try:
            yield from _cut_ring(ring, grid, order, epoch, start, lambda: total, source_rows)
        finally:  # a pass that is cut short may still have decoded everything
            is_whole = first_needed == 0 and ring.filled == rows
            if is_whole and ring.slots and table.stable and order.fits(table):
                self._held = {order: ring.slots}


def _affordable_decoders(table: Table, order: Order) -> int:
    """How many threads can decode in what the ring leaves of three buffers."""
    buffers = 2 if order.fits(table) else 1
    held = table.decoder_bytes * 5 // 4  # with what the allocator has yet to give back
    each = max(_DECODER_BYTES, held + _BLOCKS_BYTES)
    return (buffers * order.buffer_bytes + 2 * _DECODER_BYTES) // each


def _decode(table: Table, spans: Spans, start: int, ring: Ring, crew: Crew, most: int) -> None:
    """Start up to `most` threads that read the spans into the ring, from position `start`."""
    first = start
    if table.rounds_by_block:  # read the whole span, for the blocks that an unbroken pass has
        first = int(spans.positions[spans.positions <= start][-1])
    spans = spans.between(first, int(spans.rows.sum()))
    jobs = zip(first + spans.positions, spans, strict=True)
    lock = threading.Lock()
    threads = min(pa.cpu_count(), _MAX_DECODERS, most)

    def next_job() -> tuple[int, tuple[int, int, int]] | None:
        with lock:
            return next(jobs, None)

    def work() -> None:
        # Spans are taken in order, so the one that the pass waits for always has a thread.
        for position, span in iter(next_job, None):
            blocks = _read_span(table, *span, skip=start - int(position))
            if 2 * len(spans) <= threads:  # a spare core can copy while this one decodes
                blocks = Ahead(crew, "qloader.decode", blocks)
            ring.fill(max(int(position), start), blocks)

    with lock:  # a thread starts slowly while others are at work
        for _ in range(min(threads, len(spans))):
            crew.spawn("qloader.decode", work)


def _read_span(table: Table, part: int, start: int, stop: int, skip: int) -> Iterator[Block]:
    """Read a span past its first `skip` rows, and see that it has the rows that were promised."""
    missing = stop - start
    for block in _decoded(partial(table.read, part, start, stop)):
        missing -= len(block)
        if missing < 0:
            break
        if skip < len(block):
            yield select(block, slice(skip, None)) if skip > 0 else block
        skip -= len(block)
    if missing:
        raise InputError(
            f"Part {part} of {table.name} gave {stop - start - missing} rows in place of "
            f"{stop - start}. If the data has changed, make a new loader."
        )


def _decoded(read: Callable[[], Iterable[Block]]) -> Iterator[Block]:
    """Yield a source's blocks, with the time that each takes named in the profiler."""
    blocks = iter(read())
    while True:
        with label("qloader.decode"):
            block = next(blocks, None)
        if block is None:
            return
        yield block


def _cut_stream(stream: Stream, order: Order, epoch: int, crew: Crew) -> Iterator[_Cut]:
    """Deal a stream's rows to the ranks in turn, as there is no telling where halves would end."""
    total = 0

    def own_blocks() -> Iterator[Block]:
        nonlocal total
        for block in _decoded(partial(stream.read, epoch)):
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
    for batch, block in enumerate(_decoded(partial(stream.read, epoch))):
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
    batches = min(_STAGE_BYTES, order.buffer_bytes // 4) // (
        order.batch_size * max(source.row_bytes, 1)
    )
    return min(_power_of_two(batches), _STAGE_BATCHES)


def _power_of_two(limit: int) -> int:
    """The largest power of two up to `limit`, and at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
