"""A stream made of raw batches that can only be read from their start."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import chain, islice
from typing import Any

from qloader.columns.arrays import renumbered
from qloader.columns.batches import columns_of, row_count, snapshot, take_rows
from qloader.columns.block import Block
from qloader.columns.choice import Columns
from qloader.columns.converter import Converter
from qloader.errors import InputError, RowError
from qloader.sources.base import Stream
from qloader.sources.converted import PROBE_ROWS, Converted, digest_rows
from qloader.sources.stores import steps


class BatchStream(Converted, Stream):
    """The rows of the batches that each call of `start` gives."""

    def __init__(
        self,
        name: str,
        start: Callable[[], Iterable[Any]],
        columns: Columns,
        *,
        restarts: bool | None,
        repeats: bool = False,
        peek: Callable[[], Iterable[Any]] | None = None,
        owners: Sequence[Any] = (),
    ) -> None:
        """Read the first rows, from `peek` where a call of `start` would leave a trace.

        `restarts` tells whether `start` can be called again (None if unknown), and `repeats`
        whether it then gives the same rows. `owners` are the objects that may have a `set_epoch`.
        """
        self._owners = [owner for owner in owners if hasattr(owner, "set_epoch")]
        self._epoch: int | None = None
        batches = filter(row_count, (peek or start)())
        seen = list(islice(batches, 1))

        def head(names: object) -> Iterator[Any]:
            yield from (take_rows(batch, 0, PROBE_ROWS) for batch in seen[:1])
            for batch in batches:
                seen.append(batch)
                yield batch

        layout = take_rows(seen[0], 0, PROBE_ROWS) if seen else {}
        super().__init__(name, Converter(columns, layout, head), repeats)
        self._start = start
        self._restarts = restarts
        self._has_rows = bool(seen)
        self._open_passes = 0
        if seen and columns.device_transform is not None:
            self.first_row = snapshot(self.converter.block(take_rows(layout, 0, 1)).features)
        # The first pass goes on from here, as what was read may not come again.
        self._unfinished = [] if restarts else [chain(seen, batches)]
        first_rows = columns_of(layout)
        digests = (digest_rows(first_rows[name]) for name in self.converter.names if repeats)
        self._content = sha256(b"".join(digests)).hexdigest()[:16]

    def read(self, epoch: int) -> Iterator[Block]:
        with suppress(IndexError):
            return self._blocks(self._unfinished.pop())
        if self._restarts is False and self._has_rows:
            raise self._used_up()
        return self._blocks(self._start())

    def locate(self, error: RowError) -> None:
        self.converter.name_column(error)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "length": self.length, "content": self._content}

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for owner in self._owners:
            owner.set_epoch(epoch)

    def own_order(self) -> dict[str, Any]:
        # The user may have called an owner's `set_epoch` directly.
        told = (getattr(owner, "epoch", None) for owner in self._owners)
        epoch = next((epoch for epoch in told if isinstance(epoch, int)), self._epoch)
        return {"epoch": epoch} if self._owners and epoch is not None else {}

    def restore(self, own_order: Mapping[str, Any]) -> None:
        if "epoch" in own_order:
            self.set_epoch(own_order["epoch"])

    def _blocks(self, batches: Iterable[Any]) -> Iterator[Block]:
        row = 0
        self._open_passes += 1
        for batch in batches:
            rows = row_count(batch)
            for start, stop in steps(0, rows, max(1, rows) if self.batched else self.step):
                with renumbered((row + start).__add__):
                    block = self.converter.block(take_rows(batch, start, stop))
                yield block
            row += rows
        self._open_passes -= 1
        if self._has_rows and not (row and self._was_whole()):
            raise self._used_up()

    def _was_whole(self) -> bool:
        """Whether a pass was more than what one that broke off had left of a hidden iterator."""
        if self._restarts is None and self._open_passes:
            batches = filter(row_count, self._start())
            if not (seen := list(islice(batches, 1))):
                return False
            self._restarts = True
            self._unfinished.append(chain(seen, batches))
        return True

    def _used_up(self) -> InputError:
        return InputError(
            f"{self.name} can be read only once, and has been. For more passes, give the loader "
            "a source that can start again, such as a file or a table."
        )
