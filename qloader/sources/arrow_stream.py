"""Anything else that offers the Arrow stream interface, such as a DuckDB query."""

from typing import Any

import pyarrow as pa

from qloader.columns.choice import Columns
from qloader.libraries import is_instance
from qloader.sources.converted import PROBE_ROWS
from qloader.sources.streams import BatchStream


def open_arrow_stream(source: Any, columns: Columns) -> BatchStream:
    """Read record batches as the producer makes them."""
    if is_instance(source, "duckdb.DuckDBPyRelation"):
        return _open_relation(source, columns)
    is_reader = hasattr(source, "read_next_batch") or hasattr(source, "__next__")
    return BatchStream(
        type(source).__name__,
        lambda: pa.RecordBatchReader.from_stream(source),
        columns,
        restarts=False if is_reader else None,
        repeats=True,
    )


def _open_relation(relation: Any, columns: Columns) -> BatchStream:
    """Ask for a block at a time. DuckDB's own batches have a million rows, however wide."""
    batches = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
    stream: BatchStream = BatchStream(
        type(relation).__name__,
        lambda: batches(stream.step),
        columns,
        restarts=True,  # and a result that is held open would block the user's connection
        repeats=True,
        peek=lambda: batches(PROBE_ROWS),
    )
    return stream
