"""Device functions that the kernels share.

An angle is held as a *turn*: an integer whose whole range is one full circle. Turns add with
wrap-around and no rounding, so a sum of many large angles loses nothing.
"""

import math

import triton
import triton.language as tl

from qloader.primitives import checks


@triton.jit
def to_turn(x: tl.tensor, FREQUENCY: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    """FREQUENCY·x radians as a turn, as wide as the float type REAL."""
    turns = x.to(tl.float64) * (FREQUENCY / math.tau)
    # Adding 1.5·2^k rounds to a multiple of 2^(k-52), and leaves that multiple in the low bits.
    fraction = turns - ((turns + 1.5 * 2.0**52) - 1.5 * 2.0**52)
    if REAL == tl.float32:
        return (fraction + 1.5 * 2.0**20).to(tl.int64, bitcast=True).to(tl.int32)
    else:
        return (fraction + 1.5 * 2.0**2).to(tl.int64, bitcast=True) << 14


@triton.constexpr_function
def _taylor(power: int) -> float:
    """The coefficient of x^power in cos x + sin x."""
    return (-1) ** (power // 2) / math.factorial(power)


@triton.jit
def cis(turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Cosine and sine of a turn, from their series about the nearest quarter turn."""
    BITS: tl.constexpr = turn.dtype.primitive_bitwidth
    REAL: tl.constexpr = tl.float32 if BITS == 32 else tl.float64
    TERMS: tl.constexpr = 5 if BITS == 32 else 8
    angle = (turn << 2).to(REAL) * (math.tau / 4 / 2.0**BITS)
    square = angle * angle
    cos = tl.full((), _taylor(2 * TERMS - 2), REAL)
    sin = tl.full((), _taylor(2 * TERMS - 1), REAL)
    for k in tl.static_range(TERMS - 2, -1, -1):
        cos = cos * square + _taylor(2 * k)
        sin = sin * square + _taylor(2 * k + 1)
    sin *= angle
    nearest = turn + (1 << (BITS - 3))  # its top two bits count quarter turns
    odd = (nearest << 1) < 0
    cos, sin = tl.where(odd, sin * -1, cos), tl.where(odd, cos, sin)
    return tl.where(nearest < 0, cos * -1, cos), tl.where(nearest < 0, sin * -1, sin)


@triton.jit
def multiply(
    a_re: tl.tensor, a_im: tl.tensor, b_re: tl.tensor, b_im: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re


@triton.jit
def bit(index: tl.tensor, k: tl.tensor) -> tl.tensor:
    return (index >> k) & 1


@triton.jit
def parity(value: tl.tensor) -> tl.tensor:
    """1 where an odd number of bits are set."""
    value ^= value >> 16
    value ^= value >> 8
    return (0x6996 >> ((value ^ (value >> 4)) & 15)) & 1


@triton.jit
def spread(position: tl.tensor, LOW: tl.constexpr, GAP: tl.constexpr) -> tl.tensor:
    """Open a gap of GAP zero bits above the LOW lowest."""
    if GAP == 0:
        return position
    else:
        return position % (1 << LOW) + (position // (1 << LOW)) * (1 << (LOW + GAP))


@triton.jit
def beyond(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Which values are NaN, or no smaller than LIMIT."""
    return ~(tl.abs(x.to(tl.float64)) < tl.full((), LIMIT, tl.float64))


@triton.jit
def not_angle(x: tl.tensor) -> tl.tensor:
    return beyond(x, checks.LARGEST_ANGLE)


@triton.jit
def report(flag: tl.tensor, checked: tl.tensor, bad: tl.tensor) -> None:
    tl.store(flag + tl.zeros(bad.shape, tl.int32), 1, mask=tl.where(bad, checked, 0) != 0)
