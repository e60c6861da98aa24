"""Make operators anew, with other numbers or with the ones that they hold now.

PennyLane finds the Pauli terms, and more, of a sum or a product only once. They go stale when an
optimizer changes a tensor in place, or when `data` is assigned.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

import pennylane as qml
from pennylane.operation import Operator
from pennylane.ops import CompositeOp, SProd, Sum, SymbolicOp
from pennylane.tape import QuantumScript

from qloader.frameworks.pennylane.arrays import is_constant


def rebound(op: Operator, data: Sequence[Any]) -> Operator:
    """The operation with other numbers."""
    if not data:
        return op
    if isinstance(op, qml.ops.Evolution):  # PennyLane's rule expects the Hamiltonian's numbers too
        return qml.ops.Evolution(op.base, *data)
    return qml.ops.functions.bind_new_parameters(op, data)


def current(op: Operator) -> Operator:
    """The operator itself, or a new one if what PennyLane remembers of it may be stale."""
    if not isinstance(op, CompositeOp | SymbolicOp):
        return op
    terms: dict[Any, Any] = {}
    if op.pauli_rep and _add_terms(op, 1, terms) and terms == op.pauli_rep:
        return op  # this check takes a fraction of the time that a new operator would
    with qml.QueuingManager.stop_recording():
        return rebound(op, op.data)


def with_current_observables(tape: QuantumScript) -> QuantumScript:
    measurements, is_changed = list(tape.measurements), False
    for k, old in enumerate(measurements):
        if old.obs is not None and (observable := current(old.obs)) is not old.obs:
            measurements[k], is_changed = copy(old), True
            measurements[k].obs = observable
    return tape.copy(measurements=measurements) if is_changed else tape


def _add_terms(op: Operator, weight: Any, terms: dict[Any, Any]) -> bool:
    """Add the Pauli terms of weight·op. Return False unless they follow from plain numbers."""
    if type(op) is SProd:
        return is_constant(op.scalar) and _add_terms(op.base, weight * op.scalar, terms)
    if op.num_params:
        return isinstance(op, Sum) and all(_add_terms(each, weight, terms) for each in op.operands)
    for word, factor in op.pauli_rep.items():
        terms[word] = terms.get(word, 0) + weight * factor
    return True
