"""Sources one after another. This is the one place that knows which file a row number is in."""

import os
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from operator import call
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from qloader.data.columns.batches import columns_of, row_count
from qloader.data.sources.base import REQUESTS_AT_ONCE, BuiltinSource
from qloader.data.sources.fingerprint import digest_rows, short_hash
from qloader.data.spans import (
    Picked,
    Rows,
    Spans,
    by_stretch,
    count_below,
    edges_of,
    joined,
    shifted,
)
from qloader.errors import InputError, RowError, naming_file
from qloader.support.caching import cached_property
from qloader.support.ranges import steps
from qloader.support.threads import check_wanted, map_in_threads

_GROUPS_WHERE_NONE = 128  # given to a source without row groups, in a chain with some that have

_locks: dict[tuple[int, int], Lock] = {}  # each process has its own, as a fork may copy a held one


class Piece(NamedTuple):
    """Rows as their source gave them."""

    numbers: Rows
    batch: Any


class Chain:
    """Numbers the rows of some sources from 0, and reads them by those numbers."""

    def __init__(self, sources: Sequence[BuiltinSource]) -> None:
        # A writer may give an empty part any schema, or none.
        self.sources = [source for source in sources if len(source)] or list(sources[:1])
        self.edges = edges_of([len(source) for source in self.sources])

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def has_random_access(self) -> bool:
        return len(self.sources) == 1 and self.sources[0].has_random_access

    @cached_property
    def group_edges(self) -> np.ndarray | None:
        """The rows at which decoding can start, and the end. None where it can start anywhere."""
        if all(source.row_groups is None for source in self.sources):
            return None
        return edges_of(np.concatenate(self.group_sizes()))

    def group_sizes(self) -> list[Any]:
        """The rows in each group of each source."""
        return list(map(_group_sizes, self.sources))

    def visible_rows(self) -> Rows:
        """All rows, or of a user's own view those that it lists."""
        parts = (
            Spans.between(0, len(source)) if source.view_rows is None else source.view_rows
            for source in self.sources
        )
        return joined(list(map(shifted, parts, self.edges.tolist())))

    def cut(self, rows: Rows, size: int) -> list[Rows]:
        """Cut ascending rows into reads of about `size`, with each row group in only one."""
        if (edges := self.group_edges) is None:
            return [rows[start:stop] for start, stop in steps(0, len(rows), size)]
        first, last = edges.searchsorted([rows[0], rows[-1]], "right") - 1
        edges = edges[first : last + 2]
        places = count_below(rows, edges)
        needed = np.flatnonzero(np.diff(places))
        size = 1 if self.sources[0].is_remote else size
        if all(source.skips_gaps for source in self.sources):
            is_apart = np.diff(places[needed] // size) > 0
        else:
            is_apart = (np.diff(needed) > 1) | (np.diff(edges[needed] // size) > 0)
        cuts = [0, *places[needed[1:][is_apart]].tolist(), len(rows)]
        return [rows[start:stop] for start, stop in pairwise(cuts)]

    def continues(self, row: int, later: int) -> bool:
        """Whether `later` lies after `row` in the same row group, so that one read serves both."""
        if (edges := self.group_edges) is None or later < row:
            return False
        return bisect_right(edges, row) == bisect_right(edges, later)

    def covering(self, selections: Iterable[Rows]) -> Spans:
        """The whole row groups that any of some ascending rows lie in."""
        edges = self.group_edges
        assert edges is not None
        needed = np.flatnonzero(sum(np.diff(count_below(rows, edges)) for rows in selections))
        return Spans(edges[needed], np.diff(edges)[needed]).merged()

    def read(self, rows: Rows, names: list[Hashable], step: int) -> Iterator[Piece]:
        """Yield the rows, which must ascend unless there is random access, `step` at a time."""
        for index, own in by_stretch(rows, self.edges):
            source, numbers = self.sources[index], shifted(own, int(self.edges[index]))
            batches, done = source.scan_rows(own, names, step), 0
            turn = _turn(source)
            while done < len(numbers):
                with self.blaming(numbers[done:]), turn:
                    check_wanted()  # many threads may have been waiting their turn
                    if (batch := next(batches, None)) is None:
                        raise InputError(f"The data ends at row {own[done]} of {len(source)}.")
                if count := row_count(batch):
                    yield Piece(numbers[done : done + count], batch)
                done += count
            with self.blaming(numbers), turn:
                next(batches, None)  # a scan that runs to its end may keep its reader for reuse

    def digest(self, names: list[Hashable], row_bytes: int) -> str:
        def digest(source: BuiltinSource) -> bytes:
            with _turn(source):
                return source.digest(names, row_bytes)

        return short_hash(map_in_threads(digest, filter(len, self.sources), REQUESTS_AT_ONCE))

    def version(self, rows: Rows, names: list[Hashable], step: int) -> list[object]:
        """Values that stay equal only while none of some ascending rows is edited in place."""
        jobs: list[Callable[[], object]] = []
        for index, own in by_stretch(rows, self.edges):
            if (source := self.sources[index]).is_editable:
                parts = steps(0, len(own), step)
                jobs += [partial(source.version, own[start:stop], names) for start, stop in parts]
        return _results(jobs)

    def check_unchanged(self) -> None:
        _results([source.check_unchanged for source in self.sources])

    def check_originals(self, names: list[Hashable]) -> None:
        for source in self.sources:
            source.check_originals(names)

    def check_mapping(self, numbers: Rows | Picked) -> None:
        """Raise if the rows of a piece are views of a file that has changed."""
        self.sources[bisect_right(self.edges, numbers[0]) - 1].check_mapping()

    def sample_digests(self, names: list[Hashable]) -> dict[str, str]:
        """Hash the first rows of each column that the user's code makes the same way twice."""
        digests = {}
        for index, source in enumerate(self.sources):
            if not source.is_stable and len(source):
                with _turn(source):
                    before, again = map(columns_of, source.samples(names))
                for name in names:
                    if (digest := digest_rows(before[name])) == digest_rows(again[name]):
                        digests[f"{index} {name}"] = short_hash([digest])
        return digests

    def locate(self, error: RowError, number: int) -> None:
        """Give an error the file of row `number`, and that row as the user counts it."""
        source = self.sources[index := bisect_right(self.edges, number) - 1]
        error.file, error.row = source.file_name or "", int(number - self.edges[index])
        if source.view_rows is not None:
            error.row = int(np.argmax(source.view_rows == error.row))

    @contextmanager
    def blaming(self, numbers: Rows) -> Iterator[None]:
        """Locate any error about these rows, which a `RowError` counts within."""
        try:
            yield
        except RowError as error:
            if error.file is None:  # else it has been located already
                self.locate(error, numbers[error.row])
            raise
        except InputError:
            self.locate(place := RowError(0, ""), numbers[0] if len(numbers) else -1)
            with naming_file(place.file or None):
                raise


def _results(jobs: list[Callable[[], Any]]) -> list[Any]:
    return map_in_threads(call, jobs, REQUESTS_AT_ONCE) if jobs[1:] else list(map(call, jobs))


def _group_sizes(source: BuiltinSource) -> Any:
    if source.row_groups is not None:
        return source.row_groups
    return np.diff(np.arange(_GROUPS_WHERE_NONE + 1) * len(source) // _GROUPS_WHERE_NONE)


def _turn(source: BuiltinSource) -> AbstractContextManager[Any]:
    """`DataLoader` never shares a data set between threads, so users' code does not expect it."""
    if source.is_thread_safe:
        return nullcontext()
    return _locks.setdefault((os.getpid(), id(source.given)), Lock())
