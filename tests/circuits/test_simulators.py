"""Every engine runs circuits as Qiskit does, with PennyLane's gradients."""

import numpy as np
import pennylane as qml
import pytest
import torch
from every_engine import DEVICE, both_precisions, circuit_on, every_circuit_engine, is_interpreted
from random_circuits import (
    EVERY_GATE,
    FIXED,
    ROTATIONS,
    qiskit_pauli,
    qiskit_state,
    qiskit_states,
    random_gates,
    random_states,
    random_word,
    record,
)

STATE_ERROR = {torch.complex64: 1e-5, torch.complex128: 1e-11}
GRADIENT_ERROR = {torch.complex64: 1e-4, torch.complex128: 1e-9}
MANY_CX = EVERY_GATE + ["cx"] * 12 + ["swap"] * 3
REAL = ["ry", "ry", "h", "x", "z", "cx", "cz", "swap", "cry"]  # whose matrices are real


def distance(found, expected):
    return (found.cpu() - torch.as_tensor(expected)).norm(dim=-1).max()


@every_circuit_engine
@pytest.mark.parametrize(
    ("n", "rows", "dtype"),
    [
        (1, 3, torch.complex64),
        (2, 1, torch.complex128),
        (3, 2, torch.complex128),
        (5, 3, torch.complex64),
        (8, 1, torch.complex128),
        (13, 2, torch.complex64),
    ],
)
def test_results_are_qiskits(engine, n, rows, dtype):
    gates = random_gates(n, 16 if is_interpreted(engine) else 80, rows, seed=n, names=MANY_CX)
    start = random_states(rows, n) if n % 2 else None
    circuit = record(circuit_on(engine, n if start is None else start, dtype=dtype), gates)
    states = [qiskit_state(n, gates, row, start) for row in range(rows)]
    rng = np.random.default_rng(n)
    words, qubits = [random_word(rng, n) for _ in range(5)], rng.permutation(n)[:3].tolist()
    expectations = [[s.expectation_value(qiskit_pauli(w, n)).real for w in words] for s in states]
    for found, expected in [
        (circuit.state(), [state.data for state in states]),
        (circuit.probabilities(qubits), [state.probabilities(qubits) for state in states]),
        (circuit.expectations(words), expectations),
    ]:
        assert found.dtype.to_real() == dtype.to_real()
        assert found.shape == np.shape(expected)
        assert distance(found, np.array(expected)) < STATE_ERROR[dtype]


@every_circuit_engine
@both_precisions
def test_a_thousand_gates_with_large_angles_stay_accurate(engine, dtype):
    if is_interpreted(engine):
        pytest.skip("too slow in the interpreter")
    gates = random_gates(6, 1000, 1, largest=100, widest=2)
    found = record(circuit_on(engine, 6, dtype=dtype), gates).state()
    assert distance(found, qiskit_states(6, gates, 1)) < STATE_ERROR[dtype]


@every_circuit_engine
def test_the_rounding_of_a_repeated_gate_does_not_add_up(engine):
    if is_interpreted(engine):
        pytest.skip("too slow in the interpreter")
    angles, pairs = torch.tensor([0.1, 0.7, 33.3, 99.0]), [(0, 1), (1, 2), (2, 0)]
    gates = [("rxx" if k % 2 else "ryy", angles, pairs[k % 3]) for k in range(1000)]
    exact = record(circuit_on("torch", 3, dtype=torch.complex128), gates).state().cpu()
    assert distance(record(circuit_on(engine, 3), gates).state(), exact) < 1e-5


def pennylane_results(n, gates, start, words):
    """The states, two qubits' probabilities and the expectations, by backpropagation."""
    named = {"h": qml.H, "x": qml.X, "y": qml.Y, "z": qml.Z, "cx": qml.CNOT, "p": qml.PhaseShift}
    named |= {"sdg": qml.adjoint(qml.S), "tdg": qml.adjoint(qml.T), "cp": qml.CPhase}
    named |= {"rxx": qml.IsingXX, "ryy": qml.IsingYY, "rzz": qml.IsingZZ}

    def parts(word):
        return "".join(p[0] for p in word.split()), [int(p[1:]) for p in word.split()]

    def observable(word):
        return qml.prod(*(getattr(qml, p)(k) for p, k in zip(*parts(word), strict=True)))

    @qml.qnode(qml.device("default.qubit", wires=n), diff_method="backprop")
    def run():
        qml.StatePrep(start, range(n))
        for name, numbers, target in gates:
            if name == "pauli_rotation":
                qml.PauliRot(numbers, *parts(target))
            elif name == "unitary":
                qml.QubitUnitary(numbers, target[::-1])
            else:
                gate = named.get(name) or getattr(qml, name.upper())
                gate(*([] if numbers is None else [numbers]), wires=target)
        return qml.state(), qml.probs([2, 0]), *(qml.expval(observable(word)) for word in words)

    states, probabilities, *expectations = run()
    return [states, probabilities, torch.stack(expectations, 1)]


@every_circuit_engine
@pytest.mark.parametrize(
    ("n", "rows", "dtype", "result", "names"),
    [
        (3, 3, torch.complex128, 0, MANY_CX),
        (4, 2, torch.complex64, 1, MANY_CX),
        (7, 2, torch.complex128, 2, MANY_CX),
        (13, 2, torch.complex64, 2, MANY_CX),
        (13, 1, torch.complex128, 0, MANY_CX),
        (5, 3, torch.complex128, 0, REAL),
        (12, 2, torch.complex64, 2, REAL),
    ],
)
def test_gradients_are_pennylanes(engine, n, rows, dtype, result, names):
    gates = random_gates(n, 14 if is_interpreted(engine) else 60, rows, seed=n, names=names)
    start, words = random_states(rows, n), ["Z0", "Y1 X2", f"X0 Z1 Y{n - 1}"]
    leaves = [x.requires_grad_() for x in [start, *(g[1] for g in gates)] if x is not None]
    circuit = record(circuit_on(engine, start, dtype=dtype, bit_order="big"), gates)
    found = [
        circuit.state,
        lambda: circuit.probabilities([2, 0]),
        lambda: circuit.expectations(words),
    ]
    expected = pennylane_results(n, gates, start, words)[result]
    grad = torch.randn(expected.shape, dtype=expected.dtype, generator=torch.manual_seed(0))

    def gradients(output):
        parts = torch.autograd.grad(output, leaves, grad.to(output))
        return parts[0].flatten(), torch.cat([part.flatten() for part in parts[1:]])

    for ours, theirs in zip(gradients(found[result]()), gradients(expected), strict=True):
        assert distance(ours, theirs) < GRADIENT_ERROR[dtype] * theirs.norm()


@every_circuit_engine
def test_gradcheck(engine):
    def results(start, x, shared, matrix):
        circuit = circuit_on(engine, start, validate=False).ry(x).cx([(0, 2), (2, 1)])
        return circuit.crx(shared, (2, 0)).unitary(matrix, [0, 2]).expectations(["Y0 X1", "Z2"])

    matrix = torch.linalg.qr(random_states(4, 2)).Q
    inputs = (
        random_states(2, 3),
        random_states(2, 2).real[:, :3],
        torch.tensor(0.3).double(),
        matrix,
    )
    inputs = [x.clone().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(results, inputs, fast_mode=True)


@every_circuit_engine
def test_angles_that_all_rows_share_gather_the_gradient_of_each(engine):
    start, weights = random_states(3, 3), torch.linspace(0.1, 2, 3, requires_grad=True)

    def gradient(states):
        loss = circuit_on(engine, states).rx(weights).cx((2, 0)).expectations("Y").sum()
        return torch.autograd.grad(loss, weights)[0]

    torch.testing.assert_close(gradient(start), sum(map(gradient, start.split(1))))


@every_circuit_engine
def test_a_nan_angle_stays_in_its_row(engine):
    x = torch.tensor([0.5, torch.nan, 1.5], device=DEVICE, requires_grad=True)
    found = circuit_on(engine, 3).ry(x, 1).cx((1, 2)).expectations(["Z2"])
    found.sum().backward()
    torch.testing.assert_close(found[:, 0].to(DEVICE), x.cos(), equal_nan=True)
    torch.testing.assert_close(x.grad, -x.sin(), equal_nan=True)


@every_circuit_engine
def test_the_start_is_left_alone_and_backward_can_run_twice(engine):
    start = random_states(2, 3).to(DEVICE).requires_grad_()
    before, grad = start.detach().clone(), random_states(2, 3, seed=1)
    gates = random_gates(3, 6, 2, names=[*FIXED, *ROTATIONS, "cx"])
    states = record(circuit_on(engine, start.conj()), gates).state()
    assert distance(states, qiskit_states(3, gates, 2, before.cpu().conj_physical())) < 1e-11
    grad = grad.to(states.device)
    first, second = (torch.autograd.grad(states, start, grad, retain_graph=True) for _ in "12")
    assert torch.equal(first[0], second[0])
    assert torch.equal(start, before)
    assert torch.equal(grad.cpu(), random_states(2, 3, seed=1))


@every_circuit_engine
def test_a_circuit_without_gates_gives_its_start(engine):
    assert circuit_on(engine, 2).state().tolist() == [[1, 0, 0, 0]]
    start = random_states(2, 3).requires_grad_()
    circuit_on(engine, start).probabilities().sum().backward()
    torch.testing.assert_close(start.grad, 2 * start)
