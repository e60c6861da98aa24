"""The step that all sources share: pick the columns of a batch and make a block of them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from qloader.columns.arrays import Numbers, Objects, renumbered, row_shape
from qloader.columns.batches import columns_of, form_of, row_count, take_rows
from qloader.columns.block import Block, Column
from qloader.columns.choice import STATE, Columns
from qloader.columns.images import Pictures, Pixels, declared_mode, holds_bytes
from qloader.columns.transformers import apply_transformer
from qloader.columns.values import (
    Kind,
    Values,
    as_objects,
    as_values,
    check_width,
    describe,
    kind_of,
    leaf_type,
    number_type,
    on_host,
    weigh,
)
from qloader.errors import InputError, RowError, suggest
from qloader.libraries import is_instance

Reader = Numbers | Pixels | Objects | Pictures


class Converter:
    """Makes blocks of batches, and holds all of them to the shapes and types of the first rows.

    A batch is an Arrow table, a DataFrame, a dict or tuple of columns, or a bare array.
    `batches.collate` makes one of a list of samples.

    >>> batch = {"x": [[1.0, 2.0], [3.0, 4.0]], "label": [0, 1]}
    >>> Converter(Columns(), batch).block(batch).features.tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """

    def __init__(
        self,
        columns: Columns,
        batch: Any,
        read: Callable[[list[Hashable]], Iterable[Any]] | None = None,
    ) -> None:
        """Learn from `batch`. If that only shows the types, `read(names)` gives the first rows."""
        self.columns = columns
        self.form = form_of(batch)
        self.features: dict[Hashable, Reader] = {}
        self.kept: dict[Hashable, Reader] = {}
        self.width = 0
        self.object_bytes: dict[Hashable, int] = {}  # a row's, in each kept column of objects
        self._feature_bytes: int | None = None

        available = {name: as_values(column) for name, column in columns_of(batch).items()}
        self._feature_names, kept = (
            columns.choose(available, self.form is dict) if available else ([], [])
        )
        if STATE in kept:
            raise InputError(
                f"The source has a column named {STATE!r}, which is where the states go. "
                "Rename it, or pass keep= without it."
            )
        self.names = list(dict.fromkeys([*self._feature_names, *kept]))
        self._by_name = self._feature_names == columns.fitted_names
        self._learn([batch] if read is None else read(self.names), kept)

    @property
    def row_bytes(self) -> int:
        """The size of a block's row, without the objects that it points to."""
        features = self._feature_bytes or _bytes(self.features.values())
        return features + _bytes(self.kept.values())

    @property
    def working_bytes(self) -> int:
        """The size of a row while it is converted, which a transformer may shrink."""
        return max(self.row_bytes, _bytes(self.features.values()))

    @property
    def decodes_images(self) -> bool:
        """Whether a row takes far longer to convert than to copy."""
        readers = (*self.features.values(), *self.kept.values())
        return any(isinstance(reader, Pixels | Pictures) for reader in readers)

    def sizes(self) -> dict[Hashable, int]:
        """How many values a row has in each column of numbers."""
        readers = (self.features | self.kept).items()
        return {name: _size(reader) for name, reader in readers if isinstance(reader, Numbers)}

    def block(self, batch: Any) -> Block:
        """Convert a batch that has rows. A `RowError` counts within it."""
        columns = self._needed(batch)
        features: Column | None = self._join_scalars(batch)
        if features is None:
            parts = [self._read(self.features, name, columns) for name in self._feature_names]
            features = _join(parts) if self.columns.transformer is None else self._transform(parts)
        return Block(features, {name: self._read(self.kept, name, columns) for name in self.kept})

    def assemble(self, states: Sequence[Tensor], kept: dict[Hashable, list[Any]]) -> list[Any]:
        """Build batches in the form of the source's rows from each column's batches."""
        if self.form is None:
            return list(states)
        rows = zip(states, *map(kept.__getitem__, self.kept), strict=True)
        if self.form is dict:
            names = [STATE, *self.kept]
            return list(map(dict, map(zip, repeat(names), rows)))
        fields = range(1, len(getattr(self.form, "_fields", ())))
        if self.form is not tuple and list(self.kept) == list(fields):
            return [self.form(*row) for row in rows]
        return list(rows)

    def name_column(self, error: RowError) -> None:
        """Name the column of an error that was found in a block's features."""
        if error.column is not None or self.form is None:
            return
        names = self._feature_names
        if len(names) == 1:
            error.column = names[0]
        elif error.feature is not None and self.columns.transform is None:
            error.column = self._column_at(error.feature)

    def admit(self, batch: Any) -> None:
        """Check that another file has the columns, and widen their types to hold its numbers."""
        columns = self._needed(batch)
        for readers in (self.features, self.kept):
            for name, reader in readers.items():
                dtype = number_type(as_values(columns[name]))
                if isinstance(reader, Numbers) and dtype is not None and dtype.kind != "c":
                    wider = np.result_type(reader.dtype, dtype)
                    if {reader.dtype.kind, dtype.kind} == {"i", "u"} and wider.kind == "f":
                        wider = np.dtype(np.int64)  # NumPy would turn ids into floats
                    readers[name] = replace(reader, dtype=wider)

    def _learn(self, batches: Iterable[Any], kept: list[Hashable]) -> None:
        """Find how to read each column, going on to later batches while one holds only nulls."""
        first, row = None, 0
        for batch in filter(row_count, batches):
            columns = self._needed(batch)
            if first is None:
                first = take_rows(batch, 0, 1)
                self.kept = {name: self._kept_reader(name, batch, columns) for name in kept}
            for name in self._feature_names:
                if name not in self.features:
                    with self._blaming(name), renumbered(row.__add__):
                        reader = self._feature_reader(name, batch, columns[name])
                    self.features |= {} if reader is None else {name: reader}
            if self.features.keys() == set(self._feature_names):
                break
            row += row_count(batch)
        if first is None:
            return
        if unknown := [name for name in self._feature_names if name not in self.features]:
            raise InputError(f"Column {unknown[0]!r} holds only nulls, so it has no width.")

        self.features = {name: self.features[name] for name in self._feature_names}
        self.width = sum(_size(self.features[name]) for name in self._feature_names)
        check_width(self.width, "The first row")
        if self.width == 0:
            raise RowError(
                0, "it has no features. Drop the row.", column=self._label(self.names[0])
            )
        if self.columns.transformer is not None:
            features = self.block(first).features
            self.width, self._feature_bytes = features.shape[1], features.nbytes

    def _feature_reader(self, name: Hashable, batch: Any, column: Any) -> Reader | None:
        values = as_values(column)
        fill, dtype = self.columns.fill_null, number_type(values)
        reader: Numbers | Pixels | None
        if kind_of(values) is Kind.IMAGE or holds_bytes(values):
            reader = Pixels.like_first(values, declared_mode(batch, name))
        elif dtype is not None and dtype.kind != "c":
            if self.columns.device_transform is None and _are_python_numbers(column, values):
                dtype = np.dtype(np.float64)  # later rows may have fractions
            shape = row_shape(values)
            reader = None if shape is None else Numbers(shape, dtype, is_feature=True)
        elif describe(values) in ("null", "NoneType"):
            reader = None
        elif self._by_name:
            return Objects()  # categories, for the transformer to turn into numbers
        else:
            raise InputError(
                f"{'The array' if self.form is None else f'Column {name!r}'} holds "
                f"{describe(values)}, but features must be real numbers. "
                "Convert it, or name other columns with features=."
            )
        if reader is None:
            if fill is None:
                raise RowError(0, "a value is null. Clean the row or pass fill_null=0.0.")
            return None
        return replace(reader, fill=fill, dtype=_holding(reader.dtype, fill))

    def _kept_reader(self, name: Hashable, batch: Any, columns: Mapping[Hashable, Any]) -> Reader:
        values = as_values(columns[name])
        reader = _uniform_numbers(values)
        if reader is not None:
            return reader
        is_image = kind_of(values) is Kind.IMAGE
        objects = Pictures(declared_mode(batch, name)) if is_image else Objects()
        with self._blaming(name):
            sample = objects.read(values[:16])
        self.object_bytes[name] = sum(map(weigh, sample)) // len(sample)
        return objects

    def _needed(self, batch: Any) -> Mapping[Hashable, Any]:
        if isinstance(batch, pa.RecordBatch) and set(batch.schema.names) >= set(self.names):
            return batch  # it is indexed by name too, and there may be thousands of columns
        columns = columns_of(batch)
        row_count(batch)
        for name in self.names:
            if name not in columns:
                raise InputError(
                    f"Column {name!r} is missing, though earlier rows have it. The columns here "
                    f"are {list(columns)}.{suggest(name, map(str, columns))}"
                )
        return columns

    def _read(
        self, readers: dict[Hashable, Reader], name: Hashable, columns: Mapping[Hashable, Any]
    ) -> Column:
        reader, column = readers[name], columns[name]
        if isinstance(reader, Objects) and isinstance(column, list):
            return as_objects(column)  # rows that happen to be alike must not be stacked
        with self._blaming(name):
            return reader.read(as_values(column))

    def _join_scalars(self, batch: Any) -> Column | None:
        """Join many plain columns in one call, outside the GIL, or return None if they are not."""
        names = self._feature_names
        is_plain = isinstance(batch, pa.RecordBatch) and self.columns.transformer is None
        if not is_plain or len(names) < 2:
            return None
        try:
            features = batch.select(names).to_tensor().to_numpy()
        except pa.ArrowException:  # nulls, lists, booleans or decimals
            return None
        dtype = np.result_type(*{getattr(r, "dtype", object) for r in self.features.values()})
        if (features.shape[1], features.dtype) != (self.width, dtype):
            return None
        return Numbers((self.width,), dtype, True, self.columns.fill_null).read(features)

    def _transform(self, parts: list[Column]) -> np.ndarray:
        host = list(map(on_host, parts))
        return apply_transformer(self.columns, list(map(self._label, self._feature_names)), host)

    def _column_at(self, feature: int) -> Hashable:
        ends = np.cumsum([_size(self.features[name]) for name in self._feature_names])
        return self._feature_names[np.searchsorted(ends, feature, side="right")]

    def _label(self, name: Hashable) -> Hashable:
        return None if self.form is None else name

    @contextmanager
    def _blaming(self, name: Hashable) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            error.column = self._label(name)
            raise


def _are_python_numbers(column: Any, values: Values) -> bool:
    """Whether a column's type was only inferred from the values that this batch has."""
    return isinstance(values, pa.Array) and isinstance(column, list)


def _uniform_numbers(values: Values) -> Numbers | None:
    """Return how to read a kept column as a tensor, or None if it must be lists."""
    dtype = number_type(values)
    # No tensor holds a decimal exactly.
    if dtype is None or is_instance(values[0], "decimal.Decimal"):
        return None
    if isinstance(values, pa.Array) and pa.types.is_decimal(leaf_type(values.type)):
        return None
    if (shape := row_shape(values)) is None or not all(shape):
        return None
    reader = Numbers(shape, dtype, is_feature=False)
    try:
        # With the nulls filled in, only rows of differing shapes fail.
        replace(reader, is_feature=True, fill=0).read(values)
    except RowError:
        return None
    return reader


def _holding(dtype: np.dtype, fill: float | None) -> np.dtype:
    """Return `dtype`, or float64 if that cannot hold `fill` exactly."""
    with np.errstate(invalid="ignore", over="ignore"):
        fits = fill is None or float(np.float64(fill).astype(dtype)) == fill
    return dtype if fits else np.dtype(np.float64)


def _join(parts: list[Column]) -> Column:
    parts = [part.reshape(len(part), -1) for part in parts]
    if len(parts) == 1:
        return parts[0]
    device = next((part.device for part in parts if isinstance(part, Tensor)), None)
    if device is None:
        return np.concatenate(parts, axis=1)
    tensors = [part if isinstance(part, Tensor) else torch.tensor(part.copy()) for part in parts]
    # torch would join int64 and float32 as float32.
    dtype = torch.float64 if len({tensor.dtype for tensor in tensors}) > 1 else None
    return torch.cat([tensor.to(device, dtype) for tensor in tensors], dim=1)


def _size(reader: Reader) -> int:
    return prod(getattr(reader, "shape", ()))


def _bytes(readers: Iterable[Reader]) -> int:
    return sum(_size(r) * getattr(r, "dtype", np.dtype(object)).itemsize for r in readers)
