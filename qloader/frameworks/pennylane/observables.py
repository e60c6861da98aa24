"""Measure an observable by applying it to the state.

PennyLane measures most observables in their eigenbasis, which it finds with NumPy. That drops the
gradient by the observable's own numbers, and is wrong for a term that is not Hermitian by itself.
"""

from typing import Any

import pennylane as qml
from pennylane.devices.qubit import apply_operation
from pennylane.measurements import ExpectationMP, MeasurementProcess
from pennylane.operation import Operator
from pennylane.ops import CompositeOp, Pow, Prod, SProd, Sum
from pennylane.ops.qubit.observables import BasisStateProjector

from qloader.frameworks.pennylane.arrays import is_constant, is_followed, like
from qloader.frameworks.pennylane.rules import UnsupportedError


def needs_applying(op: Operator) -> bool:
    """Whether it holds arrays of the user's library, or factors on the same wires."""
    if _is_repeated(op) or (isinstance(op, Prod) and op.has_overlapping_wires):
        return True
    if isinstance(op, CompositeOp):
        return any(map(needs_applying, op.operands))
    if isinstance(op, SProd):
        return not is_constant(op.scalar) or needs_applying(op.base)
    return not all(map(is_constant, op.data))


def parts_of(op: Operator) -> list[tuple[Any, Operator]]:
    """The weights and parts of a sum or a real multiple, and none for any other observable.

    PennyLane's `terms` would merge parts by their values, and copy or even change their weights.
    """
    if isinstance(op, Sum):
        return [(1, part) for part in op.operands]
    if isinstance(op, SProd) and "complex" not in qml.math.get_dtype_name(op.scalar):
        return [(op.scalar, op.base)]
    return []


def mean_or_variance(measurement: MeasurementProcess, bras: Any, kets: Any) -> Any:
    """In the state Σ|ket⟩⟨bra|. Both are `(..., count, 2**n)`, and the wires are 0 to n - 1."""
    qubits = [2] * (kets.shape[-1].bit_length() - 1)

    def traced(vectors: Any) -> Any:
        products = like(qml.math.conj(bras), vectors) * vectors.reshape(kets.shape)
        return qml.math.real(products).sum(-1).sum(-1)

    mean = traced(once := _applied(measurement.obs, kets.reshape(-1, *qubits)))
    if type(measurement) is ExpectationMP:
        return mean
    return traced(_applied(measurement.obs, once)) - mean**2


def _applied(op: Operator, vectors: Any) -> Any:
    """Sums and products go part by part, so that a wide one never becomes a matrix."""
    if isinstance(op, Sum):
        return sum(_applied(term, vectors) for term in op.operands)
    if isinstance(op, SProd):
        if qml.math.size(op.scalar) != 1:
            raise UnsupportedError("An observable's weight must be one number, and not a batch.")
        return _applied(op.base, vectors) * like(op.scalar, vectors)
    if isinstance(op, BasisStateProjector) and len(op.wires) > 1:
        op = Prod(*(qml.Projector(op.data[0][k : k + 1], w) for k, w in enumerate(op.wires)))
    if isinstance(op, Prod) or _is_repeated(op):
        for factor in reversed(op.operands) if isinstance(op, Prod) else [op.base] * op.z:
            vectors = _applied(factor, vectors)
        return vectors
    return apply_operation(op, vectors, is_state_batched=True)


def _is_repeated(op: Operator) -> bool:
    """Whether it is a whole power, and so a product."""
    return isinstance(op, Pow) and isinstance(op.z, int) and op.z > 0


def eigenbasis_trains(op: Operator) -> bool:
    """Whether a library is following numbers on which the eigenvectors depend."""
    if isinstance(op, SProd):
        return eigenbasis_trains(op.base)
    if isinstance(op, CompositeOp) and not op.has_overlapping_wires:
        return any(map(eigenbasis_trains, op.operands))
    return any(map(is_followed, op.data))
