"""Keep the parameter-shift rule and the Hadamard test from giving wrong gradients.

Both need a result that is linear in the density matrix. A postselected result is divided by the
postselection's probability, so they hold only for parameters that leave that probability alone.
"""

from collections.abc import Hashable
from typing import Any

import pennylane as qml
from pennylane.operation import Operator
from pennylane.ops import CompositeOp, Conditional, MidMeasure, SymbolicOp
from pennylane.tape import QuantumScript

from qloader.frameworks.pennylane.rules import UnsupportedError


def trains_postselection(tape: QuantumScript) -> bool:
    """Whether a trainable parameter comes before a postselection, on wires that lead to it."""
    wires, earlier = set[Hashable](), set[int]()
    for k, op in reversed(list(enumerate(tape.operations))):
        if _postselects(op) or (wires and not wires.isdisjoint(op.wires)):
            earlier.add(k)
            wires.update(op.wires, op.meas_val.wires if isinstance(op, Conditional) else ())
    return bool(earlier) and any(
        tape.par_info[k]["op_idx"] in earlier for k in tape.trainable_params
    )


def _postselects(op: Operator) -> bool:
    if isinstance(op, SymbolicOp):
        return _postselects(op.base)
    if isinstance(op, CompositeOp):
        return any(map(_postselects, op.operands))
    if isinstance(op, MidMeasure):
        return op.postselect is not None
    return isinstance(op, qml.Projector)


def _guarded(method: Any) -> Any:
    """The same gradient transform, which refuses a tape that it would get wrong."""

    def gradient(tape: QuantumScript, **options: Any) -> Any:
        if trains_postselection(tape):
            raise UnsupportedError(
                "A trainable gate comes before a postselection, so the parameter-shift rule and "
                "the Hadamard test would give a wrong gradient. Use shots=None with "
                'diff_method="best", or diff_method="finite-diff" with a step h of about 0.1.'
            )
        return method.tape_transform(tape, **options)

    return qml.transform(gradient, expand_transform=method.expand_transform, final_transform=True)


GUARDED = {m: _guarded(m) for m in (qml.gradients.param_shift, qml.gradients.hadamard_grad)}
