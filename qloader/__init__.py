"""Stream data sets to the GPU as quantum state vectors."""

from qloader import presets
from qloader.encoder import QuantumEncoder, encode
from qloader.errors import QloaderError
from qloader.loader import QuantumDataLoader

__all__ = ["QloaderError", "QuantumDataLoader", "QuantumEncoder", "encode", "presets"]
