"""What a library knows and does not pass to the code that it calls, read from the call stack.

`map` does not say whether it passes a row or a batch, nor `DataLoader` whether it will pin what it
gets. The tests run each of these against the library itself.
"""

from types import FrameType
from typing import NamedTuple

import pyarrow as pa

from qloader.libraries import running

_DATASETS_MAPS = (
    "Dataset._map_single.<locals>.apply_function",
    "MappedExamplesIterable._iter.<locals>.apply_function",
)
_RAY_WRAPPER = "_get_udf.<locals>._wrapped_udf_map_fn"
_PASSES_BATCHES = {
    "CustomFormatter.format_batch": True,  # datasets' `with_transform`
    "_TransformingBatchIterator.__next__": True,  # Ray's `map_batches`
    "_generate_transform_fn_for_map_rows.<locals>.transform_fn": False,  # Ray's `map`
}
_ACCELERATE_SPLITS = ("DataLoaderDispatcher.set_epoch", "IterableDatasetShard.set_epoch")


class Call(NamedTuple):
    """How a mapper was called. A field is None where the caller does not tell."""

    batched: bool | None = None
    first_row: int | None = None  # counted over the data set
    merges: bool = False  # whether the caller adds what is returned to the columns that it has
    table: pa.Table | None = None  # the stored rows, before a format rounded them


def describe_call(caller: FrameType) -> Call:
    """Only a direct caller counts: a user's own function in between may have changed anything."""
    if _name(caller) == _RAY_WRAPPER and caller.f_back:
        caller = caller.f_back
    if _name(caller) not in _DATASETS_MAPS:
        return Call(batched=_PASSES_BATCHES.get(_name(caller)))
    known = caller.f_locals
    batched = isinstance(indices := known["indices"], list)
    first_row = known.get("offset", 0) + (indices[0] if batched else indices)
    return Call(batched, first_row, True, known.get("pa_inputs") if _maps_stored() else None)


def in_pin_thread() -> bool:
    """Whether this is the thread in which a `DataLoader` pins what its workers sent."""
    return running("_pin_memory_loop") is not None


def pins_without_workers() -> bool:
    """Whether a `DataLoader` without workers is calling, and will pin the result."""
    frame = running("_SingleProcessDataLoaderIter._next_data")
    return frame is not None and frame.f_locals["self"]._pin_memory


def collates_items(caller: FrameType) -> bool:
    """Whether the caller is a `DataLoader` that makes batches of an iterable data set's items."""
    is_fetcher = _name(caller) == "_IterableDatasetFetcher.fetch"
    return is_fetcher and caller.f_locals["self"].auto_collation


def splits_again(caller: FrameType) -> bool:
    """Whether `set_epoch` was called by a wrapper of accelerate's that deals rows to ranks."""
    return _name(caller) in _ACCELERATE_SPLITS


def _maps_stored() -> bool:
    """Whether `Dataset.map` passes the stored values, and not what `with_transform` made."""
    frame = running("Dataset._map_single")
    return frame is not None and frame.f_locals["shard"].format["type"] != "custom"


def _name(frame: FrameType) -> str:
    return frame.f_code.co_qualname
