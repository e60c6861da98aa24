"""Every use of GPU streams and events: a lane for copies, one for encoding, and the consumer's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor, accelerator

from qloader.sources.base import Column

_GPU_CHUNK_BYTES = 128 << 20  # hides a launch's cost; three are alive at a time
_CPU_CHUNK_BYTES = 8 << 20  # stays in cache until the consumer reads it


def lanes_for(device: torch.device) -> "Lanes":
    return GpuLanes(device) if device.type == "cuda" else Lanes(device)


class Lanes:
    """A device without streams, where everything is done by the time that it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.chunk_bytes = _CPU_CHUNK_BYTES  # of states in one launch, unless a batch is more
        self.ahead_bytes = 0  # the largest chunk that may be launched before it is asked for

    def enter_thread(self) -> None:
        """Make a new thread use this device."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Host memory that `upload` is fastest from."""
        return np.empty(shape, dtype)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Run on the copy lane, and wait for it at the end."""
        yield

    def upload(self, column: Column) -> Tensor:
        """Bring a column to the device, within `copying`. It must outlive that block."""
        return torch.as_tensor(column).to(self.device)

    def launch(self, run: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        """Start `run` on the encoding lane."""
        return run(features)

    def hand_over(self, tensors: Sequence[Tensor]) -> bool:
        """Make all that was launched so far ready, and these tensors safe, for the consumer.

        Returns whether any wait in here was for the encoding, and not for the consumer's own work.
        """
        return False

    def follow(self) -> None:
        """Hand the last tensors over again if the consumer has moved to another stream."""


class GpuLanes(Lanes):
    """Made in the consumer's thread, once for each pass."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        free = _free_bytes(device)
        self.chunk_bytes = min(_GPU_CHUNK_BYTES, free // 16)
        self.ahead_bytes = free // 4

        self._index: int = device.index
        self._copy, self._encode = _side_streams(device)
        self._consumer = accelerator.current_stream(self._index)
        self._caught_up = torch.Event(device)
        self._tensors: Sequence[Tensor] = ()
        # Earlier work may still be writing a transform's weights, or columns that lie on the GPU.
        # Threads read the latter from the default stream.
        self._copy.wait_stream(self._consumer)
        torch.cuda.default_stream(device).wait_stream(torch.cuda.current_stream(device))

    def enter_thread(self) -> None:
        accelerator.set_device_index(self._index)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # torch keeps pinned memory for reuse, so the stages alternate between the same buffers.
        size = int(np.prod(shape)) * dtype.itemsize
        pinned = torch.empty(max(size, 1), dtype=torch.uint8, device="cpu", pin_memory=True)
        return pinned.numpy()[:size].view(dtype).reshape(shape)

    @contextmanager
    def copying(self) -> Iterator[None]:
        accelerator.set_stream(self._copy)  # for good: the thread does nothing else
        try:
            yield
        finally:
            # This frees the pinned buffer for refilling, and spares the other lanes an event.
            self._copy.synchronize()

    def upload(self, column: Column) -> Tensor:
        if isinstance(column, Tensor):
            torch.cuda.default_stream(column.device).synchronize()  # where it was gathered
        return torch.as_tensor(column).to(self.device, non_blocking=True)

    def launch(self, run: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        features.record_stream(self._encode)
        with accelerator.device_index(self._index):  # `set_stream` also sets the device
            current = accelerator.current_stream(self._index)
            accelerator.set_stream(self._encode)
            try:
                return run(features)
            finally:
                accelerator.set_stream(current)

    def hand_over(self, tensors: Sequence[Tensor]) -> bool:
        # A freed chunk is reused only once the consumer's stream has passed it, so a loop that
        # never waits for the GPU would pile chunks up. Keep it within one chunk of the GPU.
        self._caught_up.synchronize()
        self._tensors = tensors
        self._share()
        self._caught_up.record(self._consumer)
        return not self._encode.query()

    def follow(self) -> None:
        if accelerator.current_stream(self._index).stream_id != self._consumer.stream_id:
            self._share()

    def _share(self) -> None:
        self._consumer = consumer = accelerator.current_stream(self._index)
        consumer.wait_stream(self._encode)
        for tensor in self._tensors:
            # Or else its memory returns to its own lane while the consumer still reads it.
            tensor.record_stream(consumer)


@cache
def _side_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """All passes share these, since torch caches freed memory for each stream separately."""
    return torch.Stream(device), torch.Stream(device)


def _free_bytes(device: torch.device) -> int:
    """What torch could still allocate, counting its own cache and any cap on the process."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)
