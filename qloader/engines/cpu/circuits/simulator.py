"""Run a segment with the compiled kernels, on rows or on parts of a row side by side."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from qloader.engines.cpu.arrays import doubles
from qloader.engines.cpu.circuits import steps
from qloader.engines.cpu.circuits.layout import lay_out
from qloader.engines.cpu.threads import spread
from qloader.engines.cpu.vectors import VECTOR_BYTES
from qloader.engines.reference import circuits as reference
from qloader.engines.simulator import Rewind, Simulator, Values
from qloader.errors import InputError
from qloader.primitives.steps import Segment
from qloader.support.memory import host_room

_LARGE_BYTES = 32 << 20


class CpuSimulator(Simulator):
    def __init__(self, segment: Segment, dtype: torch.dtype) -> None:
        self.readout, lanes = segment.readout, VECTOR_BYTES // dtype.to_real().itemsize
        self.layout = layout = lay_out(segment, lanes)
        self.absent = np.empty((0, 0), f"c{dtype.itemsize}")
        # Estimate how many nanoseconds a block takes on the way forward.
        sweeps = len(layout.gates) + len(layout.words) + 8
        self.block_ns = 3 * layout.vectors * sweeps + 100 * len(layout.factors)

    def forward(self, values: Values, start: Tensor | None, states: Tensor) -> Tensor:
        layout, rows, array = self.layout, len(states), states.numpy()
        sums = np.zeros((layout.parts, rows, len(layout.words)))
        first = self.absent if start is None else start.numpy(force=True)
        self._require_room(1, array.nbytes)
        self._run(steps.forward, rows, 1, _table(values), first, array, sums)
        if len(layout.words):
            return torch.from_numpy(reduce(np.add, sums).astype(array.real.dtype))
        return reference.read(self.readout, states)

    def backward(
        self, values: Values, states: Tensor, grad: Tensor, values_grad: Tensor, rewind: Rewind
    ) -> tuple[Tensor | None, Tensor | None]:
        layout, rows, array = self.layout, len(states), states.numpy(force=True)
        if len(layout.words):
            given = self.absent, doubles(grad)
        else:
            adjoint = reference.adjoint_of(self.readout, states, grad)
            given = adjoint.numpy(force=True), np.empty((1, 0))
        is_shared = len(values.own) == 1
        slots = -(-rows // layout.height) if is_shared else rows
        sums = np.zeros((layout.parts, slots, values_grad.shape[1]))
        start_grad = self.absent if rewind == "nothing" else np.empty_like(array)
        start = np.empty_like(array) if rewind == "both" else self.absent
        self._require_room(2, start_grad.nbytes + start.nbytes)
        self._run(steps.backward, rows, 2, _table(values), array, *given, sums, start_grad, start)
        total = reduce(np.add, sums)  # the order of `sum` would depend on the shape
        added = values_grad.numpy()
        added += (total.sum(0) if is_shared else total).astype(added.dtype, copy=False)
        return _tensor(start_grad), _tensor(start)

    def _run(self, kernel: Callable[..., bool], rows: int, copies: int, *more: np.ndarray) -> None:
        """`copies` counts the states that the kernel carries."""
        layout = self.layout
        counts = -(-rows // layout.height), len(layout.sweeps) + copies, layout.parts
        work = (copies * layout.vectors + 1) * VECTOR_BYTES // 8  # one more vector, to align them
        spread(kernel, counts, self.block_ns * copies**2, work, layout, *more)

    def _require_room(self, copies: int, unwritten: int) -> None:
        """Linux grants memory that it does not have, so `unwritten` bytes have yet to be found."""
        needed = copies * self.layout.vectors * 2 * VECTOR_BYTES
        if needed >= _LARGE_BYTES:
            free, limit = host_room()
            needed += 0 if limit.startswith("ulimit") else unwritten  # that counts them already
            if needed > free:
                raise InputError(
                    f"A circuit of {self.layout.num_qubits} qubits needs {needed:,} more bytes to "
                    f"run, but {int(free):,} are free{limit and ' under '}{limit}. "
                    "Use fewer rows or qubits."
                )


def _table(values: Values) -> np.ndarray:
    table, shared = np.empty(values.shape), values.shared.numpy(force=True)
    table[:, : shared.size], table[:, shared.size :] = shared, values.own.numpy(force=True)
    return table


def _tensor(array: np.ndarray) -> Tensor | None:
    return torch.from_numpy(array) if len(array) else None
