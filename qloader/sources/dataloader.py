"""A user's own `DataLoader`, whose batches, order and split are kept as they are."""

import random
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from qloader.arrays import Numbers, Stacked
from qloader.columns import Columns
from qloader.errors import InputError
from qloader.sources.samples import can_restart
from qloader.sources.streams import BatchStream


class LoaderStream(BatchStream):
    """A `DataLoader`, with one block for each of its batches."""

    batched = already_split = True

    def __init__(self, loader: DataLoader, columns: Columns) -> None:
        self._loader, self._columns = loader, columns
        self._restored: dict[str, Any] = {}
        samplers: list[Any] = [getattr(loader.batch_sampler, "sampler", None), loader.sampler]
        # torch's random samplers have this attribute, which is None for the global generator.
        generators = [s.generator for s in samplers if hasattr(s, "generator")]
        generators = [torch.default_generator if g is None else g for g in generators]
        self._generator = next((g for g in generators if isinstance(g, torch.Generator)), None)

        dataset = loader.dataset
        restarts = can_restart(dataset) if isinstance(dataset, IterableDataset) else True
        owners = {id(o): o for o in (loader, loader.batch_sampler, *samplers, dataset)}
        super().__init__(
            "DataLoader",
            self._pass,
            columns,
            restarts=restarts,
            peek=self._peek if restarts else None,
            owners=list(owners.values()),
        )
        for name, reader in self.converter.kept.items():
            if isinstance(reader, Numbers):
                self.converter.kept[name] = Stacked(reader.shape, reader.dtype, is_feature=False)
        with suppress(TypeError):
            self.length = len(loader)

    def own_order(self) -> dict[str, Any]:
        if self._restored or self._generator is None:
            return super().own_order() | self._restored
        state = b64encode(zlib.compress(self._generator.get_state().numpy().tobytes())).decode()
        return super().own_order() | {"random": state, "warm": self._loader._iterator is not None}

    def restore(self, own_order: Mapping[str, Any]) -> None:
        super().restore(own_order)
        self._restored = {key: own_order[key] for key in ("random", "warm") if key in own_order}

    def _pass(self) -> Iterator[Any]:
        saved, self._restored = self._restored, {}
        if not saved or self._generator is None:
            yield from self._batches(self._loader)
            return
        users_state = torch.get_rng_state()
        # Persistent workers draw a seed when they start, and none in later epochs.
        self._loader._iterator = iter(self._loader) if saved["warm"] else None
        state = bytearray(zlib.decompress(b64decode(saved["random"])))
        self._generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
        first = list(islice(rest := self._batches(self._loader), 1))  # this draws the order
        torch.set_rng_state(users_state)
        yield from first
        yield from rest

    def _peek(self) -> Iterator[Any]:
        # A copy without workers of its own, or persistent ones would count this as an epoch.
        loader = copy(self._loader)
        loader._iterator = None
        with _same_random_state(loader.generator, self._generator):
            first = list(islice(rest := self._batches(loader), 1))
        yield from first
        yield from rest

    def _batches(self, loader: DataLoader) -> Iterator[Any]:
        is_default = loader.collate_fn is default_collate
        return (_as_batch(batch, is_default, self._columns) for batch in loader)


@contextmanager
def _same_random_state(*generators: torch.Generator | None) -> Iterator[None]:
    """Undo a look at the first batch, so that a seeded run has the order it would have had."""
    states = {g: g.get_state() for g in (torch.default_generator, *generators) if g is not None}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states.items():
            generator.set_state(state)


def _as_batch(batch: Any, is_default: bool, columns: Columns) -> Any:
    if isinstance(batch, Mapping):
        return {n: _rows_first(c) if is_default else c for n, c in columns.narrow(batch).items()}
    if not isinstance(batch, list) or not batch:
        return batch
    if columns.features is None and is_default and _could_be_one_row(batch):
        raise InputError(
            f"The DataLoader's samples are {len(batch)} separate numbers, which could be one row "
            "of features or several columns. Return a tensor for each sample, or pass features=0."
        )
    if columns.features is None and not is_default and _could_be_samples(batch):
        raise InputError(
            "The DataLoader gives lists whose items could be samples or columns. "
            "Use a collate_fn that stacks the samples, or pass features=0 if they are columns."
        )
    return tuple(map(_rows_first, batch) if is_default else batch)


def _could_be_one_row(batch: list[Any]) -> bool:
    if not all(isinstance(column, Tensor) and column.ndim == 1 for column in batch):
        return False
    alike = len({column.dtype for column in batch}) == 1
    return len(batch) > 2 or (len(batch) == 2 and alike and batch[0].is_floating_point())


def _could_be_samples(batch: list[Any]) -> bool:
    return len({(type(item), getattr(item, "shape", None)) for item in batch}) == 1


def _rows_first(column: Any) -> Any:
    """Undo `default_collate`, which turns rows that are lists or dicts into such of columns."""
    if isinstance(column, Mapping) and column:
        rows = zip(*map(_rows_first, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    is_nested = isinstance(column, list | tuple) and column
    if not (is_nested and isinstance(column[0], Tensor | list | tuple | Mapping)):
        return column
    parts = [_rows_first(part) for part in column]
    if all(isinstance(part, Tensor) and part.shape == parts[0].shape for part in parts):
        return torch.stack(parts, dim=1)
    return [list(row) for row in zip(*parts, strict=True)]
