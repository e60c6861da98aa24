"""Which operations are translated as they are, and how the others are decomposed."""

from collections.abc import Sequence
from typing import Any

import pennylane as qml
from pennylane.decomposition import GateSet
from pennylane.devices import preprocess
from pennylane.operation import Channel, Operator
from pennylane.ops import Adjoint, Controlled
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from qloader.frameworks.pennylane.arrays import real
from qloader.frameworks.pennylane.rebinding import current
from qloader.frameworks.pennylane.rules import COMPOSITES, GATES, RULES, TEMPLATES, UnsupportedError

IDLE = frozenset({qml.Identity, qml.Snapshot})
PLAIN = frozenset({*GATES, *COMPOSITES, *IDLE})  # the types that are always accepted

_WIDEST_MATRIX = 6  # on more wires, a decomposition costs less
_TARGETS = GateSet({kind.__name__ for kind in GATES | COMPOSITES})


def decompose(
    tape: QuantumScript, wires: Wires | None, name: str, accepts: Any = None
) -> QuantumScript:
    """Leave only operations that are accepted, after a first one that may prepare a state.

    With `accepts`, it decomposes as PennyLane's own devices do, down to what that function takes.
    """
    (tape,), _ = preprocess.decompose(
        tape, accepts or is_accepted, decomposer=None if accepts else decomposed,
        device_wires=wires, target_gates=_TARGETS, name=name, error=UnsupportedError,
    )  # fmt: skip
    return tape


def is_accepted(op: Operator) -> bool:
    """Whether it has a rule, is a channel, or is best taken as its matrix."""
    kind = type(op)
    if kind in PLAIN:
        return True
    if kind in TEMPLATES:
        return _is_layered(op)
    if kind is qml.PauliError:
        return len(op.wires) <= 2
    if isinstance(op, Channel | qml.QubitDensityMatrix | qml.ops.MidMeasure):
        return True
    if isinstance(op, Controlled | Adjoint):
        return is_accepted(op.base)
    if not (op.has_matrix or op.has_sparse_matrix):
        return False
    if _is_pauli_rotation(op) or ((_holds_product(op) or not op.wires) and op.has_decomposition):
        return False
    # The decomposition of a given matrix loses its gradient, and so does a matrix's power.
    is_given = any(qml.math.ndim(part) > 1 for part in op.data)
    is_power = isinstance(op, qml.ops.Pow) and any(map(qml.math.requires_grad, op.data))
    is_small = op.has_matrix and len(op.wires) <= _WIDEST_MATRIX
    return ((is_given or is_small) and not is_power) or not op.has_decomposition


@qml.QueuingManager.stop_recording()
def decomposed(op: Operator) -> Sequence[Operator]:
    """PennyLane's decomposition, where it has one that keeps the gradient."""
    if isinstance(op, Controlled) and type(op) not in RULES:
        return [
            Controlled(each, op.control_wires, op.control_values) for each in decomposed(op.base)
        ]
    if isinstance(op, Adjoint):
        return [Adjoint(each) for each in decomposed(op.base)[::-1]]
    if type(op) is qml.PauliError:
        return _as_phase_flip(op)
    op = current(op) if isinstance(op, qml.ops.Exp) else op
    if not _is_pauli_rotation(op):
        return op.decomposition()
    ((word, weight),) = op.base.pauli_rep.items()
    time = op.param if isinstance(op, qml.ops.Evolution) else 1j * op.coeff
    phase = real(time * weight)
    if not word:
        return [qml.GlobalPhase(phase), qml.Identity(op.wires)]
    return [qml.PauliRot(2 * phase, "".join(word.get(w, "I") for w in op.wires), op.wires)]


def _as_phase_flip(op: qml.PauliError) -> list[Operator]:
    """Turn each letter into Z, gather the wires' parity on one, and flip that one's phase."""
    letters = dict(zip(op.wires, op.hyperparameters["operators"], strict=True))
    if not (wires := [wire for wire, letter in letters.items() if letter != "I"]):
        return [qml.Identity(op.wires)]
    there = [
        gate for wire in wires for gate in getattr(qml, letters[wire])(wire).diagonalizing_gates()
    ]
    there += [qml.CNOT([wire, wires[0]]) for wire in wires[1:]]
    flip = qml.PhaseFlip(*op.data, wires[0])
    return [qml.Identity(op.wires), *there, flip, *map(Adjoint, there[::-1])]


def _is_layered(op: Operator) -> bool:
    """Whether a template is made of named gates, and has the weights that its layers take."""
    if not all(gate in GATES for gate in op.hyperparameters.values() if callable(gate)):
        return False
    ndim = {qml.StronglyEntanglingLayers: 3, qml.BasicEntanglerLayers: 2}.get(type(op))
    return ndim is None or len(op.data[0].shape) == ndim


def _holds_product(op: Operator) -> bool:
    """In torch, PennyLane casts all factors of a product to the first one's type, even to int."""
    if isinstance(op, qml.ops.SymbolicOp):
        return _holds_product(op.base)
    return isinstance(op, qml.ops.Prod) and bool(op.data) and op.pauli_rep is None


def _is_pauli_rotation(op: Operator) -> bool:
    return isinstance(op, qml.ops.Exp) and len(op.base.pauli_rep or ()) == 1
