"""Files as sources. Each names its file in errors, and adds the columns that its folders give."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from qloader.data.columns.batches import form_of, row_count
from qloader.data.columns.choice import Columns
from qloader.data.sources.base import REQUESTS_AT_ONCE, BuiltinSource
from qloader.data.sources.files.csv import CsvSource, shared_texts
from qloader.data.sources.files.file import File
from qloader.data.sources.files.formats import open_file
from qloader.data.sources.files.parquet import ParquetSource
from qloader.data.sources.files.parser import TEXT
from qloader.data.sources.files.partitions import partitions
from qloader.data.sources.files.paths import find_files
from qloader.data.sources.files.text import TextOptions
from qloader.data.sources.files.urls import redact
from qloader.data.sources.origins import Origin
from qloader.data.spans import Rows
from qloader.errors import naming_file
from qloader.support.threads import map_in_threads


def open_files(paths: Sequence[str], keywords: Mapping[str, Any]) -> list[BuiltinSource]:
    """Open paths, globs, folders and URLs. The keywords are those of `Data`, for text files."""
    options = TextOptions(list(map(redact, paths)) if paths[1:] else redact(paths[0]), **keywords)
    files = find_files(paths)
    budget = BuiltinSource.digest_bytes // len(files)
    folders = partitions(files)

    def opened(index: int, options: TextOptions = options) -> FileSource:
        opener = partial(open_file, options=options, among=files)
        return FileSource(files[index], folders[index], opener, budget)

    if files[0].is_local or len(files) == 1:
        sources = list(map(opened, range(len(files))))
    else:
        sources = map_in_threads(opened, range(len(files)), REQUESTS_AT_ONCE)

    # A column that is text in one text file is text in all, so the others are parsed again.
    parsed = {i: s._source for i, s in enumerate(sources) if isinstance(s._source, CsvSource)}
    texts = shared_texts([source for source in parsed.values() if len(source)])
    for index, source in parsed.items():
        if any(kind not in TEXT for name, kind in source.types.items() if name in texts):
            sources[index] = opened(index, replace(options, texts=texts))
    return [*sources]


class FileSource(BuiltinSource):
    """Wraps a format's source, and refuses to read from it once the file has changed."""

    def __init__(
        self,
        file: File,
        partition: dict[str, Any],
        opener: Callable[[File], BuiltinSource],
        budget: int,
    ) -> None:
        self._file, self._folders, self._opener, self.digest_bytes = file, partition, opener, budget
        self._columns: Columns | None = None
        self.file_name = file.name
        with naming_file(file.name), file.reading():
            self._wrap(opener(file))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file again, as its mappings and handles cannot be sent."""
        arguments = self._file, self._folders, self._opener, self.digest_bytes
        return _reopened, (self._columns, *arguments)

    def for_columns(self, columns: Columns) -> BuiltinSource:
        chosen = object.__new__(FileSource)  # `copy` would open the file again
        vars(chosen).update(vars(self), _columns=columns)
        with naming_file(self.file_name), self._file.reading():
            chosen._wrap(self._source.for_columns(columns))
        return self if chosen._source is self._source else chosen

    def _wrap(self, source: BuiltinSource) -> None:
        self._source, self.rows, self.row_groups = source, len(source), source.row_groups
        self.is_remote, self.has_random_access = not self._file.is_local, source.has_random_access
        self.skips_gaps, self.blank_rows = source.skips_gaps, source.blank_rows
        example = source.example_batch
        names = example.schema.names if isinstance(example, pa.Table) else example
        self._partition = {
            name: value
            for name, value in self._folders.items()
            if form_of(example) is dict and name not in names
        }
        self.example_batch = self._with_partition(example, list(self._partition))

    def scan_rows(self, rows: Rows, names: list[Hashable], step: int) -> Iterator[Any]:
        with self._file.reading():
            self.check_mapping()  # a mapping past the file's end would kill the process
            for batch in self._source.scan_rows(rows, names, step):
                self._file.check_unchanged()
                yield self._with_partition(batch, names)
                self.check_mapping()

    def first_rows(self, names: list[Hashable]) -> Iterator[Any]:
        with self._file.reading():
            for batch in self._source.first_rows(names):
                yield self._with_partition(batch, names)

    def origins(self, rows: Rows) -> Iterator[Origin]:
        path = self._file.path
        yield Origin((self.file_name, path) if self.is_remote else os.path.realpath(path), rows)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()
        if self.is_remote:  # an HTTP server shows its ETag only with a response
            with self._file.reading(), self._file.open() as file:
                file.read(1)

    def check_mapping(self) -> None:
        if not isinstance(self._source, ParquetSource):
            self._file.check_unchanged()

    def check_sizes(self, sizes: Mapping[Hashable, int]) -> None:
        self._source.check_sizes(sizes)

    def stored_bytes(self, name: Hashable) -> int:
        return self._source.stored_bytes(name)

    def held_bytes(self, names: list[Hashable], row_bytes: int) -> int:
        return self._source.held_bytes(names, row_bytes)

    def digest(self, names: list[Hashable], row_bytes: int) -> bytes:
        footer = getattr(self._source, "footer_bytes", 0)
        folders = {name: partition.hashed for name, partition in self._partition.items()}
        return self._file.digest(self.digest_bytes, footer) + repr(folders).encode()

    def _with_partition(self, batch: Any, names: Sequence[Hashable]) -> Any:
        for name, (value, _) in self._partition.items():
            if name in names:
                column = pa.repeat(value, row_count(batch))
                is_arrow = not isinstance(batch, Mapping)
                batch = batch.append_column(name, column) if is_arrow else {**batch, name: column}
        return batch


def _reopened(columns: Columns | None, *arguments: Any) -> BuiltinSource:
    source = FileSource(*arguments)
    return source if columns is None else source.for_columns(columns)
