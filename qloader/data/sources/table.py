"""Sources as the loader sees them: chosen rows and columns, converted to blocks."""

from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

from qloader.data.columns.batches import concat_rows
from qloader.data.columns.block import Block
from qloader.data.columns.choice import Columns
from qloader.data.columns.converter import BLOCK_BYTES, Converter
from qloader.data.sources.base import PROBE_ROWS, BuiltinSource
from qloader.data.sources.chain import Chain, Piece
from qloader.data.sources.fingerprint import short_hash
from qloader.data.sources.selection import Selection
from qloader.data.spans import Rows, Spans
from qloader.errors import InputError
from qloader.support.caching import cached_property
from qloader.support.ranges import steps

OBJECT_BYTES = 256  # the estimate for an object that the user's code makes


class Table:
    """A chain, a selection and a converter. Making one reads at most the sources' first rows."""

    def __init__(
        self,
        name: str,
        sources: Sequence[BuiltinSource],
        columns: Columns,
        selection: Selection | None = None,
    ) -> None:
        self.name = name  # for `repr` and errors; holds no credentials
        self.chain = chain = Chain([source.for_columns(columns) for source in sources])
        if selection is not None and list(chain.edges) != list(Chain(sources).edges):
            raise InputError(
                f"The features have {len(chain)} rows, but the rows of {name} were chosen from "
                "columns of another length. Pass a dict of the arrays that belong together to Data."
            )
        self.is_chosen = selection is not None
        self.selection = Selection(chain.visible_rows()) if selection is None else selection
        self.is_stable = all(source.is_stable for source in chain.sources)
        self.converter = self._learn(columns)

    def __len__(self) -> int:
        """The rows in an epoch."""
        return len(self.selection)

    @property
    def is_read_on_demand(self) -> bool:
        chain = self.chain
        return chain.has_random_access and chain.sources[0].is_read_on_demand(self.converter.names)

    @property
    def decoder_bytes(self) -> int:
        """What a `read` may hold besides blocks of the usual size."""
        names, row_bytes = self.converter.names, self.converter.working_bytes
        held = max(source.held_bytes(names, row_bytes) for source in self.chain.sources)
        return held + 2 * (self.converter.block_bytes - BLOCK_BYTES)

    def read(self, rows: Rows) -> Iterator[Piece]:
        return self.chain.read(rows, self.converter.names, self.converter.block_rows)

    def convert(self, piece: Piece) -> Block:
        with self.chain.blaming(piece.numbers):
            return self.converter.block(piece.batch, piece.numbers)

    def version(self) -> object:
        """A value that stays equal only while no row is edited in place."""
        names, step = self.converter.names, 4 * self.converter.block_rows
        return self.chain.version(self.selection.distinct[0], names, step)

    def in_place(self) -> Block | None:
        """All rows as a view of the user's own memory, where converting them takes no copy."""
        converter, (source, *others) = self.converter, self.chain.sources
        columns = converter.columns
        is_changed = columns.transformer is not None or columns.fill_null is not None
        if others or is_changed or columns.takes_states or len(converter.features) != 1:
            return None
        batch = source.in_place(converter.names)
        return None if batch is None else converter.block(batch)

    def refitted(self) -> Self:
        """The table with its transformer as that is fitted now."""
        if (converter := self.converter.refitted()) is self.converter:
            return self
        other = copy(self)
        other.converter, before = converter, self.converter
        if (converter.width, converter.working_bytes) != (before.width, before.working_bytes):
            vars(other).pop("identity", None)
        return other

    @cached_property
    def identity(self) -> dict[str, Any]:
        """A few JSON values that change with the data, but not with the folder that holds it."""
        # Release 0.2 numbered blank rows too, so its checkpoints must not pass for current ones.
        blank_rows = sum(sum(source.blank_rows) for source in self.chain.sources)
        return self.identity_of(self.selection) | ({"blank_rows": blank_rows} if blank_rows else {})

    def identity_of(self, selection: Selection) -> dict[str, Any]:
        content = self.chain.digest(self.converter.names, self.converter.working_bytes)
        if self.is_chosen:
            content = short_hash([content.encode(), selection.digest()])
        return {"width": self.converter.width, "rows": len(selection), "content": content}

    @cached_property
    def sample_digests(self) -> dict[str, str]:
        """Hashes of the first rows that the user's code makes, for the ranks to compare."""
        return self.chain.sample_digests(self.converter.names)

    def _learn(self, columns: Columns) -> Converter:
        chain, (first, *others) = self.chain, self.chain.sources
        if first.batch_container is not None:
            columns = replace(columns, features=None)
        rows = self.selection.rows if chain.has_random_access else self.selection.distinct[0]
        with chain.blaming(rows):
            example = first.example_batch if len(self) else {}
            converter = Converter(columns, example, lambda names: self._first_rows(rows, names))
        converter.container = first.batch_container or converter.container
        if not len(self):
            return converter

        schema = getattr(example, "schema", None)
        for source, start in zip(others, chain.edges[1:].tolist(), strict=False):
            if schema is None or getattr(source.example_batch, "schema", None) != schema:
                with chain.blaming(Spans.between(start, len(chain))):
                    converter.admit(source.example_batch)
        for source, start in zip(chain.sources, chain.edges.tolist(), strict=False):
            with chain.blaming(Spans.between(start, len(chain))):
                source.check_sizes(converter.sizes())
        # Ranks that disagreed about a row's size would disagree about whose rows are whose.
        for name, size in converter.object_bytes.items():
            stored = sum(source.stored_bytes(name) for source in chain.sources) // len(chain)
            converter.object_bytes[name] = max(size, stored) if self.is_stable else OBJECT_BYTES
        return converter

    def _first_rows(self, rows: Rows, names: list[Hashable]) -> Iterator[Any]:
        chain = self.chain
        if isinstance(rows, Spans) and len(rows) == len(chain):
            for source in filter(len, chain.sources):
                yield from source.first_rows(names)
        else:
            for start, stop in steps(0, len(rows), PROBE_ROWS):
                pieces = chain.read(rows[start:stop], names, PROBE_ROWS**2)
                yield concat_rows([piece.batch for piece in pieces])
