"""`projected_kernel`, and `QuantumKernel`, which gives either kernel to scikit-learn."""

from dataclasses import KW_ONLY, dataclass, fields, is_dataclass, replace
from math import inf
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from qloader.circuits import Circuit
from qloader.encoding.plan import AnyMethod, Encoding
from qloader.errors import InputError, require_one_of, suggest
from qloader.fidelity import fidelity_kernel
from qloader.pairwise import Pairs, Parts, sides_of
from qloader.primitives import OneHot


def projected_kernel(
    x: Any,
    y: Any = None,
    *,
    method: AnyMethod,
    gamma: float | Tensor = 1.0,
    num_qubits: int | None = None,
    dtype: torch.dtype = torch.complex64,
    device: torch.device | str | int | None = None,
    engine: str = "auto",
    bit_order: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Return K[i, j] = exp(-γ Σ (⟨P_q⟩ - ⟨P_q⟩′)²), over the qubits q and P = X, Y, Z.

    The expectations are those of the states of x_i and y_j. `y` is `x` by default, and the other
    keywords are those of `fidelity_kernel`. The result is differentiable, and on the device of `x`.

    >>> projected_kernel([[0.0], [0.5]], method="angle")
    tensor([[1.0000, 0.3988],
            [0.3988, 1.0000]])
    """
    _require_gamma(gamma)
    encoding = Encoding(method, None, dtype, device, engine, bit_order, validate)
    pairs = Pairs(x, y, encoding, num_qubits)
    if not pairs.matrix.numel():
        return pairs.matrix
    # Distances come from products, which cancel least about a point among the vectors.
    centre: Tensor | None = None

    def vectors(side: Any, _: slice) -> Parts:
        nonlocal centre
        found = torch.cat([_bloch_vectors(pairs, side, rows) for rows in pairs.blocks(side)])
        centre = found.detach().nanmean(0) if centre is None else centre
        found = found - centre
        return [found, found.square().sum(1)]

    def compare(left: Parts, right: Parts) -> Tensor:
        squares = torch.addmm(left[1][:, None] + right[1], left[0], right[0].T, alpha=-2)
        squares.detach().clamp_(min=0)  # only rounding, which must leave the derivatives alone
        if left is right:
            squares.diagonal().zero_()
        return (-gamma * squares).exp_()

    return pairs.fill(vectors, compare, max(pairs.matrix.shape))


def _require_gamma(gamma: Any) -> None:
    is_tensor = isinstance(gamma, Tensor) and gamma.ndim == 0
    if not ((is_tensor or isinstance(gamma, Real)) and 0 <= gamma < inf):
        raise InputError(f"gamma is a finite number of at least 0, not {gamma!r}.")


def _bloch_vectors(pairs: Pairs, side: Any, rows: slice) -> Tensor:
    """A row for each of a block's, in float64. For basis states it holds only ⟨Z⟩."""
    if isinstance(primitive := pairs.primitive, OneHot):
        digits = pairs.features(side, rows).long()
        shifts = torch.arange(primitive.num_qubits // primitive.digits, device=digits.device)
        return 1 - 2 * (digits[:, :, None] >> shifts & 1).flatten(1).double()
    parts = []
    for circuit in map(Circuit, pairs.factors(side, rows)):
        words = [f"{letter}{k}" for k in range(circuit.num_qubits) for letter in "XYZ"]
        parts.append(circuit.expectations(words))
    return torch.cat(parts, 1).double()


@dataclass(eq=False)
class QuantumKernel:
    """A kernel of `scale · x`, for scikit-learn's `SVC` and Qiskit's `QSVC`.

    `kind` is "fidelity" or "projected", and only the second uses `gamma`. A grid search can tune
    each argument, and a preset's own too, as in `kernel__method__reps`.

    >>> from sklearn.svm import SVC
    >>> model = SVC(kernel=QuantumKernel("angle", scale=0.5)).fit([[0.0], [3.0]], [0, 1])
    >>> model.predict([[0.5], [2.0]])
    array([0, 1])
    """

    method: AnyMethod
    _: KW_ONLY
    kind: str = "fidelity"
    scale: float = 1.0
    gamma: float = 1.0

    def __post_init__(self) -> None:
        Encoding(self.method)  # checks it
        require_one_of("kind", self.kind, ("fidelity", "projected"))
        if not (isinstance(self.scale, Real) and -inf < self.scale < inf):
            raise InputError(f"scale is a finite number, not {self.scale!r}.")
        _require_gamma(self.gamma)

    @torch.no_grad()
    def evaluate(self, x_vec: Any, y_vec: Any = None) -> np.ndarray:
        """The float64 matrix between two sets of rows, or of one with itself."""
        self.__post_init__()
        x, y = sides_of(x_vec, None if y_vec is x_vec else y_vec, self.method)
        sides = [self._scaled(rows) for rows in ([x] if y is x else [x, y])]
        if self.kind == "fidelity":
            matrix = fidelity_kernel(*sides, method=self.method)
        else:
            matrix = projected_kernel(*sides, method=self.method, gamma=self.gamma)
        return matrix.cpu().double().numpy()

    __call__ = evaluate

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments by name, for scikit-learn to clone and search."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Change arguments in place. `method__reps` names a preset's `reps`."""
        prefix, own = "method__", self.get_params()
        nested = {k.removeprefix(prefix): params.pop(k) for k in [*params] if k.startswith(prefix)}
        if unknown := [name for name in params if name not in own]:
            raise InputError(f"QuantumKernel has no {unknown[0]!r}.{suggest(unknown[0], own)}")
        own |= params
        if nested and not is_dataclass(own["method"]):
            raise InputError(f"Only a preset has arguments to set, not {own['method']!r}.")
        if nested:
            own["method"] = replace(own["method"], **nested)
        vars(self).update(vars(type(self)(**own)))  # once they have all been checked
        return self

    def _scaled(self, rows: Any) -> Any:
        if self.scale == 1:
            return rows
        if isinstance(rows, Tensor):
            return self.scale * rows.to(torch.promote_types(rows.dtype, torch.float64))
        return rows * np.float64(self.scale)  # a sparse matrix
