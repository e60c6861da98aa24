"""Tune a projected quantum kernel with scikit-learn's grid search.

    python examples/heisenberg_kernel.py

The features are the couplings of a Heisenberg chain, and the kernel compares each qubit's Bloch
vector after the chain has evolved (Huang et al., 2021). The data is the Wine set (Forina et al.)
that scikit-learn ships, reduced to 6 features for 7 qubits.
"""

from itertools import pairwise
from math import pi

import torch
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qloader import Circuit, QuantumKernel

STEPS = 5


def start_angles(n):
    """The same random state of each qubit, on every call."""
    generator = torch.Generator().manual_seed(0)
    return 2 * pi * torch.rand(2, n, dtype=torch.float64, generator=generator)


def heisenberg(x):
    """Trotter steps of exp(-i Σ x_k (XX + YY + ZZ) / 2), where x_k couples qubits k and k + 1."""
    n, angles = x.shape[1] + 1, x / STEPS
    tilt, turn = start_angles(n)
    circuit = Circuit(n).ry(tilt).rz(turn)
    for _ in range(STEPS):
        for angle, pair in zip(angles.T, pairwise(range(n)), strict=True):
            circuit.rxx(angle, pair).ryy(angle, pair).rzz(angle, pair)
    return circuit


def main():
    x, y = load_wine(return_X_y=True)
    x, held_x, y, held_y = train_test_split(x, y, stratify=y, random_state=0)
    kernel = QuantumKernel(heisenberg, kind="projected")
    model = make_pipeline(StandardScaler(), PCA(6), SVC(kernel=kernel, C=10))
    grid = {"svc__kernel__scale": [0.03, 0.1, 0.3, 1.0], "svc__kernel__gamma": [0.3, 3.0]}
    search = GridSearchCV(model, grid, cv=3).fit(x, y)
    print(search.best_params_)
    print(f"held-out accuracy: {search.score(held_x, held_y):.1%}")


if __name__ == "__main__":
    main()
