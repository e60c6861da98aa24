"""Compile kernels and launch them with little overhead.

Every kernel takes the same run-time arguments:

    x, row_stride, stride   the features, of any real type, and their strides in elements
    out                     the states, as interleaved real and imaginary parts
    rows                    how many rows there are
    scratch                 float64 values that one launch leaves for the next
    flag, checked           where `checked`, a kernel that meets a bad value sets `flag`

A kernel is compiled once for each type of feature, and once more if `stride` is not 1.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type

INTERPRETED: bool = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Chip:
    """What a kernel's layout depends on, besides the primitive."""

    dtype: torch.dtype
    amd: bool
    matrix_units: bool

    @property
    def double(self) -> bool:
        return self.dtype == torch.complex128


@dataclass(frozen=True)
class Launch:
    kernel: Any
    span: int  # amplitudes per program, which sets the grid
    constants: dict[str, Any]
    warps: int = 4  # of 32 threads on NVIDIA, and 64 on AMD
    scratch: int = 0  # values per row
    options: dict[str, Any] = field(default_factory=dict)

    def compile(
        self, features: torch.dtype, adjacent: bool, chip: Chip, target: GPUTarget
    ) -> CompiledKernel:
        signature = {
            "x": mangle_type(triton.MockTensor(features)),
            "row_stride": "i64",
            "stride": "constexpr" if adjacent else "i64",
            "out": "*fp64" if chip.double else "*fp32",
            "rows": "i64",
            "scratch": "*fp64",
            "flag": "*i32",
            "checked": "i32",
        }
        aligned = {(list(signature).index("out"),): [["tt.divisibility", 16]]}
        signature |= {name: "constexpr" for name in self.kernel.arg_names[len(signature) :]}
        constants = self.constants | ({"stride": 1} if adjacent else {})
        source = ASTSource(self.kernel, signature, constants, aligned)
        options = {
            "num_warps": self.warps,
            "num_stages": 1,
            "enable_fp_fusion": True,
            **self.options,
        }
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


class Program:
    """Launches that together write one primitive. Calling it is an engine's `Writer`."""

    def __init__(self, launches: list[Launch], chip: Chip, device: torch.device) -> None:
        self.launches, self.chip, self.device = launches, chip, device
        self._scratch = max(launch.scratch for launch in launches)
        self._compiled: dict[tuple[torch.dtype, bool], list[CompiledKernel]] = {}

    def __call__(self, x: Tensor, states: Tensor, validate: bool) -> bool:
        x = x.resolve_neg()  # kernels see memory, and not torch's lazy sign
        flag = _FLAG.cleared() if validate else None
        scratch = None
        if self._scratch:
            scratch = states.new_empty(len(x) * self._scratch, dtype=torch.float64)
        if INTERPRETED:
            self._interpret(x, states, scratch, flag)
        elif torch.cuda.current_device() == self.device.index:
            self._launch(x, states, scratch, flag)
        else:
            with torch.cuda.device(self.device):
                self._launch(x, states, scratch, flag)
        return validate and _FLAG.word[0] != 0

    def _launch(
        self, x: Tensor, states: Tensor, scratch: Tensor | None, flag: Tensor | None
    ) -> None:
        """Call the compiled kernels directly: `kernel[grid]` takes longer than a small batch."""
        row_stride, stride = x.stride()
        kind = x.dtype, stride == 1
        if not (kernels := self._compiled.get(kind)):
            target = triton.runtime.driver.active.get_current_target()
            kernels = [launch.compile(*kind, self.chip, target) for launch in self.launches]
            self._compiled[kind] = kernels
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        arguments = (
            *(x.data_ptr(), row_stride, stride, states.data_ptr(), x.shape[0]),
            0 if scratch is None else scratch.data_ptr(),
            *((0, 0) if flag is None else (flag.data_ptr(), 1)),
        )
        for launch, kernel in zip(self.launches, kernels, strict=True):
            grid = (-(-states.numel() // launch.span), 1, 1)
            kernel[grid](*arguments, *launch.constants.values(), stream=stream)
        if flag is not None:
            torch.accelerator.current_stream(self.device.index).synchronize()

    def _interpret(
        self, x: Tensor, states: Tensor, scratch: Tensor | None, flag: Tensor | None
    ) -> None:
        arguments = (x, *x.stride(), torch.view_as_real(states), len(x), scratch)
        arguments += (_FLAG.cleared(), int(flag is not None))
        for launch in self.launches:
            grid = (triton.cdiv(states.numel(), launch.span),)
            launch.kernel[grid](*arguments, **launch.constants)
