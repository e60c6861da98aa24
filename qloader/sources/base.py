"""The two kinds of source, which both give the later stages blocks of decoded columns."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from qloader.columns.block import Block, Column
from qloader.errors import RowError


class Source(ABC):
    """Rows to encode. Making one reads its layout, and at most its first rows."""

    name: str  # for `repr` and errors; holds no credentials
    width: int  # features per row; 0 only where the source has no rows
    row_bytes: int  # decoded size of a row; the same in every process, since the order follows it

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """A few JSON values that change with the data, but not with the folder that holds it."""

    @abstractmethod
    def assemble(self, states: Sequence[Tensor], kept: dict[Hashable, list[Any]]) -> list[Any]:
        """Build batches in the form of the source's rows from each column's batches."""

    @abstractmethod
    def locate(self, error: RowError) -> None:
        """Give an error whose row counts over the whole source its file, row and column."""

    # A stream may have an order of its own, which the loader passes on but never changes itself:
    # ranks that disagreed about it would lose rows.

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Pass an epoch that the user chose on to whatever shuffles the source."""

    def own_order(self) -> dict[str, Any]:
        """JSON values for what would decide the source's own order if a pass began now."""
        return {}

    def restore(self, own_order: Mapping[str, Any]) -> None:  # noqa: B027
        """Give the next pass a saved `own_order`, in place of any that was restored before."""


class Table(Source):
    """A source of known length, in parts that threads can read side by side."""

    part_rows: np.ndarray  # int64: the rows in each part, such as a row group; may hold zeros
    seeks: bool  # whether `read` reaches `start` without decoding the part's earlier rows
    stable: bool = True  # False where the user's code makes rows anew, so none may be reused
    decoder_bytes: int = 0  # what one `read` may hold besides its blocks, which limits threads
    resident: bool = False  # whether rows come from `find`, as a copy in a buffer gains nothing
    rounds_by_block: bool = False  # whether a row's last bits depend on where its block starts
    quick_rows: int = 1  # so many consecutive rows are not worth dividing among threads

    @abstractmethod
    def read(self, part: int, start: int, stop: int) -> Iterator[Block]:
        """Yield rows `start` to `stop` of a part, in blocks of a few MiB. Errors come located.

        Where `quick_rows` is above 1, the rows may go on into the parts that follow.
        """

    def find(self, rows: np.ndarray) -> tuple[Block, np.ndarray]:
        """Return a block that holds these rows of a `resident` table, and their places in it."""
        raise NotImplementedError


class Stream(Source):
    """A source that can only be read from its start."""

    length: int | None = None  # rows, or batches where `batched`
    batched: bool = False  # each block is one of the user's own batches, to be kept as it is
    already_split: bool | None = False  # whether it holds one rank's rows only; None if unknown
    first_row: Column | None = None  # its features, where a torch transform must be tried on them

    @abstractmethod
    def read(self, epoch: int) -> Iterator[Block]:
        """Yield every row, in blocks whose sizes follow from the data. Errors come located."""
