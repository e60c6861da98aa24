"""Columns of images: stored PNG or JPEG bytes, paths to such files, or Pillow's objects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow as pa

from qloader.data.columns.arrays import Objects, Shape
from qloader.data.columns.plain_images import JpegDecoder, PngFrames
from qloader.data.columns.values import (
    ColumnValues,
    check_width,
    first_present,
    holds_objects,
    unwrap,
)
from qloader.errors import InputError, QloaderError, RowError, ShapeError

# Pillow hands some other formats to outside programs, and fsspec's other protocols can run code.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_PROTOCOLS = {"zip", "tar", "gzip", "file", "memory", "http", "https", "hf", "s3", "gs", "gcs"}
_ORIENTATION = 0x0112  # the EXIF tag
# A smaller image takes less time to decode on its own than to pass the GIL between threads.
_SMALL_VALUES = 4096


def holds_bytes(values: ColumnValues) -> bool:
    """Whether the rows are byte strings, which as features can only be images."""
    if isinstance(values, pa.Array):
        return unwrap(values.type) in (pa.binary(), pa.large_binary(), pa.binary_view())
    return holds_objects(values) and isinstance(first_present(values), bytes)


@dataclass(frozen=True)
class Images:
    """A kept column of images, which reaches the user as lists of Pillow's objects."""

    convert_to: str | None

    def read(self, values: ColumnValues) -> np.ndarray:
        """Return one image, or None, for each row."""
        images = np.full(len(values), None)
        for row, stored in enumerate(_stored(values)):
            if stored is not None:
                images[row] = _decode(row, stored, self.convert_to)
        return images


@dataclass(frozen=True)
class ImageFeatures:
    """What every image of a feature column is like."""

    shape: Shape
    dtype: np.dtype
    mode: str
    convert_to: str | None
    fill: float | None = None
    holds_gil: bool = field(default=False, compare=False)

    @classmethod
    def like_first(cls, values: ColumnValues, convert_to: str | None) -> "ImageFeatures | None":
        """Describe the first image, or return None if there is none."""
        for row, stored in enumerate(_stored(values)):
            if stored is not None:
                pixels = np.asarray(image := _decode(row, stored, convert_to))
                dtype = pixels.dtype.newbyteorder("=")
                pngs = PngFrames(image.height, image.width, image.mode)
                is_small = isinstance(stored, bytes) and pixels.size < _SMALL_VALUES
                holds_gil = is_small and not pngs.add(stored)
                return cls(pixels.shape, dtype, image.mode, convert_to, holds_gil=holds_gil)
        return None

    def read(self, values: ColumnValues) -> np.ndarray:
        """Return `(rows, height, width)` or `(rows, height, width, channel)` pixels."""
        pixels, rows = np.empty((len(values), *self.shape), self.dtype), _stored(values)
        form = self.shape[0], self.shape[1], self.mode
        pngs, jpegs, png_rows = PngFrames(*form), JpegDecoder(*form), []
        for row, stored in enumerate(rows):
            if isinstance(stored, str):
                with _blaming(row):
                    stored = _contents(stored)
            is_file = isinstance(stored, bytes)
            if is_file and pngs.add(stored):
                png_rows.append(row)
            elif not (is_file and jpegs.decode(stored, pixels[row])):
                pixels[row] = self._read_with_pillow(row, stored)
        if png_rows and (frames := pngs.decode()) is not None:
            pixels[png_rows] = frames
        else:
            for row in png_rows:  # Pillow finds the one that is damaged
                pixels[row] = self._read_with_pillow(row, rows[row])
        return pixels

    def _read_with_pillow(self, row: int, stored: Any) -> np.ndarray | float:
        if stored is None:
            if self.fill is None:
                raise RowError(row, "the image is null. Drop the row or pass fill_null=0.0.")
            return self.fill
        pixels = np.asarray(image := _decode(row, stored, self.convert_to, exactly=True))
        if image.mode != self.mode or pixels.shape != self.shape:
            raise ShapeError(
                row,
                f"the image is {image.width} × {image.height} {image.mode} where the first is "
                f"{self.shape[1]} × {self.shape[0]} {self.mode}. Resize and convert them alike.",
            )
        return pixels


def _stored(values: ColumnValues) -> list[Any]:
    """Return each row's bytes, or where it has none its path, its image object or None."""
    if isinstance(values, pa.StructArray):  # which is much faster than making a dict for each row
        fields = dict(zip(values.type.names, values.flatten(), strict=True))
        files = fields["bytes"].to_pylist()
        if all(files):
            return files
    rows = Objects().read(values)
    return [row["bytes"] or row["path"] if isinstance(row, dict) else row for row in rows]


def _decode(row: int, stored: Any, convert_to: str | None, exactly: bool = False) -> Any:
    """Return an image the right way up, with colours in place of a palette's indices."""
    with _blaming(row):
        from PIL import Image, ImageOps

        image = _contents(stored) if isinstance(stored, str) else stored
        if isinstance(image, bytes):
            image = Image.open(BytesIO(image), formats=_FORMATS)
            check_width(image.width * image.height * len(image.getbands()), "the image")
        if exactly and convert_to is None and _is_deeper_than_pillow(image):
            raise InputError(
                "the image has 16 bits for each colour, of which Pillow reads only 8. "
                "Store its pixels as an array."
            )
        image.load()
        if image.getexif().get(_ORIENTATION, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if convert_to is None and image.mode in ("P", "PA"):
            convert_to = "RGBA" if image.has_transparency_data else "RGB"
        return image if convert_to in (None, image.mode) else image.convert(convert_to)


def _contents(stored: str) -> bytes:
    protocols = {link.partition("://")[0] for link in stored.split("::")[:-1]}
    protocols |= set(re.findall(r"([^:]*)://", stored.rpartition("::")[2])[:1])
    if protocols and protocols <= _PROTOCOLS:
        import fsspec

        with fsspec.open(stored, expand=False) as file:
            return file.read()
    with open(stored, "rb") as file:
        return file.read()


def _is_deeper_than_pillow(image: Any) -> bool:
    """Whether the colours have 16 bits, which shows only before Pillow has loaded the image."""
    if len(image.getbands()) == 1 or not getattr(image, "tile", None):
        return False
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm"):
        return arguments[-1] > 255
    return bool(re.search(";16[BLN]", str(arguments)))


@contextmanager
def _blaming(row: int) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if not str(error.name).startswith("PIL"):
            raise
        raise QloaderError("Images need Pillow. Run: pip install pillow imagecodecs") from error
    except InputError as error:
        raise RowError(row, str(error)) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise RowError(row, f"the image cannot be read ({error}). Drop the row.") from error
