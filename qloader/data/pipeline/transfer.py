"""Every use of GPU streams and events: for copies, for encoding, and the consumer's."""

import gc
import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, accelerator

from qloader.data.columns.block import Column
from qloader.data.pipeline.stages import Stage
from qloader.encoding.plan import Plan
from qloader.encoding.unencoded import Copy
from qloader.support.compat import current_raw_stream

_GPU_CHUNK_BYTES = 128 << 20  # large enough to hide a launch's cost; three are alive at once
_CPU_CHUNK_BYTES = 8 << 20  # stays in cache until the consumer reads it


class Launched(NamedTuple):
    states: Tensor
    done: torch.Event | None


def transfer_to(device: torch.device) -> "Transfer":
    return GpuTransfer(device) if device.type == "cuda" else Transfer(device)


class Transfer:
    """A device without streams, where everything is done by the time that it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.chunk_bytes = _CPU_CHUNK_BYTES  # of states in one launch, unless a batch is more
        self.ahead_bytes = 0  # the largest chunk that may be launched before it is asked for
        self.window_bytes = 0  # the largest window that may lie on the device

    def enter_thread(self) -> None:
        """Make a new thread use this device."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Host memory that `upload` is fastest from."""
        return np.empty(shape, dtype)

    def on_copy_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def on_encoding_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Run on the copy stream, and wait for it at the end."""
        yield

    def upload(self, column: Column) -> Tensor:
        """Bring a column to the device, within `uploading`. It must outlive that block."""
        return torch.as_tensor(column).to(self.device)

    def keep_for_encoding(self, column: Column) -> None:
        """Let the encoding stream read a column that was made on another."""

    def share(self, stage: Stage) -> Stage:
        """Let the encoding stream and the consumer read a stage that was made on a side stream."""
        return stage

    def launch(self, plan: Plan | Copy, features: Tensor) -> Launched:
        """Start encoding on the encoding stream."""
        return Launched(plan.run(features), None)

    def hand_over(self, launched: Launched | None, columns: Collection[object]) -> None:
        """Make any states ready, and them and the columns safe, on the consumer's stream."""

    def follow(self) -> None:
        """Hand the last tensors over again if the consumer has moved to another stream."""

    def close(self) -> None:
        """Make it safe to drop states that were launched, but never handed over."""


class GpuTransfer(Transfer):
    """Made in the consumer's thread, once for each pass."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        free = _free_bytes(device)
        self.chunk_bytes = min(_GPU_CHUNK_BYTES, free // 16)
        self.ahead_bytes = free // 4
        self.window_bytes = free // 8

        self._index: int = device.index
        self._copy, self._encoding = _side_streams(device)
        # Each pass needs its own object, since `with` stores the previous stream on it.
        self._encode = torch.Stream(
            self._encoding.stream_id, self._index, self._encoding.device_type
        )
        self._consumer = self._first_consumer = accelerator.current_stream(self._index)
        self._consumer_handle = current_raw_stream(self._index)
        self._vacated = torch.Event(device)
        self._events = cycle([torch.Event(device), torch.Event(device)])
        self._handed: tuple[Launched | None, Collection[object]] | None = None
        # Earlier work may still be writing columns that lie on the GPU, which threads read from
        # the default stream.
        torch.cuda.default_stream(device).wait_stream(torch.cuda.current_stream(device))

    def enter_thread(self) -> None:
        accelerator.set_device_index(self._index)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # torch keeps pinned memory for reuse, so the stages alternate between the same buffers.
        size = int(np.prod(shape)) * dtype.itemsize
        pinned = torch.empty(max(size, 1), dtype=torch.uint8, device="cpu", pin_memory=True)
        return pinned.numpy()[:size].view(dtype).reshape(shape)

    def on_copy_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._copy)

    def on_encoding_stream(self) -> AbstractContextManager[object]:
        return self._encode

    @contextmanager
    def uploading(self) -> Iterator[None]:
        accelerator.set_stream(self._copy)  # never set back, as this thread does nothing else
        try:
            yield
        finally:
            # Uploads are reused only once they are encoded, so a loop that never waits for the GPU
            # would pile them up.
            self._copy.wait_stream(self._encoding)
            # This frees the pinned buffer for refilling, and spares the other streams an event.
            self._copy.synchronize()

    def upload(self, column: Column) -> Tensor:
        return torch.as_tensor(column).to(self.device, non_blocking=True)

    def keep_for_encoding(self, column: Column) -> None:
        _keep_for(self._encode, [column])

    def share(self, stage: Stage) -> Stage:
        self.keep_for_encoding(stage.block.features)
        _keep_for(self._first_consumer, stage.block.kept.values())
        return stage

    def launch(self, plan: Plan | Copy, features: Tensor) -> Launched:
        # The states are the consumer's memory, like any tensor that it makes, and so are reused the
        # moment that it drops them. Its stream may still be reading what lay there before.
        self.follow()
        states = plan.allocate(features.shape[0])
        self._wait_for_consumer()
        with self._encode:
            plan.fill(features, states)
        done = next(self._events)
        done.record(self._encode)
        return Launched(states, done)

    def hand_over(self, launched: Launched | None, columns: Collection[object]) -> None:
        self._handed = launched, columns
        if launched is None:  # the consumer encodes these itself
            self._wait_for_consumer()
            _keep_for(self._consumer, columns)
            return
        assert launched.done is not None
        launched.done.wait(self._consumer)
        if self._consumer is not self._first_consumer:
            _keep_for(self._consumer, [launched.states, *columns])

    def follow(self) -> None:
        if current_raw_stream(self._index) != self._consumer_handle:
            self.close()
            self._consumer = accelerator.current_stream(self._index)
            self._consumer_handle = current_raw_stream(self._index)
            if self._handed:
                self.hand_over(*self._handed)

    def close(self) -> None:
        self._consumer.wait_stream(self._encode)

    def _wait_for_consumer(self) -> None:
        self._vacated.record(self._consumer)
        self._vacated.wait(self._encode)


def _keep_for(stream: torch.Stream, columns: Collection[object]) -> None:
    """Keep torch from reusing the columns' memory while this stream may still read them."""
    for column in columns:
        if isinstance(column, Tensor):
            column.record_stream(stream)


@cache
def _side_streams(device: torch.device) -> tuple[torch.cuda.Stream, ...]:
    """All passes share these, since torch caches freed memory for each stream separately."""
    # Freeing a tensor that two streams share calls CUDA, which aborts a forked worker. So a worker
    # must not collect what was garbage at its fork, such as a pass that ended in an error.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
    return tuple(torch.cuda.Stream(device) for _ in range(2))


def _free_bytes(device: torch.device) -> int:
    """What torch could still allocate, counting its own cache and any cap on the process."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    # `memory_reserved` and `memory_allocated` would each flatten all of these, in 0.2 ms.
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (
        stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated")
    )
    return min(free + reserved, cap) - used
