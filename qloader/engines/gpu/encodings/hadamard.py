"""Hadamard gates on the index bits of a tile, as matrix products or as butterflies."""

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import parity


@triton.constexpr_function
def damping(mask: int) -> float:
    """The power of two that scales a transform of these bits: 2^(-bits/2), rounded down."""
    return 0.5 ** ((mask.bit_count() + 1) // 2)


@triton.jit
def halves(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two float16 parts whose sum keeps 22 bits of a float32 below 65,504."""
    high = value.to(tl.float16)
    return high, (value - high.to(tl.float32)).to(tl.float16)


@triton.jit
def double_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a·b in float64. Under the default precision, Triton 3.6 and 3.7 fail on gfx942."""
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _matrix(SIZE: tl.constexpr, MASK: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    """H on the bits in MASK and the identity on the others. It is exact in float16."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    entry = tl.where(parity(i & j & MASK) == 0, damping(MASK), -damping(MASK))
    entry = tl.where((i ^ j) & ((SIZE - 1) ^ MASK) == 0, entry, 0.0)
    return entry.to(tl.float16 if REAL == tl.float32 else REAL)


@triton.jit
def _product(tile: tl.tensor, MASK: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    matrix = _matrix(tile.shape[AXIS], MASK, tile.dtype)
    if tile.dtype == tl.float64:
        return double_dot(tile, matrix) if AXIS else double_dot(matrix, tile)
    else:
        high, low = halves(tile)  # the small part goes first, as matrix units truncate their sums
        if AXIS:
            return tl.dot(high, matrix, tl.dot(low, matrix))
        else:
            return tl.dot(matrix, high, tl.dot(matrix, low))


@triton.jit
def _butterflies(tile: tl.tensor, MASK: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    SHAPE: tl.constexpr = tile.shape
    STEP: tl.constexpr = 1 if AXIS else SHAPE[1]
    for k in tl.static_range(12):
        if (MASK >> k) & 1:
            pairs = tile.reshape(tile.numel // (2 * STEP << k), 2, STEP << k)
            zero, one = pairs.permute(0, 2, 1).split()
            tile = tl.join(zero + one, zero - one).permute(0, 2, 1).reshape(SHAPE)
    return tile * damping(MASK)


@triton.jit
def _along(
    tile: tl.tensor, MASK: tl.constexpr, AXIS: tl.constexpr, MATRIX_UNITS: tl.constexpr
) -> tl.tensor:
    if MASK == 0:
        return tile
    elif MATRIX_UNITS:
        return _product(tile, MASK, AXIS)
    else:
        return _butterflies(tile, MASK, AXIS)


@triton.jit
def hadamard(tile: tl.tensor, MASKS: tl.constexpr, MATRIX_UNITS: tl.constexpr) -> tl.tensor:
    """Transform the bits MASKS[axis] of each axis of a real tile, and scale by their `damping`."""
    return _along(_along(tile, MASKS[1], 1, MATRIX_UNITS), MASKS[0], 0, MATRIX_UNITS)
