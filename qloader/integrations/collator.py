"""`QuantumCollator`: the `collate_fn` of a user's own `DataLoader`."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import Any

import torch
from torch.utils.data import get_worker_info

from qloader.columns.batches import collate
from qloader.columns.block import Block
from qloader.columns.choice import Columns
from qloader.columns.converter import Converter
from qloader.encoding.methods import Method
from qloader.encoding.plan import Encoding
from qloader.errors import InputError
from qloader.integrations.blocks import Converters, encode_features, kept_batches
from qloader.integrations.callers import pins_without_workers
from qloader.integrations.delivery import Recipient, Unpinned, in_worker


class QuantumCollator(Recipient):
    """Turns a list of samples into a batch of states, in the form of the samples.

    Workers send features and the main process encodes them, so a batch lies on the same device
    with any `num_workers`. The arguments are those of `QuantumDataLoader`. Rows in errors count
    within their batch.

    >>> from torch.utils.data import DataLoader
    >>> samples = [{"x": [3.0, 4.0], "label": 7}, {"x": [0.0, 2.0], "label": 8}]
    >>> collator = QuantumCollator("amplitude", device="cpu")
    >>> batch = next(iter(DataLoader(samples, batch_size=2, collate_fn=collator)))
    >>> batch["state"].real, batch["label"]
    (tensor([[0.6000, 0.8000],
            [0.0000, 1.0000]]), tensor([7, 8]))
    """

    def __init__(
        self,
        method: str | Method,
        *,
        num_qubits: int | None = None,
        dtype: torch.dtype = torch.complex64,
        device: torch.device | str | int | None = None,
        engine: str = "auto",
        bit_order: str | None = None,
        validate: bool = True,
        features: Hashable | Sequence[Hashable] | None = None,
        keep: Hashable | Sequence[Hashable] | None = None,
        fill_null: float | None = None,
        transform: Any = None,
    ) -> None:
        self._encoding = Encoding(method, num_qubits, dtype, device, engine, bit_order, validate)
        self._converters = Converters(Columns(features, keep, fill_null, transform))
        self._register()

    def __call__(self, samples: Sequence[Any]) -> Any:
        if get_worker_info() is not None:
            with in_worker():
                converter, block = self._convert(samples)
            layout = copy(converter)
            layout.columns = Columns()  # without the transform, which stays where it is
            return self._parcel(block, layout)
        converter, block = self._convert(samples)
        device = self._encoding.default_device()
        batch = self._receive(block, converter, device)
        return Unpinned(batch) if device.type == "cuda" and pins_without_workers() else batch

    def _convert(self, samples: Sequence[Any]) -> tuple[Converter, Block]:
        if isinstance(samples, Mapping) or not len(samples):
            got = "one sample" if len(samples) else "no samples"
            raise InputError(
                f"QuantumCollator takes a list of samples, and got {got}. "
                "Give the DataLoader a batch_size."
            )
        return self._converters.convert(collate(samples))

    def _receive(self, block: Block, origin: Converter, device: torch.device) -> Any:
        transform = self._converters.columns.device_transform
        states = encode_features(
            block.features, self._encoding, transform, device, origin.name_column
        )
        return origin.assemble([states], kept_batches(block, device))[0]
