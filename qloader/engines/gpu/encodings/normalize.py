"""x / ‖x‖, padded with zeros. Squares are summed in float64.

A row of the output has 2^N places of STEP numbers each. A real feature fills an amplitude, and so
has a STEP of 2. The real and imaginary parts of complex features each fill one number.

A row's norm must be *measured* before the row is written. In between, a narrow row waits in
registers and a wider one in the L2 cache. The widest are read from memory again by a second launch.
TRANSPOSED rows take two launches too. Their tiles span several rows, because there the values of a
column lie side by side.
"""

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import beyond, report
from qloader.engines.gpu.launch import Chip, Launch
from qloader.primitives import Normalize

_HELD = 1 << 14  # the widest row that one program holds in registers
_CACHED = 1 << 16  # the widest row that stays in an H100's cache, with one per multiprocessor
_TILE = 4096  # the values in one program's tile, where a row takes two launches


@triton.jit
def measure(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest size, its *peak*, and Σ (x / peak)².

    Only the squares of float64 values can overflow, so for other types the peak is just 1.
    """
    wide = values.to(tl.float64)
    peak = tl.full((values.shape[0], 1), 1, tl.float64)
    if values.dtype == tl.float64:
        peak = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), peak * 1e-300)
        wide *= 1 / peak
    return peak, tl.sum(wide * wide, 1, keep_dims=True)


@triton.jit
def merge(peaks: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Combine the results of `measure` for pieces of a row, which lie along the last axis."""
    peak = tl.max(peaks, 2)
    ratio = peaks / peak[:, :, None]
    return peak, tl.sum(totals * ratio * ratio, 2)


@triton.jit
def _measure_part(
    features: tl.tensor, stride: tl.tensor, is_row: tl.tensor, part: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`measure` every PARTS-th run of COLUMNS features, from run `part` on."""
    peak, total = tl.full(features.shape, 1e-300, tl.float64), tl.zeros(features.shape, tl.float64)
    for step in range(triton.cdiv(WIDTH, PARTS * COLUMNS)):
        column = (step * PARTS + part) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(features + column * stride, mask=is_row & (column < WIDTH), other=0)
        if values.dtype == tl.float64:
            peaks, totals = measure(values)
            peak, total = merge(tl.join(peak, peaks), tl.join(total, totals))
        else:
            peak, totals = measure(values)
            total += totals
    return peak, total


@triton.jit
def _normalized(
    values: tl.tensor, peak: tl.tensor, total: tl.tensor, REAL: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Divide values by their row's norm. With a STEP of 2, add imaginary parts of zero."""
    wide = values.to(tl.float64)
    if values.dtype == tl.float64:
        wide *= 1 / peak
    real = (wide * tl.rsqrt(total)).to(REAL)
    return tl.interleave(real, tl.zeros_like(real)) if STEP == 2 else real


@triton.jit
def _has_no_direction(total: tl.tensor) -> tl.tensor:
    return (total == 0) | beyond(total, 1e300)


@triton.jit
def _locate(
    program: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, SHARES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A program's rows, and which of the SHARES pieces of those rows it works on.

    Programs are numbered so that neighbouring ones read neighbouring memory.
    """
    if TRANSPOSED:
        groups = tl.cdiv(rows, ROWS)
        group, share = program % groups, program // groups
    else:
        group, share = program // SHARES, program % SHARES
    return group.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], share.to(tl.int64)


@triton.jit
def measure_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Leave the peak and sum of one of the PARTS of ROWS rows in `scratch`."""
    row, part = _locate(tl.program_id(0), rows, ROWS, PARTS, TRANSPOSED)
    features = x + (row if TRANSPOSED else row * row_stride)
    peak, total = _measure_part(features, stride, row < rows, part, WIDTH, PARTS, COLUMNS)
    measures = scratch + 2 * (row * PARTS + part) + tl.arange(0, 2)[None, :]
    tl.store(measures, tl.interleave(peak, total), mask=row < rows)


@triton.jit
def normalize_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HELD: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Write ROWS × COLUMNS places. Only the first HELD of each row's can hold features.

    If PARTS is 0, those are the whole row, which is measured here. Otherwise `measure_kernel` has
    left the measures in `scratch`.
    """
    # Backwards, since the cache still holds what `measure_kernel` read last.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row, tile = _locate(program, rows, ROWS, (1 << N) // COLUMNS, TRANSPOSED)
    first = tile * COLUMNS
    target = out + STEP * (row * (1 << N) + first)
    if first < WIDTH:
        column = first + tl.arange(0, HELD)[None, :]
        features = x + (row if TRANSPOSED else row * row_stride)
        values = tl.load(features + column * stride, mask=(row < rows) & (column < WIDTH), other=0)
        if PARTS:
            parts = tl.minimum(row, rows - 1)[:, :, None] * PARTS + tl.arange(0, PARTS)
            _, total = merge(tl.load(scratch + 2 * parts), tl.load(scratch + 2 * parts + 1))
            # A peak from `merge`'s third axis leads Triton to give each thread much of the tile.
            peak = tl.max(tl.load(scratch + 2 * parts.reshape(ROWS, PARTS)), 1, keep_dims=True)
        else:
            peak, total = measure(values)
        report(flag, checked, _has_no_direction(total) & (row < rows))
        numbers = _normalized(values, peak, total, out.dtype.element_ty, STEP)
        tl.store(target + tl.arange(0, STEP * HELD), numbers, mask=row < rows)
    part = tl.arange(0, STEP * COLUMNS)[None, :]
    if HELD < COLUMNS:
        tl.store(target + part, 0.0, mask=(row < rows) & (first + part >= STEP * HELD))
    elif first >= WIDTH:
        tl.store(target + part, 0.0, mask=row < rows)


@triton.jit
def reread_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Measure one row, and write it from the cache, starting with what was read last."""
    row, part = _locate(tl.program_id(0), rows, 1, 1, False)
    features = x + row * row_stride
    peak, total = _measure_part(features, stride, row < rows, part, WIDTH, 1, COLUMNS)
    report(flag, checked, _has_no_direction(total))
    # What is not needed again leaves the cache first, so that the other programs' rows stay.
    for first in range((1 << N) - COLUMNS, -1, -COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(
            features + column * stride, column < WIDTH, 0, eviction_policy="evict_first"
        )
        numbers = _normalized(values, peak, total, out.dtype.element_ty, STEP)
        target = out + STEP * (row * (1 << N) + first) + tl.arange(0, STEP * COLUMNS)
        tl.store(target, numbers, eviction_policy="evict_first")


def places(primitive: Normalize, is_complex: bool) -> tuple[int, int, int]:
    """N, WIDTH and STEP."""
    n, width = primitive.num_qubits, primitive.width
    return (n + 1, 2 * width, 1) if is_complex else (n, width, 2)


def launches(primitive: Normalize, chip: Chip, is_complex: bool) -> list[Launch]:
    n, width, step = places(primitive, is_complex)
    held, shape = triton.next_power_of_2(width), dict(N=n, WIDTH=width, STEP=step)
    if held <= _HELD:
        tile = max(held, 1024 if n < 8 else 2048)
        columns = min(tile, 1 << n)
        layout = dict(PARTS=0, ROWS=tile // columns, COLUMNS=columns, HELD=held, TRANSPOSED=False)
        return [Launch(normalize_kernel, tile * step // 2, shape | layout, max(4, tile // 1024))]
    # Give a row as many threads as possible, so that few rows share the cache at once.
    if held == 1 << n <= _CACHED:
        constants, warps = shape | dict(COLUMNS=held // 4), 16 if chip.amd else 32
        return [Launch(reread_kernel, 1 << primitive.num_qubits, constants, warps)]
    return _two_launches(primitive, is_complex, rows=1)


def transposed_launches(primitive: Normalize, chip: Chip) -> list[Launch]:
    """For real rows whose `row_stride` is 1."""
    if primitive.width <= 1024:  # the plain kernel's tile already spans several rows
        return launches(primitive, chip, is_complex=False)
    return _two_launches(primitive, is_complex=False, rows=16 if primitive.width <= 1 << 18 else 8)


def _two_launches(primitive: Normalize, is_complex: bool, rows: int) -> list[Launch]:
    n, width, step = places(primitive, is_complex)
    columns, amplitudes = _TILE // rows, rows << primitive.num_qubits
    parts = min(triton.cdiv(triton.next_power_of_2(width), _TILE), 1024 // rows)
    tiles, tile = (1 << n) // columns, dict(PARTS=parts, ROWS=rows, COLUMNS=columns)
    measuring = dict(WIDTH=width, **tile, TRANSPOSED=rows > 1)
    writing = dict(N=n, WIDTH=width, STEP=step, **tile, HELD=columns, TRANSPOSED=rows > 1)
    return [
        Launch(measure_kernel, amplitudes // parts, measuring, scratch=2 * parts, together=parts),
        Launch(normalize_kernel, amplitudes // tiles, writing, together=tiles),
    ]
