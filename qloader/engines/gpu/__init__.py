"""The three Triton engines: where each can run, and which variant of the kernels it takes."""

import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from qloader.engines.base import Engine, Job, Writer
from qloader.engines.simulator import Simulator
from qloader.primitives import Normalize, Primitive, Product, QuadraticPhase
from qloader.primitives.steps import Segment

_FLOAT64_TENSOR_CORES = {(8, 0), (9, 0)}  # by compute capability
_TRITON_AMD = re.compile(r"gfx(908|90a|9[45].|1...)")  # the chips that Triton 3.6 compiles for
# The AMD chips whose matrix cores suit each type. Those of gfx90a flush float16's denormals to
# zero, which costs five bits, and Radeons' have no float64.
_MATRIX_CORES = {
    torch.complex64: ("gfx942", "gfx950"),
    torch.complex128: ("gfx90a", "gfx942", "gfx950"),
}


class TritonEngine(Engine):
    """Runs the kernels. Triton is imported only once there is a job for it."""

    amd: bool  # the vendor, which also sets the threads in a warp
    least_capability = (0, 0)

    def obstacle(self, job: Job, device: torch.device) -> str | None:
        if not find_spec("triton"):
            return "Triton is not installed"
        if device.type != "cuda":
            from qloader.engines.gpu.launch import INTERPRETED

            on_host = INTERPRETED and device.type == "cpu"
            return None if on_host else f"it needs a GPU, and the device is {device}"
        if self.amd != bool(torch.version.hip):
            return f"it needs an {'AMD' if self.amd else 'NVIDIA'} GPU"
        if torch.cuda.get_device_capability(device) < self.least_capability:
            return "it needs compute capability {}.{} or more".format(*self.least_capability)
        if self.amd and not _TRITON_AMD.fullmatch(chip := _architecture(device)):
            return f"its kernels do not compile for {chip}"
        if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            return "Triton needs a C compiler, and there is none"
        if not Path(sysconfig.get_paths("posix_prefix")["include"], "Python.h").exists():
            return "Triton needs Python.h, which comes in a package such as python3-dev"
        return None

    def matrix_units(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether Hadamard layers run as matrix products, rather than as butterflies."""
        return False

    def prepare(self, primitive: Primitive, dtype: torch.dtype, device: torch.device) -> Writer:
        matrix_units = self.matrix_units(dtype, device) and not _drifts(primitive)
        return _writer(primitive, dtype, device, self.amd, matrix_units)

    def simulator(self, segment: Segment, dtype: torch.dtype, device: torch.device) -> Simulator:
        from qloader.engines.gpu import circuits
        from qloader.engines.gpu.launch import Chip

        radeon = self.amd and _architecture(device).startswith("gfx1")
        chip = Chip(dtype, self.amd, matrix_units=False, radeon=radeon)
        return circuits.TritonSimulator(segment, chip, device)

    def gradient(self, primitive: Normalize | Product, x: Tensor, grad: Tensor) -> Tensor:
        return _gradient_function(primitive, grad.dtype, x.device, self.amd, x.is_complex())(
            x, grad
        )

    def hadamard(self, states: Tensor) -> Tensor:
        num_qubits = states.shape[1].bit_length() - 1
        write = _hadamard_writer(num_qubits, states.dtype, states.device, self.amd)
        write(states.real, states, False)
        return states


def _architecture(device: torch.device) -> str:
    """An AMD GPU's name for its instruction set. Triton's interpreter stands in for gfx942."""
    if device.type != "cuda":
        return "gfx942"
    return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]


def _drifts(primitive: Primitive) -> bool:
    """Whether there are too many layers of H for matrix units to stay accurate.

    They truncate their sums, which shortens a state by up to 3e-7 in each layer.
    """
    return isinstance(primitive, QuadraticPhase) and primitive.hadamard_layers > 4


@cache
def _writer(
    primitive: Primitive, dtype: torch.dtype, device: torch.device, amd: bool, matrix_units: bool
) -> Writer:
    from qloader.engines.gpu import encodings, launch

    return encodings.writer(primitive, launch.Chip(dtype, amd, matrix_units), device)


@cache
def _hadamard_writer(n: int, dtype: torch.dtype, device: torch.device, amd: bool) -> Writer:
    from qloader.engines.gpu import encodings, launch

    # Use butterflies. Matrix units take float16, whose range a gradient of any size could leave.
    return encodings.hadamard_writer(n, launch.Chip(dtype, amd, matrix_units=False), device)


@cache
def _gradient_function(
    primitive: Normalize | Product,
    dtype: torch.dtype,
    device: torch.device,
    amd: bool,
    is_complex: bool,
) -> Callable[[Tensor, Tensor], Tensor]:
    from qloader.engines.gpu import encodings, launch

    chip = launch.Chip(dtype, amd, matrix_units=False)
    return encodings.gradient_function(primitive, chip, device, is_complex)


class CudaEngine(TritonEngine):
    name = "cuda"
    amd = False
    least_capability = (7, 0)


class RocmEngine(TritonEngine):
    name = "rocm"
    amd = True

    def matrix_units(self, dtype: torch.dtype, device: torch.device) -> bool:
        return _architecture(device) in _MATRIX_CORES[dtype]


class TensorCoreEngine(TritonEngine):
    name = "tensor-core"
    amd = False
    least_capability = (8, 0)

    def matrix_units(self, dtype: torch.dtype, device: torch.device) -> bool:
        return True

    def obstacle(self, job: Job, device: torch.device) -> str | None:
        if not isinstance(job, QuadraticPhase):
            return "it runs Hadamard layers, which only iqp and the entangling presets have"
        return super().obstacle(job, device)

    def is_fastest(self, job: Job, dtype: torch.dtype, device: torch.device) -> bool:
        if not isinstance(job, QuadraticPhase) or self.obstacle(job, device):
            return False
        n, double = job.num_qubits, dtype == torch.complex128
        if double and torch.cuda.get_device_capability(device) not in _FLOAT64_TENSOR_CORES:
            return False
        # On fewer qubits, butterflies stay within a warp's registers and win.
        has_work = job.hadamard_layers > 0 and not _drifts(job)
        return has_work and n >= (10 if double else 11)
