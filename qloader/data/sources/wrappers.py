"""Notice changes to the data sets that the loader looks through, to read what lies under them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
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
        self._parts = [(name, copy(items), same) for name, items, same in _parts(dataset)]
        self._change: str | None = None  # the part that had changed when the loader was copied

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the loader has its own rows, and needs only to know whether they are old."""
        return {"_dataset": None, "_parts": [], "_change": self._changed_part()}

    def check(self, names: Iterable[Hashable]) -> None:
        """Raise if any part differs, whichever columns are used."""
        if part := self._changed_part():
            raise changed_error(part)

    def _changed_part(self) -> str | None:
        if self._dataset is None:
            return self._change
        parts = zip(self._parts, _parts(self._dataset), strict=True)
        changed = (name for (name, before, same), (_, now, _) in parts if not same(before, now))
        return next(changed, None)


def _parts(dataset: Any) -> Iterator[tuple[str, Any, Callable[[Any, Any], bool]]]:
    """Each part's name, its items, and what tells whether later items are the same."""
    while type(dataset) is Subset:
        # To compare a list or a range takes far less time than to make an array of it.
        is_plain = isinstance(indices := dataset.indices, list | range)
        yield "Subset.indices", indices if is_plain else np.asarray(indices), _same_values
        dataset = dataset.dataset
        yield "Subset.dataset", [dataset], _same_objects
    if is_instance(dataset, "datasets.Dataset"):
        transform = dataset.format["format_kwargs"].get("transform")
        yield "The data set's transform", [transform], _same_values
    else:
        # A subclass's property may make new tensors at each look.
        yield "TensorDataset.tensors", list(vars(dataset).get("tensors", ())), _same_objects


def _same_values(one: Any, other: Any) -> bool:
    are_plain = type(one) is type(other) is not np.ndarray
    return one == other if are_plain else np.array_equal(one, other)


def _same_objects(one: list[Any], other: list[Any]) -> bool:
    return list(map(id, one)) == list(map(id, other))
