"""Make operators anew, with other numbers or with the ones that they hold now.

PennyLane finds the Pauli terms, and more, of a sum or a product only once. They go stale when an
optimizer changes a tensor in place, or when `data` is assigned.
"""

from collections.abc import Callable, Sequence
from copy import copy
from operator import is_
from typing import Any

import pennylane as qml
from pennylane.measurements import MeasurementProcess, ShadowExpvalMP
from pennylane.operation import Operator
from pennylane.ops import Adjoint, Evolution, Exp, LinearCombination, Pow, Prod, SProd, Sum
from pennylane.tape import QuantumScript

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
    """The operator itself, or a new one if what PennyLane remembers of it may be stale."""
    if type(op) not in _REMADE:
        return op
    terms: dict[Any, Any] = {}
    if op.pauli_rep and _add_terms(op, 1, terms) and terms == op.pauli_rep:
        return op  # this check takes a fraction of the time that a new operator would
    with qml.QueuingManager.stop_recording():
        new = _REMADE[type(op)](op)
    if isinstance(op, Sum):
        new.grouping_indices = op.grouping_indices
    return new


def with_current_observables(tape: QuantumScript) -> QuantumScript:
    measurements = [*map(_with_current_observable, tape.measurements)]
    is_same = all(map(is_, measurements, tape.measurements))
    return tape if is_same else tape.copy(measurements=measurements)


def _with_current_observable(measurement: MeasurementProcess) -> MeasurementProcess:
    name = "H" if isinstance(measurement, ShadowExpvalMP) else "obs"
    old = getattr(measurement, name)
    new = [*map(current, old)] if isinstance(old, list | tuple) else current(old)
    if new is not old:
        setattr(measurement := copy(measurement), name, new)
    return measurement


def _add_terms(op: Operator, weight: Any, terms: dict[Any, Any]) -> bool:
    """Add the Pauli terms of weight·op. Return False unless they follow from plain numbers."""
    if type(op) is SProd:
        return is_constant(op.scalar) and _add_terms(op.base, weight * op.scalar, terms)
    if op.num_params:
        return isinstance(op, Sum) and all(_add_terms(each, weight, terms) for each in op.operands)
    for word, factor in op.pauli_rep.items():
        terms[word] = terms.get(word, 0) + weight * factor
    return True
