"""The errors that qloader raises. Each says what is wrong, where, and what to do."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral


class QloaderError(Exception):
    """Base of qloader's errors. Those about an argument or data are also `ValueError`.

    >>> import qloader
    >>> try:
    ...     qloader.encode([[0.0, 0.0]], "amplitude")
    ... except qloader.QloaderError as error:
    ...     print(error)
    row 0: every feature is zero, so there is no direction to normalise. Drop the row.
    """


class InputError(QloaderError, ValueError):
    """An argument or the data is wrong."""


@dataclass(eq=False)
class RowError(InputError):
    """One row is wrong.

    A stage counts `row` within the rows that it was given. A stage that knows where those came
    from catches the error, updates the fields and raises it again.
    """

    row: int
    problem: str
    feature: int | None = None  # the position among the row's features, when one is to blame
    column: Hashable | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        self.args = (self.row, self.problem)  # what pickle rebuilds an exception from

    def __str__(self) -> str:
        column = None if self.column is None else f"column {self.column!r}"
        place = ", ".join(filter(None, [self.file, f"row {self.row}", column]))
        return f"{place}: {self.problem}"


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the choice nearest to `word`, or "" when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = get_close_matches(str(word).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[near[0]]!r}?" if near else ""


def require_one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        hint = suggest(value, [choice for choice in choices if isinstance(choice, str)])
        raise InputError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.{hint}")


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    """Return an argument that is a whole number from `least` to `most` as a plain `int`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
