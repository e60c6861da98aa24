"""Quadratic phases and Hadamard layers on tiles. `passes` strings these kernels together.

A tile is a matrix whose rows and columns each take some bits of the index, so H on those bits is
H·F·H. The first pass makes its tiles from the coefficients, and later passes work in place.
"""

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import cis, multiply, not_angle, parity, report, spread
from qloader.engines.gpu.encodings.hadamard import double_dot, hadamard, halves
from qloader.engines.gpu.encodings.phases import cross, outside, own, phase


@triton.jit
def _check(source: tl.tuple, flag: tl.tensor, checked: tl.tensor, FORM: tl.constexpr) -> None:
    TERMS: tl.constexpr = FORM.n * (FORM.n + 1) // 2
    column = tl.minimum(tl.arange(0, triton.next_power_of_2(TERMS)), TERMS - 1)[None, :]
    report(flag, checked, not_angle(tl.load(source[0] + column * source[1])))


@triton.jit
def pass_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    FORM: tl.constexpr, START: tl.constexpr, STEPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, LOW: tl.constexpr, GAP: tl.constexpr,
    RUN: tl.constexpr, I: tl.constexpr, J: tl.constexpr, MASKS: tl.constexpr,
    MATRIX_UNITS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Take a tile through STEPS, each "H" for Hadamards or "D" for the phases.

    With START the tile is made as D·|+⟩, and otherwise it is loaded. It spans the index's LOW
    lowest bits, skips GAP bits, and spans the next ones. Several small states share one tile.

    Each thread finds the phases of RUN amplitudes. J is the mask of the index bits that vary within
    such a run, and I that of the tile's other bits.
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
    else:  # scale the amplitudes to about 1, which is safe in float16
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
        return double_dot(a, b)
    else:
        a_high, a_low = halves(a)
        b_high, b_low = halves(b)
        return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def fold_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    FORM: tl.constexpr, SIDE: tl.constexpr, FOLD: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Write 2^FOLD square tiles of H·D·|+⟩, with H on the tile's bits and the FOLD bits h above.

    A phase splits as Q[i,j]·U[i,h]·V[h,j]. So the sum over h for the tile with bits t is
    Q ∘ (U·diag((-1)^(t·h))·V): one thin matrix product, and no second pass. Programs along
    the grid's second axis share the tiles out.
    """
    N: tl.constexpr = FORM.n
    AREA: tl.constexpr = SIDE * SIDE
    J: tl.constexpr = SIDE - 1
    I: tl.constexpr = J * SIDE
    H: tl.constexpr = ((1 << FOLD) - 1) * AREA
    first = tl.program_id(0).to(tl.int64) << FOLD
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
    t = tl.program_id(1)
    while t < 1 << FOLD:
        signed = u * (1 - 2 * parity(t & h))[None, :]
        re, im = _dot(signed, v_re), _dot(signed, v_im)
        re, im = multiply(re, im, q_re, q_im)
        re, im = hadamard(re, (J, J), True), hadamard(im, (J, J), True)
        target = out + 2 * (first + t) * AREA + 2 * i + tl.arange(0, 2 * SIDE)[None, :]
        tl.store(target, tl.interleave(re * SCALE, im * SCALE))
        t += tl.num_programs(1)
