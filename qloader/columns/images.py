"""Columns of images: stored PNG or JPEG bytes, paths to such files, or Pillow's objects."""

import json
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from threading import get_ident
from typing import IO, Any

import numpy as np
import pyarrow as pa

from qloader.columns.arrays import Objects, Shape
from qloader.columns.thumbnails import decode_alike, header_of, pooled
from qloader.columns.values import Values, check_width, first_present, holds_objects, unwrap
from qloader.errors import InputError, QloaderError, RowError

# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SMALL_BYTES = 2**15
_THREADS = 4
# A row group or a stream has one decoder, which these threads help. Where many decoders are at
# work, starting threads for each would cost more than it gains.
_FEW_READERS = 2
_readers: set[int] = set()  # the threads that are in `Pixels.read`


def holds_bytes(values: Values) -> bool:
    """Whether the rows are byte strings, which as features can only be images."""
    if isinstance(values, pa.Array):
        return unwrap(values.type) in (pa.binary(), pa.large_binary(), pa.binary_view())
    return holds_objects(values) and isinstance(first_present(values), bytes)


def declared_mode(batch: Any, name: Hashable) -> str | None:
    """Return the mode that `datasets.Image(mode=...)` recorded for a column."""
    metadata = batch.schema.metadata if isinstance(batch, pa.RecordBatch | pa.Table) else None
    info = json.loads((metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    return info.get("features", {}).get(name, {}).get("mode")


@dataclass(frozen=True)
class Pixels:
    """What every image of a feature column is like."""

    shape: Shape
    dtype: np.dtype
    mode: str
    convert_to: str | None
    fill: float | None = None
    # The last header that was found to need no converting or turning.
    _plain_header: list[bytes] = field(default_factory=list, compare=False)

    @classmethod
    def like_first(cls, values: Values, convert_to: str | None) -> "Pixels | None":
        """Describe the first image, or return None if there is none."""
        for row, stored in enumerate(_stored(values)):
            if stored is not None:
                with _decoding(row):
                    image = _decode(stored, convert_to)
                    pixels = np.asarray(image)
                return cls(pixels.shape, pixels.dtype.newbyteorder("="), image.mode, convert_to)
        return None

    def read(self, values: Values) -> np.ndarray:
        """Return `(rows, height, width)` or `(rows, height, width, channel)` pixels."""
        pixels, files = pooled((len(values), *self.shape), self.dtype), _stored(values)
        _readers.add(thread := get_ident())
        try:
            if pixels[0].nbytes > _SMALL_BYTES and len(_readers) <= _FEW_READERS:
                rows, size = range(len(files)), -(-len(files) // _THREADS)
                runs = [rows[start : start + size] for start in rows[::size]]
                with ThreadPoolExecutor(_THREADS, "qloader.images") as pool:
                    list(pool.map(partial(self._read_run, files, pixels), runs))
            else:
                self._read_run(files, pixels, range(len(files)))
        finally:
            _readers.remove(thread)
        return pixels

    def _read_run(self, files: list[Any], pixels: np.ndarray, rows: range) -> None:
        """Read files together if they have one header, and else each with every check."""
        run, out = files[rows.start : rows.stop], pixels[rows.start : rows.stop]
        if len(run) > 1 and all(isinstance(stored, bytes) for stored in run):
            header = header_of(run[0])
            if header not in self._plain_header:
                self._read_one(rows.start, run[0])
                image = _open(BytesIO(run[0]))
                if image.mode == self.mode and not _may_be_turned(image):
                    self._plain_header[:] = [header]
            if header in self._plain_header and decode_alike(header, run, self.mode, out):
                return
        for row in rows:
            pixels[row] = self._read_one(row, files[row])

    def _read_one(self, row: int, stored: Any) -> np.ndarray | float:
        if stored is None:
            if self.fill is None:
                raise RowError(row, "the image is null. Drop the row or pass fill_null=0.0.")
            return self.fill
        with _decoding(row):
            image = _decode(stored, self.convert_to)
            pixels = np.asarray(image)
        if image.mode != self.mode or pixels.shape != self.shape:
            raise RowError(
                row,
                f"the image is {image.width} × {image.height} {image.mode} where the first is "
                f"{self.shape[1]} × {self.shape[0]} {self.mode}. Resize and convert them alike.",
            )
        return pixels


@dataclass(frozen=True)
class Pictures:
    """A kept column of images, which reaches the user as lists of Pillow's objects."""

    convert_to: str | None

    def read(self, values: Values) -> np.ndarray:
        """Return one image, or None, for each row."""
        images = np.full(len(values), None)
        for row, stored in enumerate(_stored(values)):
            if stored is not None:
                with _decoding(row):
                    images[row] = _decode(stored, self.convert_to)
        return images


def _stored(values: Values) -> list[Any]:
    """Return each row's bytes, or where it has none its path, its image object or None."""
    if isinstance(values, pa.StructArray):
        files = values.flatten()[values.type.get_field_index("bytes")]
        if not files.null_count:
            return files.to_pylist()
    rows = Objects().read(values)
    return [row["bytes"] or row["path"] if isinstance(row, dict) else row for row in rows]


def _open(file: IO[bytes]) -> Any:
    from PIL import Image

    image = Image.open(file, formats=_FORMATS)
    check_width(image.width * image.height * len(image.getbands()), "the image")
    return image


def _may_be_turned(image: Any) -> bool:
    return "exif" in image.info or "xmp" in image.info


def _decode(stored: Any, convert_to: str | None) -> Any:
    """Return an image the right way up, with colours in place of a palette's indices."""
    from PIL import ImageOps

    image = stored
    if isinstance(stored, str | bytes):
        with open(stored, "rb") if isinstance(stored, str) else BytesIO(stored) as file:
            image = _open(file)
            image.load()
            if _may_be_turned(image):
                ImageOps.exif_transpose(image, in_place=True)
    if convert_to is None and image.mode in ("P", "PA"):
        convert_to = "RGBA" if image.has_transparency_data else "RGB"
    return image if convert_to in (None, image.mode) else image.convert(convert_to)


@contextmanager
def _decoding(row: int) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise QloaderError("Images need Pillow. Run: pip install pillow") from error
    except InputError as error:
        raise RowError(row, str(error)) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise RowError(row, f"the image cannot be read ({error}). Drop the row.") from error
