"""The engines, and the choice among them."""

import warnings
from functools import cache

import torch

from qloader.engines.base import Engine, Job, Writer
from qloader.engines.cpu import CpuEngine
from qloader.engines.gpu import CudaEngine, RocmEngine, TensorCoreEngine
from qloader.engines.reference import TorchEngine
from qloader.errors import InputError

__all__ = ["ENGINES", "Engine", "Writer", "choose_engine", "require_supported"]

_CUDA, _ROCM, _TENSOR_CORE, _TORCH = CudaEngine(), RocmEngine(), TensorCoreEngine(), TorchEngine()
_CPU = CpuEngine()
ENGINES: dict[str, Engine] = {e.name: e for e in (_CUDA, _ROCM, _TENSOR_CORE, _CPU, _TORCH)}


def choose_engine(name: str, job: Job, dtype: torch.dtype, device: torch.device) -> Engine:
    """Return the named engine, or for "auto" the fastest that can run the job."""
    require_supported(device)
    engine = _fastest(job, dtype, device) if name == "auto" else ENGINES[name]
    if obstacle := engine.obstacle(job, device):
        raise InputError(f"The {engine.name} engine cannot run this job: {obstacle}.")
    return engine


def require_supported(device: torch.device) -> None:
    if device.type == "mps":
        raise InputError(
            "qloader cannot run on Apple's mps device, which has no float64. Move the model and "
            "its data to the CPU, or pass device='cpu'. In Lightning, which chooses mps by "
            "default, write Trainer(accelerator='cpu')."
        )


def _fastest(job: Job, dtype: torch.dtype, device: torch.device) -> Engine:
    if device.type not in ("cpu", "cuda"):
        return _TORCH
    on_cpu = device.type == "cpu"
    engine = _CPU if on_cpu else _ROCM if torch.version.hip else _CUDA
    if obstacle := engine.obstacle(job, device):
        place = "CPU" if on_cpu else "GPU"
        _warn_once(f"qloader is using its slower torch engine on the {place}: {obstacle}.")
        return _TORCH
    return _TENSOR_CORE if not on_cpu and _TENSOR_CORE.is_fastest(job, dtype, device) else engine


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
