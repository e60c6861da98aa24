"""Stream data sets to the GPU as quantum state vectors."""

from qloader.encoder import encode
from qloader.errors import QloaderError
from qloader.loader import QuantumDataLoader

__all__ = ["QloaderError", "QuantumDataLoader", "encode"]
