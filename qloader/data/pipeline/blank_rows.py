"""Checkpoints of 0.2, which took the lines of bare separators at a CSV file's end for rows.

Such an epoch was an order of more rows than the file has now. What was left of it is handed out in
that order, without the blank rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qloader.data.pipeline.order import InOrder, Order, Recipe
from qloader.data.sources.selection import Selection
from qloader.data.sources.table import Table
from qloader.data.spans import Spans, at, edges_of


@dataclass(frozen=True)
class BlankRowsRecipe(Recipe):
    """The rows that 0.2 had handed out come first, and then those that it had left."""

    left: list[list[int]]  # the starts and sizes of the positions that were left in its order

    def table_order(self, table: Table, epoch: int) -> Order:
        return InOrder(self, np.concatenate(self.parts(table, epoch)), is_in_source_order=False)

    def parts(self, table: Table, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that were handed out, and those that were left."""
        groups, is_row = layout(table)
        order = self.order(Selection(Spans.between(0, len(is_row))), edges_of(groups), epoch)
        windows = range(len(order.edges) - 1)
        rows = np.concatenate([np.asarray(at(order.rows(w), order.slots(w))) for w in windows])
        is_left = np.zeros(len(rows), bool)
        is_left[np.asarray(Spans(*np.array(self.left, np.int64)))] = True
        numbers, is_kept = np.cumsum(is_row) - 1, is_row[rows]
        return numbers[rows[is_kept & ~is_left]], numbers[rows[is_kept & is_left]]


def layout(table: Table) -> tuple[list[int], np.ndarray]:
    """The sizes of 0.2's row groups, and which of its rows are rows now."""
    groups, marks = list[int](), []
    for source in table.chain.sources:
        last, *more = source.blank_rows() or [0]
        *own, end = source.row_groups or [len(source)]
        groups += *own, end + last, *filter(None, more)
        marks.append(np.arange(len(source) + last + sum(more)) < len(source))
    return groups, np.concatenate(marks)


def counted_them(saved: Mapping[str, Any], table: Table) -> bool:
    """Whether a checkpoint's data is this table's, with its blank rows."""
    is_alike = dict(saved, rows=len(table)) == table.identity != saved and not table.is_chosen
    return is_alike and saved["rows"] == len(layout(table)[1])
