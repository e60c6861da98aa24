"""`qloader.mixed` beside `default.mixed`, and mid-circuit measurements on both devices."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane import numpy as pnp
from qnodes import DEVICES, HERMITIAN, MEASUREMENTS, OURS, angles, assert_agree, both, scramble
from scipy.sparse import csr_matrix

from qloader.frameworks.pennylane.device import MixedDevice

KRAUS = np.linalg.qr(angles(16, 8).numpy() + 1j * angles(16, 8, seed=1).numpy())[0].reshape(2, 8, 8)
DENSITY = HERMITIAN @ HERMITIAN / np.trace(HERMITIAN @ HERMITIAN)
CHANNELS = {
    **{
        kind.__name__: lambda p, kind=kind: kind(p, 2)
        for kind in (
            *(qml.AmplitudeDamping, qml.PhaseDamping, qml.DepolarizingChannel),
            *(qml.BitFlip, qml.PhaseFlip),
        )
    },
    "GeneralizedAmplitudeDamping": lambda p: qml.GeneralizedAmplitudeDamping(p, 2 * p, 0),
    "ResetError": lambda p: qml.ResetError(p, 2 * p, 1),
    "ThermalRelaxationError": lambda p: qml.ThermalRelaxationError(0.2, 2.0, 3.0, 0.5, 3),
    "PauliError": lambda p: qml.PauliError("XY", p, [3, 1]),
    "wide PauliError": lambda p: qml.PauliError("YIZX", p, [3, 1, 0, 2]),
    "QubitChannel": lambda p: qml.QubitChannel(list(KRAUS), [2, 0, 3]),
    "QubitDensityMatrix": lambda p: qml.QubitDensityMatrix(DENSITY, [3, 1]),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHANNELS)
def test_channel(name, device):
    def function(x, p):
        qml.AngleEmbedding(x, range(4))
        scramble()
        CHANNELS[name](p)
        qml.CRY(x[..., 0], [1, 2])
        return qml.state()

    ours, theirs = both(function, kind="mixed")
    x = angles(2, 4)
    expected = np.array([theirs(row, 0.2) for row in x.numpy()])
    np.testing.assert_allclose(ours(x.to(device), 0.2).cpu(), expected, atol=1e-9)
    ends = [theirs(x[0].numpy() + step, 0.2 + step)[5, 3].real for step in (1e-6, -1e-6)]
    step = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(ours(x.to(device) + step, 0.2 + step)[0, 5, 3].real, step)
    by_autograd = qml.grad(lambda s: pnp.real(ours(x[0].numpy() + s, 0.2 + s)[5, 3]))(
        pnp.array(0.0)
    )
    np.testing.assert_allclose([slope.item(), by_autograd], (ends[0] - ends[1]) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MEASUREMENTS)
@pytest.mark.parametrize("is_noisy", [False, True])
def test_measurement(name, is_noisy, device):
    def function(x, coefficients):
        qml.AngleEmbedding(x, range(4))
        scramble()
        if is_noisy:
            qml.AmplitudeDamping(0.3, 1), qml.DepolarizingChannel(0.1, 0)
        return MEASUREMENTS[name](coefficients)

    coefficients = torch.tensor([0.5, 0.0, -2.0], dtype=torch.float64)
    assert_agree(function, angles(3, 4), coefficients, device=device, kind="mixed")


class Flip(qml.operation.Channel):
    """Its chances are a list, which cannot be hashed."""

    def __init__(self, chances, wires):
        super().__init__(wires=wires)
        self.hyperparameters["chances"] = chances

    @staticmethod
    def compute_kraus_matrices(chances):
        return [chances[0] ** 0.5 * np.eye(2), chances[1] ** 0.5 * np.eye(2)[::-1]]


class ScaledFlip(qml.BitFlip):
    """It depends on an attribute that is none of its parameters."""

    def __init__(self, p, wires, scale):
        super().__init__(p, wires)
        self.scale = scale

    def kraus_matrices(self):
        return self.compute_kraus_matrices(self.scale * self.data[0])


@pytest.mark.parametrize(
    "make", [lambda p: Flip([1 - p, p], 0), lambda p: ScaledFlip(0.5, 0, 2 * p)]
)
def test_a_channel_of_the_users_own_follows_all_its_settings(make):
    @qml.qnode(MixedDevice(1))
    def flipped(p):
        make(p)
        return qml.expval(qml.Z(0))

    np.testing.assert_allclose([flipped(0.1), flipped(0.3)], [0.8, 0.4])


def test_a_density_matrix_starts_the_circuit_and_trains():
    def function(density):
        qml.QubitDensityMatrix(density, [2, 0])
        qml.CRY(0.4, [0, 1])
        return qml.expval(qml.X(1) @ qml.Y(2)), qml.expval(qml.Z(0))

    ours, theirs = both(function, 3, "mixed")
    np.testing.assert_allclose(ours(DENSITY), theirs(DENSITY), atol=1e-12)
    assert torch.autograd.gradcheck(
        lambda a: ours(a + a.mH), torch.tensor(DENSITY / 2).requires_grad_()
    )


def test_observables_have_a_gradient_where_a_probability_is_zero():
    def function(x):
        qml.RY(x, 0), qml.PhaseFlip(0.1, 0)
        sparse = qml.SparseHamiltonian(csr_matrix(np.diag([1.0, -1])), 0)
        return qml.var(qml.Z(0) @ qml.Z(1)), qml.expval(sparse)

    assert torch.autograd.gradcheck(both(function, 2, "mixed")[0], angles().requires_grad_())


@pytest.mark.parametrize("shots", [None, 40_000])
def test_readout_prob_flips_each_measured_bit(shots):
    observables = [qml.X(0) @ qml.Y(3), qml.Hermitian(HERMITIAN, [3, 0]), qml.Projector([1], 2)]

    def flipped(observable):
        scramble()
        observable.diagonalizing_gates()
        [qml.BitFlip(0.1, wire) for wire in observable.wires]
        return qml.probs(observable.wires)

    def function(observable):
        scramble()
        return qml.expval(observable), qml.var(observable), qml.probs(observable.wires)

    ours = qml.QNode(function, MixedDevice(4, readout_prob=0.1, seed=0), shots=shots)
    theirs, tolerance = both(flipped, kind="mixed")[1], 0.03 if shots else 1e-9
    for observable in observables:
        chances, values = theirs(observable), observable.eigvals()
        mean, variance, probabilities = ours(observable)
        expected = [chances @ values, chances @ values**2 - (chances @ values) ** 2]
        np.testing.assert_allclose([mean, variance], expected, atol=tolerance)
        plain = theirs(qml.prod(*map(qml.Z, observable.wires)))
        np.testing.assert_allclose(probabilities, plain, atol=tolerance)


@pytest.mark.parametrize("level", ["top", "user", "gradient", "device", None])
@pytest.mark.parametrize("kind", OURS)
def test_add_noise_meets_the_gates_that_it_does_on_pennylanes_device(kind, level):
    """With no level, the noise is added to the device."""

    def function():
        qml.U3(0.3, 0.2, 0.1, 0), qml.ctrl(qml.RY(0.4, 2), [0, 1], [1, 0]), scramble()
        return qml.expval(qml.Z(0))

    error = qml.noise.partial_wires(qml.AmplitudeDamping if kind == "mixed" else qml.RX, 0.2)
    noise = qml.NoiseModel({qml.noise.op_in([qml.Rot, qml.RY, qml.RZ]): error})
    found = []
    for qnode in both(function, kind=kind):
        if level:
            found.append(qml.add_noise(qnode, noise, level=level)())
        else:
            found.append(qml.QNode(function, qml.add_noise(qnode.device, noise, level="device"))())
    np.testing.assert_allclose(*found, atol=1e-9)
    assert level not in ("device", None) or abs(found[0] - qnode()) > 1e-3


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("is_read", [False, True])
def test_thirty_resets_on_two_wires(kind, is_read):
    def function(x, rounds=30):
        for _ in range(rounds):
            qml.RY(x[0], 0), qml.CRX(x[1], [0, 1])
            outcome = qml.measure(0, reset=True)
            if is_read:
                qml.cond(outcome, qml.RY)(x[2], 1)
        return qml.probs([0, 1])

    def by_channels(x):
        for _ in range(30):
            qml.RY(x[0], 0), qml.CRX(x[1], [0, 1]), qml.CRY(x[2] * is_read, [0, 1])
            qml.ResetError(1.0, 0.0, 0)
        return qml.probs([0, 1])

    ours, x = both(function, 2, kind)[0], angles(3) / 5
    np.testing.assert_allclose(ours(x), both(by_channels, 2, "mixed")[1](x.numpy()), atol=1e-9)
    assert torch.autograd.gradcheck(lambda x: ours(x, 5), x.requires_grad_())


def postselected(x):
    qml.RY(x[..., 0], 0), qml.CRX(x[..., 1], [0, 1]), qml.RY(x[..., 2], 1)
    outcome = qml.measure(1, postselect=1, reset=True)
    qml.cond(outcome, qml.RX)(0.3, 0), qml.CNOT([0, 1])
    return qml.expval(qml.Y(0) @ qml.X(1)), qml.probs([0, 1])


@pytest.mark.parametrize("rows", [(), (2,)])
def test_postselection(rows):
    assert_agree(postselected, angles(*rows, 3), wires=None)

    def noisy(x):
        qml.BitFlip(0.0, 0)
        return postselected(x)

    x = angles(*rows, 3)
    torch.testing.assert_close(both(noisy, 2, "mixed")[0](x), both(postselected, None)[1](x))


POSTSELECTIONS = [
    lambda: qml.measure(1, postselect=1),
    lambda: qml.Projector([1], 1),
    lambda: qml.adjoint(qml.Projector([1], 1)),
    lambda: (qml.cond(qml.measure(1), qml.X)(3), qml.measure(3, postselect=1)),
]


def heralded(x, w, postselect):
    """Wire 1 is 1 with amplitude sin(0.25) where wire 0 is 0, and with sin(0.75) where it is 1."""
    qml.RY(x, 0), qml.CRY(1.0, [0, 1]), qml.RY(0.5, 1), qml.RY(w, 2), postselect()
    return qml.expval(qml.Z(0) + qml.Z(2))


def heralded_formula(x, w):
    zero, one = (torch.cos(x / 2) * np.sin(0.25)) ** 2, (torch.sin(x / 2) * np.sin(0.75)) ** 2
    return (zero - one) / (zero + one) + torch.cos(w)


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("diff_method", ["parameter-shift", "direct-hadamard"])
@pytest.mark.parametrize("postselect", POSTSELECTIONS)
def test_a_shifted_gradient_through_a_postselection(postselect, diff_method, kind):
    qnode = qml.QNode(heralded, OURS[kind](), diff_method=diff_method)
    x, w = angles(2).requires_grad_()
    expected = torch.autograd.grad(heralded_formula(x, w), (x, w))
    torch.testing.assert_close(torch.autograd.grad(qnode(x, w, postselect), (x, w)), expected)
    found = qml.grad(qnode)(*(qml.numpy.array(each.item()) for each in (x, w)), postselect)
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("postselect", POSTSELECTIONS)
def test_with_shots_only_a_gate_that_leads_to_a_postselection_has_no_gradient(postselect):
    qnode = qml.QNode(heralded, OURS["qubit"](seed=0), shots=100_000)
    x, w = torch.tensor(0.7), torch.tensor(0.4, requires_grad=True)
    (slope,) = torch.autograd.grad(qnode(x, w, postselect), w)
    np.testing.assert_allclose(slope, -np.sin(0.4), atol=0.05)
    result = qnode(x.requires_grad_(), w, postselect)
    np.testing.assert_allclose(result.item(), heralded_formula(x, w).item(), atol=0.05)
    with pytest.raises(qml.exceptions.DeviceError, match="before a postselection"):
        result.backward()


@pytest.mark.parametrize("observable", [None, qml.H(0)])
@pytest.mark.parametrize(
    ("mode", "angle", "least", "most"),
    [("hw-like", np.pi / 3, 200, 300), ("fill-shots", np.pi / 3, 1000, 1000), (None, 0.0, 0, 0)],
)
def test_postselection_drops_shots_unless_it_fills_them(observable, mode, angle, least, most):
    @qml.qnode(OURS["qubit"](seed=0), shots=1000, postselect_mode=mode)
    def function():
        qml.RY(angle, 0), qml.measure(0, postselect=1)
        return qml.sample(wires=0), qml.sample(observable, None if observable else 0)

    bits, others = function()
    assert least <= len(bits) == len(others) <= most
    assert bits.all()


def test_outcomes_that_are_returned_keep_their_wires_among_many_resets():
    def function(rounds):
        qml.RY(1.0, 0)
        first = qml.measure(0, reset=True)
        for _ in range(rounds):
            qml.RY(0.5, 0), qml.cond(last := qml.measure(0, reset=True), qml.RY)(0.2, 1)
        return qml.expval(first), qml.probs(op=[first, last]), qml.expval(qml.Z(1))

    ours, theirs = both(function, None)
    torch.testing.assert_close(ours(12), theirs(12))
