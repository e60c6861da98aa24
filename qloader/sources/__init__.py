"""Every kind of source, as blocks of columns."""

from typing import TYPE_CHECKING, Any

from qloader.columns.block import Block
from qloader.sources.base import Source, Stream, Table

if TYPE_CHECKING:
    from qloader.columns.choice import Columns

__all__ = ["Block", "Source", "Stream", "Table", "open_source"]


def open_source(source: Any, columns: "Columns") -> Table | Stream:
    """Recognise what the user passed, and read its layout."""
    # Imported here because the converter, which every kind uses, itself imports `Block`.
    from qloader.sources.kinds import open_any

    return open_any(source, columns)
