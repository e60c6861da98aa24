"""Data sets that give one sample at a time, by index or by iteration."""

from collections.abc import Hashable, Iterable, Iterator
from hashlib import sha256
from itertools import islice
from threading import Lock
from typing import Any

import numpy as np
from torch.utils.data import Subset

from qloader.arrays import renumbered
from qloader.batches import collate, snapshot
from qloader.columns import Columns
from qloader.errors import InputError
from qloader.sources.converted import PROBE_ROWS
from qloader.sources.stores import Store, steps
from qloader.sources.streams import BatchStream

_MOST_SAMPLES = 1024  # in a batch; as Python objects they are many times their decoded size


class SampleStore(Store):
    """Anything with `len` and `[]`. Its code may augment rows, so no two reads need be alike."""

    stable = False

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__"):
            raise InputError(f"{type(dataset).__name__} has no length. Give it a __len__ method.")
        self._dataset = dataset
        # `DataLoader` never shares a data set between threads, so users' code does not expect it.
        self._lock = Lock()
        self.rows = len(dataset)
        self.layout = self._fetch(0, min(self.rows, PROBE_ROWS)) if self.rows else {}

    def read(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        return (self._fetch(*rows) for rows in steps(start, stop, min(step, _MOST_SAMPLES)))

    def head(self, names: list[Hashable]) -> Iterator[Any]:
        yield self.layout
        yield from self.read(PROBE_ROWS, self.rows, names, PROBE_ROWS)

    def digest(self, names: list[Hashable], row_bytes: int) -> bytes:
        dataset, hashed = self._dataset, sha256()
        while isinstance(dataset, Subset):
            hashed.update(np.asarray(dataset.indices, np.int64).tobytes())
            dataset = dataset.dataset
        return hashed.digest() + type(dataset).__name__.encode()

    def _fetch(self, start: int, stop: int) -> Any:
        with self._lock:
            if fetch_many := getattr(self._dataset, "__getitems__", None):
                samples = fetch_many(list(range(start, stop)))
            else:
                samples = [snapshot(self._dataset[index]) for index in range(start, stop)]
        return collate(samples)


class ListStore(SampleStore):
    """A list of samples."""

    stable = True
    digest = Store.digest


def open_samples(samples: Iterable[Any], columns: Columns) -> BatchStream:
    """Read a torch `IterableDataset`, a generator or any other iterable of samples."""
    # One that takes an epoch must start again for the epoch to count.
    restarts = False if isinstance(samples, Iterator) else hasattr(samples, "set_epoch") or None
    name = type(samples).__name__
    stream = BatchStream(name, lambda: _collated(iter(samples)), columns, restarts=restarts)
    stream.already_split = None
    return stream


def _collated(samples: Iterator[Any]) -> Iterator[Any]:
    row = 0
    while group := [snapshot(sample) for sample in islice(samples, 256 if row else PROBE_ROWS)]:
        with renumbered(row.__add__):
            batch = collate(group)
        yield batch
        row += len(group)
