"""A segment as launches: for each group of gates, one to fuse them and one for each sweep."""

from typing import NamedTuple

import torch
from torch import Tensor

from qloader.engines.gpu.circuits import fusing, readouts, routes
from qloader.engines.gpu.circuits.compiled import Kernel, Kernels, compiled_kernels, tile_bits
from qloader.engines.gpu.launch import Chip
from qloader.engines.graphs import keep_for_graphs
from qloader.engines.simulator import Rewind, Simulator, Values
from qloader.primitives.bits import Permutation
from qloader.primitives.steps import Expectations, Probabilities, Segment, factor_table

_GROUP = 64  # gates whose matrices exist at once, so that memory does not grow with depth
_NOTHING = readouts.NOTHING.value


class _Route(NamedTuple):
    table: Tensor
    gates: int
    is_controlled: bool


class _Group(NamedTuple):
    bounds: Tensor  # of the `FactorTable`, from this group's first gate on
    gates: int
    is_unitary: bool
    routes: list[_Route]


class TritonSimulator(Simulator):
    def __init__(self, segment: Segment, chip: Chip, device: torch.device) -> None:
        self.chip, self.device, self.n = chip, device, segment.num_qubits
        self.tile = tile_bits(self.n, chip)
        self.tiles = 1 << max(self.n - self.tile, 0)
        table = factor_table(segment.gates)
        self.bounds, *self.factors = (torch.tensor(array, device=device) for array in table)
        words = segment.readout.words if isinstance(segment.readout, Expectations) else ()
        self.words = self._table([(f, s, (f & s).bit_count()) for f, s in words])
        is_table = isinstance(segment.readout, Probabilities)
        self.readout = readouts.PROBABILITIES.value if is_table else len(words)
        # The start is loaded into its frame by the first sweep, and put back in order by a copy.
        self.plain = Permutation.identity(max(self.n, self.tile))
        gates, frame = routes.place(segment, len(self.plain.images))
        self.onward = self._groups(segment, gates, 1, frame.inverse())
        self.back = self._groups(segment, gates, -1, self.plain)
        self.in_order = self._table(routes.route(self.plain, [], self.tile, frame))

    def forward(self, values: Values, start: Tensor | None, states: Tensor) -> Tensor:
        with torch.accelerator.device_index(self.device.index):
            kernels, grid = self._kernels(values), self._grid(states)
            result = self._result(states)
            source, is_zero = (states, 1) if start is None else (start, 0)
            reader = self.onward[-1].routes[-1] if self.tiles == 1 else None
            for group in self.onward:
                matrices, _, stride = self._fuse(kernels, values, group, is_backward=False)
                for route in group.routes:
                    readout = result, self.words, self.readout if route is reader else _NOTHING
                    kernel = kernels.controlled_forward if route.is_controlled else kernels.forward
                    kernel(
                        grid, source, states, is_zero, route.table, route.gates, matrices, stride,
                        *readout, self.n,
                    )  # fmt: skip
                    source, is_zero = states, 0
            if reader or self.readout == _NOTHING:
                return result
            kernels.read(grid, states, result, self.words, self.readout, self.n)
            return result.view(len(result), self.tiles, -1).sum(1) if self.readout > 0 else result

    def backward(
        self, values: Values, states: Tensor, grad: Tensor, values_grad: Tensor, rewind: Rewind
    ) -> tuple[Tensor | None, Tensor | None]:
        with torch.accelerator.device_index(self.device.index):
            kernels, grid = self._kernels(values), self._grid(states)
            psi, lam = torch.empty_like(states), torch.empty_like(states)
            sources, readout = (states, grad if self.readout == _NOTHING else lam), self.readout
            if readout != _NOTHING and self.tiles > 1:
                kernels.seed(grid, states, lam, grad, self.words, readout, self.n)
                readout = _NOTHING
            last = self.back[-1].routes[-1] if rewind == "nothing" else None
            for group in self.back:
                matrices = self._fuse(kernels, values, group, is_backward=True)
                width = 32 * group.gates
                overlaps = matrices[0].new_empty(grid[0], width)
                for route in group.routes:
                    kernel = (
                        kernels.controlled_backward if route.is_controlled else kernels.backward
                    )
                    kernel(
                        grid, *sources, psi, lam, int(route is not last), route.table, route.gates,
                        *matrices, overlaps, width, grad, self.words, readout, self.n,
                    )  # fmt: skip
                    sources, readout = (psi, lam), _NOTHING
                if (parts := grid[0] // values.own.shape[0]) > 1:
                    overlaps = overlaps.view(values.own.shape[0], parts, width).sum(1)
                self._by_gate(kernels.unfuse, values, group, 1, matrices[0], overlaps, values_grad)
                del matrices, overlaps
            if rewind == "nothing":
                return None, None
            start = self._copy(kernels, psi, torch.empty_like(psi)) if rewind == "both" else None
            return self._copy(kernels, lam, psi), start

    def _kernels(self, values: Values) -> Kernels:
        keep_for_graphs(self, self.device)
        return compiled_kernels(self.tile, self.chip, values.own.dtype, self.device)

    def _grid(self, states: Tensor) -> tuple[int, int, int]:
        return states.shape[0] * self.tiles, 1, 1

    def _result(self, states: Tensor) -> Tensor:
        if self.readout == _NOTHING:
            return states
        width = self.tiles * self.readout if self.readout > 0 else states.shape[1]
        return states.new_empty(states.shape[0], width, dtype=self.chip.dtype.to_real())

    def _fuse(
        self, kernels: Kernels, values: Values, group: _Group, is_backward: bool
    ) -> tuple[Tensor, Tensor, int]:
        """The group's matrices, their duals, and the stride from one state's to the next's."""
        rows, width = values.own.shape[0], 32 * group.gates
        layers = 2 if is_backward and not group.is_unitary else 1
        matrices = values.own.new_empty(layers * rows, width, dtype=self.chip.dtype.to_real())
        self._by_gate(kernels.fuse, values, group, layers, matrices, int(is_backward))
        return matrices, matrices[rows:] if layers == 2 else matrices, width if rows > 1 else 0

    def _by_gate(
        self, kernel: Kernel, values: Values, group: _Group, layers: int, *others: Tensor | int
    ) -> None:
        if group.gates:
            grid = -(-values.own.shape[0] // fusing.ROWS.value), group.gates, layers
            sizes = *values.own.shape, values.shared.shape[1]
            kernel(grid, *values, *sizes, group.bounds, *self.factors, *others)

    def _copy(self, kernels: Kernels, source: Tensor, target: Tensor) -> Tensor:
        """Copy states from the start's frame into plain order."""
        unused = target, 0, target, self.words, _NOTHING  # no matrices, and no readout
        kernels.forward(self._grid(source), source, target, 0, self.in_order, 0, *unused, self.n)
        return target

    def _groups(
        self, segment: Segment, gates: list[routes.Placed], direction: int, source: Permutation
    ) -> list[_Group]:
        groups = []
        for first in range(0, len(gates) or 1, _GROUP)[::direction]:
            members = [g._replace(number=g.number - first) for g in gates[first : first + _GROUP]]
            is_unitary = all(gate.is_unitary for gate in segment.gates[first : first + _GROUP])
            groups.append(_Group(self.bounds[first:], len(members), is_unitary, []))
            for layout, some in routes.sweeps(members[::direction], len(source.images), self.tile):
                table = self._table(routes.route(layout, some, self.tile, source))
                groups[-1].routes.append(_Route(table, len(some), routes.is_controlled(some)))
                source = self.plain
        return groups

    def _table(self, numbers: list) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)
