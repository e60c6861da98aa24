"""Train a network through `QuantumEncoder`: the layer before it learns which angles to encode.

    python examples/hybrid_network.py

The images are the handwritten digits (Alpaydin and Kaynak) that scikit-learn ships.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from qloader import QuantumEncoder

QUBITS, EPOCHS = 6, 15
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Hybrid(nn.Module):
    """Pixels to angles, angles to an entangled state, and its probabilities to classes."""

    def __init__(self):
        super().__init__()
        self.angles = nn.Linear(64, QUBITS * (QUBITS + 1) // 2)
        self.encoder = QuantumEncoder("iqp", num_qubits=QUBITS)
        self.head = nn.Linear(2**QUBITS, 10)

    def forward(self, pixels):
        states = self.encoder(self.angles(pixels))
        return self.head(torch.view_as_real(states).square().sum(2) * QUBITS)


def main():
    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    parts = train_test_split(x.astype("float32") / 16, y, stratify=y, random_state=0)
    x, held_x, y, held_y = (torch.from_numpy(part).to(DEVICE) for part in parts)

    model = Hybrid().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(64):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    with torch.no_grad():
        print(f"held-out accuracy: {(model(held_x).argmax(1) == held_y).float().mean():.1%}")


if __name__ == "__main__":
    main()
