"""The threads that read a table's spans into the ring, as many as memory and cores allow."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pyarrow as pa

from qloader.columns.block import Block
from qloader.errors import InputError
from qloader.pipeline.buffer import Ring, select
from qloader.pipeline.order import Order, Spans
from qloader.pipeline.threads import Ahead, Crew
from qloader.profiling import label
from qloader.sources.base import Table

_MAX_DECODERS = 10  # more would only lengthen the queue for the GIL
_DECODER_BYTES = 48 << 20  # what a thread may hold while it decodes, unless the table says more
_BLOCKS_BYTES = 16 << 20  # the part of that in blocks


def affordable_decoders(table: Table, order: Order) -> int:
    """How many threads can decode in what the ring leaves of three buffers."""
    buffers = 2 if order.fits(table) else 1
    held = table.decoder_bytes * 5 // 4  # with what the allocator has yet to give back
    each = max(_DECODER_BYTES, held + _BLOCKS_BYTES)
    return (buffers * order.buffer_bytes + 2 * _DECODER_BYTES) // each


def start_decoders(
    table: Table, spans: Spans, start: int, ring: Ring, crew: Crew, most: int
) -> None:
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
    for block in decoded(partial(table.read, part, start, stop)):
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


def decoded(read: Callable[[], Iterable[Block]]) -> Iterator[Block]:
    """Yield a source's blocks, with the time that each takes named in the profiler."""
    blocks = iter(read())
    while True:
        with label("qloader.decode"):
            block = next(blocks, None)
        if block is None:
            return
        yield block
