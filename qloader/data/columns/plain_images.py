"""Decode ordinary PNG and JPEG files with imagecodecs, which spends almost no time in Python.

imagecodecs applies no orientation, has no limit on size, and fills a JPEG file that was cut off
with grey. So it only gets files whose headers show that Pillow would give the same pixels.
"""

import struct
from contextlib import suppress
from importlib.util import find_spec
from zlib import crc32

import numpy as np

_IS_INSTALLED = find_spec("imagecodecs") is not None  # or else Pillow decodes every file
_PNG_COLOUR_TYPES = {"L": 0, "RGB": 2, "LA": 4, "RGBA": 6}
_TEXTS_WITH_ORIENTATION = (b"exif", b"xmp", b"Raw profile type exif", b"XML:com.adobe.xmp")
_JPEG_COMPONENTS = {"L": 1, "RGB": 3}
_JPEG_FRAMES = {0xFFC0, 0xFFC1, 0xFFC2}  # baseline, extended and progressive
# Coding tables, comments and application data, except APP1, which holds EXIF and XMP.
_JPEG_OTHERS = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, 0xFFE0, *range(0xFFE2, 0xFFF0)}
_JPEG_SCAN = 0xFFDA

_number = struct.Struct(">I").pack
_chunk_head = struct.Struct(">I4s").unpack_from


class PngFrames:
    """Collects PNG files of one size and mode, and decodes them as the frames of one animation.

    That takes one call, outside the GIL. With a call for each small file, threads would spend
    more time passing the GIL to each other than decoding.
    """

    def __init__(self, height: int, width: int, mode: str) -> None:
        self._size = _number(width) + _number(height)
        layout = bytes([8, _PNG_COLOUR_TYPES.get(mode, 255), 0, 0, 0])  # 8 bits, not interlaced
        self._header = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR" + self._size + layout)
        self._frames: list[bytes] = []

    def add(self, file: bytes) -> bool:
        """Take a file if it is an ordinary and undamaged one, and say whether it was."""
        if not (_IS_INSTALLED and file.startswith(self._header)):
            return False
        at, frame = len(self._header), []
        while at + 12 <= len(file):
            size, kind = _chunk_head(file, at)
            end = at + 8 + size
            if kind == b"IDAT" and _number(crc32(file[at + 4 : end])) == file[end : end + 4]:
                frame.append(file[at + 8 : end])
            elif kind == b"IEND":
                self._frames.append(b"".join(frame))
                return True
            elif kind in (b"IDAT", b"eXIf") or file.startswith(_TEXTS_WITH_ORIENTATION, at + 8):
                break
            at = end + 4
        return False

    def decode(self) -> np.ndarray | None:
        """The pixels of all the files that were taken, or None if one cannot be decoded."""
        from imagecodecs import ApngError, apng_decode

        chunks = [b"acTL" + _number(len(self._frames)) + _number(0)]
        whole = self._size + bytes(14)  # the frame covers the image, and replaces the one before
        chunks += b"fcTL" + _number(0) + whole, b"IDAT" + self._frames[0]
        for index, frame in enumerate(self._frames[1:], 1):
            chunks += b"fcTL" + _number(2 * index - 1) + whole, b"fdAT" + _number(2 * index) + frame
        try:
            return apng_decode(b"".join([self._header, *map(_chunk, chunks), _chunk(b"IEND")]))
        except ApngError:
            return None


def _chunk(kind_and_data: bytes) -> bytes:
    return _number(len(kind_and_data) - 4) + kind_and_data + _number(crc32(kind_and_data))


class JpegDecoder:
    """Decodes JPEG files of one size and mode, each in a call of its own.

    The longer a thread holds the GIL between two calls, the more others queue for it. Files from
    one program mostly share their header, so a header is parsed only where it differs.
    """

    def __init__(self, height: int, width: int, mode: str) -> None:
        self._form = 8, height, width, _JPEG_COMPONENTS.get(mode)
        self._header = b""  # of the last file that was taken

    def decode(self, file: bytes, out: np.ndarray) -> bool:
        """Fill `out` if the file is an ordinary and whole one, and say whether it was."""
        if not (self._header and file.startswith(self._header)):
            self._header = _jpeg_header(file, self._form) if _IS_INSTALLED else b""
        if not (self._header and file.endswith(b"\xff\xd9")):
            return False
        import imagecodecs

        try:
            imagecodecs.jpeg8_decode(file, out=out)
        except imagecodecs.Jpeg8Error:
            return False
        return True


def _jpeg_header(file: bytes, wanted: tuple[int | None, ...]) -> bytes:
    """The header, if it has these bits, height, width and components, and notes no orientation."""
    at, form = 2, None
    with suppress(struct.error):
        while file.startswith(b"\xff\xd8"):
            marker, size = struct.unpack_from(">HH", file, at)
            if marker in _JPEG_FRAMES:
                form = struct.unpack_from(">BHHB", file, at + 4)
            elif marker not in _JPEG_OTHERS:
                return file[: at + 2] if (marker, form) == (_JPEG_SCAN, wanted) else b""
            at += size + 2
    return b""
