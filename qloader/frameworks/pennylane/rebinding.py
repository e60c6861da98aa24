"""Make operators anew, with other numbers or with the ones that they hold now.

PennyLane finds the Pauli terms, and more, of a sum or a product only once. They go stale when an
optimizer changes a tensor in place, or when `data` is assigned.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import pennylane as qml
from pennylane.measurements import MeasurementProcess, ShadowExpvalMP
from pennylane.operation import Operator
from pennylane.ops import Adjoint, Evolution, Exp, LinearCombination, Pow, Prod, SProd, Sum

from qloader.frameworks.pennylane.arrays import is_constant

# `bind_new_parameters` would deep-copy some of these, which a tensor within a graph refuses.
_REMADE: dict[type, Callable[[Any], Operator]] = {
    Sum: lambda op: Sum(*map(current, op.operands)),
    Prod: lambda op: Prod(*map(current, op.operands)),
    SProd: lambda op: SProd(op.scalar, current(op.base)),
    LinearCombination: lambda op: LinearCombination(
        [term.scalar for term in op.operands], [current(term.base) for term in op.operands]
    ),
    Adjoint: lambda op: Adjoint(current(op.base)),
    Pow: lambda op: Pow(current(op.base), op.z),
    Exp: lambda op: Exp(current(op.base), op.coeff),
    Evolution: lambda op: Evolution(current(op.base), op.param),
}


def rebound(op: Operator, data: Sequence[Any]) -> Operator:
    """The operation with other numbers."""
    if not data:
        return op
    if isinstance(op, Evolution):  # PennyLane's rule expects the Hamiltonian's numbers too
        return Evolution(op.base, *data)
    return qml.ops.functions.bind_new_parameters(op, data)


def current(op: Operator) -> Operator:
    """An equal operator, of which PennyLane remembers nothing that may be stale."""
    if type(op) not in _REMADE:
        return op
    with qml.QueuingManager.stop_recording():
        new = _REMADE[type(op)](op)
    if isinstance(op, Sum):
        new.grouping_indices = op.grouping_indices
    return new


def with_current_observable(measurement: MeasurementProcess) -> MeasurementProcess:
    name = "H" if isinstance(measurement, ShadowExpvalMP) else "obs"
    old = getattr(measurement, name)
    new = [*map(current, old)] if isinstance(old, list | tuple) else current(old)
    if new is not old:
        setattr(measurement := copy(measurement), name, new)
    return measurement


def pauli_terms(op: Operator) -> Any:
    """The same as `current(op).pauli_rep`, in a fraction of the time for a weighted sum."""
    if type(op) not in _REMADE or not op.pauli_rep:
        return op.pauli_rep
    if type(op) is SProd:
        return {
            word: op.scalar if is_constant(w) and w == 1 else qml.math.dot(w, op.scalar)
            for word, w in pauli_terms(op.base).items()
        }
    if not isinstance(op, Sum):
        return (current(op) if op.num_params else op).pauli_rep
    terms: dict[Any, Any] = {}
    for operand in op.operands:
        for word, weight in pauli_terms(operand).items():
            terms[word] = terms[word] + weight if word in terms else weight
    return terms
