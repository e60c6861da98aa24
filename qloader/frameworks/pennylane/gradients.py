"""Call a torch function on the arrays of autograd or JAX, so that they can differentiate it.

The function's inputs and results have an axis of rows, and no row affects another. An input with
one row stands for all. The function that pulls gradients back is of the same kind, so derivatives
of any order follow from one rule. It runs the circuit again, so no state is held in between.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from threading import Lock
from typing import Any

import numpy as np
import pennylane as qml
import torch
from autograd.extend import defvjp_argnums, primitive
from torch import Tensor

from qloader.frameworks.pennylane.rules import UnsupportedError

Function = Callable[..., Sequence[Tensor]]
Like = tuple[tuple[int, ...], Any]  # a result's shape without the rows, and its type

_ONE = torch.ones(1, 1, dtype=torch.float64, device="cpu")
# XLA calls independent circuits from several threads. They would fight over the GIL and the cores.
_ONE_AT_A_TIME = Lock()


@dataclass(frozen=True)
class _RowGradients:
    """From a function's inputs and its results' cotangents, to each row's gradients.

    With no cotangents, the function has one real number for each row. That number then comes first,
    and is followed by its gradients.
    """

    function: Function
    count: int  # of the function's inputs
    needed: tuple[int, ...]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        is_nested, rows = any(x.requires_grad for x in tensors), _rows(tensors)
        inputs, cotangents = list(tensors[: self.count]), tensors[self.count :]
        for k in self.needed:
            if inputs[k].shape[0] != rows:
                inputs[k] = inputs[k].expand(rows, *inputs[k].shape[1:])
        weights = cotangents or [_ONE]
        if found := not is_nested and _without_autograd(self.function, inputs, weights[0]):
            results, grads = found[:1], [_as_gradient(found[1 + k], inputs[k]) for k in self.needed]
        else:
            with torch.enable_grad():
                leaves = [inputs[k].requires_grad_() for k in self.needed]
                results = [*self.function(*inputs)]
                grads = _gradients(results, weights, leaves, is_nested)
        return grads if cotangents else results + grads


def _without_autograd(
    function: Any, inputs: Sequence[Tensor], grad: Tensor | None = None
) -> list[Tensor] | None:
    """A `TapePlan`'s result and gradients straight from its kernels, or None if it cannot."""
    quicker = getattr(function, "without_autograd", None)
    return quicker(inputs, grad) if quicker else None


def _as_gradient(grad: Tensor, tensor: Tensor) -> Tensor:
    return grad.conj() if tensor.is_complex() else grad.real


def _gradients(
    results: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: list[Tensor], is_nested: bool
) -> list[Tensor]:
    """The gradients of autograd and JAX are the complex conjugates of torch's."""
    pairs = [
        (result, weights.conj().to(result).expand_as(result))
        for result, weights in zip(results, cotangents, strict=True)
        if result.requires_grad
    ]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, weights = zip(*pairs, strict=True)
    grads = torch.autograd.grad(
        outputs, leaves, weights, create_graph=is_nested, materialize_grads=True
    )
    return [grad.conj() for grad in grads]


def _rows(arrays: Sequence[Any]) -> int:
    return next((x.shape[0] for x in arrays if x.shape[0] != 1), 1)


def _summed(grad: Any, array: Any) -> Any:
    """The gradient for an input, from that of each row."""
    return grad if grad.shape[0] == array.shape[0] else grad.sum(axis=0, keepdims=True)


def as_tensor(array: Any) -> Tensor:
    """A copy, in which whole numbers become float64."""
    array = np.array(array, order="C")
    return torch.from_numpy(array if array.dtype.kind in "fc" else array.astype(float))


@primitive
def on_autograd(function: Function, *arrays: Any) -> tuple[Any, ...]:
    """The results are PennyLane's tensors, which train even beside a label that does not."""
    results = function(*map(as_tensor, arrays))
    return tuple([qml.numpy.tensor(result.numpy(force=True)) for result in results])


def _autograd_pull(numbers: Sequence[int], _: Any, arguments: Any, __: Any) -> Any:
    function, *arrays = arguments
    pull = _RowGradients(function, len(arrays), tuple([number - 1 for number in numbers]))

    def backward(cotangents: Sequence[Any]) -> tuple[Any, ...]:
        grads = on_autograd(pull, *arrays, *cotangents)
        return tuple([_summed(grads[j], arrays[k]) for j, k in enumerate(pull.needed)])

    return backward


defvjp_argnums(on_autograd, _autograd_pull)


def on_jax(function: Function, arrays: Sequence[Any], likes: Sequence[Like]) -> Any:
    """JAX's transforms see a callback, with a rule for its gradient."""
    import jax

    arrays = [jax.numpy.asarray(x) for x in arrays]
    arrays = [x if x.dtype.kind in "fc" else x.astype(float) for x in arrays]
    likes = tuple([(shape, jax.dtypes.canonicalize_dtype(kind)) for shape, kind in likes])
    try:
        return _jax_function(function, likes, tuple([x.ndim for x in arrays]))(*arrays)
    except TypeError as error:
        if "forward-mode" not in str(error):
            raise
        raise UnsupportedError(
            "qloader's devices have no forward mode under JAX. Write jax.jacrev for jax.jacfwd, "
            "and jax.jacrev(jax.jacrev(f)) for jax.hessian(f)."
        ) from None


@lru_cache(maxsize=256)
def _jax_function(function: Function, likes: tuple[Like, ...], ranks: tuple[int, ...]) -> Any:
    """It is cached so that JAX, outside `jit` too, compiles each callback only once."""
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    def on_host(*arrays: Any) -> list[np.ndarray]:
        with _ONE_AT_A_TIME:
            return _on_members(function, [kind for _, kind in likes], ranks, *arrays)

    def in_place(_: Any, outputs: Sequence[Any], *arrays: Any) -> None:
        for output, result in zip(outputs, on_host(*arrays), strict=True):
            np.asarray(output)[...] = result

    def structs(arrays: Sequence[Any]) -> list[Any]:
        return [jax.ShapeDtypeStruct((_rows(arrays), *shape), kind) for shape, kind in likes]

    def on_cpu(*arrays: Any) -> Any:
        """This callback works in XLA's own memory, which saves 0.1 ms for each call."""
        return buffer_callback(in_place, structs(arrays), vmap_method="expand_dims")(*arrays)

    def elsewhere(*arrays: Any) -> Any:
        return jax.pure_callback(on_host, structs(arrays), *arrays, vmap_method="expand_dims")

    @jax.custom_vjp
    def call(*arrays: Any) -> Any:
        return jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=elsewhere)

    # A call takes longer than a small circuit does. So where each row has one real result, its
    # gradients are found in the same call, and the backward pass only scales them.
    is_single = len(likes) == 1 and likes[0][0] == (1,) and likes[0][1].kind == "f"

    def pulled(arrays: Any, needed: tuple[int, ...], cotangents: Any) -> Any:
        own = [(arrays[k].shape[1:], arrays[k].dtype) for k in needed]
        pull = _RowGradients(function, len(arrays), needed)
        return on_jax(pull, [*arrays, *cotangents], own if cotangents else [*likes, *own])

    def forward(*primals: Any) -> Any:
        arrays = [each.value for each in primals]
        needed = tuple([k for k, each in enumerate(primals) if each.perturbed])
        if not is_single:
            return call(*arrays), (arrays, dict.fromkeys(needed))
        result, *slopes = pulled(arrays, needed, [])
        return [result], (arrays, dict(zip(needed, slopes, strict=True)))

    def backward(saved: Any, cotangents: Sequence[Any]) -> Any:
        (arrays, slopes), zero = saved, jax.custom_derivatives.SymbolicZero
        given = [
            jax.numpy.zeros(x.shape, x.dtype) if isinstance(x, zero) else x for x in cotangents
        ]
        if is_single:
            grads = {k: (x.T * given[0][:, 0]).T.astype(x.dtype) for k, x in slopes.items()}
        else:
            grads = dict(zip(slopes, pulled(arrays, tuple(slopes), given), strict=True))
        return tuple(_summed(grads[k], x) if k in grads else None for k, x in enumerate(arrays))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _on_members(
    function: Function, types: Sequence[Any], ranks: Sequence[int], *given: Any
) -> list[np.ndarray]:
    """Each `vmap` has put an axis before every array. Fold those into the rows, and out again."""
    arrays = [np.asarray(each) for each in given]
    depth = arrays[0].ndim - ranks[0] + 1
    leading = np.broadcast_shapes(*(x.shape[:depth] for x in arrays))
    tensors = []
    for array in arrays:
        own = array.shape[depth:]
        if prod(array.shape[:depth]) != 1 and array.shape[:depth] != leading:
            array = np.broadcast_to(array, leading + own)
        tensors.append(as_tensor(array.reshape(prod(array.shape[:depth]), *own)))
    results = [
        x.numpy(force=True) for x in _without_autograd(function, tensors) or function(*tensors)
    ]
    pairs = zip(results, types, strict=True)
    return [x.astype(kind, copy=False).reshape(leading + x.shape[1:]) for x, kind in pairs]
