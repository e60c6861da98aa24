"""The qubits of a product state, in complex128, and their tensor product."""

from functools import cache

import torch
from torch import Tensor

from qloader.primitives import Product


def qubits(primitive: Product, x: Tensor, slopes: bool = False) -> Tensor:
    """`(rows, n, 2)`: each qubit's two amplitudes, or their derivatives by its feature."""
    frequencies, constant, cosines, sines = _series(primitive, x.device)
    angles = x.reshape(-1, 1) * frequencies
    cos, sin = angles.cos(), angles.sin()
    if slopes:
        parts = torch.mm(cos * frequencies, sines).addmm_(sin * frequencies, cosines, alpha=-1)
    else:
        parts = torch.addmm(constant, cos, cosines).addmm_(sin, sines)
    return parts.view(torch.complex128).view(*x.shape, 2)


def kron(factors: Tensor) -> Tensor:
    """The tensor product of `(..., n, 2)` qubits, with the first as the index's lowest bit."""
    if factors.shape[-2] == 0:
        return factors.new_ones(*factors.shape[:-2], 1)
    result, *others = factors.unsqueeze(-1).unbind(-3)
    for qubit in others:
        result = qubit * result.view(*qubit.shape[:-2], 1, -1)
    return result.flatten(-2)


@cache
def _series(primitive: Product, device: torch.device) -> tuple[Tensor, ...]:
    harmonics = torch.arange(1, len(primitive.sines) + 1, dtype=torch.float64, device=device)
    weights = (
        torch.tensor(values, dtype=torch.complex128, device=device).view(torch.float64)
        for values in (primitive.constant, primitive.cosines, primitive.sines)
    )
    return primitive.frequency * harmonics, *weights
