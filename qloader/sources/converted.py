"""What tables and streams have in common: a converter makes their blocks."""

from collections.abc import Hashable, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from qloader.columns.converter import Converter
from qloader.columns.values import as_row, as_values, holds_objects, is_list, number_type, on_host
from qloader.sources.base import Source

BLOCK_BYTES = 4 * 2**20
PROBE_ROWS = 32  # enough to see whether a kept column of lists is ragged
_OBJECT_BYTES = 256


class Converted(Source):
    """A source whose raw batches go through a `Converter`."""

    def __init__(self, name: str, converter: Converter, repeats: bool) -> None:
        """`repeats` tells whether every process sees the same first rows."""
        self.name = name
        self.converter = converter
        self.width = converter.width
        # Ranks that disagreed about a row's size would disagree about whose rows are whose.
        sizes = converter.object_bytes.values()
        objects = sum(sizes) if repeats else _OBJECT_BYTES * len(sizes)
        self.row_bytes = max(1, converter.row_bytes + objects)
        self.working_bytes = max(1, converter.working_bytes + objects)
        self.step = max(1, BLOCK_BYTES // self.working_bytes)  # the rows in a block

    def assemble(self, states: Sequence[Tensor], kept: dict[Hashable, list[Any]]) -> list[Any]:
        return self.converter.assemble(states, kept)

    def identity(self) -> dict[str, Any]:
        return {"width": self.width, "row_bytes": self.row_bytes}


def digest_rows(column: Any) -> bytes:
    """Hash a column's values, whatever memory they lie in."""
    values = as_values(column)
    while isinstance(values, pa.Array) and is_list(values.type):
        values = values.flatten()
    if isinstance(values, pa.ExtensionArray):
        return digest_rows(values.storage)
    if isinstance(values, pa.Array):
        is_plain = pa.types.is_primitive(values.type) and number_type(values) is not None
        if not is_plain:
            return sha256(repr(values.to_pylist()).encode()).digest()
        values = values.to_numpy(zero_copy_only=False)
    values = on_host(values)
    if holds_objects(values) or values.dtype.kind == "T":
        return sha256(b"".join(map(_content, values))).digest()
    return sha256(np.asarray(values).tobytes()).digest()


def _content(value: Any) -> bytes:
    # The repr of most other objects holds an address.
    if isinstance(value, str | bytes):
        return repr(value).encode()
    row = as_row(value)
    return b"" if row is None else row.tobytes()
