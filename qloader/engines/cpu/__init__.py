"""The CPU engine: Numba kernels. Numba is imported only once there is a job for it."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor

from qloader.engines.base import Job, Writer
from qloader.engines.cpu import threads  # noqa: F401 - it must see every fork, even an early one
from qloader.engines.reference import TorchEngine
from qloader.engines.simulator import Simulator
from qloader.primitives import Normalize, Primitive, Product, QuadraticPhase
from qloader.primitives.steps import Segment


class CpuEngine(TorchEngine):
    """`OneHot` and `Given` are only a fill and a copy, and stay with torch, which is as fast."""

    name = "cpu"

    def obstacle(self, job: Job, device: torch.device) -> str | None:
        if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
            return "NUMBA_DISABLE_JIT turns off the compiler. Unset it, or pass engine='torch'"
        return None if device.type == "cpu" else f"it needs the CPU, and the device is {device}"

    def prepare(self, primitive: Primitive, dtype: torch.dtype, device: torch.device) -> Writer:
        if not isinstance(primitive, Normalize | Product | QuadraticPhase):
            return super().prepare(primitive, dtype, device)
        from qloader.engines.cpu import encodings

        match primitive:
            case Normalize():
                return encodings.write_normalized
            case Product():
                return encodings.product_writer(primitive)
            case QuadraticPhase():
                return encodings.quadratic_writer(primitive)

    def simulator(self, segment: Segment, dtype: torch.dtype, device: torch.device) -> Simulator:
        from qloader.engines.cpu.circuits.simulator import CpuSimulator

        return CpuSimulator(segment, dtype)

    def gradient(self, primitive: Normalize | Product, x: Tensor, grad: Tensor) -> Tensor:
        from qloader.engines.cpu import encodings

        if isinstance(primitive, Normalize):
            return encodings.normalized_gradient(x, grad)
        return encodings.product_writer(primitive).gradient(x, grad)

    def phase_moments(
        self, primitive: QuadraticPhase, layers: Iterable[tuple[Tensor, Tensor]]
    ) -> Tensor:
        from qloader.engines.cpu import encodings

        return encodings.phase_moments(primitive, layers)

    def hadamard(self, states: Tensor) -> Tensor:
        from qloader.engines.cpu import encodings

        return encodings.hadamard(states)
