"""The host's half of a pass over a table: read its windows, and gather stages from them."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from qloader.data.columns.block import Block, concat_blocks
from qloader.data.columns.converter import Converter
from qloader.data.pipeline.decoders import Decoders
from qloader.data.pipeline.gather import Gatherer
from qloader.data.pipeline.gpu_window import GpuWindow
from qloader.data.pipeline.ring import Ring
from qloader.data.pipeline.schedule import Schedule, Window
from qloader.data.pipeline.settings import Settings
from qloader.data.pipeline.stages import STAGE_BYTES, Stage, stage_batches, stage_ranges
from qloader.data.pipeline.transfer import Transfer
from qloader.data.sources.table import Table
from qloader.data.spans import Picked, Rows, are_equal
from qloader.support.caching import cached_property
from qloader.support.threads import ThreadGroup

# Narrower rows come faster from the buffer, which need not work out where a shuffled row lies.
_WIDE_ROW_BYTES = 4096

# For each window in turn: the slots to hand out, and the function that gathers some of them.
_AtHand: TypeAlias = Generator[tuple[Rows, Callable[[np.ndarray], Block]], None, None]


@dataclass
class Held:
    """A window that has all the rows of a pass, and so serves later epochs too."""

    rows: Rows
    block: Block
    converter: Converter
    version: object  # the table's, from before any of its rows was handed out
    gpu: object  # the device, or None in host memory
    is_clean: bool | None = None  # whether every row can be encoded, once that is known


class Holder:
    """Keeps a loader's held window between passes. A copy starts without one."""

    held: Held | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Holder, ()


class TableReader:
    """One pass. Without a `holder`, only the rows of this pass are read and none are kept."""

    def __init__(
        self,
        table: Table,
        schedule: Schedule,
        settings: Settings,
        group: ThreadGroup,
        transfer: Transfer,
        holder: Holder | None,
    ) -> None:
        table.chain.check_originals(table.converter.names)
        self._table, self._schedule, self._settings = table, schedule, settings
        self._group, self._transfer = group, transfer
        self._holder = holder if table.is_stable else None
        self._stage_batches = stage_batches(table.converter, settings)
        first = list(islice(self._windows(), 2))
        self._only = first[0] if len(first) == 1 else None
        self.held = self._still_held() if first else None
        # One thread copies faster than all decode images, and more would take the GIL from those.
        copiers = 1 if table.converter.decodes_images and not self.held else settings.threads
        self._gatherer = Gatherer(transfer, group, copiers, table.is_stable)

    def stages(self) -> Iterator[Stage]:
        """Yield the schedule's batches. Decoding runs in the group's threads."""
        schedule, table = self._schedule, self._table
        batches = range(schedule.first, schedule.batches.stop)
        ranges = stage_ranges(batches, self._stage_batches, ramps=not table.is_stable)
        with closing(self._at_hand()) as windows:
            slots: Rows = np.empty(0)
            for sizes in map(schedule.sizes, ranges):
                blocks, wanted = [], sum(sizes)
                while wanted:  # a stage may lie across the end of a window
                    if not len(slots):
                        slots, gather = next(windows)
                    blocks.append(gather(np.asarray(slots[:wanted])))
                    slots, wanted = slots[wanted:], wanted - len(blocks[-1])
                yield Stage(self._gatherer.join(blocks), sizes)
            if batches and self._only is not None:
                next(windows, None)  # so that the window is whole, and can be held

    @cached_property
    def _version(self) -> object:
        return self._table.version()

    def _windows(self) -> Iterator[Window]:
        return self._schedule.windows(keeps_all=self._holder is not None)

    def _still_held(self) -> Held | None:
        """The held window, if it serves this pass. Else its memory is freed for those that do."""
        if self._holder is None or (held := self._holder.held) is None:
            return None
        self._table.chain.check_unchanged()
        is_alike = held.converter is self._table.converter and held.version == self._version
        is_near = held.gpu in (None, self._transfer.device)
        serves = is_alike and is_near and self._only and are_equal(held.rows, self._only.rows)
        self._holder.held = held if serves else None
        return self._holder.held

    def _at_hand(self) -> _AtHand:
        """Choose where the rows are gathered from: the GPU, the source or host memory."""
        table, only, held = self._table, self._only, self.held
        if only and held and held.gpu:
            yield only.slots, partial(self._from_gpu, held.block, held.rows, bool(held.is_clean))
        elif table.is_read_on_demand:
            yield from self._from_source(table.in_place())
        elif only and self._holder and self._goes_to_gpu(only):
            yield from self._onto_gpu(only, self._holder)
        else:
            yield from self._on_host()

    def _goes_to_gpu(self, window: Window) -> bool:
        """A shuffled pass waits for its whole window anyway, and uploads it meanwhile. That would
        slow an unshuffled pass, so its window moves to the GPU in the second epoch."""
        is_due = self.held is not None or not window.is_in_order
        return (
            is_due
            and len(window.rows) * self._table.converter.row_bytes <= self._transfer.window_bytes
        )

    def _onto_gpu(self, only: Window, holder: Holder) -> _AtHand:
        with closing(self._on_host()) as on_host:
            step = max(STAGE_BYTES // self._table.converter.row_bytes, 1)
            window = GpuWindow(len(only.rows), step, next(on_host)[1], self._transfer)
            made_from = self._table.converter, self._version

            def gather(slots: np.ndarray) -> Block:
                return self._from_gpu(window.fill(int(slots.max()) + 1), only.rows, False, slots)

            yield only.slots, gather
            block = window.fill(len(only.rows))
        holder.held = Held(only.rows, block, *made_from, self._transfer.device)

    def _from_gpu(self, block: Block, rows: Rows, is_clean: bool, slots: np.ndarray) -> Block:
        """Rows that need no check go straight to the encoding stream."""
        transfer = self._transfer
        with transfer.on_encoding_stream() if is_clean else transfer.on_copy_stream():
            return self._gatherer.enqueue(block, slots, Picked(rows, slots))

    def _on_host(self) -> _AtHand:
        table, only, held, gather = self._table, self._only, self.held, self._gatherer.gather
        if only and held:
            yield only.slots, lambda slots: gather(held.block, slots, Picked(held.rows, slots))
        elif table.converter.row_bytes >= _WIDE_ROW_BYTES and (whole := table.in_place()):
            yield from self._from_source(whole)
        else:
            yield from self._through_ring()

    def _from_source(self, whole: Block | None) -> _AtHand:
        """Take each stage's rows from where they lie, or from the user's code."""

        def gather(rows: Rows, slots: np.ndarray) -> Block:
            numbers = rows[slots]
            if whole is not None:
                return self._gatherer.gather(whole, numbers, numbers)
            block = concat_blocks(list(map(self._table.convert, self._table.read(numbers))))
            return self._gatherer.gather(block, np.arange(len(block)), numbers)

        return ((window.slots, partial(gather, window.rows)) for window in self._windows())

    def _through_ring(self) -> _AtHand:
        table, only = self._table, self._only
        most = len(only.rows) if only else self._schedule.largest_window
        decoders = Decoders(table, self._settings, self._group, most, is_only_window=bool(only))
        decoders.require_room(self._windows())

        # A transformer's rounding depends on a row's place in its block. So that a resumed pass
        # gives the same bits, it reads the window from its start.
        opening = only or next(self._windows())
        is_whole = table.converter.columns.transformer is not None or not opening.is_in_order
        first = 0 if is_whole else opening.skip
        capacity = most * decoders.windows_at_once
        ring = Ring(self._group, capacity, first, check=table.chain.check_mapping)
        decoders.start([only] if only else self._windows(), ring, first)
        version = self._version if only and self._holder else None  # found while they decode

        def gather(start: int, rows: Rows, slots: np.ndarray) -> Block:
            ring.wait(start + int(slots.max()) + 1)
            assert ring.slots is not None
            return self._gatherer.gather(ring.slots, ring.places(start, slots), Picked(rows, slots))

        start = 0
        try:
            for window in [only] if only else self._windows():
                yield window.slots, partial(gather, start, window.rows)
                ring.release(start := ring.wait(start + len(window.rows)))
        finally:  # a pass that is cut short may still have decoded everything
            if only and self._holder and ring.slots and (first, ring.filled) == (0, most):
                self._holder.held = Held(only.rows, ring.slots, table.converter, version, None)
