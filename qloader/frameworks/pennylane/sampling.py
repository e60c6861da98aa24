"""A tape's measurements with shots.

Pauli words and the computational basis are sampled where the circuit runs. Anything else is left to
PennyLane, on the final states. Both ways use the random numbers as `default.qubit` does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.devices import qubit, qubit_mixed
from pennylane.measurements import MeasurementProcess
from pennylane.tape import QuantumScript
from pennylane.wires import Wires
from torch import Tensor

from qloader.circuits.observables import Letters, join_basis
from qloader.circuits.prepared import Reading
from qloader.circuits.shots import require_shots
from qloader.frameworks.pennylane.measurements import STATISTICS, QubitOf, pauli_sum
from qloader.frameworks.pennylane.preparation import SHADOWS
from qloader.frameworks.pennylane.rebinding import with_current_observable
from qloader.frameworks.pennylane.rules import UnsupportedError

_LETTERS: dict[type, str] = {qml.PauliX: "X", qml.PauliY: "Y", qml.PauliZ: "Z"}
_NORM_TOLERANCE = 1e-4


class Sampled:
    """The measurements of a tape whose observables are all Pauli words, or sums of them."""

    @classmethod
    def of(cls, tape: QuantumScript, qubit_of: QubitOf) -> "Sampled | None":
        sums = [pauli_sum(each, qubit_of) for each in tape.measurements]
        pairs = list(zip(tape.measurements, sums, strict=True))
        if all((terms and m.obs.name != "Hadamard") or _is_plain(m) for m, terms in pairs):
            return cls(pairs, qubit_of)
        return None

    def __init__(self, pairs: list[tuple[MeasurementProcess, Any]], qubit_of: QubitOf) -> None:
        self._pairs, self._wires, self._n = pairs, Wires(list(qubit_of)), len(qubit_of)
        self._bases: list[Letters] = []
        self._words = {
            word: self._place({int(part[1:]): part[0] for part in word.split() if part[0] != "I"})
            for _, terms in pairs
            for word in terms or ()
        }
        self._places = {
            k: self._place({qubit_of[f.wires[0]]: _LETTERS[type(f)] for f in _factors(m.obs)})[0]
            for k, (m, terms) in enumerate(pairs)
            if not terms and m.obs is not None
        }
        if any(m.obs is None for m, _ in pairs):  # these share shots of their own, which come last
            self._bases.append({})
        qubits = tuple(range(self._n))[::-1]
        self.readings: tuple[Reading, ...] = tuple(
            ("measured", qubits, "".join([basis.get(q, "Z") for q in qubits]))
            for basis in self._bases
        )

    def finish(self, readings: Sequence[Tensor], shots: Sequence[int], rng: Any) -> list[Any]:
        """For each number of shots, the results of all measurements."""
        is_ordered = len(shots) > 1 or not all(type(m) in STATISTICS for m, _ in self._pairs)
        outcomes = [_drawn(chances, sum(shots), rng, is_ordered) for chances in readings]
        ends = np.cumsum(shots).tolist()
        return [
            self._results([each[..., end - count : end] for each in outcomes])
            for count, end in zip(shots, ends, strict=True)
        ]

    def _place(self, letters: Letters) -> tuple[int, int]:
        """The number of a word's basis, and the word's qubits as the bits of an outcome."""
        return join_basis(self._bases, letters), sum(1 << self._n - 1 - q for q in letters)

    def _results(self, outcomes: list[np.ndarray]) -> list[Any]:
        shots = outcomes[0].shape[-1] or np.nan
        means = {
            word: 1 - 2 * (np.bitwise_count(outcomes[k] & mask) & 1).sum(-1, np.int64) / shots
            for word, (k, mask) in self._words.items()
        }
        results = []
        for k, (measurement, terms) in enumerate(self._pairs):
            if terms:
                results.append(sum(means[word] * _number(w) for word, w in terms.items()))
            else:
                bits = outcomes[self._places.get(k, -1)][..., None] >> np.arange(self._n)[::-1] & 1
                results.append(measurement.process_samples(bits, self._wires))
        return results


class SampledByPennyLane:
    """Any measurements, from the final states on the host. `key` is a JAX key, or None."""

    def __init__(
        self, tape: QuantumScript, qubit_of: QubitOf, is_mixed: bool, readout: float, key: Any
    ) -> None:
        self._measurements = [*map(with_current_observable, tape.measurements)]
        self._qubit_of, self._key = qubit_of, key
        if readout and any(isinstance(each, SHADOWS) for each in tape.measurements):
            raise UnsupportedError("Classical shadows take no readout_prob. Add noise as channels.")
        self._is_mixed = is_mixed or bool(readout)
        self._options = {"readout_errors": [partial(qml.BitFlip, readout)]} if readout else {}
        qubits = tuple(range(len(qubit_of)))[::-1]
        self.readings = (("density_matrix", qubits) if self._is_mixed else ("state",),)

    def finish(self, readings: Sequence[Any], shots: Sequence[int], rng: Any) -> list[Any]:
        """For each number of shots, the results of all measurements."""
        (states,), n = readings, len(self._qubit_of)
        rows = states.shape[: -1 - self._is_mixed]
        if isinstance(states, Tensor):
            states = _normalized(states, self._is_mixed)
        table = states.reshape(*rows, *[2] * (n << self._is_mixed))
        others = [m for m in self._measurements if not isinstance(m, SHADOWS)]
        with qml.QueuingManager.stop_recording():
            found = self._sampled(others, table, bool(rows), shots, rng)
            return [
                [
                    self._shadow(m, table, count, rng) if isinstance(m, SHADOWS) else next(own)
                    for m in self._measurements
                ]
                for count, own in zip(shots, map(iter, found), strict=True)
            ]

    def _sampled(
        self, measurements: list[Any], table: Any, has_rows: bool, shots: Sequence[int], rng: Any
    ) -> list[Any]:
        mapped, order = [m.map_wires(self._qubit_of) for m in measurements], self._qubit_of.values()
        found: Any = []
        if mapped and (some := qml.measurements.Shots([*filter(None, shots)] or None)):
            library = qubit_mixed if self._is_mixed else qubit
            found = library.measure_with_samples(
                mapped, table, some, has_rows, rng=rng, prng_key=self._key, **self._options
            )
            found = found if some.has_partitioned_shots else [found]
        found, none = iter(found), np.zeros((0, len(order)), int)  # postselection may leave none
        return [
            next(found)
            if count and mapped
            else [m.process_samples(none, Wires([*order])) for m in mapped]
            for count in shots
        ]

    def _shadow(self, measurement: Any, table: Any, shots: int, rng: Any) -> Any:
        """A shadow keeps its wires' labels, since `map_wires` would not map its observable."""
        kind = "density_matrix" if self._is_mixed else "state"
        process = getattr(measurement, f"process_{kind}_with_shots")
        return process(np.asarray(table), Wires(list(self._qubit_of)), shots, rng=rng)


def _factors(observable: Any) -> Sequence[Any]:
    return observable.operands if isinstance(observable, qml.ops.Prod) else [observable]


def _is_plain(measurement: MeasurementProcess) -> bool:
    """Whether it has no observable, or a product of X, Y and Z on distinct wires."""
    if isinstance(measurement, SHADOWS) or measurement.obs is None:
        return not isinstance(measurement, SHADOWS)
    factors = _factors(measurement.obs)
    return all(type(f) in _LETTERS for f in factors) and len(factors) == len(measurement.wires)


def _number(weight: Any) -> Any:
    return weight.numpy(force=True) if isinstance(weight, Tensor) else weight


def _drawn(chances: Tensor, shots: int, rng: np.random.Generator, is_ordered: bool) -> np.ndarray:
    """Outcomes for each row. The points come from NumPy, so a seed gives the same on any device.

    `is_ordered` tells whether the order of a row's outcomes matters.
    """
    require_shots(chances[..., 0].numel(), shots, chances.device)
    totals = chances.clamp(min=0).cumsum(-1, dtype=torch.float64)
    if shots and not ((totals[..., -1] - 1).abs() <= _NORM_TOLERANCE).all():
        raise UnsupportedError(
            "The probabilities do not sum to 1, so they cannot be sampled. A state is not "
            "normalised, an angle is NaN, or a postselected outcome is impossible."
        )
    totals, points = totals / totals[..., -1:], rng.random((*chances.shape[:-1], shots))
    if not totals.is_cpu:
        on_gpu = torch.from_numpy(points).to(totals.device)
        return torch.searchsorted(totals, on_gpu, right=True, out_int32=True).numpy(force=True)
    if not is_ordered:  # a CPU searches for sorted points four times as fast
        points.sort()
    outcomes, table = np.empty(points.shape, np.int32), totals.numpy()
    for row in np.ndindex(points.shape[:-1]):
        outcomes[row] = table[row].searchsorted(points[row], "right")
    return outcomes


def _normalized(states: Tensor, is_mixed: bool) -> np.ndarray:
    """The norms of complex64 states are further from 1 than PennyLane allows."""
    states = states.to("cpu", torch.complex128)
    if is_mixed:
        norms = states.diagonal(dim1=-2, dim2=-1).real.sum(-1)[..., None, None]
    else:
        norms = states.norm(dim=-1, keepdim=True)
    return torch.where((norms - 1).abs() < _NORM_TOLERANCE, states / norms, states).numpy()
