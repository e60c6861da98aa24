"""`QuantumMapper`: adds the column `state`, in `datasets.map` and Ray Data's `map_batches`."""

import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import get_worker_info

from qloader.columns.batches import columns_of, row_count
from qloader.columns.choice import STATE, Columns
from qloader.encoding.methods import Method
from qloader.encoding.plan import Encoding
from qloader.errors import InputError, RowError
from qloader.integrations.blocks import Converters, encode_features
from qloader.integrations.callers import Call, describe_call
from qloader.integrations.fingerprint import code_digest
from qloader.integrations.stored import as_arrow, interleaved
from qloader.libraries import is_instance

# Raise this with any change to the states or their layout, so that cached maps are made again.
VERSION = 1

_IMPORTED_BY = os.getpid()
_LAZY_ROW, _LAZY_BATCH = (f"datasets.formatting.formatting.Lazy{kind}" for kind in ("Row", "Batch"))


class QuantumMapper:
    """Adds the column `state` to a row or a batch, for `as_states` to read back.

    A state is stored as a flat list of interleaved real and imaginary parts, in the encoding's
    precision. It is encoded on the GPU where there is one, except in a forked process or a
    `DataLoader`'s worker. The arguments are those of `QuantumDataLoader`.

    >>> from datasets import Dataset
    >>> data = Dataset.from_dict({"x": [[0.0, 2.0], [-1.0, 0.0]], "label": [7, 8]})
    >>> data.map(QuantumMapper("amplitude"), batched=True, remove_columns="x")[0]
    {'label': 7, 'state': [0.0, 0.0, 1.0, 0.0]}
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
        fill_null: float | None = None,
        transform: Any = None,
    ) -> None:
        self._encoding = Encoding(method, num_qubits, dtype, device, engine, bit_order, validate)
        self._converters = Converters(Columns(features, (), fill_null, transform))

    def __getstate__(self) -> dict[str, Any]:
        # `map` caches by this pickle, in which an imported function is only a name.
        code = code_digest(self._converters.columns.transform)
        return vars(self) | {"_fingerprint": (VERSION, code)}

    def __call__(self, batch: Any) -> Any:
        call = describe_call(sys._getframe(1))
        if isinstance(batch, Mapping):
            return self._map_dict(batch, call)
        if is_instance(batch, "pandas.DataFrame"):
            return batch.assign(**{STATE: list(self._states(batch, call))})
        if isinstance(batch, pa.Table):
            return batch.append_column(STATE, as_arrow(self._states(batch, call)))
        if isinstance(batch, pa.RecordBatch):
            return batch.append_column(STATE, as_arrow(self._states(batch, call)).combine_chunks())
        if is_instance(batch, "polars.DataFrame"):
            states = pa.table({STATE: as_arrow(self._states(batch.to_arrow(), call))})
            return batch.hstack(type(batch)(states))
        raise InputError(
            f"QuantumMapper takes named columns, not a {type(batch).__name__}. Choose columns with "
            "features= rather than input_columns=, or pass a bare array to qloader.encode."
        )

    def _map_dict(self, batch: Any, call: Call) -> dict[str, Any]:
        is_lazy = is_instance(batch, _LAZY_ROW, _LAZY_BATCH)
        batched = is_instance(batch, _LAZY_BATCH) if is_lazy else call.batched
        if batched is None:
            batched = self._is_batch(batch)
        rows = _as_batch(batch, batched, is_lazy, call)
        if is_lazy and batched and call.merges:
            # `map` copies a returned array twice, and writes an Arrow column of its input as it is.
            batch[STATE] = as_arrow(self._states(rows, call, briefly=True))
            return {}
        states = self._states(rows, call)
        added = {STATE: states if batched else states[0]}
        # Columns that are returned would be written again, and escape `remove_columns`.
        return added if is_lazy or call.merges else {**batch, **added}

    def _is_batch(self, columns: Mapping[Hashable, Any]) -> bool:
        """Tell a batch by its shape, where the first axis is rows, as it is for `encode`."""
        if not all(map(_is_list, columns.values())) or len(set(map(len, columns.values()))) > 1:
            return False
        names = self._converters.columns.features or columns
        firsts = [item for name in names for item in columns.get(name, ())[:1]]
        is_flat = all(isinstance(item, int | float) or np.shape(item) == () for item in firsts)
        has_one_column = len(self._converters.columns.features or [None]) == 1
        if firsts and is_flat and has_one_column and self._encoding.method != "basis":
            raise InputError(
                "Cannot tell whether this flat list is one row's features or a batch with one "
                "feature in each row. Pass the mapper itself to map, with batched=True or False, "
                "or call it on a batch with a list for each row, as in {'x': [[0.1, 0.2]]}."
            )
        return True

    def _states(self, batch: Any, call: Call, briefly: bool = False) -> np.ndarray:
        if STATE in columns_of(batch):
            raise InputError(
                f"There is already a column named {STATE!r}, which is where the states go. "
                "Rename it, or remove it first."
            )
        if not row_count(batch):
            return interleaved(torch.empty(0, 0, dtype=self._encoding.dtype, device="cpu"))
        if call.first_row == 0:  # another data set may have other shapes
            self._converters = Converters(self._converters.columns)
        device, transform = self._device(), self._converters.columns.device_transform
        try:
            converter, block = self._converters.convert(batch)
            locate = converter.name_column
            states = encode_features(block.features, self._encoding, transform, device, locate)
        except RowError as error:
            error.row += call.first_row or 0
            if call.first_row is None:
                error.problem += " (The row is counted within its batch.)"
            raise
        return interleaved(states, briefly)

    def _device(self) -> torch.device:
        is_forked = os.getpid() != _IMPORTED_BY
        if is_forked:
            torch.set_num_threads(1)  # the parent's threads are gone, and torch would wait for them
        if is_forked or get_worker_info() is not None:
            return torch.device("cpu")
        return self._encoding.default_device()


def _as_batch(batch: Any, batched: bool, is_lazy: bool, call: Call) -> Any:
    """Return the rows as a batch, from their Arrow table wherever that still holds them."""
    if call.table is not None:
        return call.table
    if is_lazy and batch.keys_to_format == set(batch) == set(batch.pa_table.column_names):
        return batch.pa_table
    return dict(batch) if batched else {name: [value] for name, value in batch.items()}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | pa.Array | pa.ChunkedArray) or bool(
        getattr(value, "ndim", 0)
    )
