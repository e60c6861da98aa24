"""Which engines can be tested on this machine, and how to run one by name."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from qloader import Circuit, encode
from qloader.encoding.plan import Plan
from qloader.engines.gpu import launch
from qloader.engines.gpu.launch import Launcher

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

if not ON_GPU:  # the interpreter runs them all
    KERNEL_ENGINES, MATRIX_ENGINES = ["cuda", "rocm"], ["tensor-core"]
    launch._WARPS_TO_FILL = 8  # as a small GPU, since programs that share a span repeat work
elif torch.version.hip:
    KERNEL_ENGINES, MATRIX_ENGINES = ["rocm"], []
else:
    KERNEL_ENGINES = ["cuda"]
    MATRIX_ENGINES = ["tensor-core"] * (torch.cuda.get_device_capability() >= (8, 0))

ENGINES = ["torch", *["cpu"] * (not ON_GPU), *KERNEL_ENGINES]  # those that run on DEVICE
every_engine = pytest.mark.parametrize("engine", ENGINES)
every_iqp_engine = pytest.mark.parametrize("engine", ENGINES + MATRIX_ENGINES)
CIRCUIT_ENGINES = ["torch", "cpu", KERNEL_ENGINES[0]]
every_circuit_engine = pytest.mark.parametrize("engine", CIRCUIT_ENGINES)
both_precisions = pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)


def _call_device_function(function, *arguments, **keywords):
    """The interpreter patches Triton's language anew for each call, which is most of its time.

    A launch has done so already, so here only a module's first call does.
    """
    if function.fn.__module__ in _patched:
        return function.rewrite()(*arguments, **keywords)
    _patched.add(function.fn.__module__)
    return _patch_and_call(function, *arguments, **keywords)


_patched, _patch_and_call = set(), InterpretedFunction.__call__
InterpretedFunction.__call__ = _call_device_function
# Outside its debug mode, it works out whether each integer overflowed and then drops the answer.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def with_engines(methods):
    """Each method with each engine that runs it."""
    cases = [(m, e) for m in methods for e in ENGINES + MATRIX_ENGINES * (m == "iqp")]
    return pytest.mark.parametrize(("method", "engine"), cases)


def is_interpreted(engine):
    return engine in KERNEL_ENGINES and not ON_GPU


def circuit_on(engine, start, **arguments):
    device = DEVICE if engine in ENGINES else "cpu"
    return Circuit(start, engine=engine, device=device, **arguments)


def encode_on(engine, x, method, **arguments):
    """`encode` into poisoned memory, seeing that the named engine's own code did the work."""

    def poisoned(rows, width, dtype, device):
        return torch.full((rows, width), complex(torch.nan, torch.nan), dtype=dtype, device=device)

    with (
        mock.patch("qloader.encoding.plan.empty_rows", poisoned),
        mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run,
        mock.patch.object(
            Launcher, "__call__", autospec=True, side_effect=Launcher.__call__
        ) as call,
    ):
        states = encode(x, method, engine=engine, device=DEVICE, **arguments)
    assert run.call_args.args[0].engine == engine
    if engine in ("torch", "cpu"):
        assert not call.called
    elif len(states):
        chip = call.call_args.args[0].chip
        is_deep = max(getattr(method, name, 1) for name in ("reps", "n_repeats")) > 5
        assert chip.amd == (engine == "rocm")
        assert is_deep or chip.matrix_units == (engine != "cuda")
    return states
