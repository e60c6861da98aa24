"""Run tapes. Those that differ only in their numbers, as in a parameter shift, run as one batch."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
import torch
from autograd.tracer import getval
from pennylane.measurements import StateMP
from pennylane.tape import QuantumScript
from torch import Tensor

from qloader.frameworks.pennylane.arrays import home_of, library_of, placed
from qloader.frameworks.pennylane.gradients import as_tensor, on_autograd, on_jax
from qloader.frameworks.pennylane.measurements import Exact
from qloader.frameworks.pennylane.plans import (
    Blueprint,
    DeviceSettings,
    inputs_of,
    is_mixed,
    plan_of,
)
from qloader.frameworks.pennylane.preparation import standard_order
from qloader.frameworks.pennylane.sampling import Sampled, SampledByPennyLane
from qloader.frameworks.pennylane.steps import TapeSteps

_BATCH_AMPLITUDES = 1 << 21  # tapes run together until their states hold this many


class Options(NamedTuple):
    settings: DeviceSettings
    gives_density: bool  # whether `qml.state()` is a density matrix
    in_torch: bool  # whether results are tensors even where no parameter is one
    fills_shots: bool  # whether postselection keeps the number of shots
    rng: np.random.Generator
    unboxes: bool = False  # whether to take the angles out of autograd


class Task:
    """One tape, as a plan with its inputs. `key` is the JAX key for its shots, or None."""

    def __init__(self, tape: QuantumScript, options: Options, key: Any = None) -> None:
        self.tape, self.options = tape, options
        found = TapeSteps(tape.operations)
        if options.unboxes:
            found.angles = [*map(getval, found.angles)]
        wires = _order(tape, list(found.wires))
        qubit_of, mixed = {wire: k for k, wire in enumerate(wires)}, is_mixed(found)
        vectors, self.inputs, self.rows = inputs_of(found, wires)
        readout = options.settings.readout
        self.reader: Any
        if not tape.shots:
            self.reader = Exact(tape, qubit_of, mixed, options.gives_density, readout)
        elif key is not None or not (reader := Sampled.of(tape, qubit_of)):
            self.reader = SampledByPennyLane(tape, qubit_of, mixed, readout, key)
        else:
            self.reader = reader
        circuit = tuple(found.steps), wires, vectors, found.start is not None, mixed
        self.plan = plan_of(Blueprint(*circuit, self.reader.readings, options.settings))
        weights = [x for m in tape.measurements if m.obs is not None for x in m.obs.data]
        self.home = home_of(self.inputs + weights)
        self.library = library_of(self.inputs)
        if options.in_torch or library_of(weights) is torch:
            self.library = torch

    def readings(self) -> Sequence[Any]:
        """The plan's results. They are tensors, unless autograd or JAX is following the inputs."""
        if self.library is anp:
            return on_autograd(self.plan, *self.inputs)
        if self.library not in (np, torch):
            return on_jax(self.plan, self.inputs, self.plan.shapes())
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.tape.shots):
            return self.plan(*map(self._as_tensor, self.inputs))

    def result(self, readings: Sequence[Any]) -> Any:
        if self.tape.shots:
            return self._sampled(readings)
        if self.library is np:
            readings = [each.numpy(force=True) for each in readings]
        elif self.library is torch:
            readings = [each.to(self.home) for each in readings]
        results = self.reader.finish(
            [each[0] for each in readings] if self.rows is None else readings
        )
        return one_or_all([x[()] if type(x) is np.ndarray else x for x in results])

    def _as_tensor(self, array: Any) -> Tensor:
        if isinstance(array, Tensor):
            return array if array.is_floating_point() or array.is_complex() else array.double()
        if self.home.type == "cpu":
            return as_tensor(array)
        return placed(array * 1.0, self.home)

    def _sampled(self, readings: Sequence[Any]) -> Any:
        shots, rng = list(self.tape.shots), self.options.rng
        if self.plan.postselects:
            *readings, chance = readings
            if not self.options.fills_shots:
                shots = rng.binomial(shots, np.clip(chance.item(), 0, 1)).tolist()
        if isinstance(self.reader, Sampled):
            readings = [x if isinstance(x, Tensor) else as_tensor(x) for x in readings]
        readings = [each[0] for each in readings] if self.rows is None else readings
        results = [one_or_all(each) for each in self.reader.finish(readings, shots, rng)]
        return tuple(results) if self.tape.shots.has_partitioned_shots else results[0]


def run(tasks: Sequence[Task]) -> Iterator[Any]:
    """Each task's result, in order."""
    first = 0
    while first < len(tasks):
        batch = _batch_from(tasks, first)
        first += len(batch)
        if len(batch) == 1:
            yield batch[0].result(batch[0].readings())
            continue
        rows = batch[0].rows or 1
        inputs = [
            np.concatenate(
                [np.broadcast_to(x, (rows, *x.shape[1:])) if rows > 1 else x for x in same]
            )
            for same in zip(*(task.inputs for task in batch), strict=True)
        ]
        readings = [each.split(rows) for each in batch[0].plan(*map(as_tensor, inputs))]
        yield from map(Task.result, batch, zip(*readings, strict=True))


def _batch_from(tasks: Sequence[Task], first: int) -> list[Task]:
    """A task, and the next ones that differ from it only in the values of NumPy arrays."""
    batch = [head := tasks[first]]
    if head.library is not np or not head.inputs or head.rows == 0:
        return batch
    most = _BATCH_AMPLITUDES // ((head.rows or 1) << (head.plan.n << head.plan.blueprint.is_mixed))
    shapes = [each.shape[1:] for each in head.inputs]
    for task in tasks[first + 1 : first + most]:
        is_same = task.plan is head.plan and task.rows == head.rows and task.library is np
        if not (is_same and [each.shape[1:] for each in task.inputs] == shapes):
            break
        batch.append(task)
    return batch


def _order(tape: QuantumScript, acted_on: list[Hashable]) -> tuple[Hashable, ...]:
    """The wire of each qubit. If the state is asked for, they are in the order that it needs."""
    wires = standard_order(acted_on, [w for m in tape.measurements for w in m.wires.labels])
    wanted = next((m.wires.labels for m in tape.measurements if type(m) is StateMP), ())
    return tuple(dict.fromkeys([*wanted, *wires])) or (0,)


def one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
