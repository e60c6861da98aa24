"""Encoding as a torch operator, which autograd and `torch.compile` see as one step.

Operators take plain values only, so the settings travel as JSON.
"""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qloader import presets
from qloader.encoding.gradients import features_gradient
from qloader.encoding.methods import Method, require_qubits
from qloader.encoding.plan import Encoding


def describe(method: str | Method, *settings: Any) -> str:
    """The arguments of an `Encoding`, as text."""
    if isinstance(method, Method):
        return _to_json((type(method).__name__, *method.arguments()), *settings)
    return _to_json(method, *settings)


def _to_json(*values: Any) -> str:
    return json.dumps(values, default=str)


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
_to_json._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _encoding(description: str) -> Encoding:
    method, num_qubits, dtype, *settings = json.loads(description)
    if isinstance(method, list):
        method = getattr(presets, method[0])(*method[1:])
    return Encoding(method, num_qubits, getattr(torch, dtype.removeprefix("torch.")), *settings)


@torch.library.custom_op("qloader::encode", mutates_args=())
def encode_op(x: Tensor, description: str) -> Tensor:
    encoding = _encoding(description)
    return encoding.plan(x.shape[1], x.device).run(x, encoding.validate)


@torch.library.custom_op("qloader::encode_backward", mutates_args=())
def _backward_op(x: Tensor, grad: Tensor, description: str) -> Tensor:
    return features_gradient(_encoding(description).plan(x.shape[1], x.device), x, grad)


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
    return _backward_op(ctx.saved_tensors[0], grad, ctx.description), None


encode_op.register_autograd(_backward, setup_context=_save)
