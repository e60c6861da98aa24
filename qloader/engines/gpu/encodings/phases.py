"""The phase θ(b) of a `QuadraticPhase` over a tile, as the integer turns of `arithmetic.py`.

θ is a sum over single bits and pairs of bits. Split an index into groups of bits. Each group then
has its `own` terms and each two groups their `cross` terms, so most sums run along one axis only.

A group is passed as a tensor of indices and the mask of its bits. `source` is a pair: pointers to
the rows' coefficients, and their stride.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import bit, to_turn


class PhaseForm(NamedTuple):
    """Which coefficients θ has, and in what precision it is summed."""

    n: int
    big_endian: bool
    constant: bool  # whether a global phase follows the singles and pairs
    double: bool


@triton.jit
def _coefficient(source: tl.tuple, column: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    value = tl.load(source[0] + column * source[1])
    return to_turn(value, 1.0, tl.float64 if FORM.double else tl.float32)


@triton.jit
def _term(source: tl.tuple, k: tl.tensor, m: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The coefficient of b_k·b_m, which for equal bits is that of b_k."""
    N: tl.constexpr = FORM.n
    if FORM.big_endian:
        k, m = N - 1 - k, N - 1 - m
    i, j = tl.minimum(k, m), tl.maximum(k, m)
    column = tl.where(i == j, i, N - 1 + i * (2 * N - 3 - i) // 2 + j)
    return _coefficient(source, column, FORM)


@triton.jit
def _field(
    source: tl.tuple, k: tl.tensor, index: tl.tensor, MASK: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """What bit k adds through its pairs with a group's bits."""
    total = 0
    for m in tl.static_range(32):
        if (MASK >> m) & 1:
            total += bit(index, m) * _term(source, k, tl.cast(m, tl.int32), FORM)
    return total


@triton.jit
def cross(
    source: tl.tuple,
    a: tl.tensor,
    A: tl.constexpr,
    b: tl.tensor,
    B: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    total = a * 0
    for k in tl.static_range(32):
        if (B >> k) & 1:
            total += bit(b, k) * _field(source, tl.cast(k, tl.int32), a, A, FORM)
    return total


@triton.jit
def outside(
    source: tl.tuple, base: tl.tensor, OUTSIDE: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The terms with bits of `base` that lie OUTSIDE the tile, and so are constant in it.

    Return what they add to each other bit's own coefficient, and what they add to θ itself.
    """
    if OUTSIDE:
        k = tl.arange(0, 16 if FORM.n <= 16 else 32)
        is_set = bit(base & OUTSIDE, k)
        terms = _term(source, k[:, None] % FORM.n, k[None, :] % FORM.n, FORM)
        repeated = (is_set[:, None] != 0) & (k[:, None] > k[None, :])
        fields = tl.sum(tl.where(repeated, 0, terms * is_set[None, :]), 1)
        return fields, tl.sum(fields * is_set, 0, keep_dims=True)
    else:
        return base * 0, base * 0


@triton.jit
def own(
    source: tl.tuple, a: tl.tensor, A: tl.constexpr, fields: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """The terms within one group, and the `fields` that `outside` found for its bits."""
    total = a * 0
    for k in tl.static_range(32):
        if (A >> k) & 1:
            field = _field(source, tl.cast(k, tl.int32), a, A & ((2 << k) - 1), FORM)
            if len(fields.shape):
                field += tl.sum(tl.where(tl.arange(0, fields.shape[0]) == k, fields, 0))
            total += bit(a, k) * field
    return total


@triton.jit
def phase(
    source: tl.tuple, i: tl.tensor, I: tl.constexpr, j: tl.tensor, J: tl.constexpr,
    around: tl.tuple, FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """θ for the indices i + j, which lie along two axes. `around` is the result of `outside`.

    It is fastest with `i` on the last axis.
    """
    fields, total = around
    if FORM.constant:
        total += _coefficient(source, FORM.n * (FORM.n + 1) // 2, FORM)
    total += own(source, i, I, fields, FORM)
    return total + own(source, j, J, fields, FORM) + cross(source, i, I, j, J, FORM)
