"""The kernels for one size of tile: their shapes, and how they are compiled and launched."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from qloader.engines.gpu.circuits import fusing, readouts, tiles
from qloader.engines.gpu.launch import INTERPRETED, Chip
from qloader.support.compat import current_raw_stream

_LARGEST_TILE = 12  # bits, in complex64. A complex128 takes twice the registers
_THREADS = 128  # more would share a gate's fixed work among fewer amplitudes, and measure slower


@dataclass(eq=False)
class Kernel:
    """A kernel with its constants. It is compiled once, whatever its arguments' values are."""

    function: Any
    pointers: dict[str, str]  # the other arguments are int32
    constants: dict[str, int]
    threads: int
    compiled: CompiledKernel | None = None

    def compile(self, target: GPUTarget) -> CompiledKernel:
        types = self.pointers | dict.fromkeys(self.constants, "constexpr")
        signature = {name: types.get(name, "i32") for name in self.function.arg_names}
        source = ASTSource(self.function, signature, self.constants)
        warps = max(self.threads // target.warp_size, 1)
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
        self.compiled = triton.compile(source, target, options)
        return self.compiled

    def __call__(self, grid: tuple[int, int, int], first: Tensor, *others: Any) -> None:
        """Call the launcher directly, as `Launcher` does. `compiled[grid]` takes twice as long."""
        arguments, compiled = (first, *others), self.compiled
        if compiled is None:
            self.function[grid](*map(_real, arguments), **self.constants)
            return
        plain = [x if type(x) is int else x.data_ptr() for x in arguments]
        compiled.run(
            *grid, current_raw_stream(first.get_device()), compiled.function,
            compiled.packed_metadata, None, None, None, *plain, *self.constants.values(),
        )  # fmt: skip


def _real(x: Any) -> Any:
    return torch.view_as_real(x) if isinstance(x, Tensor) and x.is_complex() else x


class Kernels(NamedTuple):
    """Gates with controls have kernels of their own, so that other gates do not pay for them."""

    controlled_backward: Kernel
    backward: Kernel
    controlled_forward: Kernel
    forward: Kernel
    fuse: Kernel
    unfuse: Kernel
    read: Kernel
    seed: Kernel


def tile_bits(n: int, chip: Chip) -> int:
    """A small state is padded to two warps, as one warp would exchange by many slow shuffles."""
    return min(max(n, 8 + chip.amd), _LARGEST_TILE - chip.double - chip.radeon)


def kernels_for(tile: int, chip: Chip, values: torch.dtype) -> Kernels:
    real = "*fp64" if chip.double else "*fp32"
    pointers = dict.fromkeys(["route", "words", "bounds", "factors"], "*i32")
    pointers |= dict.fromkeys(["rates", "series"], "*fp64")
    pointers |= dict.fromkeys(["shared", "own", "values_grad"], f"*fp{8 * values.itemsize}")
    pointers |= dict.fromkeys(["source", "states", "adjoint_source", "adjoint"], real)
    pointers |= dict.fromkeys(["matrices", "duals", "overlaps", "result", "grad"], real)
    threads, shape = min(1 << tile - 2, _THREADS), {"TILE": tile}
    plain, controlled = (shape | {"CONTROLLED": is_controlled} for is_controlled in (0, 1))
    return Kernels(
        Kernel(tiles.backward_kernel, pointers, controlled | {"THREADS": threads}, threads),
        Kernel(tiles.backward_kernel, pointers, plain | {"THREADS": threads}, threads),
        Kernel(tiles.forward_kernel, pointers, controlled, threads),
        Kernel(tiles.forward_kernel, pointers, plain, threads),
        Kernel(fusing.fuse_kernel, pointers, {}, 32),
        Kernel(fusing.unfuse_kernel, pointers, {}, 32),
        Kernel(readouts.read_kernel, pointers, shape, threads),
        Kernel(readouts.seed_kernel, pointers, shape, threads),
    )


@cache  # nothing is evicted, since a captured CUDA graph needs its kernels to stay loaded
def compiled_kernels(tile: int, chip: Chip, values: torch.dtype, device: torch.device) -> Kernels:
    kernels = kernels_for(tile, chip, values)
    if not INTERPRETED:
        target = triton.runtime.driver.active.get_current_target()
        # In Triton 3.6 a kernel's key in the disk cache depends on which kernels were hashed before
        # it. If the threads set that order, a later run would often compile everything again.
        for kernel in kernels:
            hash(kernel.function)

        def load(kernel: Kernel) -> None:
            with torch.accelerator.device_index(device.index):
                kernel.compile(target)[1, 1, 1]  # which builds its launcher, and launches nothing

        with ThreadPoolExecutor() as pool:
            list(pool.map(load, kernels))
    return kernels
