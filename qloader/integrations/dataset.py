"""`QuantumDataset`: the loader as an `IterableDataset`, whose reading workers can share."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from qloader.columns.block import Block
from qloader.columns.choice import Columns
from qloader.errors import InputError, RowError
from qloader.integrations.blocks import encode_features, kept_batches
from qloader.integrations.callers import collates_items, pins_without_workers, splits_again
from qloader.integrations.delivery import Parcel, Recipient, Unpinned, in_worker
from qloader.integrations.epochs import SharedEpochs, Start
from qloader.integrations.workers import as_only_worker, this_worker, worker_order
from qloader.loader import QuantumDataLoader
from qloader.pipeline.buffer import select
from qloader.pipeline.order import Order, total_rows
from qloader.pipeline.reader import Reader
from qloader.pipeline.threads import Ahead, Crew
from qloader.sources.base import Stream, Table
from qloader.sources.samples import can_restart

_REOPENED = ("_source", "_reader", "_worker_reader")


class QuantumDataset(QuantumDataLoader, Recipient, IterableDataset):
    """`QuantumDataLoader`, with the same arguments, for `DataLoader(dataset, batch_size=None)`.

    Without workers it is the loader. Workers read disjoint rows and send their features, which
    the main process encodes, so the batches' device and number do not depend on `num_workers`.

    >>> from torch.utils.data import DataLoader
    >>> data = {"x": [[3.0, 4.0], [0.0, 2.0], [1.0, 0.0]], "label": [7, 8, 9]}
    >>> dataset = QuantumDataset(data, "amplitude", batch_size=2)
    >>> [batch["label"].tolist() for batch in DataLoader(dataset, batch_size=None)]
    [[7, 8], [9]]
    """

    def __iter__(self) -> Iterator[Any]:
        if (worker := this_worker()) is None:
            return self._for_dataloader(super().__iter__(), encoded=True)
        order = self._order() if self._is_forked else self._order_when_copied
        assert order is not None
        # Counted now, as every worker gets this far in every pass.
        start = self._epochs.take(order.rank, worker.id, worker.num_workers)
        return self._for_dataloader(self._parcels(worker, order, start), encoded=False)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, also in persistent workers.

        >>> dataset = QuantumDataset([[0], [1], [2]], "basis", num_qubits=2, shuffle=True)
        >>> dataset.set_epoch(5)
        >>> dataset.state_dict()["epoch"]
        5
        """
        if splits_again(sys._getframe(1)) and self._order().world_size > 1:
            raise InputError(
                "QuantumDataset splits its rows among the ranks, and Accelerator.prepare would "
                "split them again and lose some. Leave this DataLoader out of prepare, or use "
                "QuantumDataLoader, which prepare leaves as it is."
            )
        super().set_epoch(epoch)
        self._epochs.restart(self._upcoming, self._epoch_was_set)

    def state_dict(self) -> dict[str, Any]:
        """As the loader's, but only without workers, which read ahead of the consumer.

        >>> QuantumDataset([[0.1], [0.2]], "angle").state_dict()["batch"]
        0
        """
        if this_worker() is not None or self._epochs.moved:
            raise _no_checkpoints()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As the loader's. Workers can start at an epoch's beginning only."""
        super().load_state_dict(state)
        self._epochs.restart(self._upcoming, self._epoch_was_set)

    def __getstate__(self) -> dict[str, Any]:
        # Sources hold locks and open files, and a spawned worker has no `torch.distributed`.
        state = {name: value for name, value in vars(self).items() if name not in _REOPENED}
        return state | {"_order_when_copied": self._order()}

    @cached_property
    def _source(self) -> Table | Stream:  # type: ignore[override]
        """A copy opens the source once it needs it, which in a worker it never does."""
        return super()._open(*self._arguments)

    @cached_property
    def _reader(self) -> Reader:  # type: ignore[override]
        return Reader(self._source)

    def _open(self, source: Any, columns: Columns) -> Table | Stream:
        self._register()
        self._arguments = source, columns
        self._order_when_copied: Order | None = None
        self._epochs = SharedEpochs()
        is_one_shot = _is_one_shot(source)  # before opening it starts an iteration
        opened = super()._open(source, columns)
        self._is_stream = isinstance(opened, Stream)
        self._is_one_shot = self._is_stream and is_one_shot
        self._rows = total_rows(opened) if isinstance(opened, Table) else None
        return opened

    def _for_dataloader(self, batches: Iterator[Any], encoded: bool) -> Iterator[Any]:
        if collates_items(sys._getframe(1)):
            raise InputError(
                "QuantumDataset yields whole batches, of its own batch_size. "
                "Pass batch_size=None to the DataLoader."
            )
        if encoded and pins_without_workers() and self._encoding.default_device().type == "cuda":
            batches = map(Unpinned, batches)
        yield from batches

    @cached_property
    def _worker_reader(self) -> Reader:
        """A worker opens the source for itself: a fork shares its parent's file positions."""
        if self._is_one_shot:
            raise InputError(
                f"The source, a {type(self._arguments[0]).__name__}, can be read only once, so a "
                "worker cannot start it again. Pass num_workers=0."
            )
        source = super()._open(*self._arguments)
        if isinstance(source, Table) and total_rows(source) != self._rows:
            raise InputError(
                f"{source.name} had {self._rows} rows and now has {total_rows(source)}. "
                "Make a new QuantumDataset."
            )
        return Reader(source)

    def _parcels(self, worker: Any, whole: Order, start: Start) -> Iterator[Parcel]:
        if start.position.batch:
            raise _no_checkpoints()
        # Only a stream's own code knows whether it shards by worker, or repeats its order in
        # another process. One reader is right either way.
        if self._is_stream and worker.id:
            return
        with in_worker(), as_only_worker() if self._is_stream else nullcontext(), Crew() as crew:
            reader = self._worker_reader
            if start.chosen is not None:
                reader.source.set_epoch(start.chosen)
            reader.batch_count(whole)  # raises if the ranks would differ
            order = worker_order(whole, reader.source, worker.id, worker.num_workers)
            if order is None:
                return
            reader.warn_of_layout(order)
            for stage in Ahead(crew, "qloader.gather", reader.stages(order, *start.position, crew)):
                numbers = stage.source_rows()
                for rows in starmap(slice, pairwise(accumulate(stage.sizes, initial=0))):
                    yield self._parcel(select(stage.block, rows), numbers[rows])

    def _receive(self, block: Block, origin: np.ndarray, device: torch.device) -> Any:
        def locate(error: RowError) -> None:
            error.row = int(origin[error.row])
            self._source.locate(error)

        states = encode_features(block.features, self._encoding, self._transform, device, locate)
        return self._source.assemble([states], kept_batches(block, device))[0]


def _is_one_shot(source: Any) -> bool:
    held = getattr(source, "__dict__", {}).values()
    restarts = can_restart(source)
    return any(isinstance(item, Iterator) for item in held) if restarts is None else not restarts


def _no_checkpoints() -> InputError:
    return InputError(
        "A DataLoader's workers cannot save or resume a position within an epoch. "
        "Pass num_workers=0, or use QuantumDataLoader."
    )
