"""Presets, gradients and `fidelity_kernel` beside the code that they replace.

    python benchmarks/frameworks.py --out frameworks.json

Times are median µs, after both sides have been seen to agree. `presets` runs on the CPU, where
PennyLane and Qiskit do, and the other cases on the GPU if there is one.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
import torch
from measure import DEVICE, ON_GPU, Result, at_least, full_width, median_us, parser, report, seconds
from torch import Tensor

from qloader import encode, fidelity_kernel, presets

METHODS = ["amplitude", "angle", "phase", "iqp-z", "iqp"]


def features(method: object, n: int, rows: int) -> Tensor:
    return torch.rand(rows, full_width(method, n), device=DEVICE)


def entangling() -> Iterator[Result]:
    import pennylane as qml
    from qiskit.circuit.library import zz_feature_map
    from qiskit.quantum_info import Statevector

    @qml.qnode(qml.device("default.qubit", wires=12))
    def pennylane(x: np.ndarray) -> np.ndarray:
        qml.IQPEmbedding(x, wires=range(12))  # which takes a batch at once
        return qml.state()

    def qiskit(x: np.ndarray) -> np.ndarray:
        return np.stack([Statevector(circuit.assign_parameters(row)).data for row in x])

    circuit, x = zz_feature_map(12), np.random.default_rng(0).random((64, 12))
    for preset, peer in [(presets.IQPEmbedding(), pennylane), (presets.ZZFeatureMap(), qiskit)]:
        assert np.linalg.norm(encode(x, preset).numpy() - peer(x), axis=1).max() < 2e-6
        ours, theirs = median_us(partial(encode, x, preset), 0.2), median_us(partial(peer, x))
        case = {"method": str(preset), "n": 12, "rows": 64}
        yield case | {"us": ours, "peer_us": theirs, "speedup": at_least(theirs / ours, 50)}


def gradients() -> Iterator[Result]:
    """Forward and backward together, beside autograd through QDP's torch code."""
    from qumat_qdp import torch_ref

    def both_ways(forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
        return torch.autograd.grad(forward(x), x, grad)[0]

    sizes = [(7, 33), (16, 64), (16, 1024)] if ON_GPU else [(7, 33), (14, 16)]
    for method, (n, rows) in product([*METHODS, presets.ZZFeatureMap()], sizes):
        x = features(method, n, rows).requires_grad_()
        grad = torch.randn(rows, 2**n, dtype=torch.complex64, device=DEVICE)
        ours = partial(both_ways, partial(encode, method=method, num_qubits=n), x, grad)
        exact = partial(encode, method=method, num_qubits=n, dtype=torch.cdouble, engine="torch")
        expected = both_ways(exact, x[:2], grad[:2].cdouble())
        assert (ours()[:2] - expected).norm() < 1e-4 * expected.norm()
        result = {"method": str(method), "n": n, "rows": rows, "us": median_us(ours)}
        if method in ("amplitude", "angle", "iqp-z", "iqp"):
            forward = partial(torch_ref.encode, num_qubits=n, encoding_method=method)
            theirs = partial(both_ways, forward, x, grad)
            assert (theirs()[:2] - expected).norm() < 1e-2 * expected.norm()
            speedup = median_us(theirs) / result["us"]
            has_target = n == 16 and method in ("angle", "iqp")
            result["speedup"] = at_least(speedup, 5) if has_target else speedup
        yield result


def kernel() -> Iterator[Result]:
    """Every method's square matrix, and `ZZFeatureMap`'s beside Qiskit's."""
    zz = presets.ZZFeatureMap()
    for method, (n, rows) in product([*METHODS, zz], [(5, 37), (10, 1000)]):
        x = features(method, n, rows)
        run = partial(fidelity_kernel, x, method=method, num_qubits=n)
        states = encode(x[:9], method, num_qubits=n, dtype=torch.complex128)
        assert (run()[:9, :9] - (states @ states.mH).abs().square()).abs().max() < 2e-6
        result = {"method": str(method), "n": n, "rows": rows, "us": median_us(run)}
        if method is zz and rows == 1000 and find_spec("qiskit_machine_learning"):
            result["speedup"] = at_least(_qiskit_us(x.cpu(), run().cpu()) / result["us"], 50)
        yield result


def _qiskit_us(x: Tensor, ours: Tensor) -> float:
    from qiskit.circuit.library import zz_feature_map
    from qiskit_machine_learning.kernels import FidelityStatevectorKernel

    peer = FidelityStatevectorKernel(feature_map=zz_feature_map(x.shape[1]), enforce_psd=False)
    made = []
    elapsed = seconds(lambda: made.append(peer.evaluate(x.double().numpy())))
    assert abs(made[0] - ours.numpy()).max() < 2e-6
    return elapsed * 1e6


CASES = {"presets": entangling, "gradients": gradients, "kernel": kernel}

if __name__ == "__main__":
    options = parser(__doc__, CASES).parse_args()
    torch.manual_seed(0)
    report(({"case": name} | row for name in options.cases for row in CASES[name]()), options.out)
