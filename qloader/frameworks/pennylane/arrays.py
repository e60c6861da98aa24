"""The few operations that the devices need on arrays of NumPy, autograd, JAX or torch.

Whatever is not simulation, such as joining angles or weighting words, runs in the user's own
library, so that library differentiates it. `qml.math` would take longer than a small circuit does.
"""

import importlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import autograd.numpy as anp
import numpy as np
import pennylane as qml
import torch
from autograd.tracer import Box, getval
from scipy.sparse import issparse
from torch import Tensor

from qloader.circuits.constants import on_device
from qloader.frameworks.pennylane.rules import UnsupportedError
from qloader.support.devices import first_gpu

_IMAGINARY = "an angle has an imaginary part, so the gate is not unitary."
_FEW = 4096  # numbers, of which a copy may stay in a cache

Frozen = tuple[bytes, str, tuple[int, ...]]


def library_of(arrays: Iterable[Any]) -> Any:
    """The module `torch`, `autograd.numpy` or `jax.numpy` if any array needs it, else `numpy`."""
    found = {_library(kind) for kind in set(map(type, arrays))} - {np}
    return found.pop() if found else np


def is_constant(array: Any) -> bool:
    """Whether it is a Python number or a NumPy array, which no library is following."""
    return _library(type(array)) is np


def is_followed(array: Any) -> bool:
    """Whether its library may come to ask for a derivative by it."""
    if isinstance(array, Tensor):
        return array.requires_grad and torch.is_grad_enabled()
    return qml.math.in_backprop(array)


def _library_for(kind: Any) -> Any:
    if issubclass(kind, Tensor):
        return torch
    if issubclass(kind, Box):
        return anp
    is_jax = kind.__module__.startswith(("jax.", "jaxlib.")) and not issubclass(kind, np.ndarray)
    return importlib.import_module("jax.numpy") if is_jax else np


_library: Callable[[type], Any] = lru_cache(maxsize=64)(_library_for)


def like(array: Any, other: Any) -> Any:
    """`array`, in a form that can be combined with `other`. Only torch needs a conversion."""
    return placed(array, other.device) if isinstance(other, Tensor) else array


def placed(array: Any, device: torch.device) -> Tensor:
    """A tensor on the device. A small array is copied only once, so a CUDA graph can hold it."""
    if isinstance(array, Tensor):
        return array.to(device)
    array = np.asarray(array)
    return on_device(array, device) if array.size <= _FEW else torch.tensor(array, device=device)


def beside(*arrays: Any) -> AbstractContextManager[Any]:
    """Have PennyLane make its constants on the GPU of these arrays, if any lies on one."""
    home = home_of(arrays)
    return nullcontext() if home.type == "cpu" else home


def dense(array: Any) -> Any:
    """A sparse matrix as an array, and likewise a list of autograd's numbers.

    PennyLane keeps such a list as an array of objects, in which autograd would not see them.
    """
    if isinstance(array, np.ndarray) and array.dtype == object:
        return anp.array(array.tolist())
    return array.toarray() if issparse(array) else array


def real(array: Any, problem: str = _IMAGINARY) -> Any:
    """Numbers of a complex type as real ones. An imaginary part is the error `problem`."""
    if isinstance(array, float):
        return array
    if not (array.is_complex() if isinstance(array, Tensor) else np.iscomplexobj(array)):
        return array
    library = library_of([array])
    if library.__name__ == "jax.numpy":  # a traced value cannot be read, so it poisons the result
        return library.where(array.imag == 0, array.real, np.nan)
    imaginary = array.imag if library is torch else np.asarray(getval(array)).imag
    if (abs(imaginary) > 1e-12).sum():
        raise UnsupportedError(problem)
    return library.real(array)


def stacked(parts: Sequence[Any], has_rows: bool) -> Any:
    """Arrays of one library and shape, side by side, as `(rows, numbers)` or `(1, numbers)`."""
    library = _library(type(parts[0]))
    if len(parts) == 1:
        joined = np.asarray(parts[0]) if library is np else parts[0]
    elif library in (np, anp):  # their `array` takes a fraction of the time of their `stack`
        joined = library.array(parts)
        joined = library.swapaxes(joined, 0, 1) if has_rows else joined
    else:
        joined = library.stack(list(parts), int(has_rows))
    rows = joined.shape[0] if has_rows else 1
    return joined.reshape(rows, int(np.prod(joined.shape[has_rows:])))


def concatenated(parts: Sequence[Any]) -> Any:
    """Matrices with equally many rows, side by side. Some may be constants."""
    library = library_of(parts)
    if library is torch:
        home = home_of(parts)
        parts = [placed(part, home) for part in parts]
    return library.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def product_state(factors: Sequence[tuple[Any, Sequence[Any]]], order: Sequence[Any]) -> Any:
    """The product of `(rows, 2**k)` vectors, each with its k wires. Other wires are in |0⟩."""
    wires = [wire for _, own in factors for wire in own]
    vectors = [vector for vector, _ in factors]
    if idle := [wire for wire in order if wire not in wires]:
        vectors.append(np.eye(1, 1 << len(idle)))
    product, *others = vectors
    for other in others:
        other = other if isinstance(other, Tensor) else like(other, product)
        product = like(product, other)[:, :, None] * other[:, None, :]
        product = product.reshape(product.shape[0], -1)
    if (wires := wires + idle) == list(order):
        return product
    table = product.reshape(-1, *[2] * len(wires))
    axes = [0, *(1 + wires.index(wire) for wire in order)]
    table = table.permute(axes) if isinstance(table, Tensor) else table.transpose(axes)
    return table.reshape(product.shape)


def home_of(arrays: Iterable[Any]) -> torch.device:
    """The GPU of the first tensor that lies on one, or else the CPU."""
    return first_gpu(arrays) or torch.device("cpu")


def frozen(array: Any) -> Frozen:
    """A constant array as a value that can be hashed."""
    array = np.asarray(array)
    return array.tobytes(), array.dtype.str, array.shape


def thawed(array: Frozen) -> Any:
    data, dtype, shape = array
    return np.frombuffer(data, dtype).reshape(shape).copy()[()]
