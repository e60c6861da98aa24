"""Where a segment's amplitudes lie while it runs, and in what order its gates visit them.

A *block* is as many rows as fill the lanes: a row for each lane on few qubits, and one row on many.
Its amplitudes have *positions*, whose low bits are the lane and whose others number the vector.
The map from indices to positions is linear in their bits, so a permutation moves nothing: it only
changes the map. A gate then mixes the positions p, p^a, p^b and p^a^b, for two *directions*
a and b.

The lanes of a vector differ by indices that are no direction of any gate. So a gate on any bits
mixes four whole vectors, a *quad*, after a shuffle has lined their lanes up.

A *sweep* is a run of gates whose directions stay within a *tile*, which fits the cache. The tiles
fall into *parts* for the threads. All of this follows from the segment alone, so that no sum
depends on the rows or on the threads.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qloader.engines.cpu.circuits.factors import factors_of
from qloader.primitives.bits import Permutation, independent, padded, parity, pulled_back, units
from qloader.primitives.steps import (
    Expectations,
    FusedGate,
    GivenMatrix,
    Segment,
    Step,
)

SWEEP_GATES = 8
# Each is the logarithm of a count of vectors.
_BLOCK_BITS = 10  # enough to outweigh the making of a gate's matrix
_TILE_BITS = 11
_PART_BITS = 12
_RUN_BITS = 4  # neighbours that a tile keeps together
_MOST_PARTS = 256

# `steps` are a basis of the quads, first those of a tile. `crossed[k]` has the lanes in which the
# gate's bit k is the other way round. The control bits of a position's index are the xor of
# `lane_controls` for its lane and `step_controls` for each of its steps. Where they differ from
# `wanted`, the gate does not act.
_GATE = np.dtype(
    [("a", "i8"), ("b", "i8"), ("crossed", "i8", 2), ("steps", "i8", 32), ("factors", "i8", 4),
     ("is_real", "i8"), ("is_unitary", "i8"), ("is_controlled", "i8"), ("wanted", "i8"),
     ("lane_controls", "i4", 16), ("step_controls", "i8", 32)]
)  # fmt: skip
# The word takes position p^flips to p, times `phase` and the sign of p's bits among `signs`.
_WORD = np.dtype([("flips", "i8"), ("signs", "i8"), ("negated", "i8"), ("phase", "c16")])
# The amplitudes of a few cache lines, and a basis of all such groups: as indices, and as offsets of
# their real parts in a block.
_ORDER = np.dtype(
    [("size", "i8"), ("indices", "i8", 128), ("offsets", "i8", 128)]
    + [(name, "i8", 32) for name in ("index_steps", "offset_steps")]
)


class Layout(NamedTuple):
    num_qubits: int
    shared_bits: int  # the lanes of one row differ in this many low bits
    height: int  # a block's rows
    vectors: int  # and its vectors
    tile: int  # in quads
    parts: int
    sweeps: np.ndarray  # sweep k has the gates from sweeps[k] to sweeps[k + 1]
    gates: np.ndarray
    factors: np.ndarray
    series: np.ndarray
    words: np.ndarray
    orders: np.ndarray  # at the start and at the end


@dataclass(frozen=True)
class _Map:
    """From a block's indices to positions, and back."""

    position: Permutation
    index: Permutation

    def mask(self, bits: int) -> int:
        """The bits of a position that have the parity of these bits of its index."""
        return pulled_back(bits, self.index.images)


def lay_out(segment: Segment, lanes: int) -> Layout:
    n, lane_bits = segment.num_qubits, lanes.bit_length() - 1
    shared = _unused_indices(segment, min(n - _BLOCK_BITS, lane_bits))
    basis = shared + [1 << k for k in range(n, n + lane_bits - len(shared))]
    basis += independent(units(0, n), shared)
    index = Permutation(tuple(basis))
    first = _Map(index.inverse(), index)
    maps = [first, *_maps(segment.steps, first)]
    after = zip(segment.steps, maps[1:], strict=True)
    placed = [(step, each) for step, each in after if isinstance(step, FusedGate)]
    directions = [[each.position.images[bit] for bit in gate.bits] for gate, each in placed]
    vector_bits = len(basis) - lane_bits

    factors, bounds = factors_of(segment.gates), [0]
    gates = np.zeros(len(placed), _GATE)
    for count, spanning in _sweeps(directions, lane_bits, len(basis)):
        for k in range(bounds[-1], bounds[-1] + count):
            gates[k] = _record(*placed[k], spanning, factors.bounds[k], lanes)
        bounds.append(bounds[-1] + count)

    words = []
    for flips, signs in segment.readout.words if isinstance(segment.readout, Expectations) else ():
        mask, phase = maps[-1].mask(signs), (-1j) ** ((flips & signs).bit_count() % 4)
        words.append((maps[-1].position(flips), mask, _odd_lanes(mask, lanes), phase))

    orders = [_order(each, n, len(shared), lanes) for each in (first, maps[-1])]
    vectors, tile = 1 << vector_bits, 1 << min(vector_bits, _TILE_BITS) - 2
    parts = min(max(vectors >> _PART_BITS, 1), _MOST_PARTS)
    return Layout(
        n, len(shared), lanes >> len(shared), vectors, tile, parts, np.array(bounds, np.int64),
        gates, factors.records, factors.series, np.array(words, _WORD), np.array(orders, _ORDER),
    )  # fmt: skip


def _record(
    gate: FusedGate, where: _Map, spanning: list[int], factors: tuple[int, ...], lanes: int
) -> tuple[object, ...]:
    """The gate's fields in `_GATE`."""
    a, b = (where.position.images[bit] for bit in gate.bits)
    low, high = (where.mask(1 << bit) for bit in gate.bits)
    steps = [
        p ^ a * parity(p & low) ^ b * parity(p & high)
        for p in independent(spanning, [a & -lanes, b & -lanes])
    ]
    crossed = [_odd_lanes(mask, lanes) for mask in (low, high)]
    mask, wanted = gate.controls
    lane_controls, step_controls = (
        [where.index(position) & mask for position in positions if mask]
        for positions in (range(lanes), steps)
    )
    return (
        a, b, crossed, padded(steps, 32), factors, _is_real(gate), gate.is_unitary, bool(mask),
        wanted, padded(lane_controls, 16), padded(step_controls, 32),
    )  # fmt: skip


def _is_real(gate: FusedGate) -> bool:
    """Whether its matrix is real for all values, as that of `ry`, `h`, `cx` and `cz` is."""
    return not any(isinstance(f, GivenMatrix) or f.series.imag.any() for f in gate.factors)


def _maps(steps: Iterable[Step], current: _Map) -> Iterator[_Map]:
    """The map after each step."""
    for step in steps:
        if isinstance(step, Permutation):
            n, position, index = len(step.images), current.position, current.index
            images = *map(position, _inverse(step).images), *position.images[n:]
            moved = (step(b) | b >> n << n for b in index.images)
            current = _Map(Permutation(images), Permutation(tuple(moved)))
        yield current


_inverse = lru_cache(maxsize=64)(Permutation.inverse)


def _unused_indices(segment: Segment, wanted: int) -> list[int]:
    """Indices at the start by which lanes can differ, as no xor of them is a gate's direction."""
    if wanted <= 0:
        return []
    same, used, found = Permutation.identity(segment.num_qubits), {0}, []
    for step, each in zip(segment.steps, _maps(segment.steps, _Map(same, same)), strict=True):
        if isinstance(step, FusedGate):
            a, b = (each.position.images[bit] for bit in step.bits)
            used |= {a, b, a ^ b}
    for index in range(1 << segment.num_qubits):
        if index not in used:
            found.append(index)
            if len(found) == wanted:
                break
            used |= {other ^ index for other in used}
    return found


def _sweeps(
    directions: list[list[int]], lane_bits: int, bits: int
) -> Iterator[tuple[int, list[int]]]:
    """Each sweep's count of gates, and a basis of the vectors that begins with its tile."""
    every, done = units(lane_bits, bits), 0
    while done < len(directions):
        tile, count = every[:_RUN_BITS], 0
        for pair in directions[done : done + SWEEP_GATES]:
            more = independent([p >> lane_bits << lane_bits for p in pair], tile)
            if len(tile) + len(more) > _TILE_BITS:
                break
            tile, count = tile + more, count + 1
        others = independent(every, tile)
        room = _TILE_BITS - len(tile)
        yield count, sorted(tile + others[:room]) + others[room:]
        done += count


def _order(where: _Map, n: int, shared_bits: int, lanes: int) -> tuple[object, ...]:
    def offset(index: int) -> int:
        position = where.position(index)
        return position + (position & -lanes)

    group = independent([*units(0, min(n, 3)), *where.index.images[:shared_bits]], [])
    steps, indices = independent(units(0, n), group), [0]
    for index in group:
        indices += [other ^ index for other in indices]
    tables = (padded(each, 128) for each in (indices, map(offset, indices)))
    return len(indices), *tables, padded(steps, 32), padded(map(offset, steps), 32)


def _odd_lanes(mask: int, lanes: int) -> int:
    return sum(parity(lane & mask) << lane for lane in range(lanes))
