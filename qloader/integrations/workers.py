"""Which of a rank's rows each of a `DataLoader`'s workers reads.

A worker has the same rows in every epoch, as a rank has. So no row is lost or repeated even where
workers disagree about the epoch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from qloader.pipeline.order import Order, Spans, total_rows
from qloader.sources.base import Stream, Table

# A batch holds one worker's rows, so under shuffle those must be a fair sample of the rank's.
_FEWEST_PARTS = 16
_FEWEST_BATCHES = 2


@dataclass(frozen=True, kw_only=True)
class WorkerOrder(Order):
    """A worker's stretch of whole batches. The last worker also has the rank's uneven end."""

    whole: Order  # the rank's
    worker: int
    workers: int

    def share(self, total: int) -> range:
        batches = self._batches(total)
        stop = batches.stop * self.batch_size
        if self.worker == self.workers - 1:
            stop = len(self.whole.share(total))
        return range(batches.start * self.batch_size, stop)

    def batch_count(self, total: int) -> int:
        return len(self._batches(total))

    def spans(self, table: Table, epoch: int) -> Spans:
        spans = self.whole.spans(table, 0)
        if self.shuffle and table.seeks:
            spans = _divide(spans, self.workers)
            spans = spans[self.whole._permutation(len(spans))]
        share = self.share(total_rows(table))
        spans = spans.between(share.start, share.stop)
        if self.shuffle and not self.fits(table):
            spans = spans[self._permutation(len(spans), self.rank, epoch)]
        return spans

    def _batches(self, total: int) -> range:
        count = self.whole.batch_count(total)
        full = min(count, len(self.whole.share(total)) // self.batch_size)
        start, stop = (full * (self.worker + step) // self.workers for step in (0, 1))
        return range(start, count if self.worker == self.workers - 1 else stop)

    def _permutation(self, length: int, *key: int) -> np.ndarray:
        return super()._permutation(length, *key, self.worker, self.workers)


def worker_order(whole: Order, table: Table | Stream, worker: int, workers: int) -> Order | None:
    """Return a worker's order, or None if it has no rows. Only so many share as can mix well."""
    if isinstance(table, Stream):
        workers = 1
    elif whole.shuffle:
        workers = min(workers, whole.batch_count(total_rows(table)) // _FEWEST_BATCHES)
        if not table.seeks:
            workers = min(workers, len(whole.spans(table, 0)) // _FEWEST_PARTS)
    if worker >= max(workers, 1):
        return None
    if workers < 2:
        return whole
    settings = asdict(replace(whole, buffer_bytes=max(whole.buffer_bytes // workers, 1)))
    return WorkerOrder(**settings, whole=whole, worker=worker, workers=workers)


def this_worker() -> Any:
    """torch's `get_worker_info()`, also while `as_only_worker` is in force."""
    info = get_worker_info()
    return getattr(info, "real", info)


@contextmanager
def as_only_worker() -> Iterator[None]:
    """Make a stream that shards itself by worker give all its rows, like one that does not."""
    real = this_worker()
    alone: Any = SimpleNamespace(id=0, num_workers=1, seed=real.seed, dataset=real.dataset)
    alone.real = real
    torch_worker._worker_info = alone
    try:
        yield
    finally:
        torch_worker._worker_info = real


def _divide(spans: Spans, pieces: int) -> Spans:
    edges = spans.rows[:, None] * np.arange(pieces + 1) // pieces
    starts = spans.start[:, None] + edges[:, :-1]
    return Spans(np.repeat(spans.part, pieces), starts.ravel(), np.diff(edges).ravel())
