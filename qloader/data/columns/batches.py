"""The three forms of a batch: named columns, a tuple of columns, or one bare array."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from qloader.data.columns.values import (
    as_objects,
    as_values,
    describe,
    has_csr_form,
    holds_masked,
    number_type,
)
from qloader.errors import InputError, RowError
from qloader.support.libraries import is_instance

FRAMES = ("pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch")
SERIES = ("pandas.Series", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray")


def as_batch(data: Any) -> Any:
    """Return a table or array of the user's as a batch whose columns can be sliced."""
    if isinstance(data, pa.RecordBatch | pa.Table):
        return data
    if is_instance(data, "datasets.Dataset"):
        return data.with_format("arrow")[:]
    if isinstance(data, list):
        data = collate(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    return in_form(form_of(data), {n: _sliceable(column) for n, column in columns_of(data).items()})


def is_mapping(batch: Any) -> bool:
    """Whether it maps names to columns. SciPy's DOK matrices are dicts too, but of entries."""
    return isinstance(batch, Mapping) and not has_csr_form(batch)


def form_of(batch: Any) -> type | None:
    """Return `dict`, the type of tuple, or None for a bare array."""
    if isinstance(batch, tuple):
        return type(batch) if hasattr(batch, "_fields") else tuple
    is_named = is_mapping(batch) or isinstance(batch, pa.RecordBatch | pa.Table)
    return dict if is_named or is_instance(batch, *FRAMES) else None


def columns_of(batch: Any) -> Mapping[Hashable, Any]:
    """Return a batch's columns by name, or by position where they have no names."""
    if is_instance(batch, "pandas.DataFrame"):
        batch = from_pandas(batch)
    elif is_instance(batch, "polars.DataFrame"):
        batch = pa.table(batch)
    if isinstance(batch, pa.RecordBatch | pa.Table):
        names = column_names(batch.schema)
        return {name: batch.column(name) for name in names}
    if is_mapping(batch):
        return batch
    return dict(enumerate(batch if isinstance(batch, tuple) else [batch]))


def column_names(schema: pa.Schema) -> list[str]:
    """Return a schema's names, without the index that pandas stored."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in schema.names if name not in index]
    names = [name for name in names if not name.startswith("__index_level_")]
    _check_distinct(names)
    return names


def from_pandas(frame: Any) -> dict[Hashable, Any]:
    """Return a DataFrame's columns under their own names, which need not be text."""
    _check_distinct(list(frame.columns))
    return {name: from_series(series) for name, series in frame.items()}


def from_series(series: Any) -> Any:
    """Return a pandas column in Arrow, which knows all of pandas' missing values, if it fits."""
    rows = series.to_numpy() if series.dtype == object else np.empty(0)
    if (len(rows) and isinstance(rows[0], np.ndarray)) or holds_masked(rows):
        return series.to_numpy(na_value=None)  # NumPy stacks these many times faster
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        return series.to_numpy()


def is_foreign(series: Any) -> bool:
    """Whether Polars would give Arrow pointers, or a type that it does not know."""
    return str(series.dtype) in ("Object", "Int128", "UInt128")


def _check_distinct(names: Sequence[Hashable]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Rename all but one.")


def row_count(batch: Any) -> int:
    """Return the number of rows, which all columns must share."""
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return batch.num_rows
    counts = {name: _length(name, column) for name, column in columns_of(batch).items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"The columns differ in their numbers of rows: {counts}.")
    return next(iter(counts.values()), 0)


def _length(name: Hashable, column: Any) -> int:
    if shape := getattr(column, "shape", None):
        return shape[0]
    if isinstance(column, str | bytes | Mapping) or shape == () or not hasattr(column, "__len__"):
        raise InputError(
            f"Column {name!r} is a {type(column).__name__}, not a value for each row. Leave it out."
        )
    return len(column)


def take_rows(batch: Any, start: int, stop: int) -> Any:
    """Return some rows of a batch, in its form."""
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return batch.slice(start, stop - start)
    columns = {name: column[start:stop] for name, column in columns_of(batch).items()}
    return in_form(form_of(batch), columns)


def pick_rows(batch: Any, rows: np.ndarray) -> Any:
    """Return a copy of the listed rows of a batch, in its form."""
    if isinstance(batch, pa.RecordBatch | pa.Table):
        try:
            return batch.take(_as_arrow(rows))
        except pa.ArrowNotImplementedError:
            return batch.from_arrays([_pick(c, rows) for c in batch.columns], schema=batch.schema)
    columns = {name: _pick(column, rows) for name, column in columns_of(batch).items()}
    return in_form(form_of(batch), columns)


def _pick(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, list | tuple):
        return [column[row] for row in rows.tolist()]
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return column[rows]
    try:
        return column.take(_as_arrow(rows))
    except pa.ArrowNotImplementedError:  # such as the string views of Polars
        return pa.array(_pick(column.to_pylist(), rows), column.type)


def _as_arrow(rows: np.ndarray) -> pa.Array:
    """Wrap row numbers for Arrow. `pa.array` would spend a quarter second importing pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer])


def concat_rows(batches: Sequence[Any]) -> Any:
    """Return the rows of some batches as one batch, with the columns that they all have."""
    if len(batches) == 1:
        return batches[0]
    if all(isinstance(batch, pa.RecordBatch | pa.Table) for batch in batches):
        return pa.concat_tables(map(pa.table, batches), promote_options="permissive")
    parts = list(map(columns_of, batches))
    names = [name for name in parts[0] if all(name in part for part in parts)]
    columns = {name: _concat([part[name] for part in parts]) for name in names}
    return in_form(form_of(batches[0]), columns)


def _concat(columns: list[Any]) -> Any:
    are_arrays = all(type(column) is np.ndarray for column in columns)
    if are_arrays and len({column.shape[1:] for column in columns}) == 1:
        return np.concatenate(columns)
    arrow = pa.Array | pa.ChunkedArray
    values = (c if isinstance(c, list) else as_values(c) for c in columns)
    return [row for c in values for row in (c.to_pylist() if isinstance(c, arrow) else c)]


def in_form(form: type | None, columns: Mapping[Hashable, Any]) -> Any:
    """Undo `columns_of`."""
    if form is dict:
        return columns
    if form is None:
        return columns[0]
    return getattr(form, "_make", tuple)(columns.values())


def collate(samples: Sequence[Any]) -> Any:
    """Turn samples (dicts, tuples or arrays) into one batch of that form, with lists as columns."""
    if not any(map(_is_record, samples[:1])):
        return list(samples)
    first = samples[0]
    names = _fields(first).keys()
    if not _are_alike(samples):
        samples = [_fields(sample) for sample in samples]
        for index, row in enumerate(samples):
            if row.keys() != names:
                raise RowError(
                    index, f"its columns are {list(row)} where the first row has {list(names)}."
                )
    columns = {name: [sample[name] for sample in samples] for name in names}
    return in_form(form_of(first) or tuple, columns)


def snapshot(sample: Any) -> Any:
    """Copy a sample's arrays, as the code that made it may fill them again for the next one."""
    if isinstance(sample, np.ndarray):
        has_objects = sample.dtype == object and sample.ndim == 1
        return as_objects([*map(snapshot, sample)]) if has_objects else sample.copy()
    if isinstance(sample, Tensor):
        return sample.detach().clone()
    if isinstance(sample, list):
        return (
            sample.copy() if sample and isinstance(sample[0], Number) else [*map(snapshot, sample)]
        )
    if isinstance(sample, Mapping | tuple):
        return in_form(form_of(sample), {name: snapshot(v) for name, v in _fields(sample).items()})
    return sample


def _sliceable(column: Any) -> Any:
    if is_instance(column, "pandas.Series", "pandas.Index"):
        return from_series(column)
    if is_instance(column, "polars.Series"):
        return as_values(column.to_list()) if is_foreign(column) else pa.chunked_array(column)
    if is_instance(column, *FRAMES):
        return _as_matrix(columns_of(column))
    if isinstance(column, list | tuple | range):
        return as_values(column)  # all at once, so that the type fits every row
    if has_csr_form(column):
        return column.tocsr()
    if isinstance(column, Tensor):
        return column.detach().to_dense()
    return column


def _as_matrix(columns: Mapping[Hashable, Any]) -> np.ndarray:
    """Join the columns of a data frame that is an item of a tuple."""
    for name, column in columns.items():
        if number_type(values := as_values(column[:32])) is None:
            raise InputError(
                f"Column {name!r} of the data frame holds {describe(values)}, not numbers. "
                "Drop it, or pass one data frame as the source and name its features."
            )
    arrays = [np.asarray(column) for column in columns.values()]
    matrix = np.stack(arrays, axis=1)
    for name, array, joined in zip(columns, arrays, matrix.T, strict=True):
        is_widened = array.dtype.kind in "iu" and array.itemsize == 8 and joined.dtype.kind == "f"
        if is_widened and (joined.astype(array.dtype) != array).any():
            raise InputError(
                f"Column {name!r} of the data frame does not fit {matrix.dtype}, the type of the "
                "others. Make it an item of the tuple on its own."
            )
    return matrix


def _is_record(sample: Any) -> bool:
    """Whether a sample has several columns. A list has, unless it holds only numbers or lists."""
    if not isinstance(sample, list):
        return isinstance(sample, Mapping | tuple)
    present = [item for item in sample if item is not None]
    return not (
        all(isinstance(item, Number) or getattr(item, "ndim", None) == 0 for item in present)
        or all(isinstance(item, list) for item in present)
    )


def _are_alike(records: Sequence[Any]) -> bool:
    """Whether all have one type and the same columns, at a fraction of the cost of `_fields`."""
    if len(set(map(type, records))) > 1:
        return False
    if isinstance(records[0], Mapping):
        names = records[0].keys()
        return all(record.keys() == names for record in records)
    return len(set(map(len, records))) == 1


def _fields(sample: Any) -> Mapping[Hashable, Any]:
    if isinstance(sample, Mapping):
        return sample
    return dict(enumerate(sample if isinstance(sample, tuple | list) else [sample]))
