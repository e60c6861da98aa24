"""One sweep over the states, forward or backward, along a route from `routes.py`.

A program holds one tile of 2^TILE amplitudes in registers, which is a whole row where the state is
no larger. For each gate it exchanges them through shared memory. The tile's four quarters are then
the four values of the gate's two bits, so each thread has whole vectors to multiply by the matrix.
"""

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import parity
from qloader.engines.gpu.circuits import routes
from qloader.engines.gpu.circuits.amplitudes import Complex, gather, load, row_and_tile, store
from qloader.engines.gpu.circuits.readouts import NOTHING, read_kernel, seed_kernel
from qloader.engines.gpu.circuits.vectors import concatenate, multiply, outer

MAP, RECORD = tl.constexpr(routes.MAP), tl.constexpr(routes.RECORD)


@triton.jit
def _mapped(images: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """For each position, the xor of `start` and the images of its bits."""
    position = tl.arange(0, 1 << TILE)
    for k in tl.static_range(TILE):
        start ^= -((position >> k) & 1) & tl.load(images + k)
    return start


@triton.jit
def _first(layout: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The image of a tile's first position."""
    first = 0
    for k in tl.static_range(30 - TILE):
        first ^= -((tile >> k) & 1) & tl.load(layout + TILE + k)
    return first


@triton.jit
def _addresses(layout: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return _mapped(layout, _first(layout, tile, TILE), TILE)


@triton.jit
def _active(controls: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Where a gate's controls let it act, which is the same in all four quarters."""
    first = _first(controls, tile, TILE) ^ tl.load(controls + MAP - 1)
    differences = _mapped(controls, first, TILE - 2)
    return concatenate((differences, differences, differences, differences)) == 0


@triton.jit
def _where(active: tl.tensor, a: Complex, b: Complex) -> Complex:
    return Complex(tl.where(active, a.re, b.re), tl.where(active, a.im, b.im))


@triton.jit
def _gate(record: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gate's number, and what to xor a quarter's number with for the value of its two bits."""
    low, high = tl.load(record + RECORD - 3), tl.load(record + RECORD - 2)
    return tl.load(record + RECORD - 1), parity(tile & low) + 2 * parity(tile & high)


@triton.jit
def _matrix(matrix: tl.tensor, flip: tl.tensor, ADJOINT: tl.constexpr) -> tl.tuple:
    entries = ()  # type: tl.tuple
    for k in tl.static_range(16):
        re, im = load(matrix, (k % 4 * 4 + k // 4 if ADJOINT else k) ^ (5 * flip), True)
        entries += ((re, -im if ADJOINT else im),)
    return entries


@triton.jit
def _overlaps(adjoint: Complex, states: Complex, THREADS: tl.constexpr) -> tl.tensor:
    """The 32 parts of E = Σ λψ†, over the tile's vectors."""
    terms = outer(adjoint, states)
    own = tl.sum(terms.reshape(32, terms.numel // 32 // THREADS, THREADS), 1).ravel()
    # Each thread takes one part from 32 threads, which costs less than 32 sums across threads.
    position = tl.arange(0, 32 * THREADS)
    source = position % 32 * THREADS + (position % THREADS ^ position // THREADS)
    return tl.sum(tl.gather(own, source, 0).reshape(THREADS, 32), 0)


@triton.jit
def _warm(table: tl.tensor, count: tl.tensor) -> None:
    """Bring up to 2,048 numbers into the cache at once, or each gate would wait for its own."""
    index = 8 * tl.arange(0, 256)
    unused = tl.load(table + index, index < count)
    tl.store(table + index, unused, index < -count)  # stores nothing, but keeps the load


@triton.jit
def forward_kernel(
    source: tl.tensor, states: tl.tensor, is_zero: tl.tensor, route: tl.tensor, gates: tl.tensor,
    matrices: tl.tensor, row_stride: tl.tensor,
    result: tl.tensor, words: tl.tensor, readout: tl.tensor, n: tl.tensor,
    TILE: tl.constexpr, CONTROLLED: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the route's gates to `source`, or to |0…0⟩ where `is_zero`, and write `states`.

    Where a row is one tile, a readout can follow in the same launch.
    """
    row, tile = row_and_tile(n, TILE)
    first = (2 * row) << n
    index = _addresses(route, tile, TILE)
    re, im = load(source + first, index, index < ((1 - is_zero) << n))
    psi = Complex(tl.where(index < is_zero, 1, re), im)
    record = route + 2 * MAP
    matrices += row * row_stride
    _warm(record, gates * (RECORD + MAP * CONTROLLED))
    _warm(matrices, gates * 32)
    for _ in range(gates):
        number, flip = _gate(record, tile)
        matrix = _matrix(matrices + 32 * number, flip, False)
        psi = gather(psi, _mapped(record, 0, TILE))
        if CONTROLLED:
            psi = _where(_active(record + RECORD, tile, TILE), multiply(matrix, psi), psi)
        else:
            psi = multiply(matrix, psi)
        record += RECORD + MAP * CONTROLLED
    psi = gather(psi, _mapped(record, 0, TILE))
    index = _addresses(route + MAP, tile, TILE)
    store(states + first, index, psi, index < (1 << n))
    if readout != NOTHING:
        tl.debug_barrier()
        read_kernel(states, result, words, readout, n, TILE)


@triton.jit
def backward_kernel(
    source: tl.tensor, adjoint_source: tl.tensor, states: tl.tensor, adjoint: tl.tensor,
    is_kept: tl.tensor, route: tl.tensor, gates: tl.tensor,
    matrices: tl.tensor, duals: tl.tensor, row_stride: tl.tensor,
    overlaps: tl.tensor, tile_stride: tl.tensor,
    grad: tl.tensor, words: tl.tensor, readout: tl.tensor, n: tl.tensor,
    TILE: tl.constexpr, CONTROLLED: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """Take ψ and λ from their sources back through the gates, and store them where `is_kept`.

    Each tile leaves its part of each gate's E in `overlaps`. Where a row is one tile, λ can first
    be found from a readout's gradient in the same launch.
    """
    if readout != NOTHING:
        seed_kernel(source, adjoint_source, grad, words, readout, n, TILE)
        tl.debug_barrier()
    row, tile = row_and_tile(n, TILE)
    first = (2 * row) << n
    index = _addresses(route, tile, TILE)
    psi = load(source + first, index, index < (1 << n))
    lam = load(adjoint_source + first, index, index < (1 << n))
    overlaps += tl.program_id(0).to(tl.int64) * tile_stride
    record = route + 2 * MAP
    matrices += row * row_stride
    _warm(record, gates * (RECORD + MAP * CONTROLLED))
    _warm(matrices, gates * 32)
    duals += row * row_stride
    _warm(duals, gates * 32)
    for _ in range(gates):
        number, flip = _gate(record, tile)
        index = _mapped(record, 0, TILE)
        psi, lam = gather(psi, index), gather(lam, index)
        parts = overlaps + 32 * number + (tl.arange(0, 32) ^ (10 * flip))
        if CONTROLLED:
            active = _active(record + RECORD, tile, TILE)
            chosen = Complex(tl.where(active, lam.re, 0), tl.where(active, lam.im, 0))
            tl.store(parts, _overlaps(chosen, psi, THREADS))
            psi = _where(active, multiply(_matrix(duals + 32 * number, flip, True), psi), psi)
            lam = _where(active, multiply(_matrix(matrices + 32 * number, flip, True), lam), lam)
        else:
            tl.store(parts, _overlaps(lam, psi, THREADS))
            psi = multiply(_matrix(duals + 32 * number, flip, True), psi)
            lam = multiply(_matrix(matrices + 32 * number, flip, True), lam)
        record += RECORD + MAP * CONTROLLED
    if is_kept != 0:
        index = _mapped(record, 0, TILE)
        psi, lam = gather(psi, index), gather(lam, index)
        index = _addresses(route + MAP, tile, TILE)
        store(states + first, index, psi, index < (1 << n))
        store(adjoint + first, index, lam, index < (1 << n))
