"""Go through the rows of a view once, on several threads, to find something for each."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from qloader.data.columns.batches import columns_of
from qloader.data.columns.converter import BLOCK_BYTES
from qloader.data.columns.values import as_values, on_host, plain_type
from qloader.data.permutations import index_type
from qloader.data.sources.base import PROBE_ROWS
from qloader.data.sources.chain import Chain
from qloader.data.sources.selection import Selection
from qloader.data.sources.table import Table
from qloader.data.spans import Rows, at, by_stretch, edges_of
from qloader.support.ranges import steps
from qloader.support.threads import map_in_threads

_THREADS = 4  # each may hold a row group's pages
PLACES_AT_ONCE = 2**18


def row_values(
    chain: Chain,
    selection: Selection,
    names: list[Hashable],
    find: Callable[[Any], np.ndarray],
    row_type: Any,
    step: int | None = None,
) -> np.ndarray:
    """A value for each row of the selection, from batches of `step` rows of the named columns."""
    chain.check_originals(names)
    rows, places = selection.distinct
    values = np.empty(len(rows), row_type)
    if not len(rows):
        return values
    step = step or _block_rows(chain, rows, names)
    parts = chain.cut(rows, step)
    starts = edges_of(list(map(len, parts))).tolist()

    def fill(index: int) -> None:
        start = starts[index]
        for numbers, batch in chain.read(parts[index], names, step):
            with chain.blaming(numbers):
                values[start : start + len(numbers)] = find(batch)
            start += len(numbers)

    map_in_threads(fill, range(len(parts)), _THREADS)
    return values if places is None else values[places]


def feature_matrix(table: Table) -> np.ndarray:
    """The features of every row."""
    if not len(table):
        return np.empty((0, 0))
    converter = table.converter
    first = on_host(converter.first_features())

    def features(batch: Any) -> np.ndarray:
        return on_host(converter.block(batch).features)

    row_type = np.dtype((plain_type(first.dtype), first.shape[1:]))
    names, step = converter.names, converter.block_rows
    return row_values(table.chain, table.selection, names, features, row_type, step)


def repeats_a_row(chain: Chain, selection: Selection) -> bool:
    """Whether a row is listed twice, be it through two sources over one file or one array."""
    rows, _ = selection.distinct
    found = defaultdict[Hashable, list[Rows]](list)
    for index, own in by_stretch(rows, chain.edges) if len(rows) else ():
        for origin in chain.sources[index].origins(own):
            found[origin.key].append(origin.numbers)
    return len(rows) < len(selection) or any(map(_overlap, found.values()))


def _overlap(parts: list[Rows]) -> bool:
    if len(parts) == 1 and Selection(parts[0]).is_in_source_order:
        return False
    (numbers := np.concatenate(list(map(np.asarray, parts)))).sort()
    return bool((numbers[1:] == numbers[:-1]).any())


def rows_where(rows: Rows, mask: np.ndarray, limit: int) -> np.ndarray:
    """`rows[mask]`, in the narrowest type that holds numbers below `limit`."""
    result, done = np.empty(np.count_nonzero(mask), index_type(limit)), 0
    for start, stop in steps(0, len(mask), PLACES_AT_ONCE):
        chosen = at(rows[start:stop], np.flatnonzero(mask[start:stop]))
        result[done : done + len(chosen)] = chosen
        done += len(chosen)
    return result


def _block_rows(chain: Chain, rows: Rows, names: list[Hashable]) -> int:
    """How many rows of these columns make a block, to judge by the first."""
    columns = columns_of(next(chain.read(rows[:1], names, PROBE_ROWS**2)).batch)
    sizes = (getattr(as_values(columns[name]), "nbytes", 0) for name in names if name in columns)
    return max(BLOCK_BYTES // max(sum(sizes), 8), 1)
