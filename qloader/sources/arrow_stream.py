"""Anything else that offers the Arrow stream interface, such as a DuckDB query."""

from typing import Any

import pyarrow as pa

from qloader.columns import Columns
from qloader.sources.streams import BatchStream


def open_arrow_stream(source: Any, columns: Columns) -> BatchStream:
    """Read record batches as the producer makes them."""
    restarts = None
    if hasattr(source, "read_next_batch") or hasattr(source, "__next__"):
        restarts = False
    elif "duckdb" in type(source).__module__:
        restarts = True  # and a result that is held open would block the user's connection
    return BatchStream(
        type(source).__name__,
        lambda: pa.RecordBatchReader.from_stream(source),
        columns,
        restarts=restarts,
        repeats=True,
    )
