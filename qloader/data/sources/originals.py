"""Notice changes to the user's data frame, dict or tuple that do not reach the loader's columns.

An edit to an array reaches them, as they are views of it. A column that is replaced does not, nor
does an edit to a column that had to be copied, such as a list.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from qloader.data.columns.batches import as_batch, from_series
from qloader.data.columns.values import as_objects
from qloader.data.sources.fingerprint import checksum, digest_rows
from qloader.errors import InputError
from qloader.support.libraries import is_instance


class Original:
    """One of the user's columns, beside the one that the loader made of it."""

    def __init__(self, owner: Any, name: Hashable, held: Any) -> None:
        self._owner, self._name, self._held = owner, name, held
        self._stamp, self._objects = _stamp(owner[name])

    def check(self) -> None:
        """Raise if the two differ. A column that was removed has no new rows to give."""
        if self._name not in _names(self._owner):
            return
        stamp, objects = _stamp(column := self._owner[self._name])
        if stamp is None:
            is_same = column is self._objects
        else:  # comparing the values is slow, so it waits for a sign of change
            is_same = stamp == self._stamp or _digest(column) == digest_rows(self._held)
        if not is_same:
            raise InputError(
                f"Column {self._name!r} of the {type(self._owner).__name__} has changed since the "
                "source was opened. For the new rows, make a new loader, and any Data view too. "
                "To keep the old ones, give the loader a copy."
            )
        self._stamp, self._objects = stamp, objects


def originals_of(owner: Any, held: Mapping[Hashable, Any]) -> dict[Hashable, Original]:
    """The originals of those `held` columns that come from the owner."""
    return {name: Original(owner, name, held[name]) for name in _names(owner) if name in held}


def _names(owner: Any) -> Collection[Hashable]:
    if isinstance(owner, tuple):
        return range(len(owner))
    return owner if isinstance(owner, dict) or is_instance(owner, "pandas.DataFrame") else ()


def _stamp(column: Any) -> tuple[object, object]:
    """A value that changes with a column, and the objects whose addresses it relies on.

    A column that is used as it is needs no such value.
    """
    if is_instance(column, "pandas.DataFrame"):
        stamps = [_stamp(series) for _, series in column.items()]
        return [stamp for stamp, _ in stamps], stamps
    if isinstance(column, list):
        return checksum(objects := as_objects(column)), objects
    if not is_instance(column, "pandas.Series"):
        return None, column
    is_numpy = isinstance(column.dtype, np.dtype)
    values = column.to_numpy() if is_numpy else from_series(column)
    if not isinstance(values, np.ndarray):
        # Arrow's arrays compare by value, but may be views that an edit changes too.
        return [values, checksum(values)], None
    return checksum(values), values.copy() if values.dtype == object else None


def _digest(column: Any) -> bytes:
    return digest_rows(*as_batch((column,)))
