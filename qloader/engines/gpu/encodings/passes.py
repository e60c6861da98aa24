"""Lay a `QuadraticPhase` out as the fewest passes over the states that tiles allow."""

from dataclasses import dataclass
from math import prod

from qloader.engines.gpu.encodings.hadamard import damping
from qloader.engines.gpu.encodings.phases import PhaseForm
from qloader.engines.gpu.encodings.quadratic import fold_kernel, pass_kernel
from qloader.engines.gpu.launch import Chip, Launch
from qloader.primitives import QuadraticPhase


@dataclass(frozen=True)
class Sizes:
    tile: int  # how many bits of the index a tile spans
    warps: int
    fold: int = 0  # how many bits above the tile `fold_kernel` may take in the first pass


def _sizes(n: int, chip: Chip, one_layer: bool = False) -> Sizes:
    """The sizes that were fastest on an H100. In a tie, one warp wins: it needs no barriers."""
    if not chip.matrix_units:
        return Sizes(10, 2) if chip.double else Sizes(10, 1) if n <= 9 else Sizes(12, 4)
    if one_layer and (8 if chip.double else 10) <= n <= 12:
        return Sizes(8, 1, fold=4)
    if chip.double or n <= 9:  # a fourth folded bit spills registers, but may save a pass
        return Sizes(10, 2, fold=4 if n in (14, 21, 28) else 3)
    if one_layer and n == 13:
        return Sizes(10, 1, fold=4)
    return Sizes(12, 4, fold=5 if n == 17 and not chip.amd else 4)


def launches(primitive: QuadraticPhase, chip: Chip) -> list[Launch]:
    n = primitive.num_qubits
    sizes = _sizes(n, chip, one_layer=primitive.closed and primitive.repeats == 1)
    form = PhaseForm(n, primitive.big_endian, primitive.couplings is not None, chip.double)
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
    sizes, form = _sizes(n, chip), PhaseForm(n, False, False, chip.double)
    return [_pass_launch(form, bits, False, "H", sizes, chip) for bits in _spans(n, sizes)]


def _spans(n: int, sizes: Sizes, done: int = 0) -> list[range]:
    """Share the bits from `done` on among the fewest passes, evenly."""
    if not done:
        return [range(min(n, sizes.tile)), *_spans(n, sizes, min(n, sizes.tile))]
    left = n - done
    # A third of a tile's bits stay the lowest of the index, so that each access is 128 bytes long.
    count = -(-left // (sizes.tile - sizes.tile // 3))
    return [range(done + left * k // count, done + left * (k + 1) // count) for k in range(count)]


def _gain(masks: tuple[int, int]) -> float:
    """How much `hadamard` multiplies a tile's norm by."""
    return prod(2 ** (mask.bit_count() / 2) * damping(mask) for mask in masks)


def _pass_launch(
    form: PhaseForm, bits: range, start: bool, steps: str, sizes: Sizes, chip: Chip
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


def _fold_launch(form: PhaseForm, fold: int, sizes: Sizes) -> Launch:
    side = 1 << sizes.tile // 2
    norm = 2 ** ((form.n + fold) / 2) * _gain((side - 1, side - 1))
    constants = dict(FORM=form, SIDE=side, FOLD=fold, SCALE=1 / norm)
    return Launch(fold_kernel, 1 << (fold + sizes.tile), constants, sizes.warps, ways=1 << fold)
