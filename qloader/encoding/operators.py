"""Encoding as a torch operator, which autograd and `torch.compile` see as one step.

Operators take plain values only, so the settings travel as JSON. That and torch's dispatcher take
longer than a small batch does, so plain autograd gets a `Function` instead.
"""

import json
import operator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qloader.encoding.gradients import features_gradient
from qloader.encoding.methods import Method, find_method, require_qubits
from qloader.encoding.plan import Encoding, Plan
from qloader.encoding.traceable import traceable_states


def describe(method: str | Method, *settings: Any) -> str:
    """The arguments of an `Encoding`, as text."""
    name = (method.key, *method.arguments()) if isinstance(method, Method) else method
    values = name, *settings
    return _to_json(*(_fixed(values) if torch.compiler.is_compiling() else values))


def _fixed(value: Any) -> Any:
    """Make `torch.compile` specialise on whole numbers that it would keep symbolic."""
    if isinstance(value, tuple):
        return tuple(_fixed(item) for item in value)
    is_whole = type(value) is int or isinstance(value, np.ndarray)  # a traced NumPy integer
    return operator.index(int(value)) if is_whole else value


def _to_json(*values: Any) -> str:
    return json.dumps(values, default=_plain)


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.integer | np.ndarray | Tensor) else str(value)


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
_to_json._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _encoding(description: str) -> Encoding:
    method, num_qubits, dtype, *settings = json.loads(description)
    if isinstance(method, list):
        method = Method.by_key[method[0]](*method[1:])
    dtype = getattr(torch, str(dtype).removeprefix("torch."), dtype)
    return Encoding(method, num_qubits, dtype, *settings)


def _plan(x: Tensor, description: str) -> Plan:
    return _encoding(description).plan(x.shape[1], x.device)


@torch.library.custom_op("qloader::encode", mutates_args=())
def encode_op(x: Tensor, description: str) -> Tensor:
    return _plan(x, description).run(x, _encoding(description).validate)


@torch.library.custom_op("qloader::encode_backward", mutates_args=())
def _backward_op(x: Tensor, grad: Tensor, description: str) -> Tensor:
    return features_gradient(_plan(x, description), x, grad)


@encode_op.register_fake
def _(x: Tensor, description: str) -> Tensor:
    encoding = _encoding(description)
    n = encoding.lower(int(x.shape[1])).num_qubits
    require_qubits(n)
    return x.new_empty((x.shape[0], 1 << n), dtype=encoding.dtype)


@_backward_op.register_fake
def _(x: Tensor, grad: Tensor, description: str) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])  # not the states, which stay free to be edited in place
    ctx.description = inputs[1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (x,), description = ctx.saved_tensors, ctx.description
    if not torch.is_grad_enabled():
        return _backward_op(x, grad, description), None
    return _traced_gradient(_plan(x, description), x, grad), None


def _traced_gradient(plan: Plan, x: Tensor, grad: Tensor) -> Tensor:
    """The gradient through a recorded graph, which `create_graph` and `vmap` can follow."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x.view_as(x)  # a view has none of x's hooks
        states = traceable_states(plan.primitive, x, plan.dtype)
    return torch.autograd.grad(states, x, grad, create_graph=create_graph)[0]


encode_op.register_autograd(_backward, setup_context=_save)


@encode_op.register_vmap
def _(info: Any, axes: tuple[int, None], x: Tensor, description: str) -> tuple[Tensor, int]:
    x = x.movedim(axes[0], 0)
    return encode_op(x.flatten(0, 1), description).unflatten(0, x.shape[:2]), 0


def encode_transformed(x: Tensor, description: str) -> Tensor:
    """`encode_op` for `torch.func` and forward mode, to which an operator's gradient is zero."""
    states = encode_op(x.detach(), description)
    if not x.is_floating_point() or not find_method(_encoding(description).method).differentiable:
        return states
    plan = _plan(x, description)
    traced = traceable_states(plan.primitive, x, plan.dtype)
    return states + (traced - traced.detach())


class EncodeFunction(torch.autograd.Function):
    """`Plan.run` under plain autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, validate: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.plan = plan
        return plan.run(x.detach(), validate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        is_plain = not torch.is_grad_enabled() and torch._C._has_storage(grad)  # unlike vmap's
        gradient = features_gradient if is_plain else _traced_gradient
        return gradient(ctx.plan, ctx.saved_tensors[0], grad), None, None
