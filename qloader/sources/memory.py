"""Data that is in memory, or mapped into it: arrays, tensors, data frames and Arrow tables."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from qloader.batches import columns_of, form_of, from_series, in_form, row_count, take_rows
from qloader.columns import Columns
from qloader.libraries import is_instance
from qloader.sources.converted import PROBE_ROWS
from qloader.sources.stores import Store, steps
from qloader.transformers import other_names_error
from qloader.values import as_values

FRAMES = ("pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch")
SERIES = ("pandas.Series", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray")


class ArrayStore(Store):
    """An array, or a tuple or dict of columns. Blocks are views of the user's memory."""

    def __init__(self, data: Any, columns: Columns | None = None) -> None:
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        columns = columns or Columns()
        if isinstance(data, Mapping):
            data = columns.narrow(data)
        features = columns.features or [0]
        sliceable = {
            name: _sliceable(column, columns.fitted_names if name in features else [])
            for name, column in columns_of(data).items()
        }
        self._data = in_form(form_of(data), sliceable)
        self.rows = row_count(self._data)
        self.layout = take_rows(self._data, 0, PROBE_ROWS)

    def read(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        return (take_rows(self._data, *rows) for rows in steps(start, stop, step))


class SubsetStore(Store):
    """A `Subset` of a `TensorDataset`, as `random_split` makes."""

    def __init__(self, tensors: tuple[torch.Tensor, ...], indices: np.ndarray) -> None:
        self._tensors, self._indices = tensors, torch.from_numpy(indices)
        self.rows = len(self._indices)
        self.layout = self._take(0, PROBE_ROWS)

    def read(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        return (self._take(*rows) for rows in steps(start, stop, step))

    def _take(self, start: int, stop: int) -> tuple[torch.Tensor, ...]:
        indices = self._indices[start:stop]
        return tuple(tensor.detach()[indices] for tensor in self._tensors)


class ArrowStore(Store):
    """An Arrow table, in chunks of any size."""

    def __init__(self, table: pa.Table) -> None:
        self.rows = table.num_rows
        self.layout = table.slice(0, 0)
        self.chunks = [chunk for chunk in table.to_batches() if len(chunk)]
        self.starts = np.cumsum([0, *map(len, self.chunks)])

    def read(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        for rows in steps(start, stop, step):
            ranges = overlaps(self.starts, *rows)
            yield from _joined([self.chunk(i, names)[first:last] for i, first, last in ranges])

    def chunk(self, index: int, names: list[Hashable]) -> pa.RecordBatch:
        """Return some columns of a chunk."""
        return select(self.chunks[index], names)


def frame_store(frame: Any) -> Store:
    """Return the store of a data frame or an Arrow table."""
    if not is_instance(frame, "pandas.DataFrame"):
        return ArrowStore(pa.table(frame))
    columns = dict(columns_of(frame))
    if all(isinstance(name, str) and hasattr(c, "type") for name, c in columns.items()):
        return ArrowStore(pa.table(columns))
    return ArrayStore(columns)  # Arrow has no place for these names or objects


def overlaps(starts: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield each chunk that holds some of a range of rows, and those rows within it."""
    first = int(np.searchsorted(starts, start, side="right")) - 1
    for index in range(first, int(np.searchsorted(starts, stop))):
        offset, end = starts[index : index + 2].tolist()
        yield index, max(start, offset) - offset, min(stop, end) - offset


def select(batch: pa.RecordBatch, names: list[Hashable]) -> pa.RecordBatch:
    """Return those of the named columns that a batch has."""
    present = set(batch.schema.names)
    return batch.select([name for name in names if name in present])


def _joined(pieces: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Join small pieces, whose copy costs less than converting each."""
    is_small = len(pieces) > 2 and pieces[1].nbytes < 2**19
    return [pa.concat_batches(pieces)] if is_small else pieces


def _sliceable(column: Any, fitted: list[str]) -> Any:
    if is_instance(column, "pandas.Series", "pandas.Index"):
        return from_series(column)
    if is_instance(column, "polars.Series"):
        return pa.chunked_array(column)
    if is_instance(column, *FRAMES):  # the X of (X, y)
        named = columns_of(column if is_instance(column, "pandas.DataFrame") else pa.table(column))
        if not set(fitted) <= named.keys():
            raise other_names_error(fitted, list(named))
        return np.stack([np.asarray(named[name]) for name in fitted or named], axis=1)
    if isinstance(column, list | tuple | range):
        return as_values(column)  # all at once, so that every row has a say in the type
    if hasattr(column, "tocsr"):
        return column.tocsr()
    if isinstance(column, torch.Tensor):
        return column.detach().to_dense()
    return column
