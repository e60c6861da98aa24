"""`Source`: rows that can be counted, and read by range."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np

from qloader.data.columns.batches import (
    as_batch,
    columns_of,
    concat_rows,
    pick_rows,
    row_count,
    snapshot,
    take_rows,
)
from qloader.data.columns.choice import Columns
from qloader.data.sources.fingerprint import checksum, digest_rows
from qloader.data.sources.originals import Originals
from qloader.data.sources.origins import Origin
from qloader.data.sources.wrappers import Wrappers
from qloader.data.spans import Rows, Spans, count_below, is_one_run, shifted
from qloader.errors import InputError
from qloader.support.ranges import steps

PROBE_ROWS = 32  # enough to see whether a kept column of lists is ragged
REQUESTS_AT_ONCE = 16  # to a server, where each request mostly waits
_DIGEST_SAMPLES = 16
_BRIDGED_ROWS = 64  # so many unwanted rows cost less than another read


class Source(ABC):
    """The base of a source of your own. It gets columns, shuffling, ranks and resuming.

    Write `__len__` and `read`, which must give the same rows whenever it is asked. It is called
    from the loader's threads, one call at a time.

    >>> import numpy as np
    >>> from qloader import QuantumDataLoader
    >>> class Squares(Source):
    ...     def __len__(self):
    ...         return 5
    ...     def read(self, start, stop):
    ...         return {"x": np.arange(start, stop) ** 2, "id": range(start, stop)}
    >>> loader = QuantumDataLoader(Squares(), "angle", features="x", batch_size=3)
    >>> [batch["id"].tolist() for batch in loader]
    [[0, 1, 2], [3, 4]]
    """

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """Return these rows as a table, a data frame, an array, or a tuple or dict of arrays."""


class BuiltinSource(Source):
    """A source that can tell more than `read` does. A user's own is wrapped in `OwnSource`."""

    rows: int
    example_batch: Any  # shows every column's type, which an Arrow table does without rows
    given: Any = None  # the user's object that holds the rows, or whose code makes them
    file_name: str | None = None  # for errors, without credentials; in a mix, the part's name
    row_groups: Sequence[int] | None = None  # the rows in each unit that is decoded from its start
    view_rows: np.ndarray | None = None  # the rows of the user's own view, such as a `Subset`
    batch_container: type | None = None  # the type of the user's rows, if `scan` gives another
    frame_columns: Mapping[Hashable, list[Hashable]] = {}  # of each column that is a data frame
    originals: Sequence[Originals | Wrappers] = ()  # of all that the user could change unseen
    blank_rows: Sequence[int] = ()  # a text file's last lines that are no rows; see `text.pieces`
    numberings: tuple[Any, ...] = ()  # those that `class_encode` has applied
    has_random_access = False  # whether `take_rows` works
    skips_gaps = False  # whether `scan_rows` passes over the row groups that it does not need
    is_editable = False  # whether the user can change rows in place
    is_stable = True  # False where the user's code makes rows anew, so that none may be reused
    is_thread_safe = True
    is_remote = False  # whether each read waits for a server
    digest_bytes = 2**25  # how much `digest` may read, which takes some tens of milliseconds

    def __len__(self) -> int:
        return self.rows

    def read(self, start: int, stop: int) -> Any:
        names = list(columns_of(self.example_batch))
        return concat_rows(list(self.scan(start, stop, names, stop - start)))

    def origins(self, rows: Rows) -> Iterator[Origin]:
        """What some ascending rows are taken from. A row may be known in several ways."""
        yield Origin(id(self.given), rows)

    def version(self, rows: Rows, names: list[Hashable]) -> object:
        """A value that stays equal only while these rows of an editable source do."""
        batches = map(columns_of, self.scan_rows(rows, names, len(rows)))
        return [checksum(columns[name]) for columns in batches for name in names]

    def samples(self, names: list[Hashable]) -> tuple[Any, Any]:
        """The first rows as they were made when the source was opened, and made once more."""
        return self.example_batch, self.take_rows(np.arange(row_count(self.example_batch)), names)

    def check_unchanged(self) -> None:
        """Raise if the rows come from a file that has changed. This may ask a server."""

    def check_originals(self, names: list[Hashable]) -> None:
        """Raise if the user has changed one of these columns in a way that no read would show."""
        for originals in self.originals:
            originals.check(names)

    def check_mapping(self) -> None:
        """Raise if batches are views of a file that has changed."""

    def for_columns(self, columns: Columns) -> "BuiltinSource":
        """The source as it is seen with the user's choice of columns."""
        return self

    def scan(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        """Yield batches of at most `step` rows, with at least the columns in `names`.

        A source overrides this, or `scan_rows` if it has its own way to read scattered rows.
        """
        return self.scan_rows(Spans.between(start, stop), names, step) if start < stop else iter(())

    def take_rows(self, rows: np.ndarray, names: list[Hashable]) -> Any:
        """Return one batch of these rows, in their order."""
        raise NotImplementedError

    def scan_rows(self, rows: Rows, names: list[Hashable], step: int) -> Iterator[Any]:
        """Yield batches of the listed rows, which must ascend unless there is random access."""
        if self.has_random_access and not is_one_run(rows):
            for start, stop in steps(0, len(rows), step):
                yield self.take_rows(np.asarray(rows[start:stop]), names)
            return
        whole = [(int(rows[0]), int(rows[-1]) + 1)]
        for start, stop in _stretches(rows) if self.row_groups is None else whole:
            for batch in self.scan(start, stop, names, step):
                yield from _pick(batch, start, rows, step)
                start += row_count(batch)

    def first_rows(self, names: list[Hashable]) -> Iterator[Any]:
        """Yield rows from the start, a few at a time, before their size is known."""
        return self.scan(0, len(self), names, PROBE_ROWS)

    def in_place(self, names: list[Hashable]) -> Any:
        """A batch that is a view of all the rows, if they can be gathered without a buffer."""
        return None

    def is_read_on_demand(self, names: list[Hashable]) -> bool:
        """Whether rows are best fetched in the order of the batches, with no buffer."""
        return False

    def check_sizes(self, sizes: Mapping[Hashable, int]) -> None:
        """Refuse rows far larger than these columns' sizes, if that shows without decoding."""

    def stored_bytes(self, name: Hashable) -> int:
        """A column's size before compression, or 0 if that is not known without reading it."""
        return 0

    def held_bytes(self, names: list[Hashable], row_bytes: int) -> int:
        """What a `scan` may hold besides its batches."""
        return 0

    def digest(self, names: list[Hashable], row_bytes: int) -> bytes:
        """Hash the rows: all of a small source, and samples from end to end of a large one."""
        view, hashed = self.view_rows, sha256()
        rows = len(self) if view is None else len(view)
        size = min(rows, max(1, self.digest_bytes // _DIGEST_SAMPLES // row_bytes))
        count = min(_DIGEST_SAMPLES, -(-rows // size)) if rows else 0
        for start in np.linspace(0, rows - size, count).astype(int).tolist():
            if view is None:
                batches = self.scan(start, start + size, names, size)
            else:
                batches = iter([self.take_rows(view[start : start + size], names)])
            for columns in map(columns_of, batches):
                hashed.update(b"".join(digest_rows(columns[name]) for name in names))
        return hashed.digest()


class OwnSource(BuiltinSource):
    """A user's `Source`, of which only `__len__` and `read` are ever called."""

    is_thread_safe = False
    digest_bytes = 2**20

    def __init__(self, source: Source) -> None:
        self.given, self.rows = source, len(source)
        self.example_batch = next(self.scan(0, self.rows, [], 1), {})

    def scan(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        for first, last in steps(start, stop, step):
            batch = snapshot(as_batch(self.given.read(first, last)))
            if row_count(batch) != last - first:
                raise InputError(
                    f"{type(self.given).__name__}.read({first}, {last}) gave {row_count(batch)} "
                    f"rows in place of {last - first}."
                )
            yield batch


def _pick(batch: Any, first: int, rows: Rows, step: int) -> Iterator[Any]:
    """Yield the ascending `rows` that lie in a batch which starts at row `first`."""
    low, high = count_below(rows, [first, first + row_count(batch)]).tolist()
    for start, stop in steps(low, high, step):
        places = shifted(rows[start:stop], -first)
        if is_one_run(places):
            yield take_rows(batch, int(places[0]), int(places[-1]) + 1)
        else:
            yield pick_rows(batch, np.asarray(places))


def _stretches(rows: Rows) -> Iterator[tuple[int, int]]:
    """The ranges to read for some ascending rows."""
    if isinstance(rows, Spans):
        return rows.runs()
    gaps = np.flatnonzero(np.diff(rows) > _BRIDGED_ROWS)
    starts, lasts = rows[np.append(0, gaps + 1)], rows[np.append(gaps, -1)]
    return zip(starts.tolist(), (lasts + 1).tolist(), strict=True)
