"""Decode many images that one program wrote.

Opening a small image costs Pillow more in Python, under the GIL, than decoding it does. Images
that start with the same header need it read only once.
"""

import zlib

import numpy as np
import pyarrow as pa

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = 33  # the signature and the IHDR chunk
_JPEG = b"\xff\xd8"


def decode_alike(files: list[bytes], mode: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the pixels of files that are like the first, or None if any needs a closer look.

    The caller has found that the first one is stored with this mode and shape.
    """
    if mode not in ("L", "RGB", "RGBA"):
        return None
    try:
        if files[0].startswith(_PNG):
            return _decode_pngs(files, mode, shape)
        if files[0].startswith(_JPEG):
            return _decode_jpegs(files, mode, shape)
    except (OSError, ValueError, TypeError):
        pass  # decoding them one by one will name a bad row, and works with any Pillow
    return None


def _decode_pngs(files: list[bytes], mode: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """Inflate all the files in one call, and undo their filters as those of one tall image."""
    from PIL import Image

    header = files[0][:_PNG_HEADER]
    is_plain = header[24] == 8 and header[28] == 0  # 8 bits a channel, not interlaced
    # Around the one IDAT chunk's data lie its length and name, its checksum, and the IEND chunk.
    streams = [file[_PNG_HEADER + 8 : -16] for file in files]
    if not is_plain or not all(
        file.startswith(header + len(stream).to_bytes(4) + b"IDAT")
        for file, stream in zip(files, streams, strict=True)
    ):
        return None

    count, height, line = len(files), shape[0], 1 + int(np.prod(shape[1:]))
    inflated = pa.CompressedInputStream(pa.py_buffer(b"".join(streams)), "gzip")
    lines = np.frombuffer(inflated.read_buffer(count * height * line + 1), np.uint8)
    # A filter may refer to the line above, which for an image's first line must be zeros.
    tall = np.zeros((count, 1 + height, line), np.uint8)
    tall[:, 1:] = lines.reshape(count, height, line)
    size = (shape[1], count * (1 + height))
    image = Image.frombytes(mode, size, zlib.compress(tall.data, level=0), "zip", mode)
    return np.asarray(image).reshape(count, 1 + height, *shape[1:])[:, 1:]


def _decode_jpegs(files: list[bytes], mode: str, shape: tuple[int, ...]) -> np.ndarray | None:
    from PIL import Image

    first, end = files[0], len(_JPEG)
    while first[end : end + 1] == b"\xff" and first[end + 1 : end + 2] != b"\xda":
        end += 2 + int.from_bytes(first[end + 2 : end + 4])
    header = first[: end + 2]  # all segments, up to the marker that starts the scan
    if not header.endswith(b"\xff\xda") or not all(file.startswith(header) for file in files):
        return None
    height, width = shape[:2]
    canvas, pixels = Image.new(mode, (width, height)), bytearray()
    # Pillow's own memory, with four bytes to a colour pixel: `tobytes` repacks under the GIL.
    memory = pa.array(canvas).buffers()[-1]
    for file in files:
        canvas.frombytes(file, "jpeg", mode, "")  # raises unless it covers the whole canvas
        pixels += memoryview(memory)
    if pa.array(canvas).buffers()[-1].address != memory.address:
        return None  # Pillow does not promise to decode in place
    padded = np.frombuffer(pixels, np.uint8).reshape(len(files), height, width, -1)
    channels = [padded[..., k] for k in range(len(mode))]
    return np.stack(channels, axis=-1).reshape(len(files), *shape)
