"""Decode many images that one program wrote.

Opening a small image costs Pillow more in Python, under the GIL, than decoding it does. Images
that start with the same header need it read only once.
"""

import zlib
from math import prod

import numpy as np
import pyarrow as pa

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = 33  # the signature and the IHDR chunk
_JPEG = b"\xff\xd8"


def pooled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array in Arrow's memory. `malloc` would take new pages for each block of images."""
    return np.frombuffer(pa.allocate_buffer(prod(shape) * dtype.itemsize), dtype).reshape(shape)


def decode_alike(first: bytes, files: list[bytes], mode: str, out: np.ndarray) -> bool:
    """Write the pixels of files that are like `first`, or return False if any needs a closer look.

    The caller has found that `first` is stored with this mode, and the shape of a row of `out`.
    """
    if mode not in ("L", "RGB", "RGBA"):
        return False
    try:
        if first.startswith(_PNG):
            return _decode_pngs(first, files, mode, out)
        return first.startswith(_JPEG) and _decode_jpegs(first, files, mode, out)
    except (OSError, ValueError, TypeError):
        return False  # decoding them one by one will name a bad row, and works with any Pillow


def _decode_pngs(first: bytes, files: list[bytes], mode: str, out: np.ndarray) -> bool:
    """Inflate all the files in one call, and undo their filters as those of one tall image."""
    from PIL import Image

    header = first[:_PNG_HEADER]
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


def _decode_jpegs(first: bytes, files: list[bytes], mode: str, out: np.ndarray) -> bool:
    from PIL import Image

    end = len(_JPEG)
    while first[end : end + 1] == b"\xff" and first[end + 1 : end + 2] != b"\xda":
        end += 2 + int.from_bytes(first[end + 2 : end + 4])
    header = first[: end + 2]  # all segments, up to the marker that starts the scan
    if not header.endswith(b"\xff\xda") or not all(file.startswith(header) for file in files):
        return False
    count, height, width = out.shape[:3]
    canvas = Image.new(mode, (width, height))
    # Pillow's own memory, with four bytes to a colour pixel: `tobytes` repacks under the GIL.
    memory = pa.array(canvas).buffers()[-1]
    padded = pooled((count, memory.size), np.dtype(np.uint8))
    for file, copy in zip(files, padded, strict=True):
        canvas.frombytes(file, "jpeg", mode, "")  # raises unless it covers the whole canvas
        copy.data[:] = memoryview(memory).cast("B")
    pixels = count * height * width
    for channel in range(len(mode)):
        out.reshape(pixels, -1)[:, channel] = padded.reshape(pixels, -1)[:, channel]
    # Pillow does not promise to decode in place.
    return pa.array(canvas).buffers()[-1].address == memory.address
