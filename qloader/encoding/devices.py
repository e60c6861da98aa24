"""Find the device, and room on it for the states."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qloader.errors import InputError

_HUGE_BYTES = 32 << 20  # from here on, `malloc` takes fresh pages each time
_MEMINFO = Path("/proc/meminfo")


def parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device is 'cpu', 'cuda' or 'cuda:1', say, not {device!r}.") from None


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device as its tensors name it. None stands for the current GPU, or else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = parse_device(device)
    if device.type != "cuda":
        return torch.device(device.type)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {device}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Leave device out, or pass device='cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def empty_states(rows: int, num_qubits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    state_bytes = dtype.itemsize << num_qubits
    needed = rows * state_bytes
    try:
        if needed < _HUGE_BYTES or device.type != "cpu":
            return torch.empty(rows, 1 << num_qubits, dtype=dtype, device=device)
        # Linux grants memory that it does not have, and kills the process once it is touched.
        if needed <= free_bytes(device):
            # NumPy asks for huge pages, which are several times faster to touch than torch's.
            return torch.from_numpy(np.empty((rows, 1 << num_qubits), f"c{dtype.itemsize}"))
    except (torch.OutOfMemoryError, MemoryError):
        pass
    free = int(free_bytes(device))
    fits = min(free // state_bytes, rows - 1)
    advice = f"The largest batch size that fits is {fits}." if fits else "Use fewer qubits."
    raise InputError(
        f"{rows} states of {num_qubits} qubits need {needed:,} bytes, "
        f"but {device} has {free:,} bytes free. {advice}"
    )


def free_bytes(device: torch.device) -> float:
    """The memory that a new tensor could take. It is infinite where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    found = _MEMINFO.exists() and re.search(r"MemAvailable:\s*(\d+)", _MEMINFO.read_text())
    return int(found[1]) * 1024 if found else torch.inf
