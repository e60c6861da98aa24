"""Move amplitudes, values and sums between a batch's rows and a block's lanes."""

from typing import Any, NamedTuple

import numpy as np

from qloader.engines.cpu.circuits.layout import Layout
from qloader.engines.cpu.compiler import inline, routine
from qloader.engines.cpu.pointers import address, as_reals, lowest_bit, stack
from qloader.engines.cpu.vectors import Pointer, Vector, lanes, shuffle, zeros


class Lanes(NamedTuple):
    """One part of a block's rows, with the numbers that it reads and the sums that it adds to."""

    first: int
    height: int
    part: int
    values: Pointer
    value_rows: Pointer  # each lane's offset in `values`. Spare lanes read the last row again
    sums: Pointer
    sum_rows: Pointer
    used: int  # lanes


@routine
def lanes_of(
    layout: Layout, batch: int, block: int, part: int, values: np.ndarray, sums: np.ndarray,
    room: Pointer,
) -> Lanes:  # fmt: skip
    """Describe one part of a block. Its lanes' offsets are written to `room`."""
    count, (_, slots, columns) = layout.height << layout.shared_bits, sums.shape
    first = block * layout.height
    height = min(layout.height, batch - first)
    for lane in range(count):
        row = first + (lane >> layout.shared_bits)
        room[lane] = min(row, len(values) - 1) * values.shape[1]
        room[count + lane] = (part * slots + (row if slots == batch else block)) * columns
    used = height << layout.shared_bits
    return Lanes(first, height, part, address(values), room, address(sums), room + count, used)


@routine
def add_to_sums(rows: Lanes, column: int, terms: Vector) -> None:
    kept = stack(terms, 1)
    kept[0] = terms
    for lane in range(rows.used):
        rows.sums[rows.sum_rows[lane] + column] += as_reals(kept)[lane]


@routine
def copy(
    layout: Layout, order: Any, rows: Lanes, batch: Pointer, state: Pointer, inward: bool
) -> None:
    """Move a part's amplitudes from the batch's states to their positions, or back."""
    numbers, planes, width = as_reals(batch), as_reals(state), lanes(zeros(state))
    indices, offsets, size = address(order.indices), address(order.offsets), order.size
    groups = (1 << layout.num_qubits) // size // layout.parts
    first = rows.part * groups
    index, offset = (
        walk(address(order.index_steps), first),
        walk(address(order.offset_steps), first),
    )
    for group in range(first, first + groups):
        for row in range(layout.height if inward else rows.height):
            outer = index | rows.first + min(row, rows.height - 1) << layout.num_qubits
            inner = offset ^ row << layout.shared_bits
            for k in range(size):
                pair, at = numbers + 2 * (outer ^ indices[k]), planes + (inner ^ offsets[k])
                if inward:
                    at[0], at[width] = pair[0], pair[1]
                else:
                    pair[0], pair[1] = at[0], at[width]
        index ^= order.index_steps[lowest_bit(group + 1)]
        offset ^= order.offset_steps[lowest_bit(group + 1)]


@inline
def walk(steps: Pointer, count: int) -> int:
    """Where a Gray code is after `count` moves. Move k adds `steps[lowest_bit(k)]`, from k = 1."""
    code, position = count ^ count >> 1, 0
    while code:
        position ^= steps[lowest_bit(code)]
        code &= code - 1
    return position


@inline
def read(state: Pointer, position: int) -> Vector:
    """Lane k takes the amplitude at position^k."""
    return shuffle(state[position >> lowest_bit(lanes(zeros(state)))], position)


@inline
def write(state: Pointer, position: int, amplitudes: Vector) -> None:
    state[position >> lowest_bit(lanes(amplitudes))] = shuffle(amplitudes, position)
