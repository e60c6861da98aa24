"""Call the kernels of the primitives. The times given to `spread` are rough nanoseconds."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qloader.engines.base import Writer
from qloader.engines.cpu.arrays import doubles
from qloader.engines.cpu.encodings import moments, normalize, product, quadratic
from qloader.engines.cpu.threads import spread
from qloader.engines.cpu.vectors import VECTOR_BYTES
from qloader.primitives import Couplings, Product, QuadraticPhase
from qloader.primitives.checks import largest_feature
from qloader.primitives.norms import as_parts, from_parts
from qloader.primitives.quadratic import term_qubits
from qloader.support.allocation import converted

_CONVERTED = 1 << 18  # how many features are converted at a time, to stay in the cache
_FLOATS = torch.float32, torch.float64
_AS_GIVEN = Couplings((), single=1.0, strength=0.0, centre=0.0, balanced=False)


def write_normalized(x: Tensor, states: Tensor, validate: bool) -> bool:
    if x.dtype not in _FLOATS or not x.is_contiguous():
        if x.is_complex():
            x, states = as_parts(x), states.view(states.dtype.to_real())
        rows = 1 + _CONVERTED // x.shape[1]
        chunks = zip(x.split(rows), states.split(rows), strict=True)
        return any([write_normalized(_floats(a), b, validate) for a, b in chunks])  # noqa: C419
    target = states.numpy()
    rows, size = target.shape
    parts = 1 + (size - 1) // normalize.PART
    arguments = x.numpy(force=True), target
    return spread(normalize.write, (rows, 2, parts), 15 + size / 6, parts, *arguments) and validate


def normalized_gradient(x: Tensor, grad: Tensor) -> Tensor:
    if x.is_complex():
        return from_parts(normalized_gradient(as_parts(x), as_parts(grad)))
    features, given = _floats(x).numpy(force=True), grad.contiguous().numpy(force=True)
    result, (rows, width) = np.empty_like(features), features.shape
    spread(normalize.gradient, (rows, 1, 1), 30 + width / 3, 0, features, given, result)
    return torch.from_numpy(result)


def _floats(x: Tensor) -> Tensor:
    """The features as contiguous float32, or as float64 where float32 could lose digits."""
    if x.dtype not in _FLOATS:
        return converted(x, torch.float32 if x.itemsize < 4 else torch.float64)
    return x if x.is_contiguous() else converted(x, x.dtype)


class ProductWriter:
    def __init__(self, primitive: Product) -> None:
        n = primitive.num_qubits
        low_bits = max(min(n, 4), (n + 1) // 2)
        frequency, largest = float(primitive.frequency), largest_feature(primitive)
        self.qubits = product.Qubits(primitive.big_endian, frequency, low_bits, largest)
        self.series, self.slopes = _series(primitive), _series(primitive.slopes())
        self.parts = 1 << max(n - product.PART_BITS, 0)
        self.tables = (1 << low_bits) + (1 << n - low_bits)
        self.row_ns = 30 + 2 * self.tables + 2**n / 8

    def __call__(self, x: Tensor, states: Tensor, validate: bool) -> bool:
        arguments = self.qubits, self.series, doubles(x), states.numpy()
        counts = x.shape[0], 1, self.parts
        return spread(product.write, counts, self.row_ns, 0, *arguments) and validate

    def gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        result, given = np.empty(x.shape), grad.contiguous().numpy(force=True)
        arguments = self.qubits, self.series, self.slopes, doubles(x), given, result
        spread(product.gradient, (len(result), 1, 1), 3 * self.row_ns, 3 * self.tables, *arguments)
        return torch.from_numpy(result)


product_writer = cache(ProductWriter)


def _series(primitive: Product) -> np.ndarray:
    waves = (each for pair in zip(primitive.cosines, primitive.sines, strict=True) for each in pair)
    return np.array([primitive.constant, *waves], np.complex128)


@cache
def quadratic_writer(primitive: QuadraticPhase, from_zero: bool = True) -> Writer:
    n, repeats, given = primitive.num_qubits, primitive.repeats, primitive.couplings or _AS_GIVEN
    layers = quadratic.Layers(
        n, repeats, primitive.closed, from_zero, _term_bits(n, primitive.big_endian),
        np.array(given.pairs, np.int64).reshape(-1, 2),
        (float(given.single), float(given.strength), float(given.centre), -0.5 * given.balanced),
        largest_feature(primitive),
    )  # fmt: skip
    high_bits = max(n - quadratic.PART_BITS, 0)
    rounds, parts = repeats * ((high_bits + 3) // 2), 1 << high_bits
    row_ns = 100 + repeats * 2**n

    def write(x: Tensor, states: Tensor, validate: bool) -> bool:
        counts, arguments = (states.shape[0], rounds, parts), (layers, doubles(x), states.numpy())
        return spread(quadratic.write, counts, row_ns, 0, *arguments) and validate

    return write


def phase_moments(primitive: QuadraticPhase, layers: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    n, sums = primitive.num_qubits, []
    bits, work = _term_bits(n, primitive.big_endian), moments.SIDE * (n + 1) * VECTOR_BYTES // 16
    for states, grad in layers:
        sums.append(np.zeros((len(states), len(bits) + 1)))
        arguments = n, bits, states.numpy(force=True), grad.numpy(force=True), sums[-1]
        spread(moments.add, (len(states), 1, 1), 50 + 2**n / 2, work, *arguments)
    return torch.from_numpy(np.sum(sums, 0))


@cache
def _term_bits(n: int, big_endian: bool) -> np.ndarray:
    qubits = np.array(term_qubits(n), np.int64)
    return np.array(n - 1 - qubits if big_endian else qubits[:, ::-1], order="C")


def hadamard(states: Tensor) -> Tensor:
    """Apply H to every qubit in place, as one layer of a `QuadraticPhase` with no phases."""
    primitive = QuadraticPhase(states.shape[1].bit_length() - 1, big_endian=False, closed=True)
    quadratic_writer(primitive, from_zero=False)(torch.empty(1, 0, device="cpu"), states, False)
    return states
