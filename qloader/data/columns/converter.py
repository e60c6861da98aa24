"""The step that all sources share: pick the columns of a batch and make a block of them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from math import nan, prod
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from qloader.data.columns.arrays import Numbers, Objects, null_rows
from qloader.data.columns.batches import (
    columns_of,
    form_of,
    pick_rows,
    row_count,
    snapshot,
    take_rows,
)
from qloader.data.columns.block import Block, Column
from qloader.data.columns.choice import STATE, Columns
from qloader.data.columns.form import Form
from qloader.data.columns.images import ImageFeatures, Images
from qloader.data.columns.readers import Reader, declared, feature_reader, kept_reader
from qloader.data.columns.skipping import failing_rows, usual_rows
from qloader.data.columns.transformers import apply_transformer, fitted_copy
from qloader.data.columns.values import (
    ColumnValues,
    Kind,
    as_objects,
    as_values,
    check_width,
    describe,
    kind_of,
    number_type,
    on_host,
    weigh,
)
from qloader.data.spans import Rows, Spans
from qloader.errors import InputError, RowError, renumbered, suggest

BLOCK_BYTES = 4 * 2**20
# Each column of a block costs some calls, so a block of thousands of columns is made larger.
_COLUMN_BYTES, _LARGEST_BLOCK = 2**11, 32 * 2**20
# Threads that decode images queue for the GIL, and each block makes a thread queue several times.
_IMAGES = 64


class Converter:
    """Makes blocks of batches, and holds all of them to the shapes and types of the first rows.

    A batch is an Arrow table, a DataFrame, a dict or tuple of columns, or a bare array.
    `batches.collate` makes one of a list of samples. A `RowError` counts within the batch.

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
        """Learn the columns from `batch`, and their shapes from it or from `read(names)`."""
        self.columns = columns
        self.container = form_of(batch)
        self.features: dict[Hashable, Reader] = {}
        self.kept: dict[Hashable, Reader] = {}
        self.object_bytes: dict[Hashable, int] = {}  # for one row of each kept column of objects
        self.width = 0  # 0 only where there are no rows
        self._transformer = columns.transformer  # the user's own, which they may fit again
        self._fitted_state: bytes | None = None
        self._transformed_bytes = 0

        self._feature_names, kept = self._choose(batch)
        self.names = list(dict.fromkeys([*self._feature_names, *kept]))
        batches = filter(row_count, [batch] if read is None else read(self.names))
        self._learn(usual_rows(batches, self._shapes_in) if columns.skips else batches, kept)

    @property
    def form(self) -> Form:
        features = tuple(
            (name, _size(self.features[name])) for name in self._feature_names if self.width
        )
        is_transformed = self.columns.transform is not None
        return Form(self.container, features, tuple(self.kept), is_transformed, self.columns.output)

    @property
    def row_bytes(self) -> int:
        """The size of a block's row, with an estimate for the objects that it points to."""
        features = self._transformed_bytes or _bytes(self.features.values())
        return max(features + _bytes(self.kept.values()) + sum(self.object_bytes.values()), 1)

    @property
    def working_bytes(self) -> int:
        """The size of a row while it is converted."""
        return self.row_bytes + self.shrinkage

    @property
    def shrinkage(self) -> int:
        """How many bytes of a row a transformer takes away."""
        before, after = _bytes(self.features.values()), self._transformed_bytes
        return max(before - after - _bytes(self.kept.values()), 0) if after else 0

    @property
    def block_bytes(self) -> int:
        images = min(_IMAGES * self.working_bytes, 2 * BLOCK_BYTES) if self.decodes_images else 0
        return min(max(len(self.names) * _COLUMN_BYTES, images, BLOCK_BYTES), _LARGEST_BLOCK)

    @property
    def block_rows(self) -> int:
        """How many rows are best converted at a time."""
        return max(self.block_bytes // self.working_bytes, 1)

    @property
    def decodes_images(self) -> bool:
        """Whether a row takes far longer to convert than to copy."""
        readers = (*self.features.values(), *self.kept.values())
        return any(isinstance(reader, ImageFeatures | Images) for reader in readers)

    @property
    def holds_gil(self) -> bool:
        """Whether threads that convert side by side would only slow each other."""
        return any(isinstance(r, ImageFeatures) and r.holds_gil for r in self.features.values())

    def sizes(self) -> dict[Hashable, int]:
        """How many values a row has in each column of numbers."""
        readers = (self.features | self.kept).items()
        return {name: _size(reader) for name, reader in readers if isinstance(reader, Numbers)}

    def block(self, batch: Any, numbers: Rows | None = None) -> Block:
        """Convert a batch that has rows. A row that is to be skipped gets a stand-in."""
        numbers = Spans.between(0, row_count(batch)) if numbers is None else numbers
        try:
            return self._convert(batch, numbers)
        except RowError:
            if not self.columns.skips:
                raise
        failing = self._refused_nulls(batch)  # faster than to search for each of them
        if len(rest := np.flatnonzero(~failing)):
            with renumbered(rest.item):
                convert = partial(self._convert, numbers=numbers)
                failing[rest] = failing_rows(convert, pick_rows(batch, rest))
        good = np.flatnonzero(~failing)
        rows = pick_rows(batch, good) if len(good) else self._first
        block = self._convert(rows, numbers).map(on_host)
        places = np.maximum(np.cumsum(~failing) - 1, 0)
        return replace(block.map(lambda column: column[places]), unreadable=failing)

    def first_features(self) -> Column:
        """The features of one good row."""
        return snapshot(self._features(self._first))

    def admit(self, batch: Any) -> None:
        """Check that another file has the columns, and widen their types to hold its numbers."""
        columns, first = self._needed(batch), self._needed(self._first)
        for readers in (self.features, self.kept):
            for name, reader in readers.items():
                dtype = number_type(values := as_values(columns[name]))
                if isinstance(reader, Objects):
                    _require_one_kind(name, as_values(first[name]), values)
                if not isinstance(reader, Numbers) or dtype is None:
                    continue
                if dtype.kind != "c" or self.columns.takes_complex:
                    wider = np.result_type(reader.dtype, dtype)
                    if {reader.dtype.kind, dtype.kind} == {"i", "u"} and wider.kind == "f":
                        wider = np.dtype(np.int64)  # NumPy would turn ids into floats
                    readers[name] = replace(reader, dtype=wider)

    def refitted(self) -> "Converter":
        """A converter with the transformer as it is fitted now, or this one if it is the same."""
        if self._transformer is None or not self.width:
            return self
        transformer, state = fitted_copy(self._transformer)
        if state is not None and state == self._fitted_state:
            return self
        other = copy(self)
        other.columns, other._fitted_state = replace(self.columns, transform=transformer), state
        other._measure()
        return other

    def _choose(self, batch: Any) -> tuple[list[Hashable], list[Hashable]]:
        available = {name: as_values(column) for name, column in columns_of(batch).items()}
        for name, values in available.items():
            is_media = kind_of(values) is Kind.IMAGE
            if is_media and declared(batch, name).get("_type", "Image") != "Image":
                available[name] = pa.array([], pa.large_binary())  # audio or video is no feature
        if not available:
            return [], []
        features, kept = self.columns.choose(available, self.container is dict)
        if (output := self.columns.output) in kept:
            raise InputError(
                f"The source has a column named {output!r}, which a batch needs for its own. "
                "Rename it, or pass keep= without it."
            )
        return features, kept

    def _learn(self, batches: Iterable[Any], kept: list[Hashable]) -> None:
        """Find how to read each column, going on to later batches while one holds only nulls."""
        row = 0
        for batch in batches:
            columns = self._needed(batch)
            if not row:
                self._first = snapshot(take_rows(batch, 0, 1))
                self._learn_kept(batch, {name: as_values(columns[name]) for name in kept})
            for name in self._feature_names:
                if name not in self.features:
                    with self._blaming(name), renumbered(row.__add__):
                        reader = feature_reader(self.columns, batch, name, columns[name])
                    self.features |= {} if reader is None else {name: reader}
            row += row_count(batch)
            if self.features.keys() == set(self._feature_names):
                break
        if not row:
            return
        if unknown := [name for name in self._feature_names if name not in self.features]:
            raise InputError(f"Column {unknown[0]!r} holds only nulls, so it has no width.")

        self.features = {name: self.features[name] for name in self._feature_names}
        self.width = sum(_size(self.features[name]) for name in self._feature_names)
        check_width(self.width, "The first row")
        if self.width == 0:
            problem = "it has no features. Drop the row."
            raise RowError(0, problem, column=self._label(self.names[0]))
        if self._transformer is not None or self.columns.takes_states:
            self._measure()

    def _learn_kept(self, batch: Any, columns: Mapping[Hashable, Any]) -> None:
        for name, values in columns.items():
            with self._blaming(name):
                self.kept[name] = reader = kept_reader(batch, name, values)
                if not isinstance(reader, Numbers):
                    sample = reader.read(values[:16])
                    self.object_bytes[name] = sum(map(weigh, sample)) // len(sample)

    def _measure(self) -> None:
        features = self._features(self._first)
        self.width, self._transformed_bytes = features.shape[1], features.nbytes

    def _shapes_in(self, batch: Any) -> Hashable:
        """The shapes of a batch's features. Raises if any of its rows is bad."""
        columns = replace(self.columns, on_bad_row="raise", features=self._feature_names, keep=())
        trial = Converter(columns, batch)
        trial.block(batch)
        return tuple(getattr(reader, "shape", None) for reader in trial.features.values())

    def _refused_nulls(self, batch: Any) -> np.ndarray:
        """Mark the rows that a null in an Arrow column spoils. A transformer may impute its own."""
        columns, marks = self._needed(batch), np.zeros(row_count(batch), bool)
        features = self.features if self.columns.transformer is None else {}
        for name, reader in (*features.items(), *self.kept.items()):
            values = as_values(columns[name])
            is_arrow = isinstance(values, pa.Array)
            if is_arrow and isinstance(reader, Numbers) and reader.refuses_nulls:
                marks |= null_rows(values)
        return marks

    def _convert(self, batch: Any, numbers: Rows) -> Block:
        columns = self._needed(batch)
        features = self._features(batch)
        kept = {name: self._read(reader, name, columns) for name, reader in self.kept.items()}
        return Block(features, kept, numbers)

    def _features(self, batch: Any) -> Column:
        if (scalars := self._join_scalars(batch)) is not None:
            return scalars
        columns, names = self._needed(batch), self._feature_names
        if self.columns.transformer is not None:
            parts = [self._read(_with_nan(self.features[name]), name, columns) for name in names]
            labels = list(map(self._label, names))
            return apply_transformer(self.columns, labels, list(map(on_host, parts)))
        features = _join([self._read(self.features[name], name, columns) for name in names])
        return _as_states(features, names) if self.columns.takes_states else features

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

    def _read(self, reader: Reader, name: Hashable, columns: Mapping[Hashable, Any]) -> Column:
        column = columns[name]
        if isinstance(reader, Objects) and isinstance(column, list):
            return as_objects(column)  # rows that happen to be alike must not be stacked
        with self._blaming(name):
            return reader.read(as_values(column))

    def _join_scalars(self, batch: Any) -> Column | None:
        """Join many plain columns in one call, outside the GIL, or return None if they are not."""
        names = self._feature_names
        is_plain = self.columns.transformer is None and not self.columns.takes_states
        if not is_plain or len(names) < 2:
            return None
        try:
            if isinstance(batch, pa.RecordBatch):
                scalars = batch.select(names)
            else:  # a CSV file without a header, whose columns' names are numbers
                arrays = [batch[name] for name in names] if type(batch) is dict else [None]
                if not all(isinstance(array, pa.Array) for array in arrays):
                    return None
                scalars = pa.record_batch(arrays, list(map(str, names)))
            features = scalars.to_tensor().to_numpy()
        except (pa.ArrowException, KeyError):  # nulls, lists, booleans, decimals or other names
            return None
        dtype = np.result_type(*{getattr(r, "dtype", object) for r in self.features.values()})
        if (features.shape[1], features.dtype) != (self.width, dtype):
            return None
        return Numbers((self.width,), dtype, True, self.columns.fill_null).read(features)

    def _label(self, name: Hashable) -> Hashable:
        return None if self.container is None else name

    @contextmanager
    def _blaming(self, name: Hashable) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            error.column = self._label(name)
            raise


def _require_one_kind(name: Hashable, first: ColumnValues, later: ColumnValues) -> None:
    """Text in one part and numbers in another would make two classes of "7" and 7."""
    is_text = isinstance(Objects().read(first)[0], str)
    if is_text and number_type(later) is not None:
        raise InputError(
            f"Column {name!r} holds {describe(later)}, where earlier rows hold text. Store it with "
            "one type, or open CSV files together, as in Data([first, second])."
        )


def _with_nan(reader: Reader) -> Reader:
    """A transformer sees a null as NaN, which it may impute, unless `fill_null` is given."""
    if isinstance(reader, Numbers) and reader.fill is None:
        return replace(reader, fill=nan, dtype=np.result_type(reader.dtype, np.float64))
    return reader


def _as_states(features: Column, names: list[Hashable]) -> Column:
    """Complex rows as they are, or the mapper's interleaved real and imaginary parts."""
    dtype = number_type(features)
    assert dtype is not None
    if dtype.kind == "c":
        return features
    if names != [STATE] or features.shape[1] % 2:
        raise InputError(
            f'method="state" takes complex rows, or the column {STATE!r} as QuantumMapper stores '
            'it. For rows of real amplitudes, pass method="amplitude".'
        )
    real = np.result_type(dtype, np.float32)
    return np.ascontiguousarray(on_host(features), real).view(np.result_type(real, np.complex64))


def _join(parts: list[Column]) -> Column:
    parts = [part.reshape(len(part), -1) for part in parts]
    if len(parts) == 1:
        return parts[0]
    device = next((part.device for part in parts if isinstance(part, Tensor)), None)
    if device is None:
        return np.concatenate(parts, axis=1)
    tensors = [part if isinstance(part, Tensor) else torch.tensor(part.copy()) for part in parts]
    dtype = None
    if len({tensor.dtype for tensor in tensors}) > 1:  # torch joins int64 and float32 as float32
        dtype = torch.complex128 if any(map(Tensor.is_complex, tensors)) else torch.float64
    return torch.cat([tensor.to(device, dtype) for tensor in tensors], dim=1)


def _size(reader: Reader) -> int:
    return prod(getattr(reader, "shape", ()))


def _bytes(readers: Iterable[Reader]) -> int:
    return sum(_size(r) * getattr(r, "dtype", np.dtype(object)).itemsize for r in readers)
