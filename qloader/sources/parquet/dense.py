"""Lists of one length, taken from Parquet pages as they lie there.

pyarrow builds each list value by value, from two *levels* that Parquet stores for every value.
That is most of its time. Where the levels only say that no row is null, short or long, a page
already is the matrix of features, and checking so takes microseconds.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from qloader.sources.parquet.levels import repeats, spell
from qloader.sources.parquet.pages import CODECS, Irregular, data_pages

_STORED_AS_IS = {
    "FLOAT": (pa.float32(),),
    "DOUBLE": (pa.float64(),),
    "INT32": (pa.int32(), pa.uint32()),
    "INT64": (pa.int64(), pa.uint64()),
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
# With fewer values, pyarrow is done before Python has found them.
_LEAST_IN_GROUP = 2**14
_LEAST_IN_PAGE = 2**12

_Decode: TypeAlias = Callable[[int, int], Iterator[pa.Array]]


class _Values:
    """Hands out the values of some arrays in other lengths."""

    def __init__(self, arrays: Iterator[pa.Array]) -> None:
        self._arrays = arrays
        self._rest: pa.Array | None = None

    def take(self, count: int) -> pa.Array:
        pieces = []
        while count:
            array = next(self._arrays, None) if self._rest is None else self._rest
            if array is None:
                raise Irregular
            pieces.append(array.slice(0, count))
            self._rest = array.slice(count) if len(array) > count else None
            count -= len(pieces[-1])
        return pa.concat_arrays(pieces)  # which also aligns them


@dataclass(frozen=True)
class DenseColumn:
    """A column of lists of numbers."""

    leaf: int
    item: pa.DataType
    defined: int  # the definition level of a value that is there

    @classmethod
    def of(cls, kind: pa.DataType, leaf: int, stored: Any) -> "DenseColumn | None":
        """The column of this Arrow type, if the `stored` form of its numbers is Arrow's own."""
        items = _STORED_AS_IS.get(stored.physical_type, ())
        if isinstance(kind, _LISTS) and kind.value_type in items:
            return cls(leaf, kind.value_type, stored.max_definition_level)
        return None

    def width(self, groups: Mapping[int, Any]) -> int | None:
        """The length of the lists, if these groups' footers promise a gain. Pages must prove it."""
        chunks = [group.column(self.leaf) for group in groups.values()]
        values = sum(chunk.num_values for chunk in chunks)
        width = values // max(1, sum(group.num_rows for group in groups.values()))
        # A dictionary makes most numbers smaller. Where it does not, writers soon give it up.
        stored = sum(chunk.total_uncompressed_size for chunk in chunks)
        is_plain = stored >= values * self.item.byte_width
        is_even = all(
            chunk.num_values == group.num_rows * width and chunk.compression in CODECS
            for group, chunk in zip(groups.values(), chunks, strict=True)
        )
        return width if is_plain and is_even and values >= _LEAST_IN_GROUP * len(groups) else None

    def lists(
        self, handle: pa.NativeFile, groups: Mapping[int, Any], width: int, decode: _Decode
    ) -> Callable[[int], pa.Array]:
        """Return what gives the next so many rows, or raises `Irregular` if one is in doubt.

        A group's first pages may refer to a dictionary. Their values come from pyarrow, through
        `decode(group, rows at a time)`.
        """
        values = _Values(
            array
            for group, footer in groups.items()
            for array in self._pages(handle, footer, width, partial(decode, group))
        )
        return lambda rows: pa.FixedSizeListArray.from_arrays(values.take(rows * width), width)

    def _pages(
        self,
        handle: pa.NativeFile,
        group: Any,
        width: int,
        decode: Callable[[int], Iterator[pa.Array]],
    ) -> Iterator[pa.Array]:
        seen, decoded, was_plain = 0, None, False
        last: list[pa.Array] = []  # a value waits here, as its row might go on in the next page
        row, defined = "0".ljust(width, "1"), spell(self.defined, self.defined.bit_length())
        for number, page in enumerate(data_pages(handle, group.column(self.leaf))):
            count, plain = page.entries, page.values
            if not (
                number < 4 + seen // _LEAST_IN_PAGE
                and repeats(page.repetitions, 1, count, row, seen % width)
                and repeats(page.definitions, len(defined), count, defined, 0)
            ):
                raise Irregular
            if plain is not None and len(plain) == count * self.item.byte_width:
                values = pa.Array.from_buffers(self.item, count, [None, pa.py_buffer(plain)])
                decoded, was_plain = None, True
            elif plain is None and not was_plain:
                decoded = decoded or _Values(decode(-(-count // width)))
                values = decoded.take(count)
            else:
                raise Irregular
            yield from (*last, values[:-1])
            last, seen = [values[-1:]], seen + count
        yield from last
