"""From the values to each gate's matrix, and from each gate's E to the values' gradient.

A program takes one gate for ROWS rows, in float64, and reads its factors from a `FactorTable`. Each
of its 32 threads holds one column of one row's matrix as a vector, so a gate is a small circuit on
four start states. A rotation is F = 1 + sin φ · C + (1 - cos φ) · C², with C = -iG. A shear
is the same with φ for the sine, since its C² is 0.
"""

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import cis, to_turn
from qloader.engines.gpu.circuits.amplitudes import Complex, load, store
from qloader.engines.gpu.circuits.vectors import concatenate, multiply, outer
from qloader.primitives import steps

ROWS = tl.constexpr(8)
FIXED, SHEAR = tl.constexpr(steps.FIXED), tl.constexpr(steps.SHEAR)
GIVEN, TOLERANCE = tl.constexpr(steps.GIVEN), tl.constexpr(2 * steps.UNITARY_TOLERANCE)


@triton.jit
def _row(offset: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Rows past the end repeat the last one's work, so that only sums need a mask."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + offset % ROWS, rows - 1)


@triton.jit
def _identity(rows: tl.tensor) -> tuple[Complex, tl.tensor]:
    """The identity, and where its entries lie in `(rows, gates, 4, 4)` matrices."""
    position = tl.arange(0, 16 * ROWS)
    i, j = position // (4 * ROWS), position % 4
    index = (_row(position // 4, rows) * tl.num_programs(1) + tl.program_id(1)) * 16 + 4 * i + j
    return Complex((i == j).to(tl.float64), tl.zeros(i.shape, tl.float64)), index


@triton.jit
def _matrix(parts: tl.tensor, ADJOINT: tl.constexpr) -> tl.tuple:
    entries = ()  # type: tl.tuple
    for k in tl.static_range(16):
        entry = parts + 2 * (k % 4 * 4 + k // 4 if ADJOINT else k)
        re, im = tl.load(entry).to(tl.float64), tl.load(entry + 1).to(tl.float64)
        entries += ((re, -im if ADJOINT else im),)
    return entries


@triton.jit
def _rotate(kind: tl.tensor, c: tl.tuple, angle: tl.tensor, vectors: Complex) -> Complex:
    cos, sin = cis(to_turn(angle, 1.0, tl.float64))
    sin = tl.where(kind == SHEAR, angle, sin + 0 * angle)  # the sum passes a NaN angle on
    cos, sin = concatenate((cos, cos, cos, cos)), concatenate((sin, sin, sin, sin))
    once = multiply(c, vectors)
    twice = multiply(c, once)
    re = vectors.re + sin * once.re + (1 - cos) * twice.re
    return Complex(re, vectors.im + sin * once.im + (1 - cos) * twice.im)


@triton.jit
def _factor(factors: tl.tensor, series: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Its kind, its column, and where its A lies. C lies 64 numbers on, and the dual's A 96."""
    kind, column = tl.load(factors + 3 * k), tl.load(factors + 3 * k + 1)
    return kind, column, series + 192 * tl.load(factors + 3 * k + 2)


@triton.jit
def _poison(given: tl.tensor, before: Complex, after: Complex) -> tl.tensor:
    """NaN where a given matrix's adjoint does not undo it, and else 0."""
    undone = multiply(_matrix(given, True), after)
    error = tl.abs(undone.re - before.re) + tl.abs(undone.im - before.im)
    size = tl.sum((tl.abs(before.re) + tl.abs(before.im)).reshape(4, 4 * ROWS), 0)
    return tl.where(error > TOLERANCE * concatenate((size, size, size, size)), float("nan"), 0.0)


@triton.jit
def _add(
    values_grad: tl.tensor, offset: tl.tensor, columns: tl.tensor, rows: tl.tensor, term: tl.tensor
) -> None:
    """At most two gates add to one column, so their order cannot change the rounding."""
    row = tl.program_id(0).to(tl.int64) * ROWS + offset % ROWS
    term = term.to(values_grad.dtype.element_ty)
    tl.atomic_add(values_grad + row * columns + offset // ROWS, term, row < rows, sem="relaxed")


@triton.jit
def fuse_kernel(
    shared: tl.tensor, own: tl.tensor, rows: tl.tensor, width: tl.tensor, first_own: tl.tensor,
    bounds: tl.tensor, factors: tl.tensor, rates: tl.tensor, series: tl.tensor,
    matrices: tl.tensor, is_backward: tl.tensor,
) -> None:  # fmt: skip
    """Write M = F_k ··· F_1. A second layer of the grid writes the duals, after all the matrices.

    On the way back, a given matrix that is not unitary gives NaN, and never a wrong gradient.
    """
    own += _row(tl.arange(0, 4 * ROWS) // 4, rows) * width - first_own
    series += 96 * tl.program_id(2)
    psi, index = _identity(rows)
    for k in range(tl.load(bounds + tl.program_id(1)), tl.load(bounds + tl.program_id(1) + 1)):
        kind, column, a = _factor(factors, series, k)
        values = tl.where(column < first_own, shared, own) + column
        if kind == FIXED:
            psi = multiply(_matrix(a, False), psi)
        elif kind == GIVEN:
            after = multiply(_matrix(values, False), psi)
            if is_backward != 0:
                after = Complex(after.re + _poison(values, psi, after), after.im)
            psi = after
        else:
            angle = tl.load(rates + k) * tl.load(values)
            psi = _rotate(kind, _matrix(a + 64, False), angle, psi)
    REAL: tl.constexpr = matrices.dtype.element_ty
    index += tl.program_id(2).to(tl.int64) * rows * tl.num_programs(1) * 16
    store(matrices, index, Complex(psi.re.to(REAL), psi.im.to(REAL)), True)


@triton.jit
def unfuse_kernel(
    shared: tl.tensor, own: tl.tensor, rows: tl.tensor, width: tl.tensor, first_own: tl.tensor,
    bounds: tl.tensor, factors: tl.tensor, rates: tl.tensor, series: tl.tensor,
    matrices: tl.tensor, overlaps: tl.tensor, values_grad: tl.tensor,
) -> None:  # fmt: skip
    """The adjoint method within a gate, from ψ = 1 and λ = E, which have the same Σ λψ†.

    An angle's gradient is rate · Re⟨λ|C|ψ⟩. A given matrix's is λ after it times ψ† before it.
    """
    own += _row(tl.arange(0, 4 * ROWS) // 4, rows) * width - first_own
    psi, index = _identity(rows)
    re, im = load(overlaps, index, True)
    re += 0 * load(matrices, index, True).re  # which passes on the NaN of a bad matrix
    lam, columns = Complex(re.to(tl.float64), im.to(tl.float64)), first_own + width
    end = tl.load(bounds + tl.program_id(1) + 1)
    for back in range(end - tl.load(bounds + tl.program_id(1))):
        kind, column, a = _factor(factors, series, end - 1 - back)
        values = tl.where(column < first_own, shared, own) + column
        if kind == FIXED:
            psi, lam = multiply(_matrix(a + 96, True), psi), multiply(_matrix(a, True), lam)
        elif kind == GIVEN:
            given = _matrix(values, True)
            psi = multiply(given, psi)
            entries = tl.sum(outer(lam, psi).reshape(32 * ROWS, 4), 1)
            _add(values_grad + column, tl.arange(0, 32 * ROWS), columns, rows, entries)
            lam = multiply(given, lam)
        else:
            rate, c = tl.load(rates + end - 1 - back), _matrix(a + 64, False)
            angle = rate * tl.load(values)
            slope = multiply(c, psi)
            terms = tl.sum((lam.re * slope.re + lam.im * slope.im).reshape(4, 4 * ROWS), 0)
            slopes = rate * tl.sum(terms.reshape(ROWS, 4), 1)
            _add(values_grad + column, tl.arange(0, ROWS), columns, rows, slopes)
            psi = _rotate(kind, c, -angle, psi)
            lam = _rotate(kind, _matrix(a + 64, True), angle, lam)
