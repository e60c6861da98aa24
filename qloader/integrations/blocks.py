"""One batch at a time: its columns to a block, and the block's features to states."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qloader.columns.batches import columns_of, snapshot
from qloader.columns.block import Block, Column
from qloader.columns.choice import Columns
from qloader.columns.converter import Converter
from qloader.columns.transformers import apply_function, blame_function
from qloader.encoding.plan import Encoding
from qloader.encoding.rows import as_tensor, to_device
from qloader.errors import InputError, RowError


class Converters:
    """Holds all batches with the same columns to the first one's shapes. A copy starts anew."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._made: dict[tuple[Hashable, ...], Converter] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Converters, (self.columns,)

    def convert(self, batch: Any) -> tuple[Converter, Block]:
        """Convert a batch that has rows. A `RowError` counts within it."""
        key = (type(batch), *columns_of(batch))
        if key not in self._made:
            self._made[key] = Converter(self.columns, batch)
        try:
            return self._made[key], self._made[key].block(batch)
        except RowError as error:
            with suppress(InputError):
                Converter(self.columns, batch).block(batch)  # the batch is sound in itself
                error.problem += " For another data set, make another collator or mapper."
            raise


def encode_features(
    features: Column,
    encoding: Encoding,
    transform: Callable[[Tensor], Tensor] | None,
    device: torch.device,
    locate: Callable[[RowError], None],
) -> Tensor:
    """Encode a block's features on the current stream. `locate` gives an error its place."""
    if transform is not None:  # it may work in place, and the features may be the user's memory
        features = snapshot(features)
    rows = apply_function(transform, to_device(as_tensor(features), device))
    try:
        return encoding.plan(rows.shape[1], device).run(rows, encoding.validate)
    except RowError as error:
        if transform is not None:
            blame_function(error)
        locate(error)
        raise


def kept_batches(block: Block, device: torch.device) -> dict[Hashable, Any]:
    """The kept columns as `assemble` takes them: numbers on the device, and the rest as lists."""
    return {name: [_kept(column, device)] for name, column in block.kept.items()}


def _kept(column: Column, device: torch.device) -> Tensor | list[Any]:
    if isinstance(column, Tensor):
        return column.to(device)
    if column.dtype == object:
        return column.tolist()
    writable = np.require(column, requirements=["C", "W"])  # which Arrow's memory is not
    return torch.from_numpy(writable).to(device)
