"""The devices under JAX's transforms. torch on PennyLane's own devices is the judge."""

from functools import partial

import jax
import numpy as np
import pennylane as qml
import pytest
import restore_jax  # noqa: F401
import torch
from jax import numpy as jnp
from qnodes import OURS, angles, both, cost, model
from torch.autograd.functional import hessian, jacobian

from qloader import QloaderError
from qloader.circuits.prepared import Prepared


@pytest.fixture(autouse=True)
def double_jax():
    was = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)  # `jax.enable_x64` would not reach the callbacks
    yield
    jax.config.update("jax_enable_x64", was)


def in_jax(*tensors):
    return [jnp.array(each.numpy()) for each in tensors]


def assert_close(found, expected, atol=1e-9):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=atol)


@pytest.mark.parametrize("is_double", [True, False])
def test_grad_with_and_without_jit(is_double):
    jax.config.update("jax_enable_x64", is_double)
    inputs, (ours, theirs) = (angles(2, 4), angles(1, 4, 3)), map(cost, both(model))
    for gradient in (jax.grad(ours, (0, 1)), jax.jit(jax.grad(ours, (0, 1)))):
        expected = jacobian(theirs, inputs)
        assert_close(gradient(*in_jax(*inputs)), expected, 1e-9 if is_double else 1e-4)


def test_nested_vmaps_are_one_batch_that_is_recorded_once(monkeypatch):
    x, weights = angles(3, 2, 4), angles(2, 1, 4, 3)
    ours, theirs = map(cost, both(model))
    step = jax.jit(jax.vmap(jax.vmap(jax.grad(ours, (0, 1)), (0, None)), (None, 0)))
    found = jax.block_until_ready(step(*in_jax(x, weights)))
    expected = jacobian(theirs, (x[2], weights[1]))
    assert_close([each[1, 2] for each in found], expected)

    runs, run = [], Prepared.run
    monkeypatch.setattr(Prepared, "run", lambda *given: runs.append(1) or run(*given))
    monkeypatch.setattr(Prepared, "__init__", None)
    jax.block_until_ready(step(*in_jax(x, weights)))
    assert len(runs) == 2


def test_second_derivatives_and_the_error_for_forward_mode():
    x, weights = angles(4), angles(1, 4, 3)
    ours, theirs = map(cost, both(model))
    expected = hessian(lambda x: theirs(x, weights), x)
    assert_close(jax.jit(jax.jacrev(jax.grad(ours)))(*in_jax(x, weights)), expected)
    for transform in (jax.jacfwd, jax.hessian, lambda f: jax.jit(jax.jacfwd(f))):
        with pytest.raises(QloaderError, match=r"forward mode.*jacrev"):
            transform(ours)(*in_jax(x, weights))


def test_start_states_and_strengths_differ_among_the_members_of_a_vmap():
    def function(x, p):
        qml.AmplitudeEmbedding(x, [2, 0], normalize=True)
        qml.DepolarizingChannel(p, 0), qml.CRX(x[0], [0, 1]), qml.AmplitudeDamping(0.1, 1)
        return qml.expval(qml.Y(1) + qml.X(0))

    x, p = angles(3, 4), torch.tensor([0.0, 0.1, 0.75], dtype=torch.float64)
    ours, theirs = both(function, 3, "mixed")
    found = jax.jit(jax.vmap(jax.grad(ours, (0, 1))))(*in_jax(x, p))
    for k in range(3):
        expected = jacobian(theirs, (x[k], p[k]))
        assert_close([each[k] for each in found], expected, 1e-7)


@pytest.mark.parametrize("diff_method", [None, "parameter-shift"])
def test_other_diff_methods_under_jit(diff_method):
    def function(x):
        qml.IQPEmbedding(x, range(2))
        return qml.expval(qml.X(0))

    ours, theirs = both(function, 2, diff_method=diff_method, interface="jax")
    x = angles(3, 2)
    assert_close(jax.jit(jax.vmap(ours))(*in_jax(x)), theirs(x))
    if diff_method:
        assert_close(jax.jit(jax.grad(ours))(*in_jax(x[0])), jacobian(theirs, x[0]))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_key_gives_default_qubits_samples(transform):
    def sampled(make, key, x):
        @qml.qnode(make(wires=2, seed=key), shots=20)
        def function(x):
            qml.AngleEmbedding(x, range(2))
            return qml.sample(), qml.expval(qml.Y(0))

        return function(x)

    found = [
        transform(lambda key, x, make=make: sampled(make, key, x))(
            jax.random.PRNGKey(0), *in_jax(angles(2))
        )
        for make in (OURS["qubit"], qml.devices.DefaultQubit)
    ]
    assert_close(*found)


@pytest.mark.parametrize("callback", ["cpu", "default"])
@pytest.mark.parametrize(
    "measurement",
    [lambda: qml.expval(qml.Y(0) @ qml.X(2)), lambda: qml.var(qml.Projector([1, 0, 1], range(3)))],
)
def test_circuits_that_are_one_run_of_the_kernels(measurement, callback, monkeypatch):
    """Two circuits take the same numbers. The CPU need not be JAX's default device."""

    def total(kind, x, weights):
        def function(gate):
            qml.StatePrep(qml.math.exp(1j * x) / 8**0.5, range(3))
            qml.StronglyEntanglingLayers(weights, range(3)), qml.IsingXY(weights[0, 0, 0], [0, 2])
            gate(x[..., 0], 2)
            return measurement()

        qnode = both(function, 3)[kind]
        return (qnode(qml.RX) * qnode(qml.RY)).sum()

    if callback == "default":  # the one that a GPU takes
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    inputs = angles(2, 8), angles(1, 3, 3)
    arrays = jax.device_put(in_jax(*inputs), jax.devices("cpu")[0])
    ours, theirs = partial(total, 0), partial(total, 1)
    assert_close(jax.jit(jax.grad(ours, (0, 1)))(*arrays), jacobian(theirs, inputs))
    second = jax.jit(jax.jacrev(jax.grad(ours, 1), 1))(*arrays)
    assert_close(second, hessian(partial(theirs, inputs[0]), inputs[1]))
