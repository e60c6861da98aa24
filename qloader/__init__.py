"""Stream data sets to the GPU as quantum state vectors."""

from qloader.encoder import encode
from qloader.errors import QloaderError

__all__ = ["QloaderError", "encode"]
