"""Run a program so that autograd, `torch.func` and compilers can follow it.

There are two operations: `run` a program, and `pull` a gradient back through it. Each of their
rules is one of them again, on more rows or on one more bit. So nothing leaves the engine's kernels.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from qloader.circuits import operators, tangents
from qloader.circuits.program import Inputs, Program
from qloader.circuits.simulation import kept_of
from qloader.support import compat


@dataclass(slots=True)
class ProgramJob:
    """Not a tuple, which `torch.func` would take apart and rebuild at each level of each call."""

    program: Program
    device: torch.device
    keeps: bool = True  # whether a run may be pulled back
    needed: tuple[bool, ...] = ()  # the inputs for which a pull finds the gradient


def result_of(program: Program, device: torch.device, inputs: Inputs) -> Tensor:
    """The program's readout."""
    return _run(ProgramJob(program, device, _may_train(inputs)), *inputs)[0]


def _may_train(tensors: Iterable[Tensor | None]) -> bool:
    """Under `vmap`, a tensor does not tell whether it requires a gradient."""
    return torch.is_grad_enabled() and (
        compat.are_transforms_active() or any(x is not None and x.requires_grad for x in tensors)
    )


def _run(job: ProgramJob, *inputs: Any) -> Sequence[Tensor]:
    """The readout, and the states that the job keeps."""
    return _call(_Run, _PlainRun, job, inputs)


def _pull(job: ProgramJob, needed: tuple[bool, ...], *tensors: Any) -> list[Tensor | None]:
    """From the readout's gradient, the inputs and the kept states, to the inputs' gradients."""
    job = ProgramJob(job.program, job.device, needed=needed)
    grads = iter(_call(_Pull, _PlainPull, job, tensors) if any(needed) else ())
    return [next(grads) if is_needed else None for is_needed in needed]


def _call(function: Any, plain: Any, job: ProgramJob, tensors: Inputs) -> Sequence[Tensor]:
    """Apply a `Function` in the quickest way that the active transforms and tracers support."""
    if batch := compat.innermost_batch(tensors):
        with batch.lowered():
            info = SimpleNamespace(batch_size=batch.size)
            outputs, _ = function.vmap(info, (None, *batch.axes), job, *batch.tensors)
        return [batch.raised(output) for output in outputs]
    if compat.are_transforms_active():
        if (outside := compat.innermost_functionalize()) is None:
            return function.apply(job, *tensors)
        tensors = outside.unwrap_tensors(tuple(tensors))  # a `Function` can have no rule for it
        with outside.redispatch_to_next():
            outputs = _call(function, plain, job, tensors)
        return outside.wrap_tensors(tuple(outputs))
    if _may_train(tensors) or compat.is_transformed() or compat.is_recorded():
        return plain.apply(job, *tensors)
    return function.forward(job, *tensors)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(job: ProgramJob, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(operators.run(job.program, job.device, job.keeps, inputs))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: Any) -> None:
        ctx.job, *inputs = arguments
        ctx.count, ctx.outputs = len(inputs), len(outputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.save_for_backward(*inputs, *kept_of(ctx.job.program, outputs))
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Inputs:
        if grad is None:
            return (None,) * (1 + ctx.count)
        return None, *_pull(ctx.job, ctx.needs_input_grad[1:], grad, *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, _: None, *directions: Any) -> Inputs:
        with compat.forward_mode_enabled():
            inputs = _primals(ctx.saved_tensors)
            program, inputs = tangents.along(ctx.job.program, inputs, directions)
            result = result_of(program, ctx.job.device, inputs)
            derivative = tangents.derivative_in(ctx.job.program.readout, result)
            return derivative, *[None] * (ctx.outputs - 1)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: ProgramJob, *inputs: Any) -> tuple[Any, Any]:
        stacked, rows = _stacked(inputs, axes[1:])
        folded = [
            x[0] if x is not None and x.shape[:2] == (1, 1) and info.batch_size != 1
            else _folded(x, info.batch_size, rows)
            for x in stacked
        ]  # fmt: skip
        outputs = tuple(x.unflatten(0, (info.batch_size, rows)) for x in _run(job, *folded))
        return outputs, (0,) * len(outputs)


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(job: ProgramJob, *tensors: Any) -> tuple[Tensor, ...]:
        grad, inputs, kept = _parts(job.needed, tensors)
        return tuple(operators.pull(job.program, job.device, job.needed, grad, inputs, kept))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: Any) -> None:
        ctx.job, *tensors = arguments
        ctx.needed = ctx.job.needed
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Inputs:
        """The pull's product with a direction is `grad` times the derivative along it."""
        grad, inputs, kept = _parts(ctx.needed, ctx.saved_tensors)
        if all(direction is None for direction in given):
            return (None,) * (2 + len(inputs) + len(kept))
        rest = iter(given)
        directions = tuple(next(rest) if is_needed else None for is_needed in ctx.needed)
        _, wanted, _ = _parts(ctx.needed, ctx.needs_input_grad[1:])
        derivative, grads = _second_order(ctx.job, inputs, directions, grad, wanted)
        return None, derivative, *grads, *[None] * len(kept)

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Any) -> Inputs:
        """The pull is linear in `grad`, and the Hessian is symmetric."""
        grad_direction, directions = _parts(ctx.needed, given)[:2]
        terms: list[Sequence[Tensor | None]] = []
        with compat.forward_mode_enabled():
            grad, inputs, kept = _parts(ctx.needed, _primals(ctx.saved_tensors))
            if grad_direction is not None:
                terms.append(_pull(ctx.job, ctx.needed, grad_direction, *inputs, *kept))
            if any(direction is not None for direction in directions):
                terms.append(_second_order(ctx.job, inputs, directions, grad, ctx.needed)[1])
            sums: Any = zip(*terms, strict=True)
            return tuple(sum(others, first) for first, *others in sums if first is not None)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: ProgramJob, *tensors: Any) -> tuple[Any, Any]:
        """Each member of the batch has a gradient of its own, even for what all of them share."""
        size = info.batch_size
        stacked, rows = _stacked(tensors, axes[1:])
        grads = _pull(job, job.needed, *(_folded(x, size, rows) for x in stacked))
        outputs = tuple(
            grad.unflatten(0, (size, rows)).sum_to_size(size, *x.shape[1:])
            for grad, x in zip(grads, stacked[1:], strict=False)
            if grad is not None
        )
        return outputs, (0,) * len(outputs)


def _plain(function: Any) -> Any:
    """The same rules in the older form, which `torch.func` cannot use. It saves 30 µs a call."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        function.setup_context(ctx, arguments, outputs := function.forward(*arguments))
        return outputs

    rules = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    return type(
        function.__name__,
        (torch.autograd.Function,),
        {k: staticmethod(v) for k, v in rules.items()},
    )


_PlainRun, _PlainPull = _plain(_Run), _plain(_Pull)


def _second_order(
    job: ProgramJob, inputs: Inputs, directions: Inputs, grad: Tensor, needed: tuple[bool, ...]
) -> tuple[Tensor, Inputs]:
    """The readout's derivative along a direction, and `grad` pulled back through that."""
    program, wider = tangents.along(job.program, inputs, directions)
    readout, job = job.program.readout, ProgramJob(program, job.device)
    outputs = _run(job, *wider)
    needed = (*needed, *[False] * (len(wider) - len(inputs)))
    grads = _pull(
        job, needed, tangents.gradient_for(readout, grad), *wider, *kept_of(program, outputs)
    )
    return tangents.derivative_in(readout, outputs[0]), tuple(tangents.gradients_in(inputs, grads))


def _parts(needed: tuple[bool, ...], given: Sequence[Any]) -> tuple[Any, tuple, tuple]:
    """A pull's arguments: the gradient, the inputs, and the kept states."""
    return given[0], tuple(given[1 : 1 + len(needed)]), tuple(given[1 + len(needed) :])


def _primals(tensors: Iterable[Tensor | None]) -> Inputs:
    """Without the tangents of the innermost forward mode, which are being dealt with."""
    return tuple(None if x is None else unpack_dual(x, level=0).primal for x in tensors)


def _stacked(tensors: Inputs, axes: Sequence[int | None]) -> tuple[list[Any], int]:
    """The tensors with `vmap`'s axis first, of length 1 where they have none. And their rows."""
    stacked = [
        x if x is None else x.unsqueeze(0) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    return stacked, next((x.shape[1] for x in stacked if x is not None and x.shape[1] != 1), 1)


def _folded(x: Tensor | None, size: int, rows: int) -> Tensor | None:
    return None if x is None else x.expand(size, rows, *x.shape[2:]).flatten(0, 1)
