"""Gradients of a torch function, for the interfaces that are not torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import autograd
import numpy as np
import torch
from autograd.extend import defvjp, primitive
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


@primitive
def on_arrays(function: Function, arrays: Sequence[Any]) -> tuple[np.ndarray, ...]:
    """Call a function of tensors. Autograd can differentiate this to any order."""
    results = function(*(torch.from_numpy(np.array(array)) for array in arrays))
    return tuple(result.numpy(force=True)[()] for result in results)


def vjp(function: Function, arrays: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """The product of the results' cotangents with the Jacobian: one array for each argument."""
    joined = autograd.builtins.tuple([*arrays, *cotangents])
    return on_arrays(partial(_pull_back, function, len(arrays)), joined)


def _pull_back(function: Function, count: int, *tensors: Tensor) -> list[Tensor]:
    """Autograd's and JAX's gradients are the complex conjugates of torch's."""
    is_nested = any(tensor.requires_grad for tensor in tensors)
    with torch.enable_grad():
        inputs = [tensor.requires_grad_() for tensor in tensors[:count]]
        pairs = zip(function(*inputs), tensors[count:], strict=True)
        total = torch.stack([(result.cpu() * weight).real.sum() for result, weight in pairs]).sum()
        if not total.requires_grad:
            return [torch.zeros_like(each) for each in inputs]
        grads = torch.autograd.grad(total, inputs, create_graph=is_nested, materialize_grads=True)
        return [grad.conj() for grad in grads]


defvjp(on_arrays, lambda _, function, arrays: partial(vjp, function, arrays), argnums=[1])


def on_jax_arrays(function: Function, arrays: Sequence[Any], likes: Sequence[Any]) -> Any:
    """`on_arrays` for JAX and its transforms. `likes` has each result's shape and type."""
    import jax

    structs = tuple(
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(kind)) for shape, kind in likes
    )

    def on_host(*arrays: Any) -> tuple[np.ndarray, ...]:
        results = zip(on_arrays(function, arrays), structs, strict=True)
        return tuple(result.astype(struct.dtype) for result, struct in results)

    @jax.custom_vjp
    def call(*arrays: Any) -> Any:
        return jax.pure_callback(on_host, structs, *arrays, vmap_method="sequential")

    def backward(arrays: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        likes = [(array.shape, array.dtype) for array in arrays]
        pull_back = partial(_pull_back, function, len(arrays))
        return on_jax_arrays(pull_back, [*arrays, *cotangents], likes)

    call.defvjp(lambda *arrays: (call(*arrays), arrays), backward)
    return call(*(array * 1.0 for array in arrays))  # whole numbers can have no gradient
