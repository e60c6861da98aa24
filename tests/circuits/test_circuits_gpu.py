"""What only a GPU shows: graphs, memory, waiting, compiling, and the largest states."""

import os
import subprocess
import sys

import pytest
import torch
from random_circuits import EVERY_GATE, NEWER, numbers_in, random_gates, random_states, record
from torch.testing import assert_close

from qloader import Circuit, Noise, encode, graphed
from qloader.circuits.simulation import _simulation

pytestmark = pytest.mark.gpu


def step(x, weights, engine="auto"):
    n = x.shape[1]
    circuit = Circuit(n, engine=engine).ry(0.3)
    for scale, y in weights:
        circuit.rx(scale * x).ry(y).cx([(k, (k + 1) % n) for k in range(n)])
    return torch.autograd.grad(circuit.expectations("Z").square().sum(), weights)[0]


def inputs(rows, n, layers):
    torch.manual_seed(0)
    weights = torch.rand(layers, 2, n, device="cuda", requires_grad=True)
    return torch.rand(rows, n, device="cuda"), weights


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [4, 9, 10, 11, 12, 17])
def test_deep_circuits_on_many_rows_agree_with_the_torch_engine(n, dtype):
    gates = random_gates(n, 400, 33, n, EVERY_GATE + NEWER * (n % 2), widest=2)
    start = random_states(33, n).cuda()
    leaves = [x.requires_grad_() for x in [start, *numbers_in(gates)]]

    def results(**settings):
        found = record(Circuit(start, **settings), gates).expectations(["Z1", "X0 Y3"])
        first, *others = torch.autograd.grad(found.square().sum(), leaves)
        return found, first, torch.cat([other.flatten() for other in others])

    for ours, exact in zip(results(dtype=dtype), results(engine="torch"), strict=True):
        assert (ours - exact).norm() < (1e-4 if dtype == torch.complex64 else 1e-9) * exact.norm()


@pytest.mark.parametrize("n", [5, 14])
def test_a_captured_step_replays_on_new_values_after_the_caches_are_emptied(n):
    x, weights = inputs(3, n, 2)
    step(x, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grad = step(x, weights)
    _simulation.cache_clear()
    litter = [torch.full((128,), -1, device="cuda", dtype=torch.int32) for _ in range(500)]
    x.mul_(2)
    graph.replay()
    del litter
    assert_close(grad, step(x, weights, "torch"), atol=1e-4, rtol=1e-4)


def test_a_step_never_waits_for_the_gpu():
    x, weights = inputs(3, 14, 2)
    step(x, weights)
    torch.cuda.set_sync_debug_mode("error")
    try:
        grad = step(x, weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert grad.isfinite().all()


def test_a_new_structure_depth_or_batch_compiles_nothing(monkeypatch):
    step(*inputs(3, 14, 2))
    monkeypatch.setattr("triton.compile", None)
    assert step(*inputs(17, 15, 5)).isfinite().all()


@pytest.mark.parametrize("n", [12, 16])
def test_a_deep_step_takes_four_batches_of_states_and_its_angles(n):
    x, weights = inputs(64, n, 100)
    step(x, weights)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(x, weights)
    angles = 4 * 64 * weights.numel()  # as given, joined, and as gradients
    assert torch.cuda.max_memory_allocated() - before < 4 * (64 * 8 << n) + 3 * angles


def test_thirty_qubits():
    if torch.cuda.mem_get_info()[0] < 52 << 30:
        pytest.skip("needs 52 GiB")
    x = torch.tensor([0.4, 1.1], device="cuda", requires_grad=True)
    circuit = Circuit(30).ry(x, 29).cx([(k, k - 1) for k in range(29, 0, -1)]).h(0)
    found = circuit.expectations(["X0", "Z17"])
    assert_close(found, x.cos()[:, None].expand(2, 2))
    assert_close(torch.autograd.grad(found.sum(), x)[0], -2 * x.sin())
    del found
    torch.cuda.empty_cache()


def test_probabilities_of_more_qubits_than_torch_has_axes():
    angles = torch.linspace(0.1, 1.4, 27, device="cuda").requires_grad_()
    for qubits in [*range(26)][::-1], [*range(0, 27, 2)]:
        found = Circuit(27).ry(angles).probabilities(qubits)
        expected = Circuit(len(qubits)).ry(angles[qubits]).probabilities()
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(each[0, 5].log(), angles) for each in (found, expected)))


def test_many_rows_of_a_deep_circuit_take_the_same_memory_at_any_depth():
    def peak(layers):
        x, weights = inputs(100_000, 2, layers)
        torch.cuda.reset_peak_memory_stats()
        before, circuit = torch.cuda.memory_allocated(), Circuit(2).rx(x)
        for y, z in weights:
            circuit.ry(y).rz(z).cx((0, 1))
        circuit.expectations("Z").sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert max(peak(200), peak(800)) < 90e6


@pytest.mark.parametrize("n", [5, 7])
def test_a_noisy_circuit_agrees_with_the_torch_engine(n):
    x, weights = inputs(3, n, 12)

    def results(**settings):
        circuit = Circuit(n, noise=Noise(0.01, 0.05, 0.02), **settings)
        for scale, y in weights:
            circuit.rx(scale * x).ry(y).cx([(k, (k + 1) % n) for k in range(n)]).amplitude_damp(0.1)
        found = circuit.expectations(["Z0", "X1 Y2"]).double()
        return found, torch.autograd.grad(found.sum(), weights)

    assert_close(results(), results(engine="torch", dtype=torch.complex128), rtol=0, atol=1e-5)


class Study(torch.nn.Module):
    """Each form that a study takes, with its constants on the host."""

    def __init__(self, form):
        super().__init__()
        self.form, self.weights = form, torch.nn.Parameter(torch.rand(3, device="cuda"))

    def circuit(self, x, **settings):
        circuit = Circuit(encode(x, "angle"), **settings).rx(0.3).ry(self.weights * x)
        return circuit.cx([(0, 1), (1, 2)]).unitary([[0, 1j], [1, 0]], 0).rx(self.weights)

    def forward(self, x):
        match self.form:
            case "noise":
                circuit = self.circuit(x, noise=Noise(0.01, 0.02, 0.03)).reset(0)
                return circuit.amplitude_damp(self.weights.sigmoid()).expectations("Z")
            case "sums":
                return self.circuit(x).ccx((0, 1, 2)).expectations({"Z0": 2, "X1": self.weights[0]})
            case "density":
                return self.circuit(x).density_matrix([2, 0]).real
            case "vmap":
                return torch.vmap(lambda row: self.circuit(row).probabilities([1]))(x)
            case "derivative":
                angles = x.detach().requires_grad_()
                u = Circuit(3).rx(self.weights * angles).cx((0, 1)).expectations("Z")
                return torch.autograd.grad(u.sum(), angles, create_graph=True)[0]


@pytest.mark.parametrize("form", ["noise", "sums", "density", "vmap", "derivative"])
def test_every_form_runs_in_a_graph(form):
    model = Study(form)
    replayed = graphed(model)
    for x in torch.rand(4, 5, 3, device="cuda"):
        found, expected = replayed(x), model(x)
        assert_close(found, expected)
        assert_close(
            *(torch.autograd.grad(y.square().sum(), model.weights) for y in (found, expected))
        )


def test_a_graph_draws_new_shots():
    circuit = Circuit(3, device="cuda").h()
    circuit.sample(100)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        samples = circuit.sample(100)
    first, second = ((graph.replay(), samples.clone())[1] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("qubits", [[0], [0, 1, 2]])
def test_in_a_graph_a_matrix_that_is_not_unitary_gives_no_wrong_gradient(qubits):
    def gradient():
        found = Circuit(3, validate=False).ry(x).unitary(matrix, qubits).rx(0.3).expectations("Z")
        return torch.autograd.grad(found.sum(), x)[0]

    x = torch.ones(3, device="cuda", requires_grad=True)
    expected = (matrix := torch.eye(2 ** len(qubits), device="cuda"), gradient())[1]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradient()
    graph.replay()
    assert_close(found, expected)
    matrix[1, 1] = 0.5
    graph.replay()
    assert found.isnan().any() and gradient().isfinite().all()


def test_a_later_run_finds_every_kernel_in_the_cache(tmp_path):
    def kernels_after_a_run():
        program = "import qloader; qloader.Circuit(4, device='cuda').h().expectations('Z')"
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)
        return sorted(tmp_path.rglob("*.ttir"))

    first = kernels_after_a_run()
    assert first and kernels_after_a_run() == first
