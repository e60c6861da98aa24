"""A whole `QuantumCircuit` as a list of gates, with its noise and on the qubits that matter."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit
from qiskit.exceptions import QiskitError

from qloader.circuits.noise import Noise
from qloader.errors import InputError
from qloader.frameworks.qiskit.expressions import Places
from qloader.frameworks.qiskit.gates import Gate, phase, translate
from qloader.frameworks.qiskit.noise_models import Errors


class Contents(NamedTuple):
    gates: list[Gate]
    physical: list[int]  # for each qubit of the results, where it lies at the end
    ancillas: int  # the number of further qubits that gates act on
    misreadings: np.ndarray | None


def read(circuit: QuantumCircuit, places: Places, noise: Any, shown: Iterable[int]) -> Contents:
    """The qubits are numbered anew: the original ones, then those in `shown`, then the ancillas."""
    errors = None if noise is None or isinstance(noise, Noise) else Errors(noise)
    gates = list(_gates(circuit, places, noise, errors))
    if not any(gate.name in ("kraus", "reset") for gate in gates):  # ρ has no global phase
        try:
            gates += phase(circuit.global_phase, places)
        except InputError as error:
            raise InputError(f"from_qiskit cannot translate the global phase: {error}") from None
    first, last = positions(circuit)
    physical = list(dict.fromkeys([*last, *shown]))
    used = {qubit for gate in gates for qubit in gate.wires}.union(first)
    every = physical + sorted(used.difference(physical))
    new = {qubit: k for k, qubit in enumerate(every)}.__getitem__
    gates = [
        gate._replace(qubits=tuple(map(new, gate.qubits)), controls=tuple(map(new, gate.controls)))
        for gate in gates
    ]
    misreadings = None if errors is None else errors.misreadings(every)
    swaps = _swaps_to([*map(new, first)], len(every))
    return Contents([*swaps, *gates], physical, len(every) - len(physical), misreadings)


def positions(circuit: QuantumCircuit) -> tuple[list[int], list[int]]:
    """Where each qubit from before any transpiling lies, at the circuit's start and at its end."""
    if (layout := circuit.layout) is None:
        return [*range(circuit.num_qubits)], [*range(circuit.num_qubits)]
    return layout.initial_index_layout(filter_ancillas=True), layout.final_index_layout()


def _gates(
    circuit: QuantumCircuit, places: Places, noise: Any, errors: Errors | None
) -> Iterator[Gate]:
    """The gates up to the final measurements, on the physical qubits."""
    depolarizes = isinstance(noise, Noise) and not all(
        isinstance(strength, int | float) and strength == 0
        for strength in (noise.one_qubit, noise.two_qubit)
    )
    measured: set[int] = set()
    used: set[int] = set()
    for instruction in circuit.data:
        qubits = tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits)
        if instruction.name == "measure":
            measured.update(qubits)
            continue
        try:
            gates = translate(instruction, qubits, places)
            if gates and not measured.isdisjoint(qubits):
                raise InputError("it follows a mid-circuit measure, which a Circuit cannot have.")
            if depolarizes and any(gate.is_wide for gate in gates):
                raise InputError(
                    "Noise has no strength for a gate on more than two qubits. Pass "
                    "transpile(circuit, basis_gates=['u', 'cx']), or the gates of your chip."
                )
            for gate in gates:
                if gate.name == "start" and not used.isdisjoint(gate.qubits):
                    raise InputError("a raw_feature_vector must come first on its qubits.")
                used.update(gate.wires)
                yield gate
            if errors and measured.isdisjoint(qubits):
                yield from errors.after(instruction, qubits)
        except (InputError, QiskitError) as error:
            raise InputError(
                f"from_qiskit cannot translate {instruction.name} on qubits {list(qubits)}: {error}"
            ) from None


def _swaps_to(first: list[int], n: int) -> Iterator[Gate]:
    """Move each qubit k to `first[k]`. This matters once the circuit follows another."""
    order = list(range(n))
    for qubit, place in enumerate(first):
        if (found := order.index(qubit)) != place:
            order[found], order[place] = order[place], qubit
            yield Gate("swap", (found, place), is_part=True)
