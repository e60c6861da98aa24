"""`encode` and `QuantumEncoder`: rows of features in, state vectors out."""

from typing import Any

import torch
from torch import Tensor

from qloader.encoding import Encoding
from qloader.methods import Method
from qloader.rows import as_rows, as_tensor, to_device


def encode(
    x: Any,
    method: str | Method,
    *,
    num_qubits: int | None = None,
    dtype: torch.dtype = torch.complex64,
    device: torch.device | str | int | None = None,
    engine: str = "auto",
    bit_order: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Encode rows of features as a `(rows, 2**n)` tensor of state vectors."""
    encoding = Encoding(method, num_qubits, dtype, device, engine, bit_order, validate)
    x = as_rows(as_tensor(x), encoding.method == "basis")
    x = x if device is None else to_device(x, encoding.default_device())
    return encoding.plan(x.shape[1], x.device).run(x, validate)
