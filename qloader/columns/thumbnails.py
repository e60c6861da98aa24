"""Decode many images that one program wrote.

Opening a small image costs Pillow more in Python, under the GIL, than decoding it does. Images
that start with the same header need it read only once.
"""

import zlib
from math import prod

import numpy as np
import pyarrow as pa

from qloader.columns.values import copy_into

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = 33  # the signature and the IHDR chunk
_JPEG = b"\xff\xd8"
_SCAN = b"\xff\xda"  # the marker after a JPEG's last segment


def pooled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array in Arrow's memory. `malloc` would take new pages for each block of images."""
    return np.frombuffer(pa.allocate_buffer(prod(shape) * dtype.itemsize), dtype).reshape(shape)


def header_of(file: bytes) -> bytes:
    """What a PNG or JPEG file says before its pixels. It is empty for other files."""
    if file.startswith(_PNG):
        return file[:_PNG_HEADER]
    end = len(_JPEG)
    while file[end : end + 1] == b"\xff" and file[end + 1 : end + 2] != _SCAN[1:]:
        end += 2 + int.from_bytes(file[end + 2 : end + 4])
    return file[: end + 2] if file.startswith(_JPEG) and file.startswith(_SCAN, end) else b""


def decode_alike(header: bytes, files: list[bytes], mode: str, out: np.ndarray) -> bool:
    """Write the pixels of files with this header, or return False if any needs a closer look.

    The caller has found that it stands for this mode, and the shape of a row of `out`.
    """
    if mode not in ("L", "RGB", "RGBA") or not header:
        return False
    try:
        decode = _decode_pngs if header.startswith(_PNG) else _decode_jpegs
        return decode(header, files, mode, out)
    except (OSError, ValueError, TypeError):
        return False  # decoding them one by one will name a bad row, and works with any Pillow


def _decode_pngs(header: bytes, files: list[bytes], mode: str, out: np.ndarray) -> bool:
    """Inflate all the files in one call, and undo their filters as those of one tall image."""
    from PIL import Image

    is_plain = header[24] == 8 and header[28] == 0  # 8 bits a channel, not interlaced
    # Around the one IDAT chunk's data lie its length and name, its checksum, and the IEND chunk.
    streams = [file[_PNG_HEADER + 8 : -16] for file in files]
    if not is_plain or not all(
        file.startswith(header + len(stream).to_bytes(4) + b"IDAT")
        for file, stream in zip(files, streams, strict=True)
    ):
        return False

    (count, height, width), line = out.shape[:3], 1 + prod(out.shape[2:])
    inflated = pa.CompressedInputStream(pa.py_buffer(b"".join(streams)), "gzip")
    lines = np.frombuffer(inflated.read_buffer(count * height * line + 1), np.uint8)
    # A filter may refer to the line above, which for an image's first line must be zeros.
    tall = np.zeros((count, 1 + height, line), np.uint8)
    tall[:, 1:] = lines.reshape(count, height, line)
    size = (width, count * (1 + height))
    image = Image.frombytes(mode, size, zlib.compress(tall.data, level=0), "zip", mode)
    out[:] = np.asarray(image).reshape(count, 1 + height, *out.shape[2:])[:, 1:]
    return True


def _decode_jpegs(header: bytes, files: list[bytes], mode: str, out: np.ndarray) -> bool:
    from PIL import Image

    if not all(file.startswith(header) for file in files):
        return False
    count, height, width = out.shape[:3]
    canvas = Image.new(mode, (width, height))
    # Pillow's own memory, with four bytes to a colour pixel: `tobytes` repacks under the GIL.
    memory = pa.array(canvas).buffers()[-1]
    padded = pooled((count, memory.size), np.dtype(np.uint8))
    for file, copy in zip(files, padded, strict=True):
        canvas.frombytes(file, "jpeg", mode, "")  # raises unless it covers the whole canvas
        copy_into(copy, np.frombuffer(memory, np.uint8))
    pixels = count * height * width
    for channel in range(len(mode)):
        out.reshape(pixels, -1)[:, channel] = padded.reshape(pixels, -1)[:, channel]
    # Pillow does not promise to decode in place.
    return pa.array(canvas).buffers()[-1].address == memory.address
