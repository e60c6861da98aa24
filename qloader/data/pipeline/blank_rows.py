"""Checkpoints of 0.2, which took the lines of bare separators at a CSV file's end for rows.

Such an epoch was an order of more rows than the file has now. What was left of it is handed out in
that order, without the blank rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qloader.data.permutations import index_type
from qloader.data.pipeline.order import InOrder, Order, Recipe
from qloader.data.sources.selection import Selection
from qloader.data.sources.table import Table
from qloader.data.spans import Spans, at, edges_of, joined


class Layout:
    """A table's rows and row groups as 0.2 numbered them."""

    def __init__(self, table: Table) -> None:
        self._table, sources = table, table.chain.sources
        groups, sizes = list[int](), list[int]()
        for source, own in zip(sources, table.chain.group_sizes(), strict=True):
            last, *more = source.blank_rows or [0]
            groups += *own[:-1], own[-1] + last, *filter(None, more)
            sizes += len(source), sum(source.blank_rows)
        edges, self.group_edges = edges_of(sizes), edges_of(groups)
        self.real, self._blank = Spans(edges[:-1:2], sizes[::2]), Spans(edges[1::2], sizes[1::2])

    def selection(self, has_blanks: bool) -> Selection:
        """The table's own rows, alone or with every blank one, in the form that 0.2 hashed."""
        own = self._table.selection
        rows = joined([self.real[own.rows], self._blank]) if has_blanks else self.real[own.rows]
        if isinstance(rows, Spans):
            return replace(own, rows=rows.sorted())
        is_narrow = np.asarray(own.rows).dtype == index_type(len(self.real))
        rows = rows.astype(index_type(int(self.group_edges[-1])) if is_narrow else np.int64)
        return replace(own, rows=np.sort(rows) if has_blanks else rows)


def were_numbered(saved: Mapping[str, Any], table: Table) -> bool:
    """Whether a checkpoint's data is this table's, as 0.2 saw it with its blank rows."""
    if "blank_rows" in saved or "blank_rows" not in table.identity or "rows" not in saved:
        return False
    return saved == table.identity_of(Layout(table).selection(saved["rows"] > len(table)))


@dataclass(frozen=True)
class BlankRowsRecipe(Recipe):
    """The rows that 0.2 had handed out come first, and then those that it had left."""

    has_blanks: bool  # False where a view, such as a filter, had left them out
    left: list[list[int]]  # the starts and sizes of the positions that were left in its order

    def table_order(self, table: Table, epoch: int) -> Order:
        return InOrder(self, np.concatenate(self.parts(table, epoch)), is_in_source_order=False)

    def parts(self, table: Table, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that were handed out, and those that were left."""
        layout = Layout(table)
        order = self.order(layout.selection(self.has_blanks), layout.group_edges, epoch)
        windows = range(len(order.edges) - 1)
        rows = np.concatenate([np.asarray(at(order.rows(w), order.slots(w))) for w in windows])
        is_left = np.zeros(len(rows), bool)
        is_left[np.asarray(Spans(*self.left))] = True
        numbers = layout.real.searchsorted(rows)
        is_real = layout.real.searchsorted(rows + 1) > numbers
        return numbers[is_real & ~is_left], numbers[is_real & is_left]
