"""The text of a CSV file: what the user says of it, and its bytes as UTF-8 in pieces."""

import codecs
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from qloader.data.sources.files.file import File
from qloader.errors import InputError, require_one_of, whole_number

BLANKS = r"\s+"  # the separator that is any run of spaces and tabs, as pandas writes it
PIECE_BYTES = 2**21  # of text in a row group. Checkpoints depend on it
LONGEST_ROW = 2**26
_KEYWORDS = ("sep", "decimal", "thousands", "skiprows", "encoding", "header")
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": partial(pa.CompressedInputStream, compression="gzip"),
    b"BZh": partial(pa.CompressedInputStream, compression="bz2"),
    b"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    b"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": lambda file: (archive := zipfile.ZipFile(file)).open(members(archive)[0]),
}


@dataclass(frozen=True)
class TextOptions:
    """The keywords of `Data`. Those that are None are found from the file."""

    given: object  # the user's path or paths, for the line that an error shows
    header: bool | None = None
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    skiprows: Any = None
    encoding: str | None = None
    texts: Collection[Hashable] = ()  # the columns to read as text even if they hold only numbers

    def __post_init__(self) -> None:
        require_one_of("header", self.header, (None, True, False))
        require_one_of("decimal", self.decimal, (None, ".", ","))
        if self.sep not in (None, BLANKS) and not re.fullmatch(r"[\1-\t -!#-~]", str(self.sep)):
            raise InputError(f"sep is one ASCII character, or r'\\s+', not {self.sep!r}.")
        mark = self.thousands
        if mark is not None and (mark == self.decimal or not re.fullmatch(r"\W|_", str(mark))):
            raise InputError(f"thousands is one mark that differs from decimal, not {mark!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise InputError(f"Python knows no text encoding {self.encoding!r}.") from None

    @property
    def skipped(self) -> Collection[int]:
        """The numbers of the lines that `skiprows` leaves out."""
        if isinstance(self.skiprows, Collection):
            return {whole_number("skiprows", line, 0) for line in self.skiprows}
        return range(whole_number("skiprows", self.skiprows or 0, 0))

    def encoding_of(self, head: bytes) -> str:
        """The encoding that the user gave, or else the form of Unicode that these bytes start."""
        return codecs.lookup(self.encoding or json.detect_encoding(head)).name

    def advice(self, *choices: dict[str, Any]) -> str:
        """Show the line to paste for each choice of keywords."""
        lines = []
        for choice in choices:
            values = vars(self) | choice
            words = [f"{name}={values[name]!r}" for name in _KEYWORDS if values[name] is not None]
            lines.append(f"qloader.Data({self.given!r}, {', '.join(words)})")
        return f"pass {' or '.join(lines)} as the source"


def unpacked(file: File) -> io.BufferedReader:
    """Open a file, and undo any compression."""
    unpack = next((f for magic, f in _UNPACKERS.items() if file.magic.startswith(magic)), None)
    return io.BufferedReader(unpack(file.open()) if unpack else file.open())


def members(archive: zipfile.ZipFile) -> list[str]:
    """The files in a zip archive, without those that macOS adds."""
    return [name for name in archive.namelist() if name[-1] != "/" and "__MACOSX/" not in name]


def first_lines(file: File, options: TextOptions) -> dict[int, str]:
    """Return enough lines to tell the dialect by, under their numbers."""
    lines: dict[int, str] = {}
    skipped, size, quotes = options.skipped, 0, 0
    cut = _cut(_as_utf8(file, options))
    texts = (io.TextIOWrapper(io.BytesIO(piece), "utf-8", "replace", "") for piece in cut)
    for number, line in enumerate(chain.from_iterable(texts)):
        if number not in skipped and (lines or line.strip(" \r\n\x1a")):
            lines[number] = line
            size, quotes = size + len(line), quotes + line.count('"')
        is_enough = size > 2**15 or len(lines) >= 100
        if len(lines) >= 10 and ((is_enough and quotes % 2 == 0) or size > 2**21):
            break
    return lines


def pieces(
    file: File, options: TextOptions, start: int, sep: str, blank_rows: list[int]
) -> Iterator[bytes]:
    """Yield the text of each row group, from line `start` on.

    Lines of bare separators at the end, which spreadsheets leave, are not rows. Their number in
    the last piece with a value, and in each piece after it, is added to `blank_rows`.
    """
    skipped, line = options.skipped, 0
    end = max(start, max(skipped, default=-1) + 1 if isinstance(skipped, set) else len(skipped))
    filler = b" \t\r\n\x1a" + (b"" if sep == BLANKS else sep.encode())
    held: list[bytes] = []  # the last piece with a value, and any after it
    for piece in _cut(_as_utf8(file, options)):
        if line < end:
            lines = piece.splitlines(keepends=True)
            kept = (n for n in range(max(start, line), line + len(lines)) if n not in skipped)
            piece, line = b"".join(lines[n - line] for n in kept), line + len(lines)
        if piece.lstrip(filler):
            yield from held
            held.clear()
        held.append(piece)
    if held and (size := len(held[0].rstrip(filler))):
        size += len(re.split(b"[\r\n\x1a]", held[0][size:], maxsplit=1)[0])
        for rest in (held[0][size:], *held[1:]):
            blank_rows.append(sum(map(bool, rest.rstrip(b"\r\n\x1a").splitlines())))
        yield held[0][:size] + b"\n"


def _as_utf8(file: File, options: TextOptions) -> IO[bytes]:
    stream = unpacked(file)
    if (encoding := options.encoding_of(stream.peek(4))).startswith("utf-8"):
        return stream
    return io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream), encoding, "utf8"))


def _cut(text: IO[bytes]) -> Iterator[bytes]:
    """Cut at the first line end after `PIECE_BYTES` that an even number of quotes precede."""
    with text:
        piece = text.read(PIECE_BYTES).removeprefix(codecs.BOM_UTF8)
        while piece:
            parts, size = [piece], 0
            quotes = piece.count(b'"') if b'"' in piece else 0
            while size < LONGEST_ROW and (line := text.readline(LONGEST_ROW)):
                if len(line) == LONGEST_ROW:
                    raise InputError(f"A line has over {LONGEST_ROW:,} bytes. Save it as Parquet.")
                parts.append(line)
                size, quotes = size + len(line), quotes + line.count(b'"')
                if quotes % 2 == 0:
                    break
            yield b"".join(parts)
            piece = text.read(PIECE_BYTES)
