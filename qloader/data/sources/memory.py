"""Data that is in memory, or mapped into it: arrays, tensors, data frames and Arrow tables."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from qloader.data.columns.batches import (
    FRAMES,
    as_batch,
    columns_of,
    form_of,
    is_foreign,
    is_mapping,
    pick_rows,
    row_count,
    take_rows,
)
from qloader.data.columns.choice import Columns
from qloader.data.columns.transformers import other_names_error
from qloader.data.columns.values import as_values, number_type
from qloader.data.sources.base import PROBE_ROWS, BuiltinSource
from qloader.data.sources.originals import Originals
from qloader.data.sources.origins import Origin, in_memory
from qloader.data.spans import Rows, by_stretch, edges_of, is_ascending
from qloader.support.caching import cached_property
from qloader.support.libraries import is_instance
from qloader.support.ranges import steps


class ArraySource(BuiltinSource):
    """An array, or a tuple or dict of columns. Blocks are views of the user's memory."""

    has_random_access = is_editable = True

    def __init__(self, data: Any, view_rows: np.ndarray | None = None) -> None:
        self._given, self.view_rows = data, view_rows
        self._owners = [data]  # the user's objects that hold the columns, until they are watched
        # Another kind of mapping, such as an open .npz file, may load a column at each look.
        is_lazy = isinstance(data, Mapping) and not isinstance(data, dict)
        self._columns = {} if is_lazy else columns_of(data)
        items = self._columns.items()
        self.frame_columns = {n: _names_in(c) for n, c in items if is_instance(c, *FRAMES)}

    @cached_property
    def data(self) -> Any:
        """This waits for the choice of columns, since a dict may also hold other things."""
        batch = as_batch(self._given)
        watched = [Originals(owner, columns_of(batch)) for owner in self._owners]
        self.originals, self._owners = [*self.originals, *watched], []
        return batch

    @cached_property
    def rows(self) -> int:  # type: ignore[override]
        return row_count(self.data)

    @cached_property
    def example_batch(self) -> Any:
        return take_rows(self.data, 0, PROBE_ROWS)

    def for_columns(self, columns: Columns) -> BuiltinSource:
        given, fitted = self._given, columns.fitted_names
        if is_mapping(given) and len(narrowed := columns.narrow(given)) < len(given):
            return self._over(narrowed)
        has_frame = isinstance(given, tuple) and is_instance(given[0], *FRAMES)
        if not (has_frame and fitted and columns.features in (None, (0,))):
            return self
        # The X of (X, y) goes to the transformer by name, text and all.
        named = columns_of(given[0])
        if not set(fitted) <= named.keys():
            raise other_names_error(fitted, list(named))
        spread = self._over({name: named[name] for name in fitted} | dict(enumerate(given[1:], 1)))
        spread.batch_container, spread._owners = form_of(given), [given, given[0]]
        return spread

    def _over(self, columns: Mapping[Hashable, Any]) -> "ArraySource":
        other = ArraySource(columns)
        other.file_name, other.originals = self.file_name, self.originals
        other._owners = self._owners
        return other

    def scan(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        return (take_rows(self.data, *rows) for rows in steps(start, stop, step))

    def take_rows(self, rows: np.ndarray, names: list[Hashable]) -> Any:
        data = self.data
        if isinstance(data, dict):
            data = {name: data[name] for name in names if name in data}
        return pick_rows(data, rows)

    def origins(self, rows: Rows) -> Iterator[Origin]:
        yield from super().origins(rows)
        yield from in_memory(self._columns, rows)

    def in_place(self, names: list[Hashable]) -> Any:
        columns = columns_of(self.data)
        return self.data if all(_is_plain(columns[name]) for name in names) else None

    def is_read_on_demand(self, names: list[Hashable]) -> bool:
        return any(_is_on_gpu(columns_of(self.data)[name]) for name in names)


class ArrowSource(BuiltinSource):
    """An Arrow table, in chunks of any size."""

    has_random_access = True

    def __init__(self, table: pa.Table, is_editable: bool = False) -> None:
        self.given, self.rows, self.is_editable = table, table.num_rows, is_editable
        self.example_batch = table.slice(0, 0)
        self.chunks = [chunk for chunk in table.to_batches() if len(chunk)]
        self.edges = edges_of(list(map(len, self.chunks)))

    def scan(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        for rows in steps(start, stop, step):
            pieces = [self.chunk(i, names)[a:b] for i, a, b in overlaps(self.edges, *rows)]
            # The copy of small pieces costs less than converting each.
            is_small = len(pieces) > 2 and pieces[1].nbytes < 2**19
            yield from [pa.concat_batches(pieces)] if is_small else pieces

    def take_rows(self, rows: np.ndarray, names: list[Hashable]) -> Any:
        """Take from each chunk in turn. Arrow's own `take` would first join the whole column."""
        if not is_ascending(rows):
            order = rows.argsort()
            return pick_rows(self.take_rows(rows[order], names), order.argsort())
        chunks = self.edges.searchsorted(rows, "right") - 1
        places = rows - self.edges[chunks]
        cuts = np.diff(chunks, prepend=-1, append=-1).nonzero()[0]
        pieces = (
            pick_rows(self.chunk(chunks[start], names), places[start:stop])
            for start, stop in pairwise(cuts.tolist())
        )
        return pa.concat_batches(list(pieces))

    def origins(self, rows: Rows) -> Iterator[Origin]:
        yield from super().origins(rows)
        for index, own in by_stretch(rows, self.edges):
            yield from in_memory(columns_of(self.chunks[index]), own)

    def chunk(self, index: int, names: list[Hashable]) -> pa.RecordBatch:
        """Return some columns of a chunk."""
        return select(self.chunks[index], names)


def frame_source(frame: Any) -> BuiltinSource:
    """Return the source of a data frame or an Arrow table."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return ArrowSource(pa.table(frame))
    source: BuiltinSource
    if is_instance(frame, "pandas.DataFrame"):
        columns = columns_of(frame)
        # Arrow has no place for other names, or for objects.
        fits = all(isinstance(name, str) and hasattr(c, "type") for name, c in columns.items())
        source = ArrowSource(pa.table(columns), is_editable=True) if fits else ArraySource(columns)
    elif any(map(is_foreign, frame)):
        source = ArraySource(columns := as_batch(frame.to_dict()))
    else:
        source = ArrowSource(table := pa.table(frame))
        columns = columns_of(table)
    source.originals = [Originals(frame, columns)]
    return source


def overlaps(edges: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield each chunk that holds some of a range of rows, and those rows within it."""
    first = int(np.searchsorted(edges, start, side="right")) - 1
    for index in range(first, int(np.searchsorted(edges, stop))):
        offset, end = edges[index : index + 2].tolist()
        yield index, max(start, offset) - offset, min(stop, end) - offset


def select(batch: pa.RecordBatch, names: list[Hashable]) -> pa.RecordBatch:
    """Return those of the named columns that a batch has."""
    present = set(batch.schema.names)
    return batch.select([name for name in names if name in present])


def _names_in(frame: Any) -> list[Hashable]:
    return list(frame.columns if is_instance(frame, "pandas.DataFrame") else columns_of(frame))


def _is_on_gpu(column: Any) -> bool:
    return isinstance(column, Tensor) and not column.is_cpu


def _is_plain(column: Any) -> bool:
    """Whether all of a column's rows can be viewed, and gathered from, with no copy of the rest."""
    if isinstance(column, Tensor):
        is_viewable = not column.is_cpu or column.itemsize == as_values(column[:0]).itemsize
        return is_viewable and column.is_contiguous() and not column.is_conj()
    # A subclass may be masked, or mapped from a disk, which is better read ahead by threads.
    is_array = type(column) is np.ndarray and column.flags.c_contiguous and column.flags.aligned
    return is_array and column.dtype.kind in "biufc" and column.dtype == number_type(column)
