"""A column of classes: find its values, and give each row its class's number."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from qloader.data.columns.arrays import plain
from qloader.data.columns.batches import columns_of, form_of, in_form
from qloader.data.columns.choice import Columns
from qloader.data.columns.values import as_arrow
from qloader.data.permutations import index_type
from qloader.data.sources.base import BuiltinSource
from qloader.data.sources.chain import Chain
from qloader.data.sources.selection import Selection
from qloader.data.spans import Rows
from qloader.data.views.scans import PLACES_AT_ONCE, row_values
from qloader.errors import InputError, RowError, suggest
from qloader.support.ranges import steps


def by_first_appearance(chain: Chain, selection: Selection, name: Hashable) -> np.ndarray:
    """Number each row's class by when it first appears, which no file layout changes."""
    found, known = _scan(chain, selection, name, repr)
    first = np.full(len(known), len(found))
    for start, stop in steps(0, len(found), PLACES_AT_ONCE):
        if (first == len(found)).any():
            np.minimum.at(first, found[start:stop], np.arange(start, stop))
    ranks = first.argsort().argsort().astype(np.min_scalar_type(len(known)))
    return ranks[found]


def sorted_classes(chain: Chain, selection: Selection, name: Hashable) -> list[Any]:
    """The distinct values of the selected rows."""
    known = _scan(chain, selection, name, _as_class)[1]
    try:
        return sorted(known)
    except TypeError as error:
        problem = f"The classes of column {name!r} cannot be sorted ({error})."
        raise InputError(f"{problem} Store them with one type.") from None


class Numbering:
    """The number of each class of a column."""

    def __init__(self, name: Hashable, classes: Sequence[Any], is_given: bool) -> None:
        is_list = isinstance(classes, Iterable) and not isinstance(classes, str | set | dict)
        self.name, self.is_given = name, is_given
        self.classes = list(map(_as_class, classes)) if is_list else []
        self._numbers = {label: number for number, label in enumerate(self.classes)}
        if not is_list or len(self._numbers) < len(self.classes):
            raise InputError(f"classes takes a list of distinct values, not {classes!r:.200}.")

    def check(self, chain: Chain, selection: Selection) -> None:
        """Refuse a row of another class now, and not in the middle of an epoch."""
        _require_column(chain, self.name)
        row_values(chain, selection, [self.name], self.numbers, bool)

    def numbers(self, batch: Any) -> np.ndarray:
        labels, places = _distinct(columns_of(batch)[self.name], self.name, _as_class)
        numbers = np.array([self._numbers.get(label, -1) for label in labels], np.int64)[places]
        for row in np.flatnonzero(numbers < 0)[:1].tolist():
            problem = f"{labels[places[row]]!r} is not among the classes {self.classes!r:.200}."
            raise RowError(row, f"{problem} Add it, or filter such rows out.", column=self.name)
        return numbers


class Numbered(BuiltinSource):
    """A source in which a column's classes are replaced by their numbers."""

    def __init__(self, source: BuiltinSource, numbering: Numbering) -> None:
        self._source, self._numbering, self.rows = source, numbering, len(source)
        # It is read in the same way as its source, except that no row can be used in place.
        for name in _SHARED:
            setattr(self, name, getattr(source, name))
        self.numberings = (*source.numberings, numbering)
        self.example_batch = self._numbered(source.example_batch, is_example=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbered, (self._source, self._numbering), {"file_name": self.file_name}

    def for_columns(self, columns: Columns) -> BuiltinSource:
        columns = replace(columns, numbered=(*columns.numbered, self._numbering.name))
        chosen = Numbered(self._source.for_columns(columns), self._numbering)
        chosen.file_name = self.file_name
        return chosen

    def scan_rows(self, rows: Rows, names: list[Hashable], step: int) -> Iterator[Any]:
        return self._each(self._source.scan_rows(rows, names, step), names)

    def first_rows(self, names: list[Hashable]) -> Iterator[Any]:
        return self._each(self._source.first_rows(names), names)

    def digest(self, names: list[Hashable], row_bytes: int) -> bytes:
        classes = self._numbering.classes if self._numbering.name in names else ""
        return self._source.digest(names, row_bytes) + str(classes).encode()

    def _each(self, batches: Iterator[Any], names: list[Hashable]) -> Iterator[Any]:
        return map(self._numbered, batches) if self._numbering.name in names else batches

    def _numbered(self, batch: Any, is_example: bool = False) -> Any:
        """An example only shows the types, and its rows may lie outside the view."""
        name, columns = self._numbering.name, columns_of(batch)
        if name not in columns:
            return batch
        rows = len(columns[name])
        numbers = np.zeros(rows, np.int64) if is_example else self._numbering.numbers(batch)
        if isinstance(batch, pa.RecordBatch | pa.Table):
            return batch.set_column(batch.schema.get_field_index(name), name, pa.array(numbers))
        return in_form(form_of(batch), {**columns, name: numbers})


_SHARED = (
    *("given", "file_name", "row_groups", "view_rows", "batch_container", "frame_columns"),
    *("has_random_access", "is_stable", "is_editable", "is_thread_safe", "is_remote", "skips_gaps"),
    *("origins", "version", "samples", "is_read_on_demand", "check_unchanged"),
    *("check_mapping", "check_sizes", "stored_bytes", "held_bytes", "blank_rows"),
    "check_originals",
)


def _scan(
    chain: Chain, selection: Selection, name: Hashable, as_key: Callable[[Any], Hashable]
) -> tuple[np.ndarray, list[Any]]:
    """Each row's place among the classes, and those in the order in which threads met them."""
    _require_column(chain, name)
    known: dict[Hashable, int] = {}
    lock = Lock()

    def number(batch: Any) -> np.ndarray:
        labels, places = _distinct(columns_of(batch)[name], name, as_key)
        with lock:
            return np.array([known.setdefault(label, len(known)) for label in labels])[places]

    return row_values(chain, selection, [name], number, index_type(len(selection))), list(known)


def _require_column(chain: Chain, name: Hashable) -> None:
    columns = columns_of(chain.sources[0].example_batch)
    if not isinstance(name, Hashable):
        raise InputError(
            f"Classes are given by a column's name, and not by a {type(name).__name__}."
        )
    if name not in columns:
        hint = suggest(name, map(str, columns))
        raise InputError(f"There is no column {name!r} among {list(columns)}.{hint}")


def _distinct(
    column: Any, name: Hashable, as_key: Callable[[Any], Hashable]
) -> tuple[list[Hashable], np.ndarray]:
    """Some rows' classes, and each row's place among them. `as_key` makes a class of a list."""
    try:
        values = as_arrow(column)
    except pa.ArrowException as error:
        raise InputError(f"Column {name!r} must hold classes of one type ({error}).") from None
    if isinstance(values, pa.DictionaryArray):
        values = plain(values)
    if len(missing := np.flatnonzero(values.is_null(nan_is_null=True))):
        problem = (
            "the class is null or NaN. Leave such rows out with "
            f"filter(~pc.field({name!r}).is_null(nan_is_null=True))."
        )
        raise RowError(int(missing[0]), problem, column=name)
    if pa.types.is_nested(values.type):
        return list(map(as_key, values.to_pylist())), np.arange(len(values))
    encoded = values.dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


def _as_class(value: Any) -> Hashable:
    """A plain Python value, with tuples in place of lists."""
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    value = list(value.items()) if isinstance(value, dict) else value
    return tuple(map(_as_class, value)) if isinstance(value, list | tuple) else value
