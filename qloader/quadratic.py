"""The coefficients of a quadratic phase, from the features and back."""

from functools import lru_cache
from itertools import combinations

import torch
from torch import Tensor

from qloader.primitives import Couplings, QuadraticPhase


def coefficients(primitive: QuadraticPhase, x: Tensor) -> Tensor:
    """Each row's coefficients, in the order that `QuadraticPhase` gives."""
    if (couplings := primitive.couplings) is None:
        return x
    first, second, from_singles, from_pairs = _maps(couplings, primitive.num_qubits, x.device)
    x = x.double()
    centred = x - couplings.centre
    products = centred.index_select(1, first).mul_(centred.index_select(1, second))
    return torch.mm(products, from_pairs).addmm_(x, from_singles)


def coefficients_backward(primitive: QuadraticPhase, x: Tensor, grad: Tensor) -> Tensor:
    """The gradient for the features, from the float64 gradient for the coefficients."""
    if (couplings := primitive.couplings) is None:
        return grad[:, : primitive.terms]
    first, second, from_singles, from_pairs = _maps(couplings, primitive.num_qubits, x.device)
    centred, by_pair = x.double() - couplings.centre, grad @ from_pairs.T
    result = (grad @ from_singles.T).index_add_(1, first, by_pair * centred[:, second])
    return result.index_add_(1, second, by_pair * centred[:, first])


def term_qubits(n: int) -> list[tuple[int, int]]:
    """The qubits of each coefficient, in order. A single names its qubit twice."""
    return [*((k, k) for k in range(n)), *combinations(range(n), 2)]


@lru_cache(maxsize=64)
def _maps(couplings: Couplings, n: int, device: torch.device) -> tuple[Tensor, ...]:
    """The pairs' qubits, and the linear maps from features and their products to coefficients."""
    column = {qubits: at for at, qubits in enumerate(term_qubits(n))}
    shift = -0.5 if couplings.balanced else 0.0
    maps = torch.zeros(n + len(couplings.pairs), len(column) + 1, dtype=torch.float64, device="cpu")
    maps[:, -1] = shift
    for k in range(n):
        maps[k, k] = 1
    for row, (i, j) in enumerate(couplings.pairs, start=n):
        maps[row, i] = maps[row, j] = 1  # b_i xor b_j = b_i + b_j - 2·b_i·b_j
        maps[row, column[min(i, j), max(i, j)]] = -2
    first, second = torch.tensor(couplings.pairs, dtype=torch.int64, device="cpu").view(-1, 2).T
    parts = first, second, couplings.single * maps[:n], couplings.strength * maps[n:]
    return tuple(part.contiguous().to(device) for part in parts)
