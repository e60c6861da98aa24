"""Turn whatever the user passed into a `(rows, width)` tensor of real numbers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qloader.errors import InputError, RowError

_CHUNK_BYTES = 8 << 20


def as_tensor(x: Any) -> Tensor:
    """A tensor of the same values, sharing their memory where it can."""
    if not isinstance(x, Tensor):
        is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
        x = torch.from_dlpack(x) if is_foreign else _from_numpy(_as_array(x))
    if x.is_complex():
        raise InputError(f"Features are real numbers, but these are {x.dtype}.")
    if x.layout != torch.strided:
        x = x.to_dense()
    return x.float() if x.dtype.itemsize == 1 and x.is_floating_point() else x


def as_rows(x: Tensor, one_per_row: bool = False) -> Tensor:
    """Flatten all axes but the first. A single axis is one row, or else one value per row."""
    if x.ndim == 2:
        return x
    if x.ndim > 2:
        return x.flatten(1)
    return x.reshape(x.numel(), 1) if one_per_row else x.reshape(1, x.numel())


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Move rows. Large host data goes through pinned chunks, which overlap with their copies."""
    if x.device == device:
        return x
    if device.type != "cuda" or not x.is_cpu or x.nbytes < _CHUNK_BYTES // 4 or x.is_pinned():
        return x.to(device)
    moved = torch.empty(x.shape, dtype=x.dtype, device=device)
    axis = int(x.nbytes > len(x) * _CHUNK_BYTES)  # very wide rows are cut across
    chunks = math.ceil(x.nbytes / _CHUNK_BYTES)
    for source, target in zip(x.chunk(chunks, axis), moved.chunk(chunks, axis), strict=True):
        pinned = torch.empty(source.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        target.copy_(pinned.copy_(source), non_blocking=True)
    return moved


def _as_array(x: Any) -> np.ndarray:
    if np.ma.is_masked(x):
        x = x.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(x)
    except ValueError:
        shapes = [np.shape(np.asarray(row, dtype=object)) for row in x]
        row = next((row for row, shape in enumerate(shapes) if shape != shapes[0]), 0)
        problem = f"its shape is {shapes[row]}, but row 0's is {shapes[0]}. Rows need equal sizes."
        raise RowError(row, problem if row else "its lists have different lengths.") from None
    if array.dtype == object and array.ndim and not any(isinstance(v, str) for v in array.flat):
        if array.size and isinstance(array.flat[0], list | np.ndarray):  # a column of lists
            return _as_array(array.tolist())
        try:
            return array.astype(np.float64)  # decimals, mixed columns, and None as NaN
        except (TypeError, ValueError):
            pass
    if array.dtype.kind not in "biufc":
        kind = "text" if array.dtype.kind in "SUT" else array.dtype
        raise InputError(f"Features are real numbers, but this {type(x).__name__} holds {kind}.")
    return array


def _from_numpy(array: np.ndarray) -> Tensor:
    """Copy only what torch cannot view: other byte orders, long doubles, negative strides."""
    dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    array = array.astype(dtype, copy=False)
    if not array.flags.aligned or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)
