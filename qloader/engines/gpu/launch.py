"""Compile kernels and launch them with little overhead.

Every kernel takes the same run-time arguments:

    x, row_stride, stride   the features, of any real type, and their strides in elements. Complex
                            ones come as twice as many real and imaginary parts
    out                     the states, as interleaved real and imaginary parts
    rows                    how many rows there are
    scratch                 float64 values that one launch leaves for the next
    flag, checked           where `checked`, a kernel that meets a bad value sets `flag`

A gradient's kernel reads the states' gradient from `out`. In place of `flag` it takes `result`,
for the `(rows, shares, width)` numbers whose sum over the shares is the features' gradient.

A kernel is compiled once for each type of feature, and once more if `stride` is not 1.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type

from qloader.support.compat import current_raw_stream

_WARPS_TO_FILL = 1024  # about how many warps of the heaviest kernel a large GPU runs at once
INTERPRETED: bool = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Chip:
    """What a kernel's layout depends on, besides the primitive."""

    dtype: torch.dtype
    amd: bool
    matrix_units: bool
    radeon: bool = False  # whose threads have half the registers of AMD's other chips

    @property
    def double(self) -> bool:
        return self.dtype == torch.complex128

    def result_type(self, features: torch.dtype) -> torch.dtype:
        """What a gradient is written in."""
        return torch.float64 if self.double or features == torch.float64 else torch.float32


@dataclass(frozen=True)
class Launch:
    kernel: Any
    span: int  # amplitudes per program, which sets the grid
    constants: dict[str, Any]
    warps: int = 4  # of 32 threads on NVIDIA, and 64 on AMD
    scratch: int = 0  # how many values of `scratch` each row needs
    ways: int = 1  # the most programs that can split one span's work, if spans are few
    shares: int = 1  # how many partial sums a gradient's `result` has for each feature
    # The grid is a multiple of this, since so many programs work on each group of rows.
    together: int = 1

    def grid(self, amplitudes: int) -> tuple[int, int]:
        spans = -(-amplitudes // (self.span * self.together)) * self.together
        return spans, min(max(_WARPS_TO_FILL // (spans * self.warps), 1), self.ways)

    def compile(
        self, features: torch.dtype, adjacent: bool, chip: Chip, target: GPUTarget
    ) -> CompiledKernel:
        is_gradient = "result" in self.kernel.arg_names
        result = mangle_type(triton.MockTensor(chip.result_type(features)))
        signature = {
            "x": mangle_type(triton.MockTensor(features)),
            "row_stride": "i64",
            "stride": "constexpr" if adjacent else "i64",
            "out": "*fp64" if chip.double else "*fp32",
            "rows": "i64",
            "scratch": "*fp64",
            **({"result": result} if is_gradient else {"flag": "*i32"}),
            "checked": "i32",
        }
        aligned = {(list(signature).index("out"),): [["tt.divisibility", 16]]}
        signature |= dict.fromkeys(self.kernel.arg_names[len(signature) :], "constexpr")
        constants = self.constants | ({"stride": 1} if adjacent else {})
        source = ASTSource(self.kernel, signature, constants, aligned)
        options = {"num_warps": self.warps, "num_stages": 1, "enable_fp_fusion": True}
        return triton.compile(source, target, options)


class _Flag(threading.local):
    """A word of pinned host memory that kernels write to, so that reading it takes no copy."""

    tensor: Tensor | None = None

    def cleared(self) -> Tensor:
        if self.tensor is None:
            self.tensor = torch.zeros(
                1, dtype=torch.int32, device="cpu", pin_memory=not INTERPRETED
            )
            self.word = self.tensor.numpy().data
        self.word[0] = 0
        return self.tensor


_FLAG = _Flag()


class _Loaded(NamedTuple):
    run: Callable[..., None]
    grid: Callable[[int], tuple[int, int]]
    kernel: tuple[Any, ...]
    constants: tuple[Any, ...]


class Launcher:
    """Launches that together write one primitive. Calling it is an engine's `Writer`."""

    def __init__(self, launches: list[Launch], chip: Chip, device: torch.device) -> None:
        self.launches, self.chip, self._index = launches, chip, device.index
        self._scratch = max(launch.scratch for launch in launches)
        self._loaded: dict[tuple[torch.dtype, bool], list[_Loaded]] = {}
        self._kernels: list[CompiledKernel] = []  # their code stays loaded while they live

    def __call__(self, x: Tensor, states: Tensor, validate: bool) -> bool:
        self._run(x, states, _FLAG.cleared() if validate else None, validate)
        return validate and _FLAG.word[0] != 0

    def gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        """Run launches of a gradient's kernels."""
        (rows, width), shares = x.shape, self.launches[-1].shares
        grad = grad.resolve_conj().resolve_neg().contiguous()
        result = x.new_empty(rows, shares, width, dtype=self.chip.result_type(x.dtype))
        self._run(x, grad.clone() if grad.data_ptr() % 16 else grad, result, False)
        return result.sum(1) if shares > 1 else result.squeeze(1)

    def _run(self, x: Tensor, states: Tensor, target: Tensor | None, checked: bool) -> None:
        if x.is_neg():  # kernels see memory, and not torch's lazy sign
            x = x.resolve_neg()
        scratch = None
        if self._scratch:
            scratch = states.new_empty(x.shape[0] * self._scratch, dtype=torch.float64)
        if INTERPRETED:
            self._interpret(x, states, scratch, target, checked)
        elif torch.accelerator.current_device_index() == self._index:  # saves a sixth of a launch
            self._launch(x, states, scratch, target, checked)
        else:
            with torch.accelerator.device_index(self._index):
                self._launch(x, states, scratch, target, checked)

    def _launch(
        self, x: Tensor, states: Tensor, scratch: Tensor | None, target: Tensor | None,
        checked: bool,
    ) -> None:  # fmt: skip
        """Call the compiled kernels directly: `kernel[grid]` takes longer than a small batch."""
        row_stride, stride = x.stride()
        kind = x.dtype, stride == 1
        if kind not in self._loaded:
            self._loaded[kind] = self._load(*kind)
        stream, amplitudes = current_raw_stream(self._index), states.numel()
        arguments = (
            x.data_ptr(), row_stride, stride, states.data_ptr(), x.shape[0],
            0 if scratch is None else scratch.data_ptr(),
            0 if target is None else target.data_ptr(), int(checked),
        )  # fmt: skip
        for run, grid, kernel, constants in self._loaded[kind]:
            run(*grid(amplitudes), 1, stream, *kernel, *arguments, *constants)
        if checked:
            torch.accelerator.current_stream(self._index).synchronize()

    def _load(self, features: torch.dtype, adjacent: bool) -> list[_Loaded]:
        target = triton.runtime.driver.active.get_current_target()
        with ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(each.compile, features, adjacent, self.chip, target)
                for each in self.launches
            ]
        self._kernels.extend(kernels := [job.result() for job in jobs])
        return [
            _Loaded(
                kernel.run,
                launch.grid,
                (kernel.function, kernel.packed_metadata, None, None, None),  # and no hooks
                tuple(launch.constants.values()),
            )
            for launch, kernel in zip(self.launches, kernels, strict=True)
        ]

    def _interpret(
        self, x: Tensor, states: Tensor, scratch: Tensor | None, target: Tensor | None,
        checked: bool,
    ) -> None:  # fmt: skip
        arguments = (x, *x.stride(), torch.view_as_real(states), len(x), scratch)
        arguments += (_FLAG.cleared() if target is None else target, int(checked))
        for launch in self.launches:
            launch.kernel[launch.grid(states.numel())](*arguments, **launch.constants)
