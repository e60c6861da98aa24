"""Device functions that move complex numbers."""

from typing import NamedTuple

import triton
import triton.language as tl


class Complex(NamedTuple):
    re: tl.tensor
    im: tl.tensor


@triton.jit
def _pack(value: Complex) -> tl.tensor:
    """A complex64 as one word, which moves in one instruction."""
    re, im = value.re.to(tl.uint32, bitcast=True), value.im.to(tl.uint32, bitcast=True)
    return re.to(tl.uint64) | (im.to(tl.uint64) << 32)


@triton.jit
def _unpack(word: tl.tensor) -> Complex:
    re, im = word.to(tl.uint32), (word >> 32).to(tl.uint32)
    return Complex(re.to(tl.float32, bitcast=True), im.to(tl.float32, bitcast=True))


@triton.jit
def load(reals: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Complex:
    if reals.dtype.element_ty == tl.float32:
        return _unpack(tl.load(reals.to(tl.pointer_type(tl.uint64)) + index, mask, 0))
    else:
        return Complex(tl.load(reals + 2 * index, mask, 0), tl.load(reals + 2 * index + 1, mask, 0))


@triton.jit
def store(reals: tl.tensor, index: tl.tensor, value: Complex, mask: tl.tensor) -> None:
    if reals.dtype.element_ty == tl.float32:
        tl.store(reals.to(tl.pointer_type(tl.uint64)) + index, _pack(value), mask)
    else:
        tl.store(reals + 2 * index, value.re, mask)
        tl.store(reals + 2 * index + 1, value.im, mask)


@triton.jit
def gather(value: Complex, index: tl.tensor) -> Complex:
    if value.re.dtype == tl.float32:
        return _unpack(tl.gather(_pack(value), index, 0))
    else:
        return Complex(tl.gather(value.re, index, 0), tl.gather(value.im, index, 0))


@triton.jit
def row_and_tile(n: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which tile of 2^TILE amplitudes is this program's, in states of n qubits."""
    bits = tl.maximum(n - TILE, 0)
    return (tl.program_id(0) >> bits).to(tl.int64), tl.program_id(0) & ((1 << bits) - 1)
