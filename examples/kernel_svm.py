"""Classify digits with a support vector machine on a quantum kernel.

    python examples/kernel_svm.py

The kernel is the squared overlap between the states of Qiskit's ZZ feature map on 10 qubits. The
images are the handwritten digits (Alpaydin and Kaynak) that scikit-learn ships.
"""

from math import pi

from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from qloader import QuantumKernel, presets


def main():
    x, y = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split(x, y, stratify=y, random_state=0)
    # The range of the angles is the kernel's bandwidth: over a wide one, all states are nearly
    # orthogonal. This map's couplings vanish at π, so the range is centred there.
    to_angles = make_pipeline(PCA(10, random_state=0), MinMaxScaler((pi - 0.4, pi + 0.4)))
    kernel = QuantumKernel(presets.ZZFeatureMap())
    model = make_pipeline(to_angles, SVC(kernel=kernel, C=10)).fit(x, y)
    print(f"held-out accuracy: {model.score(held_x, held_y):.1%}")


if __name__ == "__main__":
    main()
