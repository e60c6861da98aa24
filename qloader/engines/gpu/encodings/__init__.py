"""Triton kernels, written once for NVIDIA and AMD. Importing this package imports Triton.

Each primitive has its kernels, and a function that lays them out as launches.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qloader.engines.base import Writer
from qloader.engines.gpu.encodings import (
    given,
    normalize,
    normalize_gradient,
    one_hot,
    passes,
    product,
    product_gradient,
)
from qloader.engines.gpu.launch import Chip, Launch, Launcher
from qloader.primitives import Given, Normalize, OneHot, Primitive, Product, QuadraticPhase
from qloader.primitives.norms import as_parts, from_parts
from qloader.primitives.quadratic import coefficients


def launches(primitive: Primitive, chip: Chip, is_complex: bool = False) -> list[Launch]:
    match primitive:
        case Normalize():
            return normalize.launches(primitive, chip, is_complex)
        case Given():
            return given.launches(primitive)
        case OneHot():
            return one_hot.launches(primitive, chip)
        case Product():
            return product.launches(primitive, chip)
        case QuadraticPhase():
            return passes.launches(primitive, chip)


def gradient_launches(
    primitive: Normalize | Product, chip: Chip, is_complex: bool = False
) -> list[Launch]:
    if isinstance(primitive, Normalize):
        return normalize_gradient.launches(primitive, is_complex)
    return product_gradient.launches(primitive, chip)


def writer(primitive: Primitive, chip: Chip, device: torch.device) -> Writer:
    write = Launcher(launches(primitive, chip), chip, device)
    if isinstance(primitive, QuadraticPhase) and primitive.couplings:
        lower = partial(coefficients, primitive)
        return lambda x, states, validate: write(lower(x), states, validate)
    if isinstance(primitive, Given):
        return lambda x, states, validate: write(as_parts(x), states, validate)
    if isinstance(primitive, Normalize):
        of_parts = Launcher(launches(primitive, chip, is_complex=True), chip, device)
        transposed = Launcher(normalize.transposed_launches(primitive, chip), chip, device)
        return partial(_by_layout, write, of_parts, transposed)
    return write


def _by_layout(
    plain: Writer, of_parts: Writer, transposed: Writer, x: Tensor, states: Tensor, validate: bool
) -> bool:
    if x.is_complex():
        return of_parts(as_parts(x), states, validate)
    # With a stride below 8, a row's values lie close enough for the plain kernel.
    row_stride, stride = x.stride()
    return (transposed if row_stride == 1 and stride >= 8 else plain)(x, states, validate)


def gradient_function(
    primitive: Normalize | Product, chip: Chip, device: torch.device, is_complex: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    find = Launcher(gradient_launches(primitive, chip, is_complex), chip, device).gradient
    return (lambda x, grad: from_parts(find(as_parts(x), grad))) if is_complex else find


def hadamard_writer(num_qubits: int, chip: Chip, device: torch.device) -> Writer:
    return Launcher(passes.hadamard_launches(num_qubits, chip), chip, device)
