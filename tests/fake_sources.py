"""Sources whose rows are their own numbers, and that record how they are read."""

from unittest.mock import patch

import numpy as np

from qloader import QuantumDataLoader
from qloader.columns.block import Block
from qloader.sources.base import Stream, Table


def features_of(ids, width=2):
    return np.sin(np.asarray(ids, dtype=np.float64)[:, None] + np.arange(width))


def angle_states(x):
    """The angle encoding in NumPy, with qubit k as bit k."""
    states = np.ones((len(x), 1))
    for angles in np.asarray(x, dtype=np.float64).T[:, :, None]:
        states = np.hstack([states * np.cos(angles), states * np.sin(angles)])
    return states


def ids_of(batches, width=2):
    """Each batch's row numbers, once its states are known to be those rows' own."""
    result = []
    for batch in batches:
        result.append(batch["id"].tolist())
        expected = angle_states(features_of(result[-1], width))
        assert np.abs(batch["state"].cpu().numpy() - expected).max() < 2e-6
    return result


def flat(batches):
    return [row for batch in batches for row in batch]


class Numbered:
    name = "numbers"
    width = 2
    row_bytes = 24
    block_rows = 7

    def on_block(self, ids):
        """A place for a test to put a delay or a fault."""

    def blocks(self, start, stop):
        for first in range(start, stop, self.block_rows):
            ids = np.arange(first, min(first + self.block_rows, stop))
            self.on_block(ids)
            yield Block(features_of(ids), {"id": ids})

    def identity(self):
        return {}

    def assemble(self, states, kept):
        return [{"state": s, "id": i} for s, i in zip(states, kept["id"], strict=True)]

    def locate(self, error):
        error.file = self.name


class NumberedTable(Numbered, Table):
    def __init__(self, parts, seeks=False):
        self.part_rows = np.array(parts, dtype=np.int64)
        self.seeks = seeks
        self.reads = []

    def read(self, part, start, stop):
        self.reads.append(stop - start)
        first = int(self.part_rows[:part].sum())
        return self.blocks(first + start, first + stop)


class NumberedStream(Numbered, Stream):
    def __init__(self, rows, **attributes):
        self.rows = rows
        vars(self).update(attributes)

    def read(self, epoch):
        return self.blocks(0, self.rows)


def loader_over(source, **arguments):
    with patch("qloader.loader.open_source", lambda source, columns: source):
        return QuantumDataLoader(source, "angle", **arguments)
