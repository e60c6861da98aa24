"""Data sets that give one sample at a time, by index or by iteration."""

from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from os import PathLike
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from qloader.data.columns.batches import FRAMES, collate, columns_of, snapshot
from qloader.data.columns.converter import BLOCK_BYTES
from qloader.data.columns.values import weigh
from qloader.data.sources.base import PROBE_ROWS, BuiltinSource, OwnSource
from qloader.data.sources.memory import ArrowSource
from qloader.data.sources.origins import Origin
from qloader.data.sources.stream import Stream
from qloader.data.spans import Rows
from qloader.errors import InputError, renumbered
from qloader.support import compat
from qloader.support.libraries import is_instance
from qloader.support.ranges import steps
from qloader.support.threads import until_stopped

_MOST_SAMPLES = 1024  # in one batch, since Python's objects are far larger than their values


class SampleSource(BuiltinSource):
    """Anything with `len` and `[]`. Its code may augment rows, so no two reads need be alike."""

    has_random_access = True
    is_stable = is_thread_safe = False
    most_rows = _MOST_SAMPLES

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__"):
            raise InputError(f"{type(dataset).__name__} has no length. Give it a __len__ method.")
        self.dataset, self.rows = dataset, len(dataset)
        first = self.take_rows(np.arange(1), []) if self.rows else {}
        self._probe_rows = rows = min(self.rows, _rows_like(first, PROBE_ROWS))
        self.example_batch = self.take_rows(np.arange(rows), []) if rows > 1 else first

    def scan_rows(self, rows: Rows, names: list[Hashable], step: int) -> Iterator[Any]:
        parts = steps(0, len(rows), min(step, self.most_rows))
        return (self.take_rows(np.asarray(rows[start:stop]), names) for start, stop in parts)

    def take_rows(self, rows: np.ndarray, names: list[Hashable]) -> Any:
        return collate([snapshot(self.dataset[row]) for row in until_stopped(rows.tolist())])

    def first_rows(self, names: list[Hashable]) -> Iterator[Any]:
        yield self.example_batch
        yield from self.scan(self._probe_rows, self.rows, names, self._probe_rows)

    def is_read_on_demand(self, names: list[Hashable]) -> bool:
        return not self.is_stable  # so that a shuffled epoch starts at once

    def check_originals(self, names: list[Hashable]) -> None:
        super().check_originals(names)
        if len(self.dataset) != self.rows:
            raise InputError(
                f"The {type(self.dataset).__name__} had {self.rows} rows when the source was "
                f"opened, and now has {len(self.dataset)}. Make a new loader, and any Data view "
                "too."
            )

    def origins(self, rows: Rows) -> Iterator[Origin]:
        return _origins(self.dataset, np.asarray(rows))

    def digest(self, names: list[Hashable], row_bytes: int) -> bytes:
        dataset, indices = unwrap_subset(self.dataset)
        return type(dataset).__name__.encode() + (b"" if indices is None else indices.tobytes())


class ListSource(SampleSource):
    """A list of samples."""

    is_stable = is_editable = True
    digest = BuiltinSource.digest
    digest_bytes = OwnSource.digest_bytes  # few, as each row is read in Python

    def version(self, rows: Rows, names: list[Hashable]) -> object:
        return object()  # to find an edit would take as long as to read the list again


def open_samples(samples: Iterable[Any]) -> Stream:
    """Read a torch `IterableDataset`, a generator or any other iterable of samples."""
    name, restarts = type(samples).__name__, can_restart(samples)
    stream = Stream(name, lambda rows: collated(samples), restarts=restarts, owners=[samples])
    stream.is_split = None
    with suppress(TypeError):
        stream.length = len(samples)  # type: ignore[arg-type]
    return stream


def can_restart(samples: Iterable[Any]) -> bool | None:
    """Whether a second `iter` starts from the top, or None where only trying would tell."""
    if hasattr(samples, "set_epoch"):
        return True
    is_iterator = isinstance(samples, Iterator) and not isinstance(samples, IterableDataset)
    held = getattr(samples, "__dict__", {}).values()
    return False if is_iterator or any(isinstance(item, Generator) for item in held) else None


def unwrap_subset(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return what lies under any `Subset`s, and the rows that they take from it."""
    if type(dataset) is not Subset:
        return dataset, None
    base, outer = unwrap_subset(dataset.dataset)
    rows = len(base if outer is None else outer)
    indices = np.asarray(dataset.indices).astype(np.int64)
    if len(outside := indices[(indices < -rows) | (indices >= rows)]):
        raise InputError(f"The Subset takes row {outside[0]} of a data set of {rows} rows.")
    indices[indices < 0] += rows
    return base, indices if outer is None else outer[indices]


def _origins(dataset: Any, rows: np.ndarray) -> Iterator[Origin]:
    """Follow rows down through torch's `Subset`s and `ConcatDataset`s, and datasets' views."""
    dataset, indices = unwrap_subset(dataset)
    rows = rows if indices is None else indices[rows]
    if type(dataset) is ConcatDataset:
        edges = pairwise([0, *dataset.cumulative_sizes])
        for part, (start, stop) in zip(dataset.datasets, edges, strict=True):
            yield from _origins(part, rows[(rows >= start) & (rows < stop)] - start)
    elif is_instance(dataset, "datasets.Dataset"):
        view, stored = compat.dataset_indices(dataset), ArrowSource(dataset.data.table)
        yield from stored.origins(np.sort(rows if view is None else view[rows]))
    else:
        yield Origin(id(dataset), rows)


def collated(source: Iterable[Any]) -> Iterator[Any]:
    """Start on an iterable of samples, and give them in batches."""
    return _collated(until_stopped(iter(source)))


def _collated(samples: Iterator[Any]) -> Iterator[Any]:
    row, group = 0, [snapshot(sample) for sample in islice(samples, 1)]
    if any(isinstance(sample, str | PathLike) for sample in group):
        raise InputError("The source gives text or paths in no set order. Pass sorted(paths).")
    if any(is_instance(sample, *FRAMES) for sample in group):  # such as a CSV file's chunks
        yield from map(columns_of, chain(group, samples))
        return
    size = _rows_like(group, _MOST_SAMPLES // 4)
    group += map(snapshot, islice(samples, min(size, PROBE_ROWS) - 1))
    while group:
        with renumbered(row.__add__):
            batch = collate(group)
        yield batch
        row += len(group)
        group = [snapshot(sample) for sample in islice(samples, size)]


def _rows_like(sample: Any, most: int) -> int:
    """How many such samples to hold at once."""
    return max(1, min(most, 4 * BLOCK_BYTES // weigh(sample)))
