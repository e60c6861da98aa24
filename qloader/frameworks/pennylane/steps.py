"""From PennyLane's operations to *steps*, and from steps to a `Circuit`.

A step is an operation without its numbers. Steps can be hashed, so a device that meets them again
has nothing to record.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
import pennylane as qml
from pennylane.exceptions import DecompositionUndefinedError
from pennylane.operation import Channel, Operator, StatePrepBase
from pennylane.ops import Adjoint, Controlled

from qloader.circuits import Circuit
from qloader.errors import InputError
from qloader.frameworks.pennylane.arrays import (
    beside,
    dense,
    frozen,
    is_constant,
    library_of,
    real,
    thawed,
)
from qloader.frameworks.pennylane.decomposition import IDLE, decomposed, is_accepted
from qloader.frameworks.pennylane.gradients import on_autograd
from qloader.frameworks.pennylane.rebinding import current, rebound
from qloader.frameworks.pennylane.rules import GATES, RULES, TEMPLATES, UnsupportedError

# The kinds of step that have no rule. Each takes one matrix, unless its options hold a constant.
UNITARY, PROJECTOR, KRAUS, DENSITY = "unitary", "projector", "kraus", "density"
_STARTS = StatePrepBase, qml.QubitDensityMatrix

Controls = tuple[tuple[Hashable, bool], ...]  # wires, each with the value that it must have


class TapeStep(NamedTuple):
    kind: Any  # a type that has a rule, or one of the kinds above
    name: str  # for errors
    wires: tuple[Hashable, ...]
    angles: int = 0  # how many arrays of them it takes
    options: Any = None
    controls: Controls = ()
    is_inverted: bool = False

    @property
    def takes_matrix(self) -> bool:
        return isinstance(self.kind, str) and self.options is None


class TapeSteps:
    """Operations as steps, with their numbers in the order in which the steps take them.

    Numbers stay in their own library. With `by_gate`, each operation becomes one gate of the
    circuit, so that `Noise` follows it once.
    """

    def __init__(self, operations: Sequence[Operator], by_gate: bool = False) -> None:
        self.steps: list[TapeStep] = []
        self.angles: list[Any] = []
        self.ranks: list[int] = []  # of each array of angles, without its rows
        self.matrices: list[Any] = []
        self._by_gate = by_gate
        starts = bool(operations) and isinstance(operations[0], _STARTS)
        self.start = operations[0] if starts else None
        wires = [op.wires.labels for op in operations]  # a controlled gate joins them at each call
        self.wires: dict[Hashable, None] = dict.fromkeys(chain(*wires))  # by their first use
        for op, labels in islice(zip(operations, wires, strict=True), int(starts), None):
            try:
                if type(op) in GATES:
                    self._add_rule(op, labels, (), False)
                else:
                    self._add(op, (), False)
            except (InputError, DecompositionUndefinedError) as error:
                raise named(error, op.name, labels) from None

    def _add(self, op: Operator, controls: Controls, is_inverted: bool) -> None:
        kind = type(op)
        if kind is qml.GlobalPhase:
            self._add_rule(op, (), controls, is_inverted)
        elif kind in IDLE:
            return
        elif not is_accepted(op) or (self._by_gate and kind in TEMPLATES):
            parts = decomposed(op)
            for part in parts[::-1] if is_inverted else parts:
                self.wires.update(dict.fromkeys(part.wires.labels))
                self._add(part, controls, is_inverted)
        elif kind in RULES and (kind in GATES or not self._by_gate):
            self._add_rule(op, op.wires.labels, controls, is_inverted)
        elif isinstance(op, Controlled):
            own = zip(op.control_wires.labels, map(bool, op.control_values), strict=True)
            if self._by_gate and op.has_matrix and len(op.wires) <= 2:
                self._add_matrix(op, controls, is_inverted)
            else:
                self._add(op.base, (*controls, *own), is_inverted)
        elif isinstance(op, Adjoint):
            self._add(op.base, controls, not is_inverted)
        elif isinstance(op, Channel | qml.QubitDensityMatrix):
            if controls or is_inverted:
                raise InputError("a channel has no adjoint, and cannot be controlled.")
            self._add_channel(op)
        elif isinstance(op, qml.ops.MidMeasure):
            raise InputError("only a device takes a mid-circuit measurement.")
        else:
            self._add_matrix(op, controls, is_inverted)

    def _add_rule(
        self, op: Operator, wires: tuple[Hashable, ...], controls: Controls, is_inverted: bool
    ) -> None:
        rule = RULES[kind := type(op)]
        options = rule.options and rule.options(op)
        angles: Sequence[Any] = [real(dense(each)) for each in op.data]
        angles = rule.angles(options, *angles) if rule.angles else angles
        self.angles += angles
        self.ranks += rule.ranks[: len(angles)]
        self.steps.append(
            TapeStep(kind, op.name, wires, len(angles), options, controls, is_inverted)
        )

    def _add_matrix(self, op: Operator, controls: Controls, is_inverted: bool) -> None:
        matrix = _matrix_of(op)
        if not op.wires:
            phase = -qml.math.angle(matrix[..., 0, 0])
            with qml.QueuingManager.stop_recording():
                return self._add_rule(qml.GlobalPhase(phase), (), controls, is_inverted)
        if is_inverted:
            matrix = qml.math.conj(qml.math.swapaxes(matrix, -1, -2))
        constant = None if op.data else frozen(matrix)
        self.matrices += [] if constant else [matrix]
        kind = PROJECTOR if isinstance(op, qml.Projector) else UNITARY
        self.steps.append(TapeStep(kind, op.name, op.wires.labels, 0, constant, controls))

    def _add_channel(self, op: Operator) -> None:
        """A constant channel is part of its step, since the engines then undo it in a kernel."""
        kind, constant = KRAUS if isinstance(op, Channel) else DENSITY, None
        if kind == DENSITY:
            self.matrices.append(op.data[0])
        elif len(op.wires) <= 2 and all(map(is_constant, op.data)):
            if type(op).__module__.startswith("pennylane."):
                constant = type(op), tuple(map(frozen, op.data)), tuple(op.hyperparameters.items())
            else:  # another class may depend on more than its parameters
                constant = qml.QubitChannel, tuple(map(frozen, op.kraus_matrices())), ()
        else:
            with beside(*op.data):
                matrices = [qml.math.cast(each, "complex128") for each in op.kraus_matrices()]
                self.matrices.append(qml.math.stack(matrices))
        self.steps.append(TapeStep(kind, op.name, op.wires.labels, 0, constant))


def _matrix_of(op: Operator) -> Any:
    """Under autograd the matrix is made in torch, since some of PennyLane's are wrong there."""
    op = current(op) if isinstance(op, qml.ops.Exp) else op
    if not op.has_matrix:
        return op.sparse_matrix().toarray()
    if library_of(data := [dense(each) for each in op.data]) is not anp:
        with beside(*data):
            return op.matrix()

    @qml.QueuingManager.stop_recording()
    def in_torch(*rows: Any) -> list[Any]:
        return [rebound(op, [row[0] for row in rows]).matrix()[None]]

    return on_autograd(in_torch, *(anp.expand_dims(each, 0) for each in data))[0][0]


def named(error: Exception, name: str, wires: Iterable[Hashable]) -> UnsupportedError:
    return UnsupportedError(f"{name} on wires {list(wires)}: {str(error) or 'no decomposition.'}")


def record(
    circuit: Circuit, steps: Iterable[TapeStep], qubit_of: Mapping[Hashable, int],
    angles: Iterator[Any], matrices: Iterator[Any],
) -> Circuit:  # fmt: skip
    """Add the steps to a circuit in big bit order."""
    for step in steps:
        numbers = [next(matrices)] if step.takes_matrix else list(islice(angles, step.angles))
        qubits = [qubit_of[wire] for wire in step.wires]
        try:
            if step.controls or step.is_inverted:
                controls = {qubit_of[wire]: value for wire, value in step.controls}
                _record_modified(circuit, step, qubits, controls, numbers)
            else:
                _record(circuit, step, qubits, numbers)
        except InputError as error:
            raise named(error, step.name, step.wires) from None
    return circuit


def _record(circuit: Circuit, step: TapeStep, qubits: list[int], numbers: list[Any]) -> None:
    if step.kind in RULES:
        RULES[step.kind].record(circuit, qubits, step.options, *numbers)
    elif step.kind in (UNITARY, PROJECTOR):
        circuit.unitary(numbers[0] if numbers else thawed(step.options), qubits[::-1])
    elif numbers:
        circuit.kraus(numbers[0], qubits[::-1])
    else:
        channel, data, options = step.options
        matrices = channel.compute_kraus_matrices(*map(thawed, data), **dict(options))
        circuit.kraus(np.array(matrices), qubits[::-1])


def _record_modified(
    circuit: Circuit,
    step: TapeStep,
    qubits: list[int],
    controls: dict[int, bool],
    numbers: list[Any],
) -> None:
    """Record a step that is inverted or has controls."""
    zeros, others = [qubit for qubit, value in controls.items() if not value], list(controls)
    part = Circuit(len(qubits) or 1, validate=circuit.validate)
    if step.kind is qml.GlobalPhase and others:  # it is a phase on one of the controls
        part.p(-numbers[0], 0)
        qubits = [others.pop()]
    else:
        _record(part, step, list(range(len(qubits))), numbers)
    part = part.inverse() if step.is_inverted else part
    circuit.x(zeros).compose(part, qubits or [0], controls=others).x(zeros)
