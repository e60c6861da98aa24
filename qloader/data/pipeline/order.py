"""Which rows come when: pure arithmetic on the seed, the epoch and the data's layout.

An epoch is one sequence of row numbers, and a row's *position* is its place there. Each rank takes
a stretch of the positions. The sequence is made of *windows*, each of which fits the buffer.
Windows that draw on the same row groups form a *pool*.

Checkpoints hold positions. So any change to an order needs a new checkpoint version, and the old
order stays for those that were saved.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qloader.data.permutations import GROUPS, ROWS, STRATA, permutation
from qloader.data.pipeline.settings import share_of
from qloader.data.sources.selection import Selection
from qloader.data.sources.table import Table
from qloader.data.spans import Rows, Spans, at, count_below, edges_of

_POOL_GROUPS = 128  # the fewest row groups in a pool, and so the fewest that a batch draws on
_STRATA = 1024  # a window takes a run of rows from each of so many stretches of its pool
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread most evenly


@dataclass(frozen=True)
class Recipe:
    """What fixes an epoch's order. A resumed epoch keeps the recipe that it began with."""

    shuffle: bool | Literal["buffer"]
    seed: int
    world_size: int
    buffer_rows: int

    def table_order(self, table: Table, epoch: int) -> "Order":
        return self.order(table.selection, table.chain.group_edges, epoch)

    def order(self, selection: Selection, group_edges: np.ndarray | None, epoch: int) -> "Order":
        is_plain = not (self.shuffle or selection.strata) and selection.is_in_source_order
        if len(selection) <= self.buffer_rows and not is_plain:
            return Whole(self, selection, epoch)
        rows = selection.epoch_rows(self.seed, epoch)
        if not self.shuffle:
            return InOrder(self, rows, selection.is_in_source_order)
        rows = rows if selection.is_in_source_order else np.sort(rows)
        return Shuffled(self, rows, group_edges, epoch)

    def stream_permutation(self, rows: int, rank: int, epoch: int, window: int) -> np.ndarray:
        return permutation(rows, self.seed, ROWS, epoch, window, rank)

    def least_stream_tail(self, batch_size: int) -> int:
        """Under `drop_last`, a shorter end of a stream is shuffled with the window before it."""
        return max(self.buffer_rows // batch_size // 2, 1) * batch_size

    def window_edges(self, total: int) -> np.ndarray:
        """Each rank's share in equal windows, so that the last is as well mixed as the others."""
        ranks = self.world_size
        shares = np.array([len(share_of(total, rank, ranks)) for rank in range(ranks)])
        count = max(-(-int(shares[0]) // self.buffer_rows), 1)
        return edges_of(
            (shares[:, None] // count + (np.arange(count) < shares[:, None] % count)).ravel()
        )


class Order(ABC):
    """An epoch of a table."""

    edges: np.ndarray  # the position at which each window starts, and the end

    @abstractmethod
    def rows(self, window: int) -> Rows:
        """The rows to read for a window."""

    def slots(self, window: int) -> Rows:
        """For each of a window's positions, the place of its row among `rows`."""
        return Spans.between(0, self.edges[window + 1] - self.edges[window])

    def pool(self, window: int) -> int | None:
        """The window's pool, or None if reading the windows in turn decodes nothing twice."""
        return None


class InOrder(Order):
    """The rows as they are listed."""

    def __init__(self, recipe: Recipe, rows: Rows, is_in_source_order: bool) -> None:
        self.edges, self._rows = recipe.window_edges(len(rows)), rows
        self._pool = None if is_in_source_order else 0

    def rows(self, window: int) -> Rows:
        return self._rows[self.edges[window] : self.edges[window + 1]]

    def pool(self, window: int) -> int | None:
        return self._pool


class Whole(Order):
    """One window of all the data, which is the same for every rank and epoch."""

    def __init__(self, recipe: Recipe, selection: Selection, epoch: int) -> None:
        self.edges = np.array([0, len(selection)])
        self._recipe, self._selection, self._epoch = recipe, selection, epoch

    def rows(self, window: int) -> Rows:
        return self._selection.distinct[0]

    def slots(self, window: int) -> Rows:
        seed, slots = self._recipe.seed, super().slots(window)
        if self._recipe.shuffle:
            slots = permutation(len(slots), seed, ROWS, self._epoch, window)
        for places in (self._selection.draw(seed, self._epoch), self._selection.distinct[1]):
            slots = slots if places is None else at(places, slots)
        return slots

    def pool(self, window: int) -> int | None:
        return 0


class Shuffled(Order):
    """Row groups are dealt to pools, a pool's rows to its windows, and each window is permuted.

    Both deals take evenly from end to end, so that sorted data gives every window its share of
    each label. A source that can seek is one pool. Under `shuffle="buffer"` each window is one.
    """

    def __init__(
        self, recipe: Recipe, rows: Rows, group_edges: np.ndarray | None, epoch: int
    ) -> None:
        self.edges, self._rows = recipe.window_edges(len(rows)), rows
        self._seed, self._epoch, self._windows = recipe.seed, epoch, len(self.edges) - 1
        edges = np.array([0, len(rows)]) if group_edges is None else count_below(rows, group_edges)
        groups = Spans(edges[:-1], np.diff(edges))
        self._pools = 1 if group_edges is None else self._count_pools(recipe, groups.sizes)
        # A pool may take the end of one list of row groups and the start of the next, so every
        # stretch of a list is then spread evenly over the file.
        is_spread = 1 < self._pools < self._windows
        dealt = _deal(len(groups.sizes), self._pools, is_spread, recipe.seed, GROUPS, epoch)
        self._places = Spans(groups.starts[dealt], groups.sizes[dealt])

    def rows(self, window: int) -> Rows:
        start, stop = self.edges[window : window + 2].tolist()
        if self._pools == self._windows:  # in this order, a group that spans windows is read once
            return at(self._rows, self._places[start:stop])
        pool = self._pool(window)
        low, high = (
            int(self.edges[-(-each * self._windows // self._pools)]) for each in (pool, pool + 1)
        )
        positions = _sample(
            high - low, start - low, stop - low, self._seed, STRATA, self._epoch, pool
        )
        return at(self._rows, self._places[positions.shifted(low)].sorted())

    def slots(self, window: int) -> Rows:
        return permutation(len(super().slots(window)), self._seed, ROWS, self._epoch, window)

    def pool(self, window: int) -> int | None:
        return None if self._pools == self._windows else self._pool(window)

    def _pool(self, window: int) -> int:
        return window * self._pools // self._windows

    def _count_pools(self, recipe: Recipe, sizes: np.ndarray) -> int:
        if recipe.shuffle == "buffer":
            return self._windows
        # The effective number of groups, in which many small ones count for little.
        groups = int(sizes.sum()) ** 2 // sum(size * size for size in sizes.tolist())
        pools = min(max(groups // _POOL_GROUPS, 1), self._windows)
        # With a multiple of the number of ranks, no two ranks decode the same pool.
        return pools - pools % recipe.world_size if pools > recipe.world_size else pools


def _deal(count: int, hands: int, is_spread: bool, seed: int, *key: int) -> np.ndarray:
    """Deal the numbers below `count` into lists, and return one list after the other.

    Each list gets a random one out of every `hands` consecutive numbers. It ascends, or with
    `is_spread` is ordered so that any stretch of it reaches evenly from end to end.
    """
    shuffled = permutation(count, seed, *key)
    by_round = shuffled[np.argsort(shuffled // hands, kind="stable")]
    rounds, hand = np.divmod(np.arange(count), hands)
    return by_round[np.lexsort((rounds * _GOLDEN % 2**32 if is_spread else rounds, hand))]


def _sample(total: int, start: int, stop: int, seed: int, *key: int) -> Spans:
    """Draws `start` to `stop` of the numbers below `total`, without replacement and in long runs.

    The numbers are cut into strata, and draws go round these in a random order. Each stratum is
    drawn from in turn, from a random place, wrapping round at its end.
    """
    turn = permutation(_STRATA, seed, *key).astype(np.int64)
    before, until, sizes = (-((turn - draws) // _STRATA) for draws in (start, stop, total))
    first = (before + permutation(_STRATA, seed, *key, 1) * sizes // _STRATA) % np.maximum(sizes, 1)
    straight, bases = np.minimum(until - before, sizes - first), edges_of(sizes)[:-1]
    return Spans(np.append(bases + first, bases), np.append(straight, until - before - straight))
