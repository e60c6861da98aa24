"""`QuantumDataset`: the loader as an `IterableDataset`, whose reading workers can share."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from qloader.data.columns.block import Block
from qloader.data.pipeline.batches import BatchMaker
from qloader.data.pipeline.checkpoint import Position
from qloader.data.pipeline.cursor import Progress
from qloader.data.pipeline.passes import Pass
from qloader.data.pipeline.ranks import Rendezvous
from qloader.data.pipeline.settings import Batching
from qloader.data.pipeline.transfer import Transfer
from qloader.data.sources.samples import can_restart
from qloader.data.sources.stream import Stream
from qloader.data.sources.table import Table
from qloader.data.spans import edges_of
from qloader.data.views import open_source
from qloader.errors import InputError
from qloader.integrations.delivery import Parcel, Recipient, Unpinned, encode_parcel, in_worker
from qloader.integrations.epochs import SharedEpochs, Start
from qloader.loader import QuantumDataLoader
from qloader.support import compat
from qloader.support.caching import cached_property
from qloader.support.threads import Prefetch, ThreadGroup


class _Origin(NamedTuple):
    """What a parcel says of its pass."""

    start: Start
    workers: int
    is_persistent: bool  # whether the worker opened the source in an earlier pass
    is_last: bool  # whether it is the rank's last batch, in a pass of more than one
    skipped: int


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

    _arriving: tuple[tuple[Start, int], Rendezvous | None] | None = None  # the workers' pass
    _last_fitted = b""  # in a worker, the transformer's state in its last pass

    def __iter__(self) -> Iterator[Any]:
        if (worker := compat.this_worker()) is None:
            return self._for_dataloader(super().__iter__(), encoded=True)
        ranks = self._settings.ranks(self._source) if self._is_forked else self._ranks_when_copied
        assert ranks is not None
        # Count the pass here, since a worker may never be asked for a batch.
        start = self._epochs.take(ranks[0], worker.id, worker.num_workers)
        return self._for_dataloader(self._parcels(worker, ranks, start), encoded=False)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, also in persistent workers.

        >>> dataset = QuantumDataset([[0], [1], [2]], "basis", num_qubits=2, shuffle=True)
        >>> dataset.set_epoch(5)
        >>> dataset.state_dict()["epoch"]
        5
        """
        if compat.will_split_again() and self._settings.ranks(self._source)[1].world_size > 1:
            raise InputError(
                "QuantumDataset splits its rows among the ranks, and Accelerator.prepare would "
                "split them again and lose some. Leave this DataLoader out of prepare, or use "
                "QuantumDataLoader, which prepare leaves as it is."
            )
        super().set_epoch(epoch)
        self._restart_workers()

    def state_dict(self) -> dict[str, Any]:
        """As the loader's, but only without workers, which read ahead of the consumer.

        >>> QuantumDataset([[0.1], [0.2]], "angle").state_dict()["batch"]
        0
        """
        if compat.this_worker() is not None or self._epochs.moved:
            raise _no_checkpoints()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As the loader's. Workers can start at an epoch's beginning only."""
        super().load_state_dict(state)
        self._restart_workers()

    def __getstate__(self) -> dict[str, Any]:
        # Sources hold locks and open files, and a spawned worker has no `torch.distributed`.
        left_out = ("_source", "_worker_source", "_arriving")
        state = {
            name: value for name, value in super().__getstate__().items() if name not in left_out
        }
        return state | {"_ranks_when_copied": self._settings.ranks(self._source)}

    @cached_property
    def _source(self) -> Table | Stream:  # type: ignore[override]
        """A copy opens the source once it needs it, which in a worker it never does."""
        return open_source(self._given, self._columns)

    def _restart_workers(self) -> None:
        self._epochs.restart(self._cursor.upcoming, self._cursor.epoch_was_set)

    def _open(self, source: Any) -> Table | Stream:
        self._register()
        self._given = source
        self._ranks_when_copied: tuple[int, Batching] | None = None
        self._epochs = SharedEpochs()
        is_one_shot = _is_one_shot(source)  # before opening it starts an iteration
        opened = super()._open(source)
        self._is_stream = isinstance(opened, Stream)
        self._is_one_shot = isinstance(opened, Stream) and (is_one_shot or opened.restarts is False)
        self._rows = len(opened) if isinstance(opened, Table) else None
        return opened

    def _for_dataloader(self, batches: Iterator[Any], encoded: bool) -> Iterator[Any]:
        if compat.will_collate():
            raise InputError(
                "QuantumDataset yields whole batches, of its own batch_size. "
                "Pass batch_size=None to the DataLoader."
            )
        if encoded and self._encoding.default_device().type == "cuda" and compat.will_pin():
            batches = map(Unpinned, batches)
        yield from batches

    @cached_property
    def _worker_source(self) -> Table | Stream:
        """A worker opens the source for itself: a fork shares its parent's file positions."""
        if self._is_one_shot:
            raise InputError(
                f"The source, a {type(self._given).__name__}, can be read only once, so a "
                "worker cannot start it again. Pass num_workers=0."
            )
        source = open_source(self._given, self._columns)
        if isinstance(source, Table) and len(source) != self._rows:
            raise InputError(
                f"{source.name} had {self._rows} rows and now has {len(source)}. "
                "Make a new QuantumDataset."
            )
        return source

    def _worker_plan(
        self, source: Table | Stream, ranks: tuple[int, Batching], epoch: int, workers: int
    ) -> Pass:
        """The workers of a table share the buffer and the threads."""
        settings = self._settings
        if isinstance(source, Table):
            shares = (max(each // workers, 1) for each in (settings.buffer_bytes, settings.threads))
            settings = replace(settings, buffer_bytes=next(shares), num_threads=next(shares))
        return Pass(source, settings, ranks, Position(epoch))

    def _parcels(self, worker: Any, ranks: tuple[int, Batching], start: Start) -> Iterator[Parcel]:
        if start.is_within:
            raise _no_checkpoints()
        # Only a stream's own code knows whether it shards by worker, or repeats its order in
        # another process. One reader is right either way.
        if self._is_stream and worker.id:
            return
        # A persistent worker's transformer may be stale after its first pass, so later passes send
        # its digest for the main process to compare.
        fitted, self._last_fitted = self._last_fitted, self._fitted
        alone = compat.as_only_worker() if self._is_stream else nullcontext()
        with in_worker(), alone, ThreadGroup() as group:
            is_persistent, source = "_worker_source" in vars(self), self._worker_source
            if isinstance(source, Stream) and start.chosen is not None:
                source.set_epoch(start.chosen)
            plan = self._worker_plan(source, ranks, start.epoch, worker.num_workers)
            count = plan.count if isinstance(source, Table) and plan.count else 0
            own = range(*(count * (worker.id + step) // worker.num_workers for step in (0, 1)))
            stages = plan.reader(group, Transfer(torch.device("cpu")), batches=own).stages()
            maker = BatchMaker(self._encoding, self._columns, source.converter.form, source.chain)
            batch, skipped = own.start, 0
            for stage in Prefetch(group, "qloader.gather", stages):
                block, sizes, skips = maker.checked(stage) if self._columns.skips else stage
                block = replace(block, numbers=np.asarray(block.numbers))
                for index, (low, high) in enumerate(pairwise(edges_of(sizes).tolist())):
                    batch, skipped = batch + 1, skipped + (skips[index] if skips else 0)
                    if low == high:
                        plan.pass_over(batch - 1)
                        continue
                    is_last = 1 < batch == plan.count
                    origin = _Origin(start, worker.num_workers, is_persistent, is_last, skipped)
                    yield self._parcel(block[low:high], origin, b"" if own.start else fitted)
                    skipped, fitted = 0, b""

    def _receive(self, block: Block, origin: _Origin, device: torch.device) -> Any:
        # A new key marks a new pass. Persistent workers may first send the rest of a broken one.
        key = origin.start, origin.workers
        if self._arriving is None or self._arriving[0] != key:
            source = self._source
            if origin.is_persistent and isinstance(source, Table):  # it cannot see a change itself
                source.chain.check_originals(source.converter.names)
            plan = self._worker_plan(
                source, self._settings.ranks(source), origin.start.epoch, origin.workers
            )
            self._arriving = key, plan.rendezvous(is_read_here=False)
            self._cursor.newest = Progress()
        if (rendezvous := self._arriving[1]) is not None:
            rendezvous.check(origin.is_last)
        batch, rows = encode_parcel(self._maker(), block, device)
        run = self._cursor.newest
        run.batch, run.rows = run.batch + 1, run.rows + rows
        run.skipped += origin.skipped + len(block) - rows
        return batch


def _is_one_shot(source: Any) -> bool:
    held = getattr(source, "__dict__", {}).values()
    restarts = can_restart(source)
    return any(isinstance(item, Iterator) for item in held) if restarts is None else not restarts


def _no_checkpoints() -> InputError:
    return InputError(
        "A DataLoader's workers cannot save or resume a position within an epoch. "
        "Pass num_workers=0, or use QuantumDataLoader."
    )
