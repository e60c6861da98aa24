"""A tape's exact measurements: what to read from the circuit, and how to finish each result.

A result is finished in the user's own library, from readings that have an axis of rows only where
the tape is a batch.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pennylane as qml
from pennylane import measurements as kinds
from pennylane.devices.qubit import measure
from pennylane.measurements import ExpectationMP, MeasurementProcess, ProbabilityMP, VarianceMP
from pennylane.operation import Operator
from pennylane.ops.qubit.observables import BasisStateProjector
from pennylane.tape import QuantumScript
from pennylane.wires import Wires
from torch import Tensor

from qloader.circuits.prepared import Reading
from qloader.frameworks.pennylane.arrays import beside, is_constant, library_of, like, real
from qloader.frameworks.pennylane.observables import (
    eigenbasis_trains,
    mean_or_variance,
    needs_applying,
    parts_of,
)
from qloader.frameworks.pennylane.rebinding import pauli_terms, with_current_observable
from qloader.frameworks.pennylane.rules import UnsupportedError

QubitOf = Mapping[Hashable, int]
Finish = Callable[[dict[Any, Any]], Any]  # from each reading's and each word's values

STATISTICS = (ExpectationMP, VarianceMP, ProbabilityMP)
_OF_SUBSYSTEMS = (kinds.DensityMatrixMP, kinds.PurityMP, kinds.VnEntropyMP, kinds.MutualInfoMP)


def pauli_sum(measurement: MeasurementProcess, qubit_of: QubitOf) -> dict[str, Any] | None:
    """The weight of each word, where this is the expectation of a sum of Pauli words."""
    if type(measurement) is not ExpectationMP or (observable := measurement.obs) is None:
        return None
    if not (terms := pauli_terms(observable)):
        return None
    problem = f"The observable {observable.name} is not Hermitian, so it has no real expectation."
    weights = {}
    for word, weight in terms.items():
        text = " ".join([f"{letter}{qubit_of[wire]}" for wire, letter in word.items()])
        weights[text or "I0"] = real(weight, problem)
    return weights


class Exact:
    """The measurements of a tape that has no shots.

    `is_mixed` tells whether the circuit is a density matrix, and `gives_density` whether
    `qml.state()` is one. `readout` is the chance that a measured bit is flipped.
    """

    def __init__(
        self, tape: QuantumScript, qubit_of: QubitOf, is_mixed: bool, gives_density: bool,
        readout: float,
    ) -> None:  # fmt: skip
        self._qubit_of, self._readout = qubit_of, readout
        self._is_mixed, self._gives_density = is_mixed, gives_density
        self._words: dict[str, int] = {}
        self._readings: dict[Reading, None] = {}
        with qml.QueuingManager.stop_recording():
            self._finishers = [self._finisher(each) for each in tape.measurements]
        self._of_words = "expectations", tuple(self._words)
        self.readings = (*self._readings, *[self._of_words] * bool(self._words))

    def finish(self, readings: Sequence[Any]) -> Any:
        found: dict[Any, Any] = dict(zip(self.readings, readings, strict=False))
        if self._words:
            found["words"] = words = found[self._of_words]
            found["columns"] = words.unbind(-1) if isinstance(words, Tensor) else None
        with qml.QueuingManager.stop_recording(), beside(*readings):
            return [finish(found) for finish in self._finishers]

    def _finisher(self, measurement: MeasurementProcess) -> Finish:
        if terms := pauli_sum(measurement, self._qubit_of):
            return self._weighted(terms)
        measurement = with_current_observable(measurement)
        kind, observable = type(measurement), measurement.obs
        wires = measurement.wires.labels or tuple(self._qubit_of)
        if kind in STATISTICS and (observable is None or type(observable) is BasisStateProjector):
            measured = self._read("measured", wires)
            return lambda found: _statistic(measurement, found[measured])
        if kind is kinds.StateMP and (self._gives_density or self._is_mixed):
            return self._as_read(self._read("density_matrix", wires))
        if kind is kinds.StateMP and wires == tuple(self._qubit_of):
            return self._as_read(self._read("state"))
        if kind is kinds.DensityMatrixMP:
            return self._as_read(self._read("density_matrix", wires))
        if kind in _OF_SUBSYSTEMS:
            return self._of_density(measurement, wires)
        applies = kind in STATISTICS and needs_applying(observable)
        needs_density = self._is_mixed or self._readout
        if kind is ExpectationMP and (applies or needs_density) and (parts := parts_of(observable)):
            return self._by_parts(parts)
        if applies:
            if kind is not ProbabilityMP and not self._readout:
                return self._by_applying(measurement, wires)
            if eigenbasis_trains(observable):
                raise UnsupportedError(
                    f"qml.probs and readout_prob need the eigenbasis of {observable.name}, which "
                    "cannot follow numbers that are trained or traced. Train a gate instead."
                )
        if needs_density:
            if kind in STATISTICS:
                return self._of_observable(measurement)
            return self._of_density(measurement, tuple(self._qubit_of))
        return self._of_state(measurement)

    def _read(self, name: str, wires: Sequence[Hashable] | None = None) -> Reading:
        """The first wire is the highest bit of the reading's index."""
        qubits = () if wires is None else (tuple([self._qubit_of[w] for w in wires[::-1]]),)
        self._readings[reading := (name, *qubits)] = None
        return reading

    def _as_read(self, reading: Reading) -> Finish:
        return lambda found: found[reading]

    def _weighted(self, terms: dict[str, Any]) -> Finish:
        numbers = [self._words.setdefault(word, len(self._words)) for word in terms]
        weights = list(terms.values())

        def column(found: dict[Any, Any], k: int) -> Any:
            return found["words"][..., k] if found["columns"] is None else found["columns"][k]

        if not all(map(is_constant, weights)):
            pairs = list(zip(numbers, weights, strict=True))
            return lambda found: sum(column(found, k) * weight for k, weight in pairs)
        if weights == [1]:
            return lambda found: column(found, numbers[0])

        def finish(found: dict[Any, Any]) -> Any:
            vector = np.zeros(len(self._words))
            vector[numbers] = weights
            return _dot(found["words"], vector)

        return finish

    def _of_density(self, measurement: MeasurementProcess, wires: Sequence[Hashable]) -> Finish:
        """PennyLane finishes it, from the density matrix of these wires alone."""
        reading, order = self._read("density_matrix", wires), Wires(range(len(wires)))
        mapped = measurement.map_wires(dict(zip(wires, order, strict=True)))
        return lambda found: mapped.process_density_matrix(found[reading], order)

    def _by_parts(self, parts: list[tuple[Any, Operator]]) -> Finish:
        """The mean of a weighted sum. Each part is read in its own way, from its own wires."""
        finishers = [(weight, self._finisher(ExpectationMP(part))) for weight, part in parts]

        def finish(found: dict[Any, Any]) -> Any:
            means = [(weight, each(found)) for weight, each in finishers]
            return sum(mean * like(weight, mean) for weight, mean in means)

        return finish

    def _by_applying(self, measurement: MeasurementProcess, wires: Sequence[Hashable]) -> Finish:
        """The mean or variance of an observable, found without its eigenbasis."""
        wires = wires if self._is_mixed else tuple(self._qubit_of)
        reading = self._read("density_matrix", wires) if self._is_mixed else self._read("state")
        mapped = measurement.map_wires({wire: k for k, wire in enumerate(wires)})

        def finish(found: dict[Any, Any]) -> Any:
            if self._is_mixed:
                columns = qml.math.conj(found[reading])
                return mean_or_variance(mapped, np.eye(1 << len(wires), dtype=np.int8), columns)
            return mean_or_variance(mapped, *[found[reading][..., None, :]] * 2)

        return finish

    def _of_observable(self, measurement: MeasurementProcess) -> Finish:
        """PennyLane's own way takes the roots of probabilities, whose gradient at 0 is NaN."""
        observable, wires = measurement.obs, measurement.wires
        is_mean = type(measurement) is ExpectationMP
        reading = self._read("density_matrix", wires.labels)

        def finish(found: dict[Any, Any]) -> Any:
            density = found[reading]
            library = library_of([density])
            if is_mean and not self._readout:
                matrix = like(qml.matrix(observable, wire_order=wires), density)
                return library.real(density * matrix.T).sum(-1).sum(-1)
            gates = QuantumScript([qml.I(wires), *measurement.diagonalizing_gates()])
            basis = qml.math.cast_like(like(qml.matrix(gates, wire_order=wires), density), density)
            chances = library.real((basis @ density) * qml.math.conj(basis)).sum(-1)
            flips = np.bitwise_count(np.arange(len(basis))[:, None] ^ np.arange(len(basis)))
            kept = len(wires) - flips.astype(int)
            confusion = self._readout**flips * (1 - self._readout) ** kept
            return _statistic(measurement, _dot(chances[..., None, :], confusion))

        return finish

    def _of_state(self, measurement: MeasurementProcess) -> Finish:
        """PennyLane finishes it from the state vector, unless it would lose the gradient."""
        reading, mapped = self._read("state"), measurement.map_wires(self._qubit_of)
        n = len(self._qubit_of)

        def finish(found: dict[Any, Any]) -> Any:
            states = found[reading]
            if type(mapped) is ExpectationMP and isinstance(mapped.obs, qml.SparseHamiltonian):
                matrix, library = mapped.obs.sparse_matrix(range(n)).tocoo(), library_of([states])
                products = library.conj(states[..., matrix.row]) * states[..., matrix.col]
                return library.real(products * like(matrix.data, states)).sum(-1)
            rows = states.shape[:-1]
            if rows == (1,):  # PennyLane's measurements do not all keep an axis of one row
                return measure(mapped, states.reshape([2] * n))[None]
            return measure(mapped, states.reshape(*rows, *[2] * n), is_state_batched=bool(rows))

        return finish


def _statistic(measurement: MeasurementProcess, chances: Any) -> Any:
    """The probabilities, the mean or the variance, from the probability of each eigenvalue."""
    if type(measurement) is ProbabilityMP:
        return chances
    values = measurement.eigvals()
    values = np.real(values).astype(float) if is_constant(values) else qml.math.real(values)
    mean = _dot(chances, values)
    return mean if type(measurement) is ExpectationMP else _dot(chances, values**2) - mean**2


def _dot(values: Any, weights: Any) -> Any:
    """The sum along the last axis, in the type of `values`."""
    weights = like(weights, values)
    return (values * (weights.to(values) if isinstance(values, Tensor) else weights)).sum(-1)
