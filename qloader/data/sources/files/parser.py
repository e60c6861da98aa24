"""Have pyarrow parse the pieces of a text file side by side, and find each column's type."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qloader.data.sources.files import dialect, text
from qloader.data.sources.files.dialect import csv
from qloader.data.sources.files.file import File
from qloader.errors import RowError
from qloader.support.threads import ThreadGroup, usable_cores

TEXT = (pa.string(), pa.binary())  # the second is text that is not UTF-8
_PLAIN = {pa.null(), pa.int64(), pa.float64(), pa.bool_(), *TEXT}
_MOST_THREADS = 6  # as each takes some 25 MB
_COLUMNS_A_PIECE = 2048  # each column costs time in each call, so wider pieces are parsed together
_MOST_JOINED = 8
_WRAPPING_HEX = "0[xX][89a-fA-F][0-9a-fA-F]{15}"  # Arrow would make it a negative number

Types = dict[str, pa.DataType]
Parsed = tuple[pa.Table, list[int]]  # a table, and how many of its rows each piece gave


class Parser:
    """Names the columns by position. An error counts rows in its piece; `write` adds the rest."""

    def __init__(self, file: File, options: text.TextOptions) -> None:
        self._file, self._options = file, options
        self.dialect = dialect.find_dialect(text.first_lines(file, options), options)
        self._places = list(map(str, range(self.dialect.width)))
        self._delimiter = " " if self.dialect.sep == text.BLANKS else self.dialect.sep
        self._joined = min(self.dialect.width // _COLUMNS_A_PIECE + 1, _MOST_JOINED)
        names = self.dialect.names or range(self.dialect.width)
        self.schema = pa.schema(
            (place, pa.string() if name in options.texts else pa.null())
            for place, name in zip(self._places, names, strict=True)
        )

    def write(self, path: str) -> bool:
        """Write the rows as an Arrow file, or else widen `schema` to fit all and return False."""
        self.blank_rows: list[int] = []
        groups, rows = self._groups(), 0
        first = [self._parsed(self.schema, next(groups, [b""]))]
        self.schema = schema = first[0][0].schema
        self.row_groups: list[int] = []
        self.text_bytes = {field.name: 0 for field in schema if field.type == pa.string()}
        threads = min(usable_cores(), _MOST_THREADS) // self._joined
        try:
            with pa.ipc.new_file(path, schema) as writer, ThreadGroup() as group:
                rest = group.map(partial(self._parsed, schema), groups, threads)
                for table, sizes in chain(first, rest):
                    first.clear()
                    rows += len(table)
                    if table.schema != schema:
                        self.schema = pa.schema(map(_wider, self.schema, table.schema))
                    elif self.schema is schema and len(table):
                        writer.write_table(table.combine_chunks())
                        self.row_groups += filter(None, sizes)
                        for place in self.text_bytes:
                            self.text_bytes[place] += table[place].nbytes
        except RowError as error:
            error.row += rows
            raise
        return self.schema is schema

    def _groups(self) -> Iterator[list[bytes]]:
        start, sep = self.dialect.start, self.dialect.sep
        pieces = text.pieces(self._file, self._options, start, sep, self.blank_rows)
        return iter(lambda: list(islice(pieces, self._joined)), [])

    def _parsed(self, schema: pa.Schema, pieces: list[bytes]) -> Parsed:
        table = self._table(schema, b"".join(pieces))
        if len(pieces) == 1:
            return table, [len(table)]
        sizes = [sum(map(bool, piece.splitlines())) for piece in pieces]
        if sum(sizes) != len(table):
            sizes = [len(self._table(schema, piece)) for piece in pieces]
        return table, sizes

    def _table(self, schema: pa.Schema, piece: bytes) -> pa.Table:
        """Parse a piece with these types, or with wider ones if it needs them."""
        if self.dialect.sep == text.BLANKS:
            piece = self._mended(piece)
        if not piece.lstrip(b"\r\n" if self.dialect.width > 1 else b""):
            return schema.empty_table()
        try:
            table = self._typed(schema, piece)
        except pa.ArrowInvalid:
            if not (piece := self._mended(piece)):
                return schema.empty_table()
            table = self._typed(schema, piece)

        for index in (i for i, kind in enumerate(table.schema.types) if kind in TEXT):
            column = table.column(index)
            letters = b"".join(chunk.buffers()[2] for chunk in column.chunks)
            if b"\n" in letters or b"\r" in letters:
                # A stray quote that swallows a line end takes a row's separators with it.
                most = pc.max(pc.count_substring(column, self._delimiter)).as_py()
                if most >= self.dialect.width - 1 or letters.endswith(b"\n"):
                    self._mended(piece)  # only for its errors
            may_be_padded = column.type == pa.string() and b" " in letters
            if may_be_padded and pc.any(is_padded := pc.starts_with(column, " ")).as_py():
                column = pc.if_else(is_padded, pc.ascii_trim(column, " "), column)
                table = table.set_column(index, self._places[index], column)
        return table

    def _typed(self, schema: pa.Schema, piece: bytes) -> pa.Table:
        """The types are numbers, booleans, or else text. Ragged rows raise `ArrowInvalid`."""
        if set(schema.types) != {pa.null()}:
            with suppress(pa.ArrowInvalid):
                if not _may_wrap(piece, table := self._read(piece, schema)):
                    return table

        texts = {field.name: pa.binary() for field in schema if field.type in TEXT}
        may_wrap = _may_wrap(piece, table := self._read(piece, texts))
        columns = dict(zip(self._places, table.columns, strict=True))
        # Dates stay as they are typed, and so do ids that no type of number holds.
        doubtful = [
            place
            for place, column in columns.items()
            if column.type not in _PLAIN
            or (column.type == pa.int64() and may_wrap)
            or (column.type == pa.float64() and (pc.max(column).as_py() or 0) >= 2**63)
        ]
        typed = self._read(piece, dict.fromkeys(doubtful, pa.string())) if doubtful else None
        for place, column in columns.items():
            if place in texts:
                with suppress(pa.ArrowInvalid):
                    columns[place] = column.cast(pa.string())
            elif column.type == pa.string():
                columns[place] = self._as_numbers(column)
            elif typed and typed[place].type == pa.string():
                is_id = pc.all(pc.ascii_is_decimal(typed[place])).as_py()
                wraps = pc.any(pc.match_substring_regex(typed[place], _WRAPPING_HEX)).as_py()
                if wraps or column.type not in _PLAIN or (is_id and column.type == pa.float64()):
                    columns[place] = typed[place]
        table = pa.Table.from_arrays(list(columns.values()), self._places)
        wider = pa.schema(map(_wider, schema, table.schema))
        return table if table.schema == wider else table.cast(wider, safe=False)

    def _as_numbers(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Convert a column whose numbers Arrow took for text, for their marks or padded nulls."""
        decimal, thousands = self.dialect.decimal, self.dialect.thousands
        cells, is_number, is_null = self.dialect.sort_cells(column)
        if not pc.all(pc.or_(is_null, is_number)).as_py():
            return column
        if not pc.any(is_number).as_py():
            return pa.chunked_array([pa.nulls(len(column))])
        cells = pc.if_else(is_null, pa.nulls(len(column), pa.string()), cells)
        for old, new in ((thousands, ""), (decimal, "."), ("\u2212", "-")):
            cells = pc.replace_substring(cells, old, new) if old else cells
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
        return cells.cast(pa.float64())

    def _read(self, piece: bytes, types: pa.Schema | Types) -> pa.Table:
        def present(*words: str) -> list[str]:
            """Arrow indexes these words anew for each column, so a wide piece gets only its own."""
            is_narrow = self._joined == 1
            return [word for word in words if is_narrow or all(c in piece for c in word.encode())]

        return pa.csv.read_csv(
            pa.py_buffer(piece),
            pa.csv.ReadOptions(
                use_threads=False, block_size=len(piece) + 1, column_names=self._places
            ),
            pa.csv.ParseOptions(
                delimiter=self._delimiter,
                # In a file of one column, an empty line is a row whose value is missing.
                ignore_empty_lines=len(self._places) > 1,
            ),
            pa.csv.ConvertOptions(
                column_types=types,
                decimal_point=self.dialect.decimal,
                null_values=present(*dialect.NULLS),
                true_values=present("True", "TRUE", "true"),
                false_values=present("False", "FALSE", "false"),
            ),
        )

    def _mended(self, piece: bytes) -> bytes:
        """Write a piece again without comments and spare blanks, or name the row that is wrong."""
        lines = io.StringIO(piece.decode(errors="surrogateescape"), newline="").readlines()
        sep, width, rows = self.dialect.sep, self.dialect.width, list[list[str]]()
        for cells, start, stop in dialect.records(lines, sep):
            line = lines[start].rstrip("\r\n")
            if stop - start > 1 or cells[-1].endswith("\n"):
                self._check_quotes(len(rows), lines[start:stop])
            is_full = len(cells := dialect.fitted(cells, width, sep)) == width
            is_note = dialect.COMMENT.match(line) or not line.strip()
            if is_note and (not is_full or self._delimiter == " "):
                continue
            if not is_full:
                problem = f"has {len(cells)} fields where the others have {width}"
                raise RowError(len(rows), f"{line[:60]!r} {problem}. Mend it, or remove it.")
            rows.append(cells)
        csv.writer(mended := io.StringIO(), delimiter=self._delimiter).writerows(rows)
        return mended.getvalue().encode(errors="surrogateescape")

    def _check_quotes(self, row: int, lines: list[str]) -> None:
        """Refuse a value of several lines if it is not closed, or each line could be a row."""
        sep, shown = self._delimiter, repr(lines[0].rstrip()[:60])
        number = re.compile(dialect.number_pattern(self.dialect.decimal, "")).match
        split = (line.rstrip("\r\n").split(sep) for line in lines if line.strip())
        are_rows = all(
            len(cells) == self.dialect.width and any(map(number, cells)) for cells in split
        )
        advice = "Close it, or remove it"
        if are_rows:
            header = "" if self.dialect.names else ", header=None"
            line = f"pandas.read_csv({self._file.name!r}, sep={sep!r}, quoting=3{header})"
            advice = f"If quotes are plain text in this file, pass {line} as the source"
        else:
            with suppress(csv.Error):
                list(csv.reader(lines, delimiter=sep, strict=True))
                return
        raise RowError(row, f"a quote in {shown} is not closed on its line. {advice}.")


def _may_wrap(piece: bytes, table: pa.Table) -> bool:
    """Whether a negative integer may stand for hexadecimal digits. The cheap tests come first."""
    prefixes = [b"0" + letter for letter in (b"x", b"X") if letter in piece]
    integers = (column for column in table.itercolumns() if column.type == pa.int64())
    has_negatives = prefixes and any((pc.min(column).as_py() or 0) < 0 for column in integers)
    return bool(has_negatives) and any(prefix in piece for prefix in prefixes)


def _wider(one: pa.Field, other: pa.Field) -> pa.Field:
    kinds = {one.type, other.type} - {pa.null()}
    if len(kinds) < 2:
        return other if one.type == pa.null() else one
    if kinds == {pa.int64(), pa.float64()}:
        return one.with_type(pa.float64())
    return one.with_type(pa.binary() if pa.binary() in kinds else pa.string())
