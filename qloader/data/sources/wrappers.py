"""Notice changes to the data sets that the loader looks through, to read what lies under them."""

from collections.abc import Hashable, Iterable, Iterator
from copy import copy
from typing import Any

import numpy as np
from torch.utils.data import Subset

from qloader.data.sources.originals import changed_error
from qloader.support.libraries import is_instance


class Wrappers:
    """What chose and made a data set's rows when it was opened."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._parts = [(name, copy(v) if name == "indices" else v) for name, v in _parts(dataset)]

    def check(self, names: Iterable[Hashable]) -> None:
        """Raise if any of it differs, which changes the rows of every column."""
        for (name, before), (_, now) in zip(self._parts, _parts(self._dataset), strict=True):
            if not (_are_equal(before, now) if name == "indices" else before is now):
                raise changed_error(f"The {type(self._dataset).__name__}'s {name!r}")


def _parts(dataset: Any) -> Iterator[tuple[str, Any]]:
    while type(dataset) is Subset:
        yield "indices", _comparable(dataset.indices)
        yield "dataset", (dataset := dataset.dataset)
    if is_instance(dataset, "datasets.Dataset"):
        yield "transform", dataset.format["format_kwargs"].get("transform")


def _comparable(indices: Any) -> Any:
    """To compare a list or a range takes far less time than to make an array of it."""
    return indices if isinstance(indices, list | range) else np.asarray(indices)


def _are_equal(one: Any, other: Any) -> bool:
    are_plain = type(one) is type(other) is not np.ndarray
    return one == other if are_plain else np.array_equal(one, other)
