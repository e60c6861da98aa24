"""Observables whose numbers change or train, on both devices."""

import jax
import numpy as np
import pennylane as qml
import pytest
import restore_jax  # noqa: F401
import torch
from pennylane import numpy as pnp
from pennylane.exceptions import DeviceError
from qnodes import DEVICES, HERMITIAN, OURS, angles, both, scramble

WEIGHTED = {
    "factor": lambda w: w * qml.Z(0),
    "nested sum": lambda w: 2.0 * (w * qml.X(0) + qml.Z(0)) + qml.Z(0) @ qml.Z(1),
    "product": lambda w: qml.prod(w * qml.Z(0), qml.Z(1)),
    "power": lambda w: qml.pow(w * qml.Z(0), 3),
    "adjoint": lambda w: qml.adjoint(w * qml.Z(0)),
    "hamiltonian": lambda w: qml.Hamiltonian([w, 0.3], [qml.X(0), qml.Z(0)]),
    "with a matrix": lambda w: qml.Hamiltonian([w], [qml.Hermitian(np.diag([1.0, 3.0]), 0)]),
}


@pytest.mark.parametrize(("kind", "shots"), [("qubit", None), ("mixed", None), ("qubit", 10**5)])
@pytest.mark.parametrize("name", WEIGHTED)
def test_an_observable_follows_the_data_that_it_is_assigned(name, kind, shots):
    observable, new = WEIGHTED[name](0.5), WEIGHTED[name](-1.5)

    @qml.qnode(OURS[kind](wires=2, seed=0))
    def energy():
        qml.RY(0.8, 0)
        if kind == "mixed":
            qml.BitFlip(0.0, 0)
        return qml.expval(observable)

    qml.set_shots(energy, shots)()
    observable.data = new.data
    state = np.kron([np.cos(0.4), np.sin(0.4)], [1, 0])
    expected = (state @ qml.matrix(new, wire_order=[0, 1]) @ state).real
    np.testing.assert_allclose(qml.set_shots(energy, shots)(), expected, atol=0.05 if shots else 0)


@pytest.mark.parametrize("others", [[], [qml.Z(1)], [qml.Z(k) for k in range(1, 7)]])
@pytest.mark.parametrize("exponential", [lambda h: qml.exp(h, -0.5j), lambda h: qml.evolve(h, 0.5)])
def test_a_variance_and_a_generator_follow_the_data_that_they_are_assigned(exponential, others):
    generator, observable = sum(others, 0.5 * qml.Y(0)), 0.5 * qml.Z(0) + qml.Z(1)
    rotation = exponential(generator)
    qnode, _ = both(lambda: (qml.apply(rotation), qml.var(observable))[1], 7)
    qnode()
    generator.data, observable.data = (0.8,), (3.0,)
    np.testing.assert_allclose(qnode(), (3 * np.sin(0.8)) ** 2)


@pytest.mark.parametrize("is_list", [False, True])
def test_a_shadow_follows_the_data_that_its_observable_is_assigned(is_list):
    observable = 0.5 * qml.Z(0) + qml.Z(1)
    given, device = [observable] if is_list else observable, OURS["qubit"](wires=2, seed=0)
    observable.data = (3.0,)
    found = qml.QNode(lambda: qml.shadow_expval(given, seed=0), device, shots=5000)()
    np.testing.assert_allclose(found, 4, atol=0.3)


def test_a_sum_with_an_exponential_trains():
    def function(w):
        qml.RY(0.8, 0), qml.BitFlip(0.0, 0)
        return qml.expval(qml.exp(qml.s_prod(2 * w, qml.Z(0))) + qml.X(0))

    w = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(both(function, 1, "mixed")[0](w), w)
    np.testing.assert_allclose(slope, 2 * (np.sinh(0.6) + np.cosh(0.6) * np.cos(0.8)))


def matrix(w, wires):
    """A complex Hermitian matrix whose eigenvectors depend on w."""
    size = 1 << len(wires)
    parts = HERMITIAN[:size, :size], np.diag(np.arange(size) + 0j)
    fixed, moving = (torch.tensor(x, device=w.device) if torch.is_tensor(w) else x for x in parts)
    return qml.Hermitian(fixed + w * moving, wires)


TRAINED = {
    "alone": lambda w: matrix(w, [3, 0]),
    "product": lambda w: matrix(w, [2]) @ qml.Y(0) @ matrix(2 * w, [3, 1]),
    "multiple": lambda w: qml.s_prod(w, matrix(w, [1])),
    "sum": lambda w: matrix(w, [1]) @ qml.X(0) + qml.Z(1) + 0.5 * qml.Projector([1], 2),
    "hamiltonian": lambda w: qml.Hamiltonian([w, 2.0], [matrix(w, [0]) @ qml.X(1), qml.Z(1)]),
    "word and gate": lambda w: qml.dot([w, 1.0], [qml.X(0), qml.H(1)]),
    "weights of 0 and 1": lambda w: qml.s_prod(w - 0.7, qml.H(0)) + qml.s_prod(w + 0.3, qml.H(1)),
    "equal terms": lambda w: qml.dot([w, 0.5, w], [qml.H(0), qml.H(0), qml.H(0)]),
    "equal matrices": lambda w: matrix(w, [0]) + matrix(2 * w - 0.7, [0]),
    "projector": lambda w: qml.s_prod(w, qml.Projector([1, 0, 1], [3, 0, 2])),
    "commutator": lambda w: qml.s_prod(1j, matrix(w, [0]) @ qml.X(0) - qml.X(0) @ matrix(w, [0])),
    "square": lambda w: (matrix(w, [1]) + qml.X(0)) ** 2,
    "power of a gate": lambda w: qml.s_prod(w, qml.H(0) ** 3),
    "words": lambda w: qml.s_prod(w, qml.X(0)) + qml.Z(0) @ qml.Y(2),
}


def value_and_slope(library, function, w):
    if library == "autograd":
        return function(pnp.array(w)), qml.grad(function)(pnp.array(w))
    if library == "jax":
        with jax.enable_x64():
            return jax.jit(jax.value_and_grad(function))(w)
    w = torch.tensor(w, dtype=torch.float64, device=library, requires_grad=True)
    return (value := function(w)).item(), torch.autograd.grad(value, w)[0].item()


@pytest.mark.parametrize("library", [*DEVICES, "autograd", "jax"])
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("name", TRAINED)
def test_the_numbers_of_an_observable_train(name, kind, library):
    x = angles(3).numpy()

    def prepare(w):
        qml.RX(x, 0), qml.RY(w, 1), scramble()
        if kind == "mixed":
            qml.AmplitudeDamping(0.2, 0)

    @qml.qnode(OURS[kind](wires=4))
    def ours(w):
        prepare(w)
        return qml.expval(TRAINED[name](w)), qml.var(TRAINED[name](w))

    def cost(mean, variance):
        return (mean**2 + variance).sum()

    def exact(w):
        density = both(lambda: (prepare(w), qml.density_matrix(range(4)))[1], 4, "mixed")[1]()
        dense = qml.matrix(TRAINED[name](w), range(4))
        mean, square = (np.einsum("rij,ji->r", density, m).real for m in (dense, dense @ dense))
        return cost(mean, square - mean**2)

    expected = exact(0.7), (exact(0.7 + 1e-5) - exact(0.7 - 1e-5)) / 2e-5
    found = value_and_slope(library, lambda w: cost(*ours(w)), 0.7)
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_a_product_of_many_matrices_trains_and_they_stay_hermitian():
    matrices = torch.tensor([[1.0, 0.5], [0.5, 0.0]]).repeat(18, 1, 1).requires_grad_()

    @qml.qnode(OURS["qubit"](wires=18))
    def variance():
        return qml.var(qml.prod(*(qml.Hermitian(each, k) for k, each in enumerate(matrices))))

    variance().backward()
    expected = 1.25**17 * torch.tensor([[2.0, 0.5], [0.5, 0.0]]) - torch.tensor([[2, 0], [0, 0]])
    torch.testing.assert_close(matrices.grad, expected.expand(18, 2, 2))


@pytest.mark.parametrize("library", ["cpu", "autograd", "jax"])
@pytest.mark.parametrize(
    ("measure", "readout"), [(lambda op: qml.probs(op=op), None), (qml.expval, 0.1)]
)
def test_an_eigenbasis_that_trains_is_refused_where_it_is_measured_in(measure, readout, library):
    device = OURS["mixed"](wires=2, readout_prob=readout)
    qnode = qml.QNode(lambda w: measure(matrix(w, [0]) @ qml.Z(1)), device)
    with pytest.raises(DeviceError, match="eigenbasis"):
        value_and_slope(library, lambda w: qnode(w).sum(), 0.7)
    with torch.no_grad():
        found = qnode(torch.tensor(0.7, dtype=torch.float64, requires_grad=True))
    np.testing.assert_allclose(found, qnode(0.7))


@pytest.mark.parametrize("kind", OURS)
def test_a_weight_is_left_as_it_was_and_single_precision_stays_single(kind):
    @qml.qnode(OURS[kind](wires=2, dtype=torch.complex64))
    def results(w):
        qml.RY(0.7, 0)
        if kind == "mixed":
            qml.BitFlip(0.0, 0)
        observable = w * qml.H(0) + 0.5 * qml.H(0) + w * qml.I()
        return qml.expval(observable), qml.var(qml.Hermitian(w * torch.ones(2, 2), 0))

    w = torch.tensor(0.6)
    expected = 1.1 * (np.cos(0.7) + np.sin(0.7)) / 2**0.5 + 0.6, (0.6 * np.cos(0.7)) ** 2
    for _ in range(2):
        mean, variance = results(w)
        np.testing.assert_allclose([mean, variance], expected, rtol=1e-5)
    assert variance.dtype == torch.float32


def test_a_batch_of_weights_in_a_variance_is_refused():
    qnode, _ = both(lambda: qml.var(qml.s_prod(torch.tensor([0.5, 2.0]), qml.H(0))))
    with pytest.raises(DeviceError, match="one number"):
        qnode()


def test_a_sum_is_right_though_its_terms_are_not_hermitian():
    a, x = matrix(0.7, [0]), qml.X(0)
    commutator = 1j * (a @ x) - 1j * (x @ a)
    qnode, _ = both(lambda angle: (qml.RX(angle, 0), qml.expval(commutator))[1])
    state = qml.RX(0.3, 0).matrix()[:, 0]
    expected = (state.conj() @ commutator.matrix() @ state).real
    np.testing.assert_allclose(qnode(torch.tensor(0.3, dtype=torch.float64)), expected)
