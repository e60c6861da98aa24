"""The torch engine: the primitives as tensor operations, for the CPU and a GPU without Triton.

Sums and matrix products are in float64, which neither autocast nor TF32 touches.
"""

from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from qloader.checks import all_finite, is_digit
from qloader.engines.base import Engine, Writer
from qloader.primitives import Normalize, OneHot, Primitive, Product, QuadraticPhase
from qloader.quadratic import coefficients, term_qubits


class TorchEngine(Engine):
    name = "torch"

    def obstacle(self, primitive: Primitive, device: torch.device) -> str | None:
        return None if device.type in ("cpu", "cuda") else f"{device} is not a CPU or a CUDA device"

    def prepare(self, primitive: Primitive, dtype: torch.dtype, device: torch.device) -> Writer:
        match primitive:
            case Normalize():
                return _normalize
            case OneHot():
                return partial(_one_hot, primitive)
            case Product():
                return partial(_product, primitive)
            case QuadraticPhase():
                return partial(_quadratic, primitive)

    def hadamard(self, states: Tensor) -> Tensor:
        n = states.shape[1].bit_length() - 1
        return states.copy_(_hadamard(states.to(torch.complex128), n))


def _normalize(x: Tensor, states: Tensor, validate: bool) -> bool:
    x = x.double()
    x = x / x.abs().amax(1, keepdim=True)
    x = x / x.square().sum(1, keepdim=True).sqrt()
    states[:, : x.shape[1]] = x
    states[:, x.shape[1] :] = 0
    return validate


def _one_hot(primitive: OneHot, x: Tensor, states: Tensor, validate: bool) -> bool:
    index = (x.double() * x.new_tensor(primitive.place_values, dtype=torch.float64)).sum(1, True)
    states.zero_().scatter_(1, index.long().clamp_(0, states.shape[1] - 1), 1)
    return validate


def _product(primitive: Product, x: Tensor, states: Tensor, validate: bool) -> bool:
    angle = x.double()[..., None] * primitive.frequency
    t = lambda v: torch.tensor(v, dtype=torch.complex128, device=x.device)
    q = t(primitive.constant)
    for m, (c, s) in enumerate(zip(primitive.cosines, primitive.sines), 1):
        q = q + (m * angle).cos() * t(c) + (m * angle).sin() * t(s)
    if primitive.big_endian:
        q = q.flip(1)
    r = q[:, 0]
    for k in range(1, q.shape[1]):
        r = (q[:, k, :, None] * r[:, None]).flatten(1)
    states.copy_(r)
    return validate


def _quadratic(primitive: QuadraticPhase, x: Tensor, states: Tensor, validate: bool) -> bool:
    n = primitive.num_qubits
    c = coefficients(primitive, x).double()
    bits = (torch.arange(1 << n, device=x.device) >> torch.arange(n, device=x.device)[:, None]) & 1
    bits = (bits.flip(0) if primitive.big_endian else bits).double()
    theta = c[:, : primitive.terms] @ torch.stack([bits[i] * bits[j] for i, j in term_qubits(n)])
    d = (1j * (theta + c[:, primitive.terms :].sum(1, True))).exp()
    r = d * 2 ** (-n / 2)
    for _ in range(primitive.repeats - 1):
        r = _hadamard(r, n) * d
    states.copy_(_hadamard(r, n) if primitive.closed else r)
    return validate


def _hadamard(r: Tensor, n: int) -> Tensor:
    for _ in range(n):
        a, b = r.view(len(r), -1, 2).unbind(2)
        r = torch.cat([a + b, a - b], 1)
    return r * 2 ** (-n / 2)
