"""Take scattered rows from an Arrow column of many chunks.

Arrow's own `take` first joins the chunks, which copies the whole column, and a `take` on each chunk
comes to one Python call for each row once a shuffled data set has thousands of them.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from qloader.columns.arrays import Numbers, row_shape
from qloader.columns.values import leaf_type, number_type
from qloader.errors import RowError

# Given each row's chunk and its position in it, returns the rows.
Gather: TypeAlias = Callable[[np.ndarray, np.ndarray], pa.Array]

_MOST_JOINED_BYTES = 2**25


def gatherer(chunks: list[pa.Array]) -> Gather:
    """Return the fastest way to take rows from chunks, none of which is empty."""
    views = _as_views(chunks)
    if views is not None:
        return _by_address(views)
    if sum(chunk.nbytes for chunk in chunks) <= _MOST_JOINED_BYTES:
        joined, starts = pa.concat_arrays(chunks), np.cumsum([0, *map(len, chunks)])
        return lambda chunk, row: joined.take(starts[chunk] + row)
    return lambda chunk, row: _by_chunk(chunks, chunk, row)


def _as_views(chunks: list[pa.Array]) -> list[np.ndarray] | None:
    """Return each chunk as a view of its memory, if all rows are numbers of one shape."""
    leaf = leaf_type(chunks[0].type)
    shape, dtype = row_shape(chunks[0][:1]), number_type(chunks[0])
    is_plain = pa.types.is_integer(leaf) or pa.types.is_floating(leaf)
    if is_plain and dtype is not None and shape is not None and all(shape):
        with suppress(RowError):  # nulls or ragged rows, which the view may well leave out
            reader = Numbers(shape, dtype, is_feature=True)
            views = [np.asarray(reader.read(chunk)) for chunk in chunks]
            if all(view.flags.c_contiguous and view.dtype == dtype for view in views):
                return views
    return None


def _by_address(views: list[np.ndarray]) -> Gather:
    """Treat the memory that spans all chunks as one array with a row starting at every byte.

    One NumPy index then copies the rows, outside the GIL. What lies between chunks is never read.
    """
    shape, dtype, row_bytes = views[0].shape[1:], views[0].dtype, views[0][0].nbytes
    addresses = np.array([view.ctypes.data for view in views], np.int64)
    low = int(addresses.min())
    size = max(view.ctypes.data + view.nbytes for view in views) - low
    memory = pa.foreign_buffer(low, size, base=views)
    rows = np.ndarray(size - row_bytes + 1, f"V{row_bytes}", memory, strides=(1,))

    def gather(chunk: np.ndarray, row: np.ndarray) -> pa.Array:
        values = pa.array(rows[addresses[chunk] - low + row * row_bytes].view(dtype))
        for length in reversed(shape):
            values = pa.FixedSizeListArray.from_arrays(values, length)
        return values

    return gather


def _by_chunk(chunks: list[pa.Array], chunk: np.ndarray, row: np.ndarray) -> pa.Array:
    order = np.argsort(chunk, kind="stable")
    chunk, row = chunk[order], pa.array(row[order])
    edges = np.flatnonzero(np.diff(chunk, prepend=-1, append=-1)).tolist()
    pieces = [chunks[chunk[first]].take(row[first:last]) for first, last in pairwise(edges)]
    return pa.concat_arrays(pieces).take(np.argsort(order))
