"""A user's own `DataLoader`, whose batches, order and split are kept as they are."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from qloader.columns import Columns
from qloader.errors import InputError
from qloader.sources.samples import can_restart
from qloader.sources.streams import BatchStream


def open_dataloader(loader: DataLoader, columns: Columns) -> BatchStream:
    """Read a `DataLoader`, one block for each of its batches."""
    is_default = loader.collate_fn is default_collate

    def batches(source: DataLoader) -> Iterator[Any]:
        return (_as_batch(batch, is_default, columns) for batch in source)

    def peek() -> Iterator[Any]:
        with _same_random_state(loader):
            # A copy, or persistent workers would count this as their first epoch.
            first = list(islice(rest := batches(copy(loader)), 1))
        yield from first
        yield from rest

    restarts = can_restart(loader.dataset) if isinstance(loader.dataset, IterableDataset) else True
    stream = BatchStream(
        "DataLoader",
        lambda: batches(loader),
        columns,
        restarts=restarts,
        peek=peek if restarts else None,
    )
    stream.batched = stream.already_split = True
    with suppress(TypeError):
        stream.length = len(loader)
    return stream


@contextmanager
def _same_random_state(loader: DataLoader) -> Iterator[None]:
    """Undo a look at the first batch, so that a seeded run has the order it would have had."""
    owners = [loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
    generators = [torch.default_generator, *(getattr(o, "generator", None) for o in owners)]
    states = {g: g.get_state() for g in generators if isinstance(g, torch.Generator)}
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
    """Undo `default_collate`, which turns rows that are lists into a list of columns."""
    if isinstance(column, list) and column and isinstance(column[0], Tensor | list):
        parts = [_rows_first(part) for part in column]
        if all(isinstance(part, Tensor) for part in parts):
            return torch.stack(parts, dim=1)
    return column
