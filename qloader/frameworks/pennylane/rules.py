"""The PennyLane operations that are gates or layers of a `Circuit`."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from torch import Tensor

from qloader.circuits import Circuit
from qloader.errors import InputError
from qloader.presets import templates


class UnsupportedError(InputError, DeviceError):
    """An operation or a setting that has no translation."""


class Rule(NamedTuple):
    """How to record one type of operation.

    `record` takes the circuit, the qubits, the options and the angles. It may select from angles
    and scale them, but do no other arithmetic, since the devices call it only on stand-ins.
    """

    record: Callable[..., object]
    ranks: tuple[int, ...] = (0, 0, 0)  # each array's number of axes, without the rows
    options: Callable[[Operator], Hashable] | None = None
    angles: Callable[..., Sequence[Any]] | None = None  # from the options and the operation's data


# The operations that `Circuit` has under another name.
GATES: dict[type, str] = {
    qml.Hadamard: "h",
    qml.PauliX: "x",
    qml.PauliY: "y",
    qml.PauliZ: "z",
    qml.S: "s",
    qml.T: "t",
    qml.SX: "sx",
    qml.RX: "rx",
    qml.RY: "ry",
    qml.RZ: "rz",
    qml.PhaseShift: "p",
    qml.U1: "p",
    qml.U3: "u",
    qml.CNOT: "cx",
    qml.CY: "cy",
    qml.CZ: "cz",
    qml.SWAP: "swap",
    qml.ControlledPhaseShift: "cp",
    qml.CRX: "crx",
    qml.CRY: "cry",
    qml.CRZ: "crz",
    qml.IsingXX: "rxx",
    qml.IsingYY: "ryy",
    qml.IsingZZ: "rzz",
}


def _named(name: str) -> Rule:
    return Rule(lambda c, q, _, *angles: getattr(c, name)(*angles, q[0] if len(q) == 1 else q))


def _word(letters: str, qubits: Sequence[int]) -> str:
    return " ".join(map("{}{}".format, letters, qubits))


def _by_generator(kind: type[Operator]) -> Rule:
    """For a gate exp(iφG), where G is a sum of Pauli words that commute."""

    @cache
    def terms() -> list[tuple[str, float]]:
        with qml.QueuingManager.stop_recording():
            op = kind(0.0, range(kind.num_wires))
            words = op.generator().pauli_rep.items()
        return [("".join(word.get(w, "I") for w in op.wires), c.real) for word, c in words]

    def record(circuit: Circuit, qubits: Sequence[int], _: None, phi: Any) -> None:
        for letters, weight in terms():
            circuit.pauli_rotation(-2 * float(weight) * phi, _word(letters, qubits))

    return Rule(record)


# The operations that are recorded as one or more Pauli rotations.
COMPOSITES: dict[type, Rule] = {
    qml.GlobalPhase: Rule(lambda c, q, _, phase: c.pauli_rotation(2 * phase, "I0")),
    qml.Rot: Rule(lambda c, q, _, phi, theta, omega: c.rz(phi, *q).ry(theta, *q).rz(omega, *q)),
    qml.MultiRZ: Rule(lambda c, q, _, theta: c.pauli_rotation(theta, _word("Z" * len(q), q))),
    qml.PauliRot: Rule(
        lambda c, q, letters, theta: c.pauli_rotation(theta, _word(letters, q)),
        options=lambda op: op.hyperparameters["pauli_word"],
    ),
} | {k: _by_generator(k) for k in (qml.IsingXY, qml.SingleExcitation, qml.DoubleExcitation)}


def _gate(option: str) -> Callable[[Operator], str]:
    return lambda op: GATES[op.hyperparameters[option]]


def _iqp_options(op: Operator) -> Hashable:
    pattern = tuple([tuple(op.wires.indices(pair)) for pair in op.hyperparameters["pattern"]])
    return op.hyperparameters["n_repeats"], pattern


def _iqp_angles(options: Any, x: Any) -> tuple[Any, Any]:
    pairs = np.array(options[1], int).reshape(-1, 2).T
    if isinstance(x, Tensor):
        return x, templates.columns(x, pairs[0].tolist()) * templates.columns(x, pairs[1].tolist())
    return x, x[..., pairs[0]] * x[..., pairs[1]]


# The templates that are recorded as whole layers. Their `record` takes the angles as tensors.
TEMPLATES: dict[type, Rule] = {
    qml.AngleEmbedding: Rule(lambda c, q, gate, x: getattr(c, gate)(x, q), (1,), _gate("rotation")),
    qml.StronglyEntanglingLayers: Rule(
        lambda c, q, options, weights: templates.strongly_entangling(c, q, weights, *options),
        (3,),
        lambda op: (tuple(map(int, op.hyperparameters["ranges"])), _gate("imprimitive")(op)),
    ),
    qml.BasicEntanglerLayers: Rule(
        lambda c, q, gate, weights: templates.basic_entangler(c, q, weights, gate),
        (2,),
        _gate("rotation"),
    ),
    qml.SimplifiedTwoDesign: Rule(
        lambda c, q, _, *weights: templates.two_design(c, q, *weights), (1, 3)
    ),
    qml.IQPEmbedding: Rule(
        lambda c, q, options, *angles: templates.iqp(c, q, *angles, *options),
        (1, 1),
        _iqp_options,
        _iqp_angles,
    ),
    qml.QAOAEmbedding: Rule(
        lambda c, q, gate, x, weights: templates.qaoa(c, q, x, weights, gate),
        (1, 2),
        _gate("local_field"),
    ),
}

RULES = {kind: _named(name) for kind, name in GATES.items()} | COMPOSITES | TEMPLATES
