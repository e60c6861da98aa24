"""Which engine is chosen, on machines that are mocked."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from every_engine import ON_GPU
from formulas import TOLERANCE, distance, features, formula
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from qloader import Circuit, QloaderError, encode, engines
from qloader.primitives import Normalize, QuadraticPhase


def chosen(
    primitive, dtype=torch.complex64, capability=(9, 0), hip=None, name="auto", chip="gfx942"
):
    properties = SimpleNamespace(gcnArchName=f"{chip}:sramecc+:xnack-")
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("torch.version.hip", hip),
    ):
        return engines.choose_engine(name, primitive, dtype, torch.device("cuda", 0)).name


IQP = QuadraticPhase(12, big_endian=False, closed=True)


def test_the_choice_of_engine():
    assert chosen(Normalize(3, 8)) == "cuda"
    assert chosen(IQP) == chosen(IQP, torch.complex128) == "tensor-core"
    assert chosen(IQP, capability=(8, 9)) == "tensor-core"
    assert chosen(IQP, torch.complex128, capability=(8, 9)) == "cuda"
    assert chosen(QuadraticPhase(6, big_endian=False, closed=True)) == "cuda"
    assert chosen(IQP, capability=(7, 5)) == "cuda"
    assert chosen(IQP, hip="7.0") == chosen(Normalize(3, 8), hip="7.0") == "rocm"
    assert engines.choose_engine("auto", IQP, torch.complex64, torch.device("cpu")).name == "cpu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "rocm"}, "needs an AMD GPU"),
        ({"name": "cuda", "hip": "7.0"}, "needs an NVIDIA GPU"),
        ({"name": "tensor-core", "capability": (7, 5)}, r"compute capability 8\.0"),
    ],
)
def test_a_named_engine_that_cannot_run_raises(arguments, message):
    with pytest.raises(QloaderError, match=message):
        chosen(IQP, **arguments)


@pytest.mark.parametrize(
    ("missing", "reason"),
    [("qloader.engines.gpu.find_spec", "Triton is not installed"), ("shutil.which", "C compiler")],
)
def test_a_gpu_without_triton_warns_once(missing, reason):
    with mock.patch(missing, return_value=None), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert chosen(IQP) == chosen(Normalize(3, 8)) == "torch"
    assert [reason in str(warning.message) for warning in seen] == [True]


def test_a_gpu_without_pythons_headers_warns(tmp_path):
    with mock.patch("sysconfig.get_paths", return_value={"include": str(tmp_path)}):
        with pytest.warns(RuntimeWarning, match="needs Python.h"):
            assert chosen(IQP) == "torch"
        with pytest.raises(QloaderError, match=r"needs Python\.h"):
            chosen(IQP, name="cuda")
        (tmp_path / "Python.h").touch()
        assert chosen(IQP) == "tensor-core"


def test_amd_chips_that_triton_lacks_get_the_torch_engine():
    for chip in ("gfx900", "gfx906", "gfx90c"):
        with pytest.warns(RuntimeWarning, match=f"do not compile for {chip}"):
            assert chosen(Normalize(3, 8), hip="7.0", chip=chip) == "torch"
    for chip in ("gfx908", "gfx90a", "gfx950", "gfx1030", "gfx1100", "gfx1201"):
        assert chosen(IQP, hip="7.0", chip=chip) == "rocm"


@pytest.mark.skipif(ON_GPU, reason="emulated in the interpreter")
@pytest.mark.parametrize(("chip", "is_exact"), [("gfx90a", True), ("gfx942", False)])
def test_matrix_cores_that_flush_denormals_are_not_used(chip, is_exact):
    """gfx942 keeps denormals. Here it shows that flushing them would be noticed."""

    def flushed(operand):
        is_lost = (abs(operand.data) < 2.0**-14) & (operand.data.dtype == np.float16)
        return TensorHandle(np.where(is_lost, 0, operand.data), operand.dtype)

    def flushing_dot(builder, a, b, *rest):
        return dot(builder, flushed(a), flushed(b), *rest)

    dot, x = InterpreterBuilder.create_dot, features("iqp", 10, 1)
    with (
        mock.patch("qloader.engines.gpu._architecture", return_value=chip),
        mock.patch.object(InterpreterBuilder, "create_dot", flushing_dot),
    ):
        primitive, states = QuadraticPhase(10, False, closed=True), torch.empty(1, 1024).cfloat()
        write = engines.ENGINES["rocm"].prepare(primitive, states.dtype, states.device)
        write(torch.tensor(x), states, False)
    assert (distance(states, formula(x, "iqp", 10)) <= TOLERANCE[states.dtype]) == is_exact


def test_a_kernels_failure_is_not_swallowed():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = "rocm" if torch.version.hip else "cuda"
    broken = mock.patch(
        "qloader.engines.gpu.launch.Launcher.__call__", side_effect=OSError("broken")
    )
    with broken, pytest.raises(OSError, match="broken"):
        encode([1, 2], "angle", engine=engine, device=device)


@pytest.mark.parametrize(
    "run",
    [
        lambda: encode([0.5], "angle", device="mps"),
        lambda: encode([0.5], lambda x: Circuit(1).ry(x), device="mps"),
        lambda: Circuit(2, device="mps").h().state(),
    ],
)
def test_apples_gpu_is_refused_with_a_remedy(run):
    with pytest.raises(QloaderError, match=r"Trainer\(accelerator='cpu'\)"):
        run()


WITHOUT_JIT = """
import pytest, torch
from qloader import Circuit, QloaderError, encode

x = torch.tensor([[0.5]], requires_grad=True)
with pytest.warns(RuntimeWarning, match="torch engine on the CPU: NUMBA_DISABLE_JIT"):
    Circuit(encode(x, "angle")).ry(x).expectations("Z").backward()
torch.testing.assert_close(x.grad, -3 * (3 * x).sin())
with pytest.raises(QloaderError, match="Unset it, or pass engine='torch'"):
    encode(x, "angle", engine="cpu")
"""


def test_without_numbas_compiler_the_torch_engine_runs():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", WITHOUT_JIT], env=environment, check=True)
