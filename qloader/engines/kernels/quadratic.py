"""Quadratic phases and Hadamard layers, in as few passes over the states as tiles allow.

A tile is a matrix whose rows and columns each take some bits of the index, so H on those bits is
H·F·H. The first pass makes its tiles from the coefficients, and later passes work in place.
"""

from dataclasses import dataclass
from math import prod

import triton
import triton.language as tl

from qloader.engines.kernels.arithmetic import cis, multiply, not_finite, report, spread
from qloader.engines.kernels.hadamard import damping, hadamard, halves, parity
from qloader.engines.kernels.launch import Chip, Launch
from qloader.engines.kernels.phases import Form, cross, outside, own, phase
from qloader.primitives import QuadraticPhase


@triton.jit
def _check(source: tl.tuple, flag: tl.tensor, checked: tl.tensor, FORM: tl.constexpr) -> None:
    TERMS: tl.constexpr = FORM.n * (FORM.n + 1) // 2
    column = tl.minimum(tl.arange(0, triton.next_power_of_2(TERMS)), TERMS - 1)[None, :]
    report(flag, checked, not_finite(tl.load(source[0] + column * source[1])))


@triton.jit
def pass_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    FORM: tl.constexpr, START: tl.constexpr, STEPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LOW: tl.constexpr, GAP: tl.constexpr, RUN: tl.constexpr, I: tl.constexpr, J: tl.constexpr, MASKS: tl.constexpr,
    MATRIX_UNITS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Take a tile through STEPS, each "H" or "D". It is made as D·|+⟩ at the START, else loaded.

    The tile has the index's LOW lowest bits, skips GAP bits, and has the next ones. A small state
    shares it with others. I and J are the index bits that count runs, and that count within one.
    """
    N: tl.constexpr = FORM.n
    tile = tl.program_id(0).to(tl.int64)
    base = (tile % (1 << GAP) << LOW) + (tile >> GAP) * (ROWS * COLUMNS << GAP)
    rows_at = base + spread(tl.arange(0, ROWS) * COLUMNS, LOW, GAP)[:, None]
    parts = spread(tl.arange(0, 2 * COLUMNS), LOW + 1, GAP)[None, :]
    target = out + tl.multiple_of(2 * rows_at + parts, (2, 4))
    wanted = rows_at >> N < rows

    if START:
        states = (base >> N) + tl.arange(0, max(1, ROWS * COLUMNS >> N))[:, None]
        _check((x + tl.minimum(states, rows - 1) * row_stride, stride), flag, checked, FORM)
    if START or STEPS != "H":
        # Each thread takes a RUN of amplitudes, and so needs only one state's coefficients.
        i = spread(tl.arange(0, ROWS * COLUMNS // RUN) * RUN, LOW, GAP)[None, :]
        j = spread(tl.arange(0, RUN), LOW, GAP)[:, None]
        row = (base + i) >> N if ROWS * COLUMNS > 1 << N else base >> N
        source = (x + tl.minimum(row, rows - 1) * row_stride, stride)
        around = outside(source, base.to(tl.int32), ((1 << N) - 1) ^ I ^ J, FORM)
        theta = phase(source, i, I, j, J, around, FORM)
        d_re, d_im = cis(theta.T.reshape(ROWS, COLUMNS))
    if START:
        re, im = d_re, d_im
    else:  # values near 1 suit float16
        both = tl.load(target, mask=wanted, other=0) * 2.0 ** (N // 2)
        re, im = both.reshape(ROWS, COLUMNS, 2).split()
    for k in tl.static_range(len(STEPS)):
        if STEPS[k] == "H":
            re, im = hadamard(re, MASKS, MATRIX_UNITS), hadamard(im, MASKS, MATRIX_UNITS)
        else:
            re, im = multiply(re, im, d_re, d_im)
    tl.store(target, tl.interleave(re * SCALE, im * SCALE), mask=wanted)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a·b on the matrix units, to the operands' own precision."""
    if a.dtype == tl.float64:
        return tl.dot(a, b)
    else:
        a_high, a_low = halves(a)
        b_high, b_low = halves(b)
        return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def fold_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    FORM: tl.constexpr, SIDE: tl.constexpr, FOLD: tl.constexpr, TILES: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Write TILES square tiles of H·D·|+⟩, with H on the tile's bits and the FOLD bits h above.

    A phase splits as Q[i,j]·U[i,h]·V[h,j]. So the sum over h for the tile with bits t is
    Q ∘ (U·diag((-1)^(t·h))·V): one thin matrix product, and no second pass.
    """
    N: tl.constexpr = FORM.n
    AREA: tl.constexpr = SIDE * SIDE
    J: tl.constexpr = SIDE - 1
    I: tl.constexpr = J * SIDE
    H: tl.constexpr = ((1 << FOLD) - 1) * AREA
    first = tl.program_id(0).to(tl.int64) * TILES
    source = (x + (first * AREA >> N) * row_stride, stride)
    _check(source, flag, checked, FORM)
    around = outside(source, (first * AREA).to(tl.int32), ((1 << N) - 1) ^ H ^ I ^ J, FORM)

    i, j = tl.arange(0, SIDE)[:, None] * SIDE, tl.arange(0, SIDE)[None, :]
    q_re, q_im = cis(phase(source, j, J, i, I, around, FORM))
    # The complex product as a real one: U has a column for its real part and one for its imaginary
    # part, which are a quarter turn apart, and V has the rows that match.
    k = tl.arange(0, max(16, 2 << FOLD))  # 16 is the matrix units' least depth
    h = k // 2
    quarter = (k % 2).to(tl.int64 if FORM.double else tl.int32) << (62 if FORM.double else 30)
    h_u, h_v = h[None, :] * AREA, h[:, None] * AREA
    u_turn = cross(source, h_u, H, i, I, FORM) + own(source, h_u, H, around[0], FORM)
    u = tl.where(h[None, :] < 1 << FOLD, cis(u_turn - quarter[None, :])[0], 0)
    v_re, v_im = cis(cross(source, j, J, h_v, H, FORM) + quarter[:, None])
    for t in range(TILES):
        signed = u * (1 - 2 * parity((first + t).to(tl.int32) & h))[None, :]
        re, im = _dot(signed, v_re), _dot(signed, v_im)
        re, im = multiply(re, im, q_re, q_im)
        re, im = hadamard(re, (J, J), True), hadamard(im, (J, J), True)
        target = out + 2 * (first + t) * AREA + 2 * i + tl.arange(0, 2 * SIDE)[None, :]
        tl.store(target, tl.interleave(re * SCALE, im * SCALE))


@dataclass(frozen=True)
class Sizes:
    """In bits of the index."""

    tile: int
    run: int  # the least that a tile keeps adjacent in memory
    fold: int
    fold_tiles: int = 16
    warps: int = 4


def sizes_for(n: int, chip: Chip) -> Sizes:
    fold = 4 if chip.matrix_units else 0
    return Sizes(10, 3, fold) if chip.double else Sizes(12, 4, fold)


def launches(primitive: QuadraticPhase, chip: Chip) -> list[Launch]:
    n = primitive.num_qubits
    sizes = sizes_for(n, chip)
    form = Form(n, primitive.big_endian, primitive.couplings is not None, chip.double)
    fold = max(0, min(sizes.fold, n - sizes.tile)) if primitive.hadamard_layers else 0
    result = [_fold_launch(form, fold, sizes)] if fold else []
    # Each pass is the bits that it can transform, and its steps.
    passes: list[tuple[range, list[str]]] = [] if fold else [(_spans(n, sizes)[0], [])]

    def add(step: str, bits: range | None = None) -> None:
        if not passes or bits not in (None, passes[-1][0]) or len(passes[-1][1]) == 4:
            passes.append((bits or _spans(n, sizes)[0], []))
        passes[-1][1].append(step)

    for layer in range(primitive.hadamard_layers):
        spans = _spans(n, sizes, done=sizes.tile + fold if fold and not layer else 0)
        # Begin with the bits that the last layer ended on, so that the two share a pass.
        for bits in spans[::-1] if passes and [passes[-1][0]] == spans[-1:] else spans:
            add("H", bits)
        if layer < primitive.repeats - 1:
            add("D")
    for bits, steps in passes:
        result.append(_pass_launch(form, bits, not result, "".join(steps), sizes, chip))
    return result


def hadamard_launches(n: int, chip: Chip) -> list[Launch]:
    """One Hadamard layer, in place."""
    sizes, form = sizes_for(n, chip), Form(n, False, False, chip.double)
    return [_pass_launch(form, bits, False, "H", sizes, chip) for bits in _spans(n, sizes)]


def _spans(n: int, sizes: Sizes, done: int = 0) -> list[range]:
    """Share the bits from `done` on among the fewest passes, evenly."""
    if not done:
        return [range(min(n, sizes.tile)), *_spans(n, sizes, min(n, sizes.tile))]
    left = n - done
    count = -(-left // (sizes.tile - sizes.run))
    return [range(done + left * k // count, done + left * (k + 1) // count) for k in range(count)]


def _gain(masks: tuple[int, int]) -> float:
    """How much `hadamard` multiplies a tile's norm by."""
    return prod(2 ** (mask.bit_count() / 2) * damping(mask) for mask in masks)


def _pass_launch(
    form: Form, bits: range, start: bool, steps: str, sizes: Sizes, chip: Chip
) -> Launch:
    n = form.n
    column_bits = min(n, sizes.tile // 2)
    low = sizes.tile - len(bits) if bits.start else 0
    index_bits = [*range(low), *range(bits.start, bits.start + sizes.tile - low)]
    axes = index_bits[column_bits:], index_bits[:column_bits]
    run = min(n, sizes.tile - 5 - chip.amd - (sizes.warps.bit_length() - 1))
    i, j = (sum(1 << k for k in part if k < n) for part in (index_bits[run:], index_bits[:run]))
    i_mask, j_mask = (sum(1 << at for at, k in enumerate(axis) if k in bits) for axis in axes)
    norm = 2 ** (n / 2 if start else n // 2)
    constants = dict(
        FORM=form,
        START=start,
        STEPS=steps,
        ROWS=1 << len(axes[0]),
        COLUMNS=1 << column_bits,
        LOW=low,
        GAP=bits.start - low,
        RUN=1 << run,
        I=i,
        J=j,
        MASKS=(i_mask, j_mask),
        MATRIX_UNITS=chip.matrix_units and column_bits >= 4,
        SCALE=1 / (norm * _gain((i_mask, j_mask)) ** steps.count("H")),
    )
    return Launch(pass_kernel, 1 << sizes.tile, constants, sizes.warps)


def _fold_launch(form: Form, fold: int, sizes: Sizes) -> Launch:
    side, tiles = 1 << sizes.tile // 2, min(1 << fold, sizes.fold_tiles)
    norm = 2 ** ((form.n + fold) / 2) * _gain((side - 1, side - 1))
    constants = dict(FORM=form, SIDE=side, FOLD=fold, TILES=tiles, SCALE=1 / norm)
    return Launch(fold_kernel, tiles << sizes.tile, constants, sizes.warps)
