"""Observables whose own numbers train, such as the matrix of a `qml.Hermitian`.

PennyLane measures most observables in their eigenbasis. It finds that with NumPy, which drops the
gradient without a word. Applying the observable to the state keeps it.
"""

from typing import Any

import pennylane as qml
from pennylane.devices.qubit import apply_operation
from pennylane.measurements import ExpectationMP, MeasurementProcess
from pennylane.operation import Operator
from pennylane.ops import CompositeOp, Prod, SProd, Sum

from qloader.frameworks.pennylane.arrays import is_followed, like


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
        return _applied(op.base, vectors) * like(op.scalar, vectors)
    if isinstance(op, Prod):
        for factor in reversed(op.operands):
            vectors = _applied(factor, vectors)
        return vectors
    return apply_operation(op, vectors, is_state_batched=True)


def eigenbasis_trains(op: Operator) -> bool:
    """Whether a library is following numbers on which the eigenvectors depend."""
    if isinstance(op, SProd):
        return eigenbasis_trains(op.base)
    if isinstance(op, CompositeOp) and not op.has_overlapping_wires:
        return any(map(eigenbasis_trains, op.operands))
    return any(map(is_followed, op.data))
