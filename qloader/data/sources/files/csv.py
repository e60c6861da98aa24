"""CSV and TSV files. Each is parsed when it is opened, into a temporary Arrow file.

Its length and its columns' types take a reading of all of it anyway, and no epoch parses it again.
"""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from qloader.data.columns.choice import Columns
from qloader.data.sources.files.dialect import MARKS, number_pattern
from qloader.data.sources.files.file import File, mapped
from qloader.data.sources.files.ipc import PackedSource
from qloader.data.sources.files.parser import TEXT, Parser
from qloader.data.sources.files.text import TextOptions
from qloader.errors import InputError, RowError

_MOST_MAPPED_BYTES = 2**24  # a larger file is held open, as its mapped pages would stay resident


class CsvSource(PackedSource):
    """Arrow's columns are named by position, and `_places` gives that for each of the user's."""

    def __init__(self, file: File, options: TextOptions) -> None:
        if not file.is_local:
            file.contents()
        parser = Parser(file, options)
        with file.temporary() as path:
            while not parser.write(path):
                pass  # a later row needed a wider type
            is_small = os.path.getsize(path) <= _MOST_MAPPED_BYTES
            super().__init__(parser.schema, mapped(path) if is_small else pa.OSFile(path), None)
        self._file, self._options, self.dialect = file, options, parser.dialect
        self._text_bytes, self.row_groups = parser.text_bytes, parser.row_groups
        self.blank_rows = parser.blank_rows

        # A column with neither a name nor values is a spacer, or follows a last separator.
        header, fields = self.dialect.names, list(self.schema)
        cells = self.dialect.first_cells
        kept = [i for i, field in enumerate(fields) if cells[i] or field.type != pa.null()] or [0]
        # Without a header, the other columns keep their positions.
        kept = kept if header else list(range(kept[-1] + 1))
        fields = [fields[index] for index in kept]
        names: list[Any] = _distinct([header[index] for index in kept]) if header else kept
        self._places = {name: field.name for name, field in zip(names, fields, strict=True)}
        self.types = {name: field.type for name, field in zip(names, fields, strict=True)}
        self.example_batch = self._named(pa.Table.from_batches([], pa.schema(fields)), names)

    def scan(self, start: int, stop: int, names: list[Hashable], step: int) -> Iterator[Any]:
        names = [name for name in names if name in self._places]
        for name in names if pa.binary() in self.types.values() else ():
            self._refuse_undecoded(name)
        for batch in super().scan(start, stop, [self._places[name] for name in names], step):
            yield self._named(batch, names)

    def stored_bytes(self, name: Hashable) -> int:
        return self._text_bytes.get(self._places.get(name, ""), 0)

    def for_columns(self, columns: Columns) -> "CsvSource":
        """Refuse what would be misread in the columns that are used."""
        named = {*(columns.features or ()), *(columns.keep or ())}
        if self.dialect.has_commented_names and any(isinstance(n, Integral) for n in named):
            # The user chooses columns by position, so the comment above the rows was no header.
            return CsvSource(self._file, replace(self._options, header=False)).for_columns(columns)
        features = set(() if columns.fitted_names else columns.features or ())
        lacks_a_name = not named <= self.types.keys()
        for name, kind in self.types.items():
            is_used = columns.keep is None or name in named
            if "\ufffd" in str(name) and (is_used or lacks_a_name):
                raise InputError(f"The name {name!r} {self._not_utf8()}")
            is_feature = name in features or len(self.types) == 1
            if name in columns.numbered:
                continue
            if is_used and kind in TEXT:
                self._refuse_undecoded(name)
                self._refuse_text(name, is_feature and not columns.fitted_names)
            elif is_feature and columns.takes_indices and kind == pa.int64():
                self._refuse_bit_strings(name)
        return self

    def _named(self, batch: Any, names: list[Any]) -> Any:
        if self.dialect.names is not None:
            return batch.rename_columns(names)
        return dict(zip(names, batch.columns, strict=True)) or batch

    def _chunks(self, name: Hashable) -> Iterator[tuple[int, pa.Array]]:
        """Yield a column's values in parts, each after the number of its first row."""
        batches = super().scan(0, self.rows, [self._places[name]], self.rows)
        return zip(self._starts.tolist(), (batch.column(0) for batch in batches), strict=False)

    def _not_utf8(self) -> str:
        advice = self._options.advice({"encoding": "cp1252"})
        return f"is not UTF-8. Name the file's encoding. For a Western European one, {advice}."

    def _refuse_undecoded(self, name: Hashable) -> None:
        for start, chunk in self._chunks(name) if self.types[name] == pa.binary() else ():
            for row, value in enumerate(chunk.to_pylist(), start):
                if value.decode(errors="replace").encode() != value:
                    problem = f"{value[:60]!r} {self._not_utf8()}"
                    raise RowError(row, problem, column=name, file=self._file.name)

    def _refuse_text(self, name: Hashable, is_feature: bool) -> None:
        """Name the first text in a column of features, or in one that begins with mostly numbers.

        Whole numbers beside several plain words are classes, as with 1 to 22, X and Y.
        """
        first: tuple[int, str] | None = None
        words, could_be_classes = 0, not is_feature
        for start, chunk in self._chunks(name):
            chunk, is_number, is_null = self.dialect.sort_cells(chunk)
            is_text = pc.invert(pc.or_(is_number, is_null))
            if not (is_feature or start) and is_number.true_count <= 4 * is_text.true_count:
                return
            if first is None and (row := pc.index(is_text, True).as_py()) >= 0:
                first = start + row, chunk[row].as_py()
            words += is_text.true_count
            could_be_classes &= not pc.match_substring_regex(chunk, r"^(\d*|\pL+)$").false_count
            if first and not could_be_classes:
                break
        if first is None or (could_be_classes and words > 1):
            return
        row, text = first
        advice = "Mend it, remove its line if that is a total, or leave the column out"
        marks = {d: t for d, t in MARKS[::-1] if re.match(number_pattern(d, t), text)}
        if marks:
            choices = ({"decimal": d, "thousands": t or None} for d, t in sorted(marks.items()))
            advice = f"If it is one, {self._options.advice(*choices)}"
        raise RowError(row, f"{text[:60]!r} is not a number. {advice}.", column=name)

    def _refuse_bit_strings(self, name: Hashable) -> None:
        """As an index, 0011 could be 3 or 11. Only the text shows its zeros, so parse it again."""
        digits = (chunk.cast(pa.string()) for _, chunk in self._chunks(name))
        if any(pc.match_substring_regex(chunk, "[^01]").true_count for chunk in digits):
            return
        texts = CsvSource(self._file, replace(self._options, texts=[name]))
        for start, chunk in texts._chunks(name):
            if (row := pc.index(pc.match_substring_regex(chunk, "^0+1[01]"), True).as_py()) >= 0:
                problem = (
                    f"{chunk[row].as_py()!r} looks like bits, but basis takes a decimal index. "
                    "Write the index, or give each bit a column and pass presets.BasisEmbedding()."
                )
                raise RowError(start + row, problem, column=name)


def shared_texts(sources: Sequence[CsvSource]) -> set[Hashable]:
    """Return the columns that all these files must read as text, for each to have one type."""
    widths = {len(s.types): s._file.name for s in sources if s.dialect.names is None}
    if len(widths) > 1:
        counts = " and ".join(f"{name} has {width} columns" for width, name in widths.items())
        raise InputError(f"{counts}, and no header tells which belong together. Add headers.")
    pairs = {pair for source in sources for pair in source.types.items()}
    kinds = Counter(name for name, kind in pairs if kind != pa.null())
    return {n for n, kind in pairs if kind in TEXT or (kind == pa.bool_() and kinds[n] > 1)}


def _distinct(names: Sequence[str]) -> list[str]:
    """Number every column whose name is repeated, so that the bare name picks none of them."""
    counts, seen, distinct = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if counts[name] == 1 else f"{name} ({seen[name]})")
    return distinct
