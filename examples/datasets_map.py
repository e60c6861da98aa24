"""Encode a data set once with `datasets.map`, store the states, and classify from the stored copy.

    python examples/datasets_map.py

The images are the handwritten digits (Alpaydin and Kaynak) that scikit-learn ships.
"""

import tempfile

import torch
from datasets import Dataset, load_from_disk
from sklearn.datasets import load_digits

from qloader import QuantumMapper, as_states


def main(folder):
    x, y = load_digits(return_X_y=True)
    splits = Dataset.from_dict({"pixels": x, "label": y}).train_test_split(0.25, seed=0)
    encoded = splits.map(QuantumMapper("amplitude"), batched=True, remove_columns="pixels")
    encoded.save_to_disk(folder)

    stored = load_from_disk(folder)
    states, held_states = (as_states(stored[split]["state"]) for split in ("train", "test"))
    labels, held_labels = (torch.tensor(stored[split]["label"][:]) for split in ("train", "test"))
    print(f"read back {tuple(states.shape)} states of {states.dtype}")

    # Each held-out state takes the label of the training state that it overlaps most.
    nearest = (held_states @ states.mH).abs().argmax(1)
    print(f"held-out accuracy: {(labels[nearest] == held_labels).float().mean():.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
