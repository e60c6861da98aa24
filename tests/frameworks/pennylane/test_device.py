"""`qloader.qubit`, beside `default.qubit`."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane import numpy as pnp
from pennylane.exceptions import DeviceError, WireError
from qnodes import (
    DEVICES,
    HERMITIAN,
    MEASUREMENTS,
    OURS,
    angles,
    assert_agree,
    both,
    cost,
    model,
    scramble,
    unitary,
)
from scipy.sparse import csr_matrix

from qloader import QloaderError, QuantumDataLoader, from_pennylane, presets
from qloader.circuits.prepared import Prepared
from qloader.frameworks.pennylane.device import MixedDevice
from qloader.frameworks.pennylane.rules import GATES, RULES

W = [2, 0, 3, 1]


def applied(kind):
    return lambda x: kind(*(x[..., k] for k in range(kind.num_params)), wires=W[: kind.num_wires])


# Each takes twelve angles, or rows of them.
OPERATIONS = (
    {
        kind.__name__: applied(kind)
        for kind in [
            *GATES,
            *(qml.Rot, qml.CRot, qml.U2, qml.PSWAP, qml.CPhaseShift01, qml.ECR),
            *(qml.Toffoli, qml.CSWAP, qml.CH, qml.SingleExcitationPlus, qml.DoubleExcitation),
            *(qml.SingleExcitation, qml.CCZ),
        ]
    }
    | {
        "IsingXY": lambda x: qml.IsingXY(x.flatten()[0], W[:2]),  # `default.qubit` trains no batch
        "Identity": lambda x: qml.Identity(W),
        "GlobalPhase": lambda x: qml.GlobalPhase(x[..., 0]),
        "MultiRZ": lambda x: qml.MultiRZ(x[..., 0], W[:3]),
        "PauliRot": lambda x: qml.PauliRot(x[..., 0], "XIYZ", W),
        "QubitUnitary": lambda x: qml.QubitUnitary(unitary(x[..., 0]), W[:2]),
        "controlled": lambda x: qml.ctrl(qml.RY(x[..., 0], 1), W[:3], [0, 1, 0]),
        "adjoint": lambda x: qml.adjoint(qml.IQPEmbedding(x[..., :4], W)),
        "AngleEmbedding": lambda x: qml.AngleEmbedding(x[..., :3], W, rotation="Y"),
        "IQPEmbedding": lambda x: qml.IQPEmbedding(x[..., :4], W, 2, [(3, 2), (0, 1)]),
        "QAOAEmbedding": lambda x: qml.QAOAEmbedding(x[..., :2], layers(x, 2, 6), W[:3], "X"),
        "QAOAEmbedding on two": lambda x: qml.QAOAEmbedding(x[..., :2], layers(x, 4, 3), W[:2]),
        "QAOAEmbedding on one": lambda x: qml.QAOAEmbedding(x[..., :1], layers(x, 12, 1), [1]),
        "StronglyEntanglingLayers": lambda x: qml.StronglyEntanglingLayers(
            layers(x, 1, 4, 3), W, [3]
        ),
        "with CZ": lambda x: qml.StronglyEntanglingLayers(layers(x, 2, 2, 3), W[:2], None, qml.CZ),
        "with ECR": lambda x: qml.StronglyEntanglingLayers(layers(x, 1, 4, 3), W, None, qml.ECR),
        "on one wire": lambda x: qml.StronglyEntanglingLayers(layers(x, 4, 1, 3), [2]),
        "BasicEntanglerLayers": lambda x: qml.BasicEntanglerLayers(layers(x, 3, 4), W),
        "on two wires": lambda x: qml.BasicEntanglerLayers(layers(x, 6, 2), W[:2], qml.RZ),
        "SimplifiedTwoDesign": lambda x: qml.SimplifiedTwoDesign(
            x.flatten()[:4], x.flatten()[:12].view(2, 3, 2), W
        ),
        "on three wires": lambda x: qml.SimplifiedTwoDesign(
            x.flatten()[:3], x.flatten()[:12].view(3, 2, 2), W[:3]
        ),
    }
)


def layers(x, *shape):
    return x.unflatten(-1, shape)


def test_every_entry_of_the_tables_is_tried():
    assert {kind.__name__ for kind in RULES} <= set(OPERATIONS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name, device):
    def function(x):
        scramble()
        qml.RX(x[..., 11], 0)
        OPERATIONS[name](x)
        return qml.state()

    for rows in [(), (3,)]:
        assert_agree(function, angles(*rows, 12), device=device)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: qml.QFT(range(7)),
        lambda x: qml.MultiControlledX(range(7), [1, 0, 1, 1, 0, 1]),
        lambda x: qml.exp(qml.X(0) @ qml.Y(6) + qml.sum(*map(qml.Z, range(6))), 1j * x[0]),
        lambda x: qml.DiagonalQubitUnitary(
            qml.math.exp(1j * x[0] * qml.math.convert_like(np.arange(128), x)), range(7)
        ),
        lambda x: qml.ControlledQubitUnitary(qml.CRY(x[0], [0, 1]).matrix(), range(7)),
        lambda x: qml.evolve(0.5 * qml.prod(*map(qml.Y, range(7))), x[0]),
        lambda x: qml.pow(qml.RX(x[0], 1), 0.3),
        lambda x: qml.QubitUnitary(csr_matrix(qml.CRY(0.3, [0, 1]).matrix()), [4, 2]),
        lambda x: qml.ApproxTimeEvolution(qml.X(0) @ qml.Z(3) + 0.5 * qml.Y(3), x[0], 2),
        lambda x: qml.ctrl(qml.adjoint(qml.GlobalPhase(x[0])), [3, 1], [0, 1]),
        lambda x: qml.ctrl(qml.adjoint(qml.U2(x[0], x[1], 6)), [3, 1], [0, 1]),
        lambda x: qml.ctrl(qml.adjoint(qml.QFT(range(7))), 7, [0]),
        lambda x: (qml.pow(qml.GlobalPhase(x[0]), 2), qml.exp(qml.I(), 1j * x[1])),
        lambda x: (qml.adjoint(qml.I()), qml.adjoint(qml.GlobalPhase(x[0]))),
        lambda x: (qml.Barrier(), qml.Snapshot(), qml.BasisState([1, 0], [5, 2])),
    ],
)
def test_wide_and_unusual_operations(operation):
    def function(x):
        qml.AngleEmbedding(x, range(7))
        operation(x)
        return qml.state()

    x = angles(7)
    ours, theirs = both(function, None)
    np.testing.assert_allclose(ours(x), theirs(x.numpy()), atol=1e-9)
    ends = [ours(x + step)[5].real for step in (1e-6, -1e-6)]
    (grad,) = torch.autograd.grad(ours(x.requires_grad_())[5].real, x)
    np.testing.assert_allclose(grad.sum(), (ends[0] - ends[1]) / 2e-6, atol=1e-7)


def hamiltonian(coefficients=(0.3, -0.7)):
    return qml.dot(coefficients, [qml.X(0) @ qml.Y(1), qml.Z(1)])


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: qml.H(0) @ qml.RZ(x[0] / 1000, 0),
        lambda x: qml.ctrl(qml.CNOT([0, 1]) @ qml.RZ(x[0], 1), 2),
        lambda x: qml.SelectPauliRot(x, [0, 1], 2, "Y"),
        lambda x: qml.evolve(hamiltonian(), x[0]),
        lambda x: qml.ctrl(qml.evolve(hamiltonian(), x[0]), 2),
        lambda x: qml.evolve(0.5 * qml.I(0), x[0]),
        lambda x: qml.TrotterProduct(hamiltonian(x[1:3]), x[0], 2),
        lambda x: qml.AngleEmbedding([x[0], x[2]], [2, 1]),
    ],
)
def test_products_evolutions_and_lists_train(operation):
    """`default.qubit`'s own gradients are wrong for some of these, so its slope is the judge."""

    def function(x):
        scramble()
        operation(x)
        return qml.state()

    ours, theirs = both(function)
    x, direction = angles(4), angles(4, seed=1).numpy()
    ends = [theirs(x.numpy() + step * direction)[5].real for step in (1e-6, -1e-6)]
    by_autograd = qml.grad(lambda x: pnp.real(ours(x)[5]))(pnp.array(x.numpy()))
    np.testing.assert_allclose(ours(x), theirs(x.numpy()), atol=1e-9)
    slopes = [by_autograd @ direction]
    if not isinstance(operation(x), qml.AngleEmbedding):  # which takes no list of torch's weights
        slopes += [torch.autograd.grad(ours(x.requires_grad_())[5].real, x)[0].numpy() @ direction]
    np.testing.assert_allclose(slopes, (ends[0] - ends[1]) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurement(name, device):
    def function(x, coefficients):
        qml.AngleEmbedding(x, range(4))
        scramble()
        return MEASUREMENTS[name](coefficients)

    for rows in [(), (1,), (3,)]:
        coefficients = torch.tensor([0.5, 0.0, -2.0], dtype=torch.float64)
        assert_agree(function, angles(*rows, 4), coefficients, device=device)


def test_a_sparse_hamiltonian_trains():
    def function(x, observable):
        qml.AngleEmbedding(x, range(4))
        scramble()
        return qml.expval(observable)

    ours, theirs = both(function)
    x = angles(3, 4).requires_grad_()
    found = ours(x, qml.SparseHamiltonian(csr_matrix(HERMITIAN), [3, 0]))
    expected = theirs(x, qml.Hermitian(HERMITIAN, [3, 0]))
    torch.testing.assert_close(*([r, *torch.autograd.grad(r.sum(), x)] for r in (found, expected)))


@pytest.mark.parametrize("wires", [None, ["b", 7, 1, 0, "a"]])
@pytest.mark.parametrize("labels", [[1, 0], ["a", 0], [7, 1]])
def test_wires_have_default_qubits_order(wires, labels):
    def function(x):
        qml.RX(x, labels[0])
        qml.CRY(2 * x, labels)
        return qml.state(), qml.probs(), qml.expval(qml.Z(0))

    assert_agree(function, angles(), wires=wires)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [(), (1,), (3,)])
def test_start_states(rows, device):
    def function(x, weights):
        qml.AmplitudeEmbedding(x, [3, 0, 2], normalize=True)
        qml.BasicEntanglerLayers(weights, range(4))
        return qml.state()

    assert_agree(function, angles(*rows, 8), angles(2, 4), device=device)


def test_mid_circuit_measurements_are_deferred():
    def function(x):
        qml.RX(x[0], 0)
        outcome = qml.measure(0, reset=True)
        qml.cond(outcome, qml.RY)(x[1], 1)
        return qml.probs([0, 1]), qml.expval(outcome), qml.probs(op=outcome)

    assert_agree(function, angles(2), wires=None)


@pytest.mark.parametrize("wires", [None, ["b", "a"], ["b", 0, "a"]])
def test_a_reset_needs_no_spare_wire_and_shows_none(wires):
    def function():
        qml.X("a")
        qml.cond(qml.measure("a", reset=True), qml.X)("b")
        return qml.counts()

    ours, theirs = (qml.set_shots(qnode, 3)() for qnode in both(function, wires))
    assert ours == theirs


@pytest.mark.parametrize("options", [{}, {"diff_method": "adjoint", "device_vjp": True}])
def test_autograd_to_second_order(options):
    x, weights = pnp.array(angles(2, 4).numpy()), pnp.array(angles(1, 4, 3).numpy())
    ours, theirs = map(cost, both(model, **options))
    assert type(ours(x, weights)) is type(theirs(x, weights))
    for found, expected in zip(*(qml.grad(f)(x, weights) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)
    weights.requires_grad = False
    hessians = [qml.jacobian(qml.grad(f))(x[0], weights) for f in (ours, theirs)]
    np.testing.assert_allclose(*hessians, atol=1e-9)


def test_the_vector_jacobian_product():
    x, weights = angles(2, 4).requires_grad_(), angles(1, 4, 3).requires_grad_()
    tape = qml.tape.make_qscript(model)(x.numpy(force=True), weights.numpy(force=True))
    tape.trainable_params = [0]
    cotangents = angles(2), angles(2, 4), (1j * angles(2, 16)).exp()
    (expected,) = torch.autograd.grad(both(model)[1](x, weights), x, cotangents)
    given = [each.conj().numpy(force=True) for each in cotangents]
    (found,) = qml.device("qloader.qubit").compute_vjp(tape, given)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_plain_numbers_give_numpy_results():
    inputs = angles(4).tolist(), angles(1, 4, 3).numpy()
    for found, expected in zip(*(qnode(*inputs) for qnode in both(model)), strict=True):
        assert type(found) is type(expected)
        np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("diff_method", [None, "parameter-shift"])
def test_other_diff_methods(diff_method):
    def function(x):
        qml.AngleEmbedding(x, range(2))
        return qml.expval(qml.Z(0) @ qml.Y(1))

    x = angles(2).requires_grad_()
    found, expected = (qnode(x) for qnode in both(function, diff_method=diff_method))
    torch.testing.assert_close(found, expected)
    if diff_method:
        torch.testing.assert_close(*(torch.autograd.grad(r, x) for r in (found, expected)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_torch_layer_is_fed_by_the_loader(device):
    def function(inputs, weights):
        qml.StatePrep(inputs, range(3))
        qml.StronglyEntanglingLayers(weights, range(3))
        qml.RY(weights[0, 0, 0], 1)
        return [qml.expval(qml.Z(k)) for k in range(3)]

    losses = []
    for qnode, place in zip(both(function, 3), (device, "cpu"), strict=True):
        torch.manual_seed(0)
        layer = qml.qnn.TorchLayer(qnode, {"weights": (2, 3, 3)}).to(place)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
        data = angles(33, 8), angles(33, 3).tanh()
        losses.append([])
        for states, y in QuantumDataLoader(
            data, presets.AmplitudeEmbedding(), batch_size=16, device=place
        ):
            loss = (layer(states).real - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[-1].append(loss.item())
    np.testing.assert_allclose(*losses, atol=1e-5)


@pytest.mark.gpu
def test_results_return_from_the_gpu_to_where_the_tensors_lie():
    x, weights = angles(2, 4), angles(1, 4, 3).requires_grad_()
    ours = qml.QNode(model, qml.device("qloader.qubit", device="cuda"))
    torch.testing.assert_close(ours(x, weights), both(model)[1](x, weights))
    np.testing.assert_allclose(
        ours(x.numpy(), weights.numpy(force=True))[0], ours(x, weights)[0].detach()
    )


def test_a_batch_is_one_run_with_its_templates_whole():
    device = qml.device("qloader.qubit", dtype=torch.complex64)
    with qml.Tracker(device) as tracker:
        results = qml.QNode(model, device)(angles(5, 4), angles(3, 4, 3))
    assert results[2].dtype == torch.complex64
    assert tracker.totals["simulations"] == 1
    assert tracker.history["resources"][0].num_gates == 3


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: qml.QubitDensityMatrix(np.eye(2) / 2, 0), "QubitDensityMatrix"),
        (lambda: qml.QubitUnitary(np.ones((2, 2)), 1), r"QubitUnitary on wires \[1\].*not unitary"),
        (lambda: qml.RX(torch.tensor(1j), 0), "RX.*imaginary"),
        (lambda: qml.exp(qml.X(0), 0.5), "not unitary"),
        (lambda: qml.RY(np.ones((2, 2)), 0), "RY.*shape"),
        (lambda: qml.THadamard(0), "THadamard"),
    ],
)
def test_what_has_no_translation_is_named(operation, message):
    def function():
        operation()
        return qml.probs([0])

    for run in (both(function)[0], from_pennylane(function, 2)):
        with pytest.raises(QloaderError, match=message) as caught:
            run()
        assert isinstance(caught.value, DeviceError)


def test_bad_settings():
    def function():
        qml.measure(0)
        return qml.probs([5])

    with pytest.raises(WireError):
        both(function)[0]()
    with pytest.raises(DeviceError, match=r"BitFlip.*qloader\.mixed"):
        both(lambda: (qml.BitFlip(0.1, 0), qml.probs())[1])[0]()
    with pytest.raises(QloaderError, match="readout_prob"):
        MixedDevice(readout_prob=1.5)
    with pytest.raises(DeviceError, match="tree-traversal"):
        both(function, None, mcm_method="tree-traversal")[0]()
    with pytest.raises(QloaderError, match="dtype"):
        qml.device("qloader.qubit", dtype=torch.float32)
    with pytest.raises(QloaderError, match=r"(?i)measure"):
        from_pennylane(function, 6)()
    with pytest.raises(QloaderError, match=r"CNOT acts on wires \[0, 2\]"):
        from_pennylane(lambda: qml.CNOT([0, 2]), 2)()
    with pytest.raises(QloaderError, match="quantum function"):
        from_pennylane(qml.X(0).wires, 2)


def test_a_label_that_does_not_train_meets_a_result_that_does():
    def function(w):
        qml.RY(w, 0)
        return qml.expval(qml.Z(0))

    label = pnp.array(1.0, requires_grad=False)
    ours, _ = both(function)
    found = qml.grad(lambda w: (label - ours(w)) ** 2)(pnp.array(0.3))
    np.testing.assert_allclose(found, 2 * (1 - np.cos(0.3)) * np.sin(0.3))


def test_the_quantum_fisher_information_needs_no_spare_wire():
    def function(w):
        qml.RY(w[0], 0), qml.CNOT([0, 1]), qml.RX(w[1], 1), qml.RZ(w[2], 0)
        return qml.expval(qml.Z(0))

    w = pnp.array(angles(3).numpy())
    np.testing.assert_allclose(*(qml.gradients.quantum_fisher(q)(w) for q in both(function, 2)))


def test_a_second_amplitude_embedding_has_a_gradient_at_a_zero():
    def function(x):
        qml.AmplitudeEmbedding(x[..., :4], [3, 0], normalize=True)
        qml.RY(x[..., 0], 0)
        qml.AmplitudeEmbedding(x[..., 4:], [2, 1], normalize=True)
        qml.CNOT([1, 0])
        return qml.expval(qml.X(0) @ qml.X(1) + qml.X(2) + qml.Z(3))

    x = angles(2, 8) * torch.tensor([1, 1, 1, 1, 1, 0, 1, 1])
    ours, theirs = both(function)
    np.testing.assert_allclose(ours(x), [theirs(row) for row in x.numpy()])
    assert torch.autograd.gradcheck(ours, x.requires_grad_())


@pytest.mark.parametrize(
    "operation",
    [
        lambda: qml.RX(np.pi, 1) @ qml.RY(0, 2),
        lambda: (qml.X("c"), qml.MultiControlledX(list("abcdefgh"), [0, 0, 1, 0, 0, 0, 0])),
        lambda: (qml.X(1), qml.GroverOperator(range(7), work_wires=[9])),
        lambda: qml.BasicEntanglerLayers(angles(1, 3).numpy(), ["b", 0, "a"]),
    ],
)
def test_with_no_wires_the_state_is_default_qubits(operation):
    def function():
        operation()
        return qml.state(), qml.probs()

    for found, expected in zip(*(qnode() for qnode in both(function, None)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("wires", [None, 3])
def test_snapshots(wires):
    def function():
        qml.H(1), qml.Snapshot(), qml.CRY(0.4, [1, 0]), qml.Snapshot("z", qml.expval(qml.Z(0)))
        qml.BasicEntanglerLayers(np.ones((1, 3)), range(3)), qml.Snapshot()
        return qml.probs()

    found, expected = (qml.snapshots(qnode)() for qnode in both(function, wires))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("observable", [lambda: qml.X(0) @ qml.Y(0), lambda: qml.S(0)])
def test_an_observable_that_is_not_hermitian_is_refused(observable):
    with pytest.raises(DeviceError, match="not Hermitian"):
        both(lambda: qml.expval(observable()))[0]()


def test_many_controls_and_few_measured_wires_need_no_wide_matrix():
    def function():
        qml.H(0), [qml.X(k) for k in range(1, 17)], qml.MultiControlledX(range(18))
        return qml.vn_entropy([0]), qml.purity([17]), qml.mutual_info([0], [17])

    np.testing.assert_allclose(both(function, 18)[0](), [np.log(2), 0.5, 2 * np.log(2)])


def test_the_jacobian_of_a_tape():
    operations = [qml.RX(0.3, 0), qml.CRY(0.7, [0, 1]), qml.evolve(hamiltonian(), 0.2)]
    tape = qml.tape.QuantumScript(operations, [qml.expval(qml.Z(1)), qml.probs([0])])
    found = qml.device("qloader.qubit").compute_derivatives(tape)

    def results(steps):
        moved = [qml.RX(0.3 + steps[0], 0), qml.CRY(0.7 + steps[1], [0, 1])]
        moved += [qml.evolve(hamiltonian(), 0.2 + steps[2])]
        return qml.device("default.qubit").execute(tape.copy(operations=moved))

    for k, step in enumerate(1e-6 * np.eye(3)):
        for block, high, low in zip(found, results(step), results(-step), strict=True):
            np.testing.assert_allclose(block[k], (high - low) / 2e-6, atol=1e-8)


def test_pennylanes_rules_are_left_alone():
    rules = qml.ops.functions.bind_new_parameters.registry.values()
    assert not [rule for rule in rules if rule.__module__.startswith("qloader")]


def test_the_tapes_of_a_parameter_shift_run_as_one_batch(monkeypatch):
    def function(x, w):
        (
            qml.AngleEmbedding(x, range(2)),
            qml.CRX(w[0], [0, 1]),
            qml.SingleExcitationPlus(w[1], [0, 1]),
        )
        return qml.expval(qml.Y(1))

    runs, run = [], Prepared.run
    monkeypatch.setattr(Prepared, "run", lambda *given: runs.append(1) or run(*given))
    x, w = angles(3, 2).numpy(), pnp.array(angles(2).numpy())
    ours, theirs = both(function, diff_method="parameter-shift")
    np.testing.assert_allclose(qml.jacobian(ours)(x, w), qml.jacobian(theirs)(x, w), atol=1e-12)
    assert len(runs) == 2


def test_torchs_transforms_see_through_a_qnode():
    def function(x, weights):
        qml.AngleEmbedding(x, range(4)), qml.StronglyEntanglingLayers(weights, range(4))
        return qml.expval(qml.Z(0))

    (ours, theirs), x, weights = both(function), angles(3, 4), angles(1, 4, 3)
    found = torch.vmap(torch.func.grad(ours, 1), (0, None))(x, weights)
    torch.testing.assert_close(found, torch.autograd.functional.jacobian(theirs, (x, weights))[1])


@pytest.mark.parametrize("kind", OURS)
def test_operators_that_are_made_once_follow_their_trained_weights(kind):
    weight = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    rotation = qml.exp(qml.s_prod(weight, qml.Y(0)), -0.5j)
    observable = qml.s_prod(weight, qml.X(0)) + qml.Z(1)

    @qml.qnode(OURS[kind](wires=2))
    def energy():
        qml.apply(rotation)
        return qml.expval(observable)

    for w in 0.5, 1.5:
        with torch.no_grad():
            weight.fill_(w)
        (slope,) = torch.autograd.grad(value := energy(), weight)
        expected = [w * np.sin(w) + 1, np.sin(w) + w * np.cos(w)]
        np.testing.assert_allclose([value.item(), slope.item()], expected)
