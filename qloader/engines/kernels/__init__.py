"""Triton kernels, written once for NVIDIA and AMD. Importing this package imports Triton.

Each primitive has its kernels, and a function that lays them out as launches.
"""

from functools import partial

import torch

from qloader.engines.base import Writer
from qloader.engines.kernels import (
    normalize,
    normalize_gradient,
    one_hot,
    passes,
    product,
    product_gradient,
)
from qloader.engines.kernels.launch import INTERPRETED, Chip, Launch, Program
from qloader.primitives import Normalize, OneHot, Primitive, Product, QuadraticPhase
from qloader.primitives.quadratic import coefficients

__all__ = [
    "INTERPRETED",
    "Chip",
    "Program",
    "gradient_launches",
    "hadamard_program",
    "launches",
    "program",
]


def launches(primitive: Primitive, chip: Chip) -> list[Launch]:
    match primitive:
        case Normalize():
            return normalize.launches(primitive, chip)
        case OneHot():
            return one_hot.launches(primitive, chip)
        case Product():
            return product.launches(primitive, chip)
        case QuadraticPhase():
            return passes.launches(primitive, chip)


def gradient_launches(primitive: Normalize | Product, chip: Chip) -> list[Launch]:
    if isinstance(primitive, Normalize):
        return normalize_gradient.launches(primitive)
    return product_gradient.launches(primitive, chip)


def program(primitive: Primitive, chip: Chip, device: torch.device) -> Writer:
    write = Program(launches(primitive, chip), chip, device)
    if isinstance(primitive, QuadraticPhase) and primitive.couplings:
        lower = partial(coefficients, primitive)
        return lambda x, states, validate: write(lower(x), states, validate)
    return write


def hadamard_program(num_qubits: int, chip: Chip, device: torch.device) -> Writer:
    return Program(passes.hadamard_launches(num_qubits, chip), chip, device)
