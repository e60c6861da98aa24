"""From Qiskit's instructions to `Circuit`'s: by their names, by a matrix, or by definition."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import qiskit.circuit
from qiskit import transpile
from qiskit.circuit import (
    AnnotatedOperation,
    CircuitInstruction,
    ControlFlowOp,
    ControlledGate,
    ControlModifier,
    ParameterExpression,
    QuantumCircuit,
)
from qiskit.circuit.library import CUGate, HamiltonianGate, PauliEvolutionGate, UnitaryGate
from qiskit.quantum_info import Operator, SparsePauliOp
from qiskit.synthesis import SuzukiTrotter

from qloader.circuits.gates import GATES
from qloader.errors import InputError
from qloader.frameworks.qiskit.expressions import Form, Leaves, Places, parse

_WIDEST_MATRIX = 6  # on more qubits, a definition costs less
_RAW_FEATURES = "ParameterizedInitialize"  # the instruction in a `raw_feature_vector`
STANDARD = qiskit.circuit.library.get_standard_gate_name_mapping()
# The classes whose parameters define them, each with the number of those.
_PLAIN_BASES = {(gate.base_class, len(gate.params)) for gate in STANDARD.values()} | {
    (UnitaryGate, 1)
}

Qubits = tuple[int, ...]


class Gate(NamedTuple):
    """One gate or channel, under the name of its method in `Circuit`.

    Two names are no methods: "phase" is a global phase, and "start" has amplitudes as its angles.
    """

    name: str
    qubits: Qubits
    angles: tuple[tuple[Form, Leaves], ...] = ()
    matrix: np.ndarray | None = None  # or a channel's Kraus matrices
    controls: Qubits = ()
    is_part: bool = False  # whether another gate takes the `Noise` of its instruction
    is_wide: bool = False  # whether its instruction has more qubits than a `Noise` allows

    @property
    def wires(self) -> Qubits:
        return self.controls + self.qubits


def translate(instruction: Any, qubits: Qubits, places: Places) -> list[Gate]:
    """An instruction's gates, such that a `Noise` depolarises its qubits once.

    Depolarising commutes with any gate on the same qubits, so it may follow whichever part acts on
    them all. A circuit that was wrapped as an instruction counts as the gates in it.
    """
    if instruction.is_standard_gate():  # a user's gate of the same name is not standard
        gates = list(_standard(instruction, qubits, places))
    elif instruction.is_directive() and instruction.name.startswith("set_"):  # as Aer names them
        raise InputError("it replaces the state, which only a Circuit's start can set.")
    elif instruction.is_directive() or instruction.name == "delay":
        return []
    else:
        gates = list(_custom(instruction.operation, qubits, places))
        if _is_block(instruction.operation):
            return gates
    if len(qubits) > 2:
        return [gate._replace(is_wide=True) for gate in gates]
    if not qubits:
        return gates
    widths = [len(gate.wires) for gate in gates]
    if len(qubits) not in widths:  # then a gate that does nothing takes the noise
        gates.append(Gate("p" if len(qubits) == 1 else "cp", qubits, (parse(0, places),)))
    whole = [*widths, len(qubits)].index(len(qubits))
    return [gate._replace(is_part=k != whole) for k, gate in enumerate(gates)]


def phase(angle: Any, places: Places) -> list[Gate]:
    """exp(iφ), which is a Pauli rotation by -2φ about the identity."""
    return [Gate("phase", (), (parse(-2 * angle, places),))] if angle != 0 else []


def _is_block(operation: Any) -> bool:
    """Whether it is no single gate, but a wrapped circuit or a channel."""
    is_generic = type(operation) in (qiskit.circuit.Gate, qiskit.circuit.Instruction)
    return is_generic or operation.name in ("reset", "initialize", "quantum_channel", _RAW_FEATURES)


def _standard(instruction: Any, qubits: Qubits, places: Places) -> Iterator[Gate]:
    if instruction.name in GATES:
        angles = tuple(parse(angle, places) for angle in instruction.params)
        yield Gate(instruction.name, qubits, angles)
    elif instruction.name != "id":
        yield from _inline(instruction.operation.definition, qubits, places)


def _custom(operation: Any, qubits: Qubits, places: Places) -> Iterator[Gate]:
    if operation.name == "measure" or isinstance(operation, ControlFlowOp):
        raise InputError(f"a Circuit has no classical bits, which {operation.name} needs here.")
    is_bound = not any(
        isinstance(each, ParameterExpression) and each.parameters
        for each in getattr(operation, "params", ())
    )
    is_small = len(qubits) <= _WIDEST_MATRIX or operation.name in ("unitary", "hamiltonian")
    is_evolution = isinstance(operation, PauliEvolutionGate)
    if isinstance(operation, qiskit.circuit.Reset):
        yield Gate("reset", qubits)
    elif operation.name == _RAW_FEATURES and not is_bound:
        yield Gate("start", qubits, tuple(parse(each, places) for each in operation.params))
    elif operation.name == "kraus" and operation.definition is None:
        if len(qubits) > 2:
            raise InputError("a channel may act on one qubit or on two.")
        yield Gate("kraus", qubits, matrix=np.array(operation.params, np.complex128))
    elif parts := _controlled_parts(operation):
        yield from _controlled(*parts, qubits, places)
    elif is_bound and is_small and qubits and (is_evolution or hasattr(operation, "__array__")):
        yield Gate("unitary", qubits, matrix=Operator(operation).data.copy())
    elif is_evolution:
        _require_commuting(operation.operator)
        exact = PauliEvolutionGate(operation.operator, operation.time)  # with the default synthesis
        yield from _inline(exact.definition, qubits, places)
    elif isinstance(operation, HamiltonianGate):
        raise InputError("its time is a parameter. Assign it, or use a PauliEvolutionGate.")
    elif (definition := getattr(operation, "definition", None)) is not None:
        yield from _inline(definition, qubits, places)
    elif isinstance(operation, AnnotatedOperation) and not (is_bound and is_small):
        yield from _inline(_transpiled(operation), qubits, places)
    elif is_bound:
        yield Gate("unitary", qubits, matrix=Operator(operation).data.copy())
    else:
        raise InputError(f"{operation.name} has parameters, but no definition.")


def _inline(definition: QuantumCircuit, qubits: Sequence[int], places: Places) -> Iterator[Gate]:
    yield from phase(definition.global_phase, places)
    for inner in definition.data:
        mapped = tuple(qubits[definition.find_bit(qubit).index] for qubit in inner.qubits)
        yield from translate(inner, mapped, places)


def _controlled_parts(operation: Any) -> tuple[Any, int, int] | None:
    """The base, the number of controls and their state, if these three define the gate fully.

    A `base_gate` can lack `cu`'s phase, further targets, or the values assigned to its definition.
    """
    if isinstance(operation, AnnotatedOperation) and operation.modifiers:
        *others, last = operation.modifiers
        if isinstance(last, ControlModifier) and operation.base_op.num_qubits:
            base = AnnotatedOperation(operation.base_op, others) if others else operation.base_op
            return base, last.num_ctrl_qubits, last.ctrl_state
    elif isinstance(operation, ControlledGate) and not isinstance(operation, CUGate):
        base, count = operation.base_gate, operation.num_ctrl_qubits
        is_plain = (base.base_class, len(base.params)) in _PLAIN_BASES
        if is_plain and 0 < base.num_qubits == operation.num_qubits - count:
            return base, count, operation.ctrl_state
    return None


def _controlled(base: Any, count: int, state: int, qubits: Qubits, places: Places) -> list[Gate]:
    controls = qubits[:count]
    flips = [Gate("x", (qubit,)) for k, qubit in enumerate(controls) if not state >> k & 1]
    gates = translate(CircuitInstruction(base), qubits[count:], places)
    return flips + [gate._replace(controls=gate.controls + controls) for gate in gates] + flips


def _transpiled(operation: Any) -> QuantumCircuit:
    _require_exact(operation)
    holder = QuantumCircuit(operation.num_qubits)
    holder.append(operation, holder.qubits)
    return transpile(
        holder, basis_gates=["u", "cx"], optimization_level=0, qubits_initially_zero=False
    )


def _require_exact(operation: Any) -> None:
    """The transpiler writes each evolution in an operation as a formula, which may approximate."""
    if isinstance(operation, PauliEvolutionGate):
        _require_commuting(operation.operator)
        if not isinstance(operation.synthesis, SuzukiTrotter):
            raise InputError("its synthesis may only approximate it. Use the default, LieTrotter.")
    elif isinstance(operation, AnnotatedOperation):
        _require_exact(operation.base_op)
    elif (definition := getattr(operation, "definition", None)) is not None:
        for inner in definition.data:
            if not inner.is_standard_gate():
                _require_exact(inner.operation)


def _require_commuting(operators: Any) -> None:
    parts = operators if isinstance(operators, list) else [operators]
    sums = [
        part if isinstance(part, SparsePauliOp) else SparsePauliOp.from_sparse_observable(part)
        for part in parts
    ]
    if not all(a.commutes(b) for a, b in combinations([p for s in sums for p in s.paulis], 2)):
        raise InputError(
            "its terms do not commute, so its gates only approximate it. To take those gates, "
            "pass circuit.decompose('PauliEvolution')."
        )
