"""Notice changes to the user's data frame, dict or tuple that do not reach the loader's columns.

An edit to an array reaches them, as they are views of it. A column that is replaced does not, nor
does an edit to a column that had to be copied, such as a list.
"""

from collections import UserDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from qloader.data.columns.batches import as_batch, from_series, is_foreign
from qloader.data.columns.values import (
    as_objects,
    as_row,
    as_values,
    fixed_width_values,
    has_csr_form,
    holds_objects,
    number_type,
)
from qloader.data.sources.fingerprint import checksum, digest_rows
from qloader.errors import InputError
from qloader.support.libraries import is_instance

_FEW_ROWS = 4096  # up to so many, a copy of a frame's column costs less than a look at it in pandas


class Originals:
    """The user's own columns, beside those that the loader made of them and holds."""

    def __init__(self, owner: Any, held: Mapping[Hashable, Any]) -> None:
        self._kind, self._columns, self._held = type(owner).__name__, _columns_in(owner), held
        names: Iterable[Hashable] = held
        if is_instance(owner, "pandas.DataFrame"):
            # Most of its columns may never be used, and only objects are slow to compare later.
            names = owner.columns[owner.dtypes == np.dtype(object)]
        columns = self._current()
        self._stamps = {name: _stamp(columns[name]) for name in names if name in columns}

    def __getstate__(self) -> dict[str, Any]:
        """A dict may also hold other things, which may be large or have no pickle."""
        if isinstance(columns := self._columns, Mapping):
            columns = self._current()
            columns = {name: columns[name] for name in self._held if name in columns}
        return vars(self) | {"_columns": columns}

    def check(self, names: Iterable[Hashable]) -> None:
        """Raise if one of these columns differs. One that was removed has no new rows to give."""
        columns = self._current()
        for name in names:
            is_watched = name in self._held and name in columns
            if is_watched and not self._is_followed(name, columns[name]):
                raise changed_error(f"Column {name!r} of the {self._kind}")

    def _current(self) -> Any:
        """What is stored, since a subclass's own `[]` may make a new column each time."""
        if isinstance(self._columns, dict):
            return dict(dict.items(self._columns))
        if isinstance(self._columns, UserDict):
            return _columns_in(vars(self._columns).get("data"))
        # Polars would go through all of its columns to look for each name.
        is_polars = is_instance(self._columns, "polars.DataFrame")
        return self._columns.to_dict() if is_polars else self._columns

    def _is_followed(self, name: Hashable, column: Any) -> bool:
        held = self._held[name]
        if _is_viewed_by(column, held):
            return True
        stamp, objects = _stamp(column)
        before, objects_before = self._stamps.get(name, (None, None))
        if stamp is None:
            return column is objects_before
        # Comparing the values is slow, so it waits for a sign of change.
        if stamp != before and not _are_equal(as_batch((column,))[0], held):
            return False
        self._stamps[name] = stamp, objects
        return True


def changed_error(what: str) -> InputError:
    return InputError(
        f"{what} has changed since the source was opened. For the new rows, make a new loader, and "
        "any Data view too. To keep the old ones, give the loader a copy."
    )


def _columns_in(owner: Any) -> Any:
    """What gives the user's columns by name or position, as they are at the time of asking."""
    if isinstance(owner, tuple):
        return dict(enumerate(owner))
    if is_instance(owner, "pandas.Series", "polars.Series") or has_csr_form(owner):
        return {0: owner}
    is_frame = is_instance(owner, "pandas.DataFrame", "polars.DataFrame")
    return owner if is_frame or isinstance(owner, dict | UserDict) else {}


def _is_viewed_by(column: Any, held: Any) -> bool:
    """Whether Arrow's numbers are those of a pandas column, in the same memory."""
    if not (isinstance(held, pa.Array) and is_instance(column, "pandas.Series")):
        return False
    if not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf") or held.null_count:
        return False
    values, memory = column.values, fixed_width_values(held)
    place = None if memory is None else (memory.address, memory.size)
    is_alike = values.flags.c_contiguous and held.type == pa.from_numpy_dtype(values.dtype)
    return is_alike and place == (values.ctypes.data, values.nbytes)


def _stamp(column: Any) -> tuple[object, object]:
    """A value that changes with a column, and the objects whose addresses it relies on.

    A column that is used as it is needs no such value.
    """
    if is_instance(column, "pandas.DataFrame"):
        kinds = set(column.dtypes) if len(column) <= _FEW_ROWS else {None}
        if all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in kinds):
            return checksum(column.to_numpy()), None
        return _joint_stamp(series for _, series in column.items())
    if is_instance(column, "polars.DataFrame"):
        return _joint_stamp(column)
    if is_instance(column, "polars.Series"):
        return _stamp(column.to_list()) if is_foreign(column) else _places(pa.chunked_array(column))
    if has_csr_form(column) and column.format != "csr":
        return checksum(column.tocsr()), None
    if isinstance(column, list):
        return checksum(objects := as_objects(column)), objects
    if not is_instance(column, "pandas.Series"):
        return None, column
    if is_instance(column.array, "pandas.arrays.ArrowExtensionArray"):
        # An edit replaces Arrow's array, and a list compares its items by identity first.
        return [column.array.__arrow_array__()], None
    values = column.to_numpy() if isinstance(column.dtype, np.dtype) else from_series(column)
    if not isinstance(values, np.ndarray):
        # Arrow's arrays compare by value, but may be views that an edit changes too.
        return [values, checksum(values)], None
    return [values.dtype, checksum(values)], values.copy() if values.dtype == object else None


def _joint_stamp(columns: Iterable[Any]) -> tuple[object, object]:
    stamps = list(map(_stamp, columns))
    return [stamp for stamp, _ in stamps], stamps


def _places(column: pa.ChunkedArray) -> tuple[object, object]:
    """Where the values lie. Polars copies memory that is shared before it makes an edit."""
    chunks = column.chunks
    return [(c.offset, len(c), [b and b.address for b in c.buffers()]) for c in chunks], chunks


def _are_equal(one: Any, other: Any) -> bool:
    """Arrow compares far faster than a digest is made, but its NaN is unequal to itself."""
    if has_csr_form(one):
        return one.shape == other.shape and checksum(one) == checksum(other)
    is_arrow = type(one) is type(other) and isinstance(one, pa.Array | pa.ChunkedArray)
    return (is_arrow and one.equals(other)) or _content(one) == _content(other)


def _content(column: Any) -> object:
    """A digest leaves out the type, and objects that are neither text nor numbers."""
    values = as_values(column)
    objects = (row for row in values if not isinstance(row, str)) if holds_objects(values) else ()
    others = [repr(row) for row in objects if as_row(row) is None]
    return len(values), str(number_type(values)), digest_rows(values), others
