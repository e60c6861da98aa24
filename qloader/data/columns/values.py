"""One column's values, whichever library holds them: what they are, and their first row's shape."""

from contextlib import suppress
from copy import deepcopy
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, auto
from operator import attrgetter
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from qloader.errors import InputError
from qloader.support.libraries import is_instance

# A tensor here is always on a GPU, since others become arrays. An array of objects has one axis.
ColumnValues: TypeAlias = pa.Array | np.ndarray | Tensor

MAX_WIDTH = 2**26

_IMMUTABLE = {str, bytes, int, float, bool, type(None), Decimal, date, datetime}
_BRIEF_BYTES = 1 << 17  # so many are copied faster than the GIL is released and taken back
_NUMPY_KEEPS_GIL = 500  # NumPy releases it to copy more values than this
_ARROW_NUMBERS = set(map(np.dtype, "bBhHiIqQfd"))
_form = attrgetter("dtype", "shape")


class Kind(Enum):
    """What a row of a column holds."""

    FLOAT = auto()
    INTEGER = auto()
    ARRAY = auto()
    IMAGE = auto()
    OTHER = auto()


def as_values(column: Any) -> ColumnValues:
    """Return a column in one of the three forms that later steps know, without a copy if it can."""
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, pa.ChunkedArray):
        if not len(column):
            return pa.nulls(0, column.type)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, Tensor):
        column = column.detach().to_dense()
        return on_host(column) if column.is_cpu else column
    if isinstance(column, np.ndarray) and column.dtype != object:
        return np.asarray(column) if isinstance(column, np.matrix) else column
    if hasattr(column, "toarray"):  # SciPy's sparse matrices
        check_width(column.shape[-1], "The sparse matrix's row")
        return column.toarray()
    return _from_list(column.tolist() if hasattr(column, "tolist") else list(column))


def as_arrow(column: Any) -> pa.Array:
    """Return a column as one Arrow array."""
    values = as_values(column)
    if isinstance(values, pa.Array):
        return values
    values = on_host(values)
    if values.ndim > 1 or values.dtype.kind in "OT":
        return pa.array(values.tolist(), from_pandas=True)
    return pa.array(np.require(values, values.dtype.newbyteorder("="), "A"))


def on_host(column: np.ndarray | Tensor) -> np.ndarray:
    """Return a column's exact values as a NumPy array."""
    if not isinstance(column, Tensor):
        return column
    if column.is_floating_point() and column.itemsize < 4 and column.dtype != torch.float16:
        column = column.float()  # NumPy has no bfloat16 or float8
    return column.numpy(force=True)


def _from_list(rows: list[Any]) -> ColumnValues:
    first = first_present(rows)
    has_arrays = isinstance(first, list) and any(isinstance(item, np.ndarray) for item in first[:1])
    # NumPy and Arrow would read masked rows without their masks.
    if holds_masked(rows) or (has_arrays and any(holds_masked(r) for r in rows if type(r) is list)):
        return as_objects(rows)
    try:
        if isinstance(first, Tensor) and len({row.dtype for row in rows}) == 1:
            return as_values(torch.stack(rows))
        if isinstance(first, np.ndarray):
            array = _stack(rows, first)
        elif isinstance(first, list | tuple | int | float | np.number | np.bool_):
            array = pa.array(rows)
        else:
            return as_objects(rows)
        if not holds_objects(array) and number_type(array) is not None:
            return array
    except (AttributeError, OverflowError, RuntimeError, TypeError, ValueError, pa.ArrowException):
        pass  # rows that differ stay objects, and the step that needs them alike names the row
    return as_objects(rows)


def _stack(rows: list[Any], first: np.ndarray) -> np.ndarray:
    """Like `np.array(rows)`. Wide rows go through Arrow, as NumPy releases the GIL for each."""
    is_wide = first.ndim == 1 and first.size > _NUMPY_KEEPS_GIL and first.dtype in _ARROW_NUMBERS
    if not is_wide or set(map(type, rows)) != {np.ndarray} or len(set(map(_form, rows))) > 1:
        return np.array(rows)
    lists = pa.array(rows, pa.large_list(pa.from_numpy_dtype(first.dtype)))
    return np.ndarray((len(rows), first.size), first.dtype, lists.buffers()[-1])


def as_objects(rows: Any) -> np.ndarray:
    """Return one object for each row, where `np.array` would look inside them."""
    return np.fromiter(rows, object, len(rows))


def copy_into(target: np.ndarray, values: np.ndarray) -> None:
    """Fill a contiguous array, and keep the GIL if that is brief."""
    is_plain = values.dtype == target.dtype != object and values.flags.c_contiguous
    if is_plain and values.nbytes <= _BRIEF_BYTES and values.shape == target.shape:
        target.ravel().view(np.uint8).data[:] = values.ravel().view(np.uint8).data
    else:
        np.copyto(target, values, casting="safe")


def copy_objects(rows: np.ndarray) -> np.ndarray:
    """Return objects that can be edited in place with no effect on these."""
    return rows if set(map(type, rows)) <= _IMMUTABLE else as_objects([*map(_copy, rows)])


def _copy(value: Any) -> Any:
    """`deepcopy`, many times faster for what columns mostly hold."""
    kind = type(value)
    if kind is dict:
        return {key: _copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(value if set(map(type, value)) <= _IMMUTABLE else map(_copy, value))
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, Tensor):  # on a GPU, the copy would run on the wrong stream
        return value.clone() if value.is_cpu else value
    if is_instance(value, "PIL.Image.Image") and not getattr(value, "is_animated", False):
        image = value.copy()
        image.format, image.filename = value.format, getattr(value, "filename", "")
        return image
    with suppress(Exception):  # a lock or an open file has no copy
        return deepcopy(value)
    return value


def first_present(rows: Any) -> Any:
    """Return the first row that is not None."""
    return next((row for row in rows if row is not None), None)


def holds_masked(rows: Any) -> bool:
    """Whether any of some Python rows is a masked array."""
    return any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, rows)))


def has_csr_form(value: Any) -> bool:
    """Whether it is a sparse matrix, SciPy's or another library's, which `tocsr` converts."""
    return hasattr(type(value), "tocsr")


def holds_objects(values: ColumnValues) -> TypeGuard[np.ndarray]:
    """Whether the rows are Python objects."""
    return isinstance(values, np.ndarray) and values.dtype == object


def unwrap(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type that an extension type or an encoding stands for."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return unwrap(arrow_type.storage_type)
    if isinstance(arrow_type, pa.DictionaryType | pa.RunEndEncodedType):
        return unwrap(arrow_type.value_type)
    return arrow_type


def is_list(arrow_type: pa.DataType) -> bool:
    """Whether this is any of Arrow's five list types."""
    return hasattr(arrow_type, "value_field") and not pa.types.is_map(arrow_type)


def leaf_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type of the values inside any depth of lists."""
    arrow_type = unwrap(arrow_type)
    return leaf_type(arrow_type.value_type) if is_list(arrow_type) else arrow_type


def fixed_width_values(values: pa.Array) -> pa.Buffer | None:
    """Return the memory of numbers or dates, which may be a view of a NumPy array's."""
    if not pa.types.is_primitive(values.type) or values.type in (pa.bool_(), pa.null()):
        return None
    size = values.type.byte_width
    return values.buffers()[1].slice(values.offset * size, len(values) * size)


def numpy_type(number: pa.DataType) -> np.dtype:
    """Return an Arrow number type's twin. In pyarrow 21, `to_pandas_dtype` imports pandas."""
    return np.dtype(f"float{number.bit_width}" if pa.types.is_floating(number) else str(number))


def number_type(values: ColumnValues) -> np.dtype | None:
    """Return the NumPy type that holds a column's numbers, or None if it holds something else."""
    if isinstance(values, Tensor):
        return on_host(torch.empty(0, dtype=values.dtype, device="cpu")).dtype
    if isinstance(values, pa.Array):
        leaf = leaf_type(values.type)
        if pa.types.is_decimal(leaf):
            return np.dtype(np.float64)
        if pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf):
            return numpy_type(leaf)
        return None
    if holds_objects(values):
        row = as_row(first_present(values))
        return None if row is None else number_type(row)
    if values.dtype == np.longdouble:
        return np.dtype(np.float64)
    return plain_type(values.dtype) if values.dtype.kind in "biufc" else None


def plain_type(dtype: np.dtype) -> np.dtype:
    """Drop a foreign byte order, and C's second uint64, which torch does not know."""
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")


def as_row(row: Any) -> np.ndarray | None:
    """Return one Python row as an array of numbers, or None if it is not one."""
    if isinstance(row, Tensor):
        return on_host(row)
    if isinstance(row, Decimal):
        return np.asarray(float(row))
    is_plain = isinstance(row, np.ndarray | np.generic | list | tuple | int | float | complex)
    if not (is_plain or is_instance(row, "pandas.Series")):
        return None
    try:
        is_masked = holds_masked(row if isinstance(row, list | tuple) else [row])
        array = np.ma.asarray(row) if is_masked else np.asarray(row)
    except (RuntimeError, TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biufc" else None


def kind_of(values: ColumnValues) -> Kind:
    """Tell what a column holds, from its type, or from its first row if it holds objects."""
    if isinstance(values, pa.Array):
        arrow_type = unwrap(values.type)
        if pa.types.is_struct(arrow_type) and set(arrow_type.names) == {"bytes", "path"}:
            return Kind.IMAGE
        if is_spark_vector(values):
            return Kind.ARRAY
        nested = is_list(arrow_type)
    elif holds_objects(values):
        row = first_present(values)
        is_stored_image = isinstance(row, dict) and row.keys() == {"bytes", "path"}
        if is_stored_image or is_instance(row, "PIL.Image.Image"):
            return Kind.IMAGE
        nested = bool(getattr(as_row(row), "ndim", 0))
    else:
        nested = values.ndim > 1
    if (dtype := number_type(values)) is None:
        return Kind.OTHER
    return Kind.ARRAY if nested else Kind.FLOAT if dtype.kind in "fc" else Kind.INTEGER


def is_spark_vector(values: ColumnValues) -> bool:
    is_struct = isinstance(values, pa.StructArray)
    return is_struct and set(values.type.names) == {"type", "size", "indices", "values"}  # type: ignore[union-attr]


def describe(values: ColumnValues) -> str:
    """Name a column's type for a message."""
    if kind_of(values) is Kind.IMAGE:
        return "image"
    if isinstance(values, pa.Array):
        return str(values.type)
    if holds_objects(values):
        row = first_present(values)
        return f"{row.dtype} array" if hasattr(row, "dtype") else type(row).__name__
    dtype = "text" if isinstance(values, np.ndarray) and values.dtype.kind == "U" else values.dtype
    return f"{dtype}{list(values.shape[1:]) or ''}"


def check_width(width: int, what: str) -> None:
    """Refuse a row that is too wide, before memory is spent on it."""
    if width > MAX_WIDTH:
        raise InputError(
            f"{what} has {width:,} values, and the limit for a row is {MAX_WIDTH:,}. "
            "Store smaller rows."
        )


def weigh(value: Any) -> int:
    """Estimate an object's bytes alike on every machine, since the shuffle depends on them."""
    if isinstance(value, str | bytes):
        return 56 + len(value)
    if isinstance(value, dict):
        return 184 + sum(map(weigh, value.values()))
    if isinstance(value, list | tuple):
        return 56 + sum(map(weigh, value))
    if is_instance(value, "PIL.Image.Image"):
        return 512 + 4 * value.width * value.height
    return 40 + getattr(value, "nbytes", 0)
