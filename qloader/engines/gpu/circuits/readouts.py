"""A segment's readout, and the states' gradient from the readout's.

A program takes 2^TILE neighbouring amplitudes of a row. `words` holds three numbers for each Pauli
word P: its flips f, its signs s, and how many Y it has, y. Then (Pψ)_b = (-i)^y·(-1)^|b & s|·ψ_b^f.
"""

import triton
import triton.language as tl

from qloader.engines.gpu.arithmetic import parity
from qloader.engines.gpu.circuits.amplitudes import Complex, load, row_and_tile, store

# A kernel's `readout` is one of these, or else the number of words.
NOTHING, PROBABILITIES = tl.constexpr(0), tl.constexpr(-1)


@triton.jit
def _signed(value: tl.tensor, signs: tl.tensor, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(-1)^|b & signs| · value, for b from `first` on. Threads share the work on the low bits."""
    position = tl.arange(0, 1 << TILE)
    odd = parity((first | (position & 255)) & signs) << 31
    for k in tl.static_range(8, TILE):
        odd ^= -((position >> k) & 1) & (signs >> k << 31)
    return tl.where(odd < 0, -value, value)


@triton.jit
def _flipped(states: tl.tensor, index: tl.tensor, inside: tl.tensor, word: tl.tensor) -> Complex:
    """(-i)^y · ψ_b^f"""
    re, im = load(states, index ^ tl.load(word), inside)
    y = tl.load(word + 2)
    re, im = tl.where(y % 2 == 1, im, re), tl.where(y % 2 == 1, -re, im)
    return Complex(tl.where(y % 4 >= 2, -re, re), tl.where(y % 4 >= 2, -im, im))


@triton.jit
def read_kernel(
    states: tl.tensor, result: tl.tensor, words: tl.tensor, readout: tl.tensor, n: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write |ψ_b|², or for each word this tile's part of ⟨ψ|P|ψ⟩."""
    row, tile = row_and_tile(n, TILE)
    states += (2 * row) << n
    index = (tile << TILE) + tl.arange(0, 1 << TILE)
    inside = index < (1 << n)
    re, im = load(states, index, inside)
    square = re * re + im * im
    if readout == PROBABILITIES:
        tl.store(result + (row << n) + index, square, inside)
    for k in range(readout):
        word, product = words + 3 * k, square
        if tl.load(word) != 0:
            other = _flipped(states, index, inside, word)
            product = re * other.re + im * other.im
        total = tl.sum(_signed(product, tl.load(word + 1), tile << TILE, TILE))
        tl.store(result + tl.program_id(0).to(tl.int64) * readout + k, total)


@triton.jit
def seed_kernel(
    states: tl.tensor, adjoint: tl.tensor, grad: tl.tensor, words: tl.tensor, readout: tl.tensor,
    n: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write λ_b = 2·grad_b·ψ_b, or λ = 2·Σ_k grad_k·P_k·ψ."""
    row, tile = row_and_tile(n, TILE)
    states += (2 * row) << n
    index = (tile << TILE) + tl.arange(0, 1 << TILE)
    inside = index < (1 << n)
    diagonal = tl.load(
        grad + (row << n) + index, tl.where(readout == PROBABILITIES, inside, False), 0
    )
    re, im = tl.zeros_like(diagonal), tl.zeros_like(diagonal)
    for k in range(readout):
        word = words + 3 * k
        weight = _signed(tl.load(grad + row * readout + k), tl.load(word + 1), tile << TILE, TILE)
        if tl.load(word) != 0:
            other = _flipped(states, index, inside, word)
            re, im = re + weight * other.re, im + weight * other.im
        else:
            diagonal += weight
    own = load(states, index, inside)
    re, im = re + diagonal * own.re, im + diagonal * own.im
    store(adjoint + ((2 * row) << n), index, Complex(2 * re, 2 * im), inside)
