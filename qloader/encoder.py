"""`encode` and `QuantumEncoder`: rows of features in, state vectors out."""

from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from qloader.encoding.devices import empty_rows, parse_device, resolve_device
from qloader.encoding.methods import Method, find_method
from qloader.encoding.operators import (
    EncodeFunction,
    describe,
    encode_op,
    encode_transformed,
    is_recorded,
)
from qloader.encoding.plan import Encoding, Plan
from qloader.encoding.rows import as_rows, as_tensor
from qloader.errors import InputError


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
    """Encode rows of features as a `(rows, 2**n)` tensor of state vectors.

    The result is differentiable in `x`, except for basis states. `backward` takes a fast closed
    form. Forward mode, `torch.func` and higher orders work too, through a slower recorded graph.

    Args:
        x: A tensor, NumPy array, nested list or DLPack producer. The first axis is rows, and
            further axes are flattened. A single axis is one row, or for `basis` one index per row.
        method: "amplitude", "angle", "basis", "phase", "iqp", "iqp-z", or one of `qloader.presets`.
        num_qubits: 1 to 30. It follows from the rows' width, except for `basis` and `iqp`.
        dtype: `torch.complex64` or `torch.complex128`, whatever the type of `x`.
        device: Where to encode. The default is where `x` lies.
        engine: "cuda", "rocm", "tensor-core" or "torch". "auto" takes the fastest.
        bit_order: "little" makes qubit k bit k of the index, and "big" bit n-1-k. The default is
            "little", or a preset's framework's order.
        validate: False skips the checks on values, and the wait for the GPU that they cost.

    >>> encode([[3, 4], [0, 1]], "amplitude")
    tensor([[0.6000+0.j, 0.8000+0.j],
            [0.0000+0.j, 1.0000+0.j]])
    """
    x = as_rows(as_tensor(x), method)
    if is_recorded() or _is_transformed():
        return _through_operator(x, method, num_qubits, dtype, device, engine, bit_order, validate)
    settings = method, num_qubits, dtype, device, engine, bit_order
    target = x.device if device is None else resolve_device(device)
    try:
        plan = _plan(x.shape[1], target, *settings)
    except (TypeError, InputError):
        Encoding(*settings)  # an argument that cannot be hashed is a wrong one: have it named
        if num_qubits and x.shape == (0, 0):  # an empty list has no width to plan for
            return empty_rows(0, 1 << num_qubits, dtype, target)
        raise
    if x.requires_grad and torch.is_grad_enabled():
        return _through_operator(x, *settings, validate)
    return plan.run(x.detach() if x.requires_grad else x, validate)


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


@lru_cache(maxsize=256, typed=True)
def _plan(width: int, target: torch.device, *settings: Any) -> Plan:
    return Encoding(*settings).plan(width, target)


def _through_operator(
    x: Tensor, method: str | Method, num_qubits: int | None, dtype: torch.dtype,
    device: torch.device | str | int | None, engine: str, bit_order: str | None, validate: bool,
) -> Tensor:  # fmt: skip
    x = x if find_method(method).differentiable else x.detach()
    description = describe(method, num_qubits, dtype, None, engine, bit_order, bool(validate))
    x = x if device is None else x.to(parse_device(device))
    if _is_transformed():
        return encode_transformed(x, description)
    return encode_op(x, description) if is_recorded() else EncodeFunction.apply(x, description)


class QuantumEncoder(nn.Module):
    """`encode` as a layer, with the same arguments. It has no parameters.

    >>> model = nn.Sequential(nn.Linear(20, 3), QuantumEncoder("angle"))
    >>> model(torch.ones(5, 20)).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        method: str | Method,
        *,
        num_qubits: int | None = None,
        dtype: torch.dtype = torch.complex64,
        device: torch.device | str | int | None = None,
        engine: str = "auto",
        bit_order: str | None = None,
        validate: bool = True,
    ) -> None:
        super().__init__()
        encoding = Encoding(method, num_qubits, dtype, device, engine, bit_order, validate)
        self.settings = {field.name: getattr(encoding, field.name) for field in fields(encoding)}

    def forward(self, x: Any) -> Tensor:
        return encode(x, **self.settings)

    def extra_repr(self) -> str:
        given = {name: value for name, value in self.settings.items() if value is not None}
        return ", ".join(f"{name}={value!r}" for name, value in given.items())
