"""The encoder inside other libraries' loops: torch's `DataLoader`, `datasets.map` and Ray Data."""

from qloader.integrations.collator import QuantumCollator
from qloader.integrations.dataset import QuantumDataset
from qloader.integrations.mapper import QuantumMapper
from qloader.integrations.stored import as_states

__all__ = ["QuantumCollator", "QuantumDataset", "QuantumMapper", "as_states"]
