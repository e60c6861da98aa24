"""PennyLane's and Qiskit's embeddings, to pass as `method`.

Each gives its framework's state vector exactly, bit order and global phase included, and takes
that framework's arguments.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from math import pi, sqrt
from typing import Any

import numpy as np

from qloader.encoding.methods import Amplitude, Method, require_qubits
from qloader.errors import InputError, require_one_of, whole_number
from qloader.primitives import Couplings, OneHot, Pairs, Primitive, Product, QuadraticPhase, Qubit

__all__ = [
    "AmplitudeEmbedding",
    "AngleEmbedding",
    "BasisEmbedding",
    "IQPEmbedding",
    "ZFeatureMap",
    "ZZFeatureMap",
]

MAX_REPEATS = 32
_LAYOUTS = ("full", "linear", "reverse_linear", "pairwise", "circular", "sca")
# What cos(x/2) and sin(x/2) multiply in R(x)|0⟩.
_ROTATIONS: dict[str, tuple[Qubit, Qubit]] = {
    "X": ((1, 0), (0, -1j)),
    "Y": ((1, 0), (0, 1)),
    "Z": ((1, 0), (-1j, 0)),
}


@dataclass(frozen=True)
class AmplitudeEmbedding(Amplitude):
    """PennyLane's `AmplitudeEmbedding` with `pad_with=0, normalize=True`.

    >>> from qloader import encode
    >>> encode([3, 0, 4], AmplitudeEmbedding()).real
    tensor([[0.6000, 0.0000, 0.8000, 0.0000]])
    """


@dataclass(frozen=True)
class BasisEmbedding(Method):
    """PennyLane's `BasisEmbedding`: a row holds one bit for each qubit.

    >>> from qloader import encode
    >>> encode([1, 0], BasisEmbedding()).real
    tensor([[0., 0., 1., 0.]])
    """

    big_endian = True
    differentiable = False

    def lower(self, width: int, num_qubits: int | None, big_endian: bool) -> Primitive:
        return OneHot(self.qubit_per_feature(width, num_qubits), width, big_endian)


@dataclass(frozen=True)
class AngleEmbedding(Method):
    """PennyLane's `AngleEmbedding`: qubit k is rotated by x_k about the X, Y or Z axis.

    >>> from qloader import encode
    >>> encode([1.0], AngleEmbedding(rotation="Y")).real
    tensor([[0.8776, 0.4794]])
    """

    rotation: str = "X"
    big_endian = True

    def __post_init__(self) -> None:
        require_one_of("rotation", self.rotation, tuple(_ROTATIONS))

    def lower(self, width: int, num_qubits: int | None, big_endian: bool) -> Primitive:
        n = self.qubit_per_feature(width, num_qubits)
        cosine, sine = _ROTATIONS[self.rotation]
        return Product(n, big_endian, 0.5, (0, 0), (cosine,), (sine,))


@dataclass(frozen=True)
class IQPEmbedding(Method):
    """PennyLane's `IQPEmbedding`. `pattern` lists the entangled pairs, and is all by default.

    >>> from qloader import encode
    >>> encode([[0.1, 0.2, 0.3]], IQPEmbedding(n_repeats=2, pattern=[(0, 1), (1, 2)])).shape
    torch.Size([1, 8])
    """

    n_repeats: int = 1
    pattern: Sequence[Sequence[int]] | None = None
    big_endian = True

    def __post_init__(self) -> None:
        self.settle(n_repeats=whole_number("n_repeats", self.n_repeats, 1, MAX_REPEATS))
        if self.pattern is not None:
            self.settle(pattern=_as_pairs("pattern", self.pattern))

    def lower(self, width: int, num_qubits: int | None, big_endian: bool) -> Primitive:
        n = self.qubit_per_feature(width, num_qubits)
        pairs = _pairs_on("full" if self.pattern is None else self.pattern, n)
        couplings = Couplings(pairs, single=1, strength=1, centre=0, balanced=True)
        return QuadraticPhase(n, big_endian, self.n_repeats, couplings=couplings)


@dataclass(frozen=True)
class ZFeatureMap(Method):
    """Qiskit's `z_feature_map`: `reps` times a Hadamard and a phase of 2·x_k on each qubit.

    >>> from qloader import encode
    >>> encode([0.5], ZFeatureMap(reps=1))
    tensor([[0.7071+0.0000j, 0.3821+0.5950j]])
    """

    reps: int = 2

    def __post_init__(self) -> None:
        self.settle(reps=whole_number("reps", self.reps, 1, MAX_REPEATS))

    def lower(self, width: int, num_qubits: int | None, big_endian: bool) -> Primitive:
        # Each amplitude is a polynomial in exp(2ix), and a phase gate raises that of |1⟩ a degree.
        zero, one = np.eye(1, self.reps + 1)[0], np.zeros(self.reps + 1)
        for _ in range(self.reps):
            zero, one = (zero + one) * sqrt(0.5), np.roll(zero - one, 1) * sqrt(0.5)
        constant, *powers = zip(zero.tolist(), one.tolist(), strict=True)
        sines = tuple((1j * a, 1j * b) for a, b in powers)
        n = self.qubit_per_feature(width, num_qubits)
        return Product(n, big_endian, 2.0, constant, tuple(powers), sines)


@dataclass(frozen=True)
class ZZFeatureMap(Method):
    """Qiskit's `zz_feature_map`. `entanglement` is one of its named layouts, or a list of pairs.

    >>> from qloader import encode
    >>> encode([[0.1, 0.2, 0.3]], ZZFeatureMap(reps=2, entanglement="linear")).shape
    torch.Size([1, 8])
    """

    reps: int = 2
    entanglement: str | Sequence[Sequence[int]] = "full"

    def __post_init__(self) -> None:
        self.settle(reps=whole_number("reps", self.reps, 1, MAX_REPEATS))
        if isinstance(self.entanglement, str):
            require_one_of("entanglement", self.entanglement, _LAYOUTS)
        else:
            self.settle(entanglement=_as_pairs("entanglement", self.entanglement))

    def lower(self, width: int, num_qubits: int | None, big_endian: bool) -> Primitive:
        n = self.qubit_per_feature(width, num_qubits)
        pairs = _pairs_on(self.entanglement, n)
        couplings = Couplings(pairs, single=2, strength=2, centre=pi, balanced=False)
        return QuadraticPhase(n, big_endian, self.reps, couplings=couplings)


def _as_pairs(name: str, given: Any) -> Pairs:
    try:
        pairs = tuple((operator.index(i), operator.index(j)) for i, j in given)
    except (TypeError, ValueError):
        raise InputError(f"{name} lists pairs of qubits, as [(0, 1)], not {given!r}.") from None
    for i, j in pairs:
        if i == j or min(i, j) < 0:
            raise InputError(
                f"{name} holds {(i, j)}, but a pair is two different qubits from 0 up."
            )
    return pairs


def _pairs_on(layout: str | Sequence[Sequence[int]], n: int) -> Pairs:
    """A layout's pairs. Their gates commute, so layouts that differ only in order are the same."""
    require_qubits(n)
    if layout == "full":
        return tuple(combinations(range(n), 2))
    if isinstance(layout, str):
        closing = [(n - 1, 0)] if layout in ("circular", "sca") and n > 2 else []
        return (*pairwise(range(n)), *closing)
    for pair in layout:
        if max(pair) >= n:
            raise InputError(f"The pair {pair} does not fit {n} features: qubits count from 0.")
    return tuple((i, j) for i, j in layout)
