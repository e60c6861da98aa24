"""What the loader cannot make up for in the data's layout, and how the user can."""

import numpy as np

from qloader.pipeline.order import Order
from qloader.sources.base import Stream, Table

_PARTS_TO_MIX = 4  # a window of fewer parts than this gives lopsided batches


def layout_problem(source: Table | Stream, order: Order) -> str | None:
    """Say why this order would be badly mixed or uneven among the ranks, if it would."""
    return _unmixed(source, order) if isinstance(source, Table) else _uneven(source, order)


def _unmixed(table: Table, order: Order) -> str | None:
    if not order.shuffle or table.seeks or order.fits(table):
        return None
    typical = int(np.average(table.part_rows, weights=table.part_rows))
    held = order.buffer_rows(table.row_bytes)
    if typical * _PARTS_TO_MIX <= held:
        return None
    return (
        f"{table.name} has row groups of about {typical} rows and the buffer holds {held}, so "
        "shuffle=True mixes only rows that lie close together. Raise buffer_bytes, or rewrite the "
        "data: pyarrow.dataset.write_dataset(pyarrow.dataset.dataset(old, partitioning='hive'), "
        f"new, format='parquet', max_rows_per_group={max(held // 64, 1)})"
    )


def _uneven(stream: Stream, order: Order) -> str | None:
    if not stream.already_split or stream.batched or order.world_size == 1:
        return None
    return (
        f"{stream.name} is already split by rank, so a rank with more rows gets more batches, "
        "which hangs DistributedDataParallel. To have them evened, pass the stream from before "
        "the split. If they are even, pass rank=0, world_size=1."
    )
