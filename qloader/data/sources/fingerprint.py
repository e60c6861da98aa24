"""Hashes by which a checkpoint, another rank or a later epoch knows the data."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from qloader.data.columns.values import (
    as_row,
    as_values,
    fixed_width_values,
    has_csr_form,
    holds_objects,
    is_list,
    number_type,
    on_host,
)


def short_hash(digests: Iterable[bytes]) -> str:
    return sha256(b"".join(digests)).hexdigest()[:16]


def digest_rows(column: Any) -> bytes:
    """Hash a column's values, whatever memory they lie in. Checkpoints rely on the result."""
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


def checksum(column: Any) -> bytes:
    """Hash whatever can be edited in place, at the speed of memory. Objects count by identity."""
    if isinstance(column, pa.DictionaryArray):
        return checksum(column.indices)
    if isinstance(column, pa.ExtensionArray):
        return checksum(column.storage)
    if isinstance(column, pa.StructArray):
        return b"".join(map(checksum, column.flatten()))
    if isinstance(column, pa.Array):
        return xxh3_128(fixed_width_values(column) or b"").digest()
    if has_csr_form(column):
        return b"".join(map(checksum, (column.data, column.indices, column.indptr)))
    if not isinstance(column := on_host(column), np.ndarray):
        return b""
    if column.dtype.kind == "T":  # NumPy's strings of any length lie outside the array
        return digest_rows(column)
    values = np.asarray(column).ravel("K")
    hashed = xxh3_128(values.tobytes() if values.dtype.hasobject else values.view(np.uint8).data)
    return hashed.digest() + np.ma.getmask(column).tobytes()


def _content(value: Any) -> bytes:
    # The repr of most other objects holds an address.
    if isinstance(value, str | bytes):
        return repr(value).encode()
    row = as_row(value)
    return b"" if row is None else np.asarray(row).tobytes()
