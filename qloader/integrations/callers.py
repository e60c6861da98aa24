"""What a library knows and does not pass to the code that it calls, read from the call stack.

`map` does not say whether it passes a row or a batch, nor `DataLoader` whether it will pin what it
gets. Every name that belongs to another library's insides stands here.
"""

import sys
from types import FrameType
from typing import NamedTuple

import pyarrow as pa

_PIN_THREAD = "torch.utils.data._utils.pin_memory", "_pin_memory_loop"
_MAIN_FETCH = "torch.utils.data.dataloader", "_SingleProcessDataLoaderIter._next_data"
_ITERABLE_FETCH = "torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch"
_DISPATCH = "accelerate.data_loader", "DataLoaderDispatcher.set_epoch"
_SHARD = "accelerate.data_loader", "IterableDatasetShard.set_epoch"
_MAP = "datasets.arrow_dataset", "Dataset._map_single.<locals>.apply_function"
_MAP_SHARD = "datasets.arrow_dataset", "Dataset._map_single"
_STREAM_MAP = "datasets.iterable_dataset", "MappedExamplesIterable._iter.<locals>.apply_function"
_WITH_TRANSFORM = "datasets.formatting.formatting", "CustomFormatter.format_batch"
_RAY = "ray.data._internal.planner.plan_udf_map_op"
_RAY_WRAPPER = _RAY, "_get_udf.<locals>._wrapped_udf_map_fn"
_RAY_BATCHES = _RAY, "_TransformingBatchIterator.__next__"
_RAY_ROWS = _RAY, "_generate_transform_fn_for_map_rows.<locals>.transform_fn"


class Call(NamedTuple):
    """How a mapper was called. A field is None where the caller does not tell."""

    batched: bool | None = None
    first_row: int | None = None  # counted over the data set
    merges: bool = False  # whether the caller adds what is returned to the columns that it has
    table: pa.Table | None = None  # the stored rows, before a format rounded them


def describe_call(caller: FrameType) -> Call:
    """Tell how a mapper was called. A user's own function in between may have changed anything."""
    if _is(caller, *_MAP) or _is(caller, *_STREAM_MAP):
        known = caller.f_locals
        batched = isinstance(indices := known["indices"], list)
        first_row = known.get("offset", 0) + (indices[0] if batched else indices)
        return Call(batched, first_row, True, known.get("pa_inputs") if _maps_stored() else None)
    if _is(caller, *_RAY_WRAPPER) and caller.f_back:
        caller = caller.f_back
    if _is(caller, *_WITH_TRANSFORM) or _is(caller, *_RAY_BATCHES):
        return Call(batched=True)
    return Call(batched=False if _is(caller, *_RAY_ROWS) else None)


def in_pin_thread() -> bool:
    """Whether this is the thread in which a `DataLoader` pins what its workers sent."""
    return _running(*_PIN_THREAD) is not None


def pins_without_workers() -> bool:
    """Whether a `DataLoader` without workers is calling, and will pin the result."""
    frame = _running(*_MAIN_FETCH)
    return frame is not None and frame.f_locals["self"]._pin_memory


def collates_items(caller: FrameType) -> bool:
    """Whether the caller is a `DataLoader` that makes batches of an iterable data set's items."""
    return _is(caller, *_ITERABLE_FETCH) and caller.f_locals["self"].auto_collation


def splits_again(caller: FrameType) -> bool:
    """Whether `set_epoch` was called by a wrapper of accelerate's that deals rows to ranks."""
    return _is(caller, *_DISPATCH) or _is(caller, *_SHARD)


def _maps_stored() -> bool:
    """Whether `Dataset.map` passes the stored values, and not what `with_transform` made."""
    frame = _running(*_MAP_SHARD)
    return frame is not None and frame.f_locals["shard"].format["type"] != "custom"


def _running(module: str, name: str) -> FrameType | None:
    """The nearest call of a function, among those that led here."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is(frame, module, name):
        frame = frame.f_back
    return frame


def _is(frame: FrameType, module: str, name: str) -> bool:
    return frame.f_code.co_qualname == name and frame.f_globals["__name__"] == module
