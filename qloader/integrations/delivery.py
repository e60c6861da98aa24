"""How a batch gets through a `DataLoader`, from a worker that must not touch the GPU.

A worker returns a *parcel* of features. The main process unpickles it, and that encodes it. Its
columns are NumPy arrays, which cross the pipe faster than tensors cross shared memory.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch._utils import ExceptionWrapper

from qloader.columns.block import Block
from qloader.encoding.plan import Encoding
from qloader.errors import InputError, RowError
from qloader.integrations.callers import in_pin_thread

Address = tuple[int, int]  # a process, and an object in it
_recipients: "WeakValueDictionary[Address, Recipient]" = WeakValueDictionary()


class Recipient(ABC):
    """Its copies in workers send it parcels, so the transform and its weights never travel."""

    _encoding: Encoding
    _copied_from: Address | None = None

    @abstractmethod
    def _receive(self, block: Block, origin: Any, device: torch.device) -> Any:
        """Make a batch of a worker's block. `origin` is what was sent to say where it is from."""

    def _register(self) -> None:
        self._address = os.getpid(), id(self)
        _recipients[self._address] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copied_from = self._address
        self._register()

    @property
    def _is_forked(self) -> bool:
        return self._address[0] != os.getpid()

    def _parcel(self, block: Block, origin: Any) -> "Parcel":
        address = self._address if self._is_forked else self._copied_from
        if address is None:
            raise InputError(
                f"This {type(self).__name__} was made inside a DataLoader's worker, so the main "
                "process cannot encode its batches. Make it before the DataLoader."
            )
        return Parcel(address, block, origin)


@dataclass(frozen=True)
class Parcel:
    """A batch that becomes states when it reaches the main process."""

    address: Address
    block: Block
    origin: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.address, self.block, self.origin)

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError(
            "A DataLoader's worker has no states, since the main process encodes them. Return "
            "the batch as it is and use it in the training loop, or pass num_workers=0."
        )


@dataclass(frozen=True)
class Unpinned:
    """Takes a batch past `pin_memory=True`, which fails on what already lies on the GPU."""

    batch: Any

    def pin_memory(self) -> Any:
        return self.batch

    def __getitem__(self, key: object) -> Any:
        return self.batch[key]


class _Failure(ExceptionWrapper):
    """An error that the `DataLoader` raises in its batch's turn.

    One that left `_arrive` would end the pinning thread, or leave the iterator waiting for good.
    """

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def reraise(self) -> NoReturn:
        raise self._errors.pop()  # if kept, its traceback would keep the workers alive

    def __getitem__(self, key: object) -> NoReturn:
        self.reraise()


@contextmanager
def in_worker() -> Iterator[None]:
    """Keep an error a `ValueError`: torch rebuilds a worker's error from its message alone."""
    try:
        yield
    except RowError as error:
        raise InputError(str(error)) from None


def _arrive(address: Address, block: Block, origin: Any) -> Any:
    try:
        recipient = _recipients[address]
        device = recipient._encoding.default_device()
        batch = recipient._receive(block, origin, device)
    except Exception as error:
        return _Failure(error)
    if device.type != "cuda" or not in_pin_thread():
        return batch
    torch.cuda.current_stream(device).synchronize()  # the consumer's stream may be another
    return Unpinned(batch)
