"""Which reader each kind of source gets."""

import os
from collections.abc import Iterable, Mapping
from io import IOBase
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from qloader.data.columns.batches import FRAMES, SERIES
from qloader.data.columns.values import has_csr_form
from qloader.data.sources.base import BuiltinSource, OwnSource, Source
from qloader.data.sources.dataloader import LoaderStream
from qloader.data.sources.huggingface import open_dataset, open_iterable
from qloader.data.sources.memory import ArraySource, frame_source
from qloader.data.sources.samples import ListSource, SampleSource, open_samples, unwrap_subset
from qloader.data.sources.stream import Stream, open_arrow_stream
from qloader.data.sources.wrappers import Wrappers
from qloader.errors import InputError
from qloader.support.libraries import is_instance


def recognise(source: Any, **text: Any) -> tuple[str, list[BuiltinSource]] | Stream:
    """Return a name and the sources behind what the user passed, or its stream.

    `text` holds the keywords that `Data` was given for text files.
    """
    paths = source if isinstance(source, list | tuple) else [source]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        # fsspec and the formats take time to import.
        from qloader.data.sources.files.source import open_files
        from qloader.data.sources.files.urls import redact

        paths = [os.fspath(path) for path in paths]
        if isinstance(source, tuple) and len(paths) > 1 and paths[0].lower().endswith(".npy"):
            raise InputError(
                "These files could hold more rows, or other columns. Pass a list of paths for "
                "rows, or a tuple of numpy.load(path, mmap_mode='r') for columns."
            )
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        return redact(paths[0]) + more, open_files(paths, text)
    if text:
        raise InputError(f"{min(text)} is for CSV and TSV files, and the source is not a path.")
    _refuse_lookalikes(source)
    base, indices = unwrap_subset(source)
    if is_instance(base, "datasets.Dataset"):
        opened = open_dataset(base if indices is None else base.select(indices))
        is_asked_for_each_row = isinstance(opened, SampleSource) and indices is None
        return "datasets.Dataset", [opened if is_asked_for_each_row else _watched(opened, source)]
    found = _in_memory(source, base, indices)
    if isinstance(found, Stream):
        return found
    found.given = base
    return type(source).__name__, [found]


def _in_memory(source: Any, base: Any, indices: Any) -> BuiltinSource | Stream:
    """`base` lies under any `Subset`s, which take `indices` from it."""
    if isinstance(source, Source):
        return source if isinstance(source, BuiltinSource) else OwnSource(source)
    if is_instance(source, "datasets.IterableDataset"):
        return open_iterable(source)
    if isinstance(source, DataLoader):
        return LoaderStream(source)
    # A subclass with its own __getitem__ may give something other than the tensors' rows.
    if getattr(type(base), "__getitem__", None) is TensorDataset.__getitem__:
        return _watched(ArraySource(tuple(base.tensors), indices), source)
    if is_instance(source, *FRAMES):
        return frame_source(source)
    is_array = hasattr(type(source), "__array__") or has_csr_form(source)
    if is_array or isinstance(source, Mapping | tuple) or is_instance(source, *SERIES):
        return ArraySource(source)
    if hasattr(source, "__arrow_c_stream__"):
        return open_arrow_stream(source)
    if hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        return ListSource(source) if isinstance(source, list) else SampleSource(source)
    if isinstance(source, Iterable):
        return open_samples(source)
    raise InputError(
        f"Cannot read rows from type {type(source).__name__}. Pass a path or URL, a data set, "
        "a data frame, an array, a tuple or dict of arrays, or a qloader.Source."
    )


def _watched(found: BuiltinSource, dataset: Any) -> BuiltinSource:
    found.originals = [*found.originals, Wrappers(dataset)]
    return found


def _refuse_lookalikes(source: Any) -> None:
    if is_instance(source, "datasets.DatasetDict", "datasets.IterableDatasetDict"):
        splits = list(map(str, source))
        raise InputError(
            f"The source holds the splits {splits}. Pass one, as in source[{[*splits, ''][0]!r}]."
        )
    if isinstance(source, Subset) and not hasattr(source.dataset, "__getitem__"):
        raise InputError(
            f"A Subset cannot take rows of a {type(source.dataset).__name__}. Use the split or "
            "select of qloader.Data."
        )
    if isinstance(source, bytes | IOBase):
        raise InputError("The source is an open file or its bytes. Pass its path or URL.")
    if is_instance(source, "polars.LazyFrame"):
        raise InputError("The source is a LazyFrame. Pass source.collect().")
    if isinstance(source, list | tuple) and not source:
        raise InputError("The source is an empty list. If it should hold files, check the pattern.")
    if isinstance(source, list) and len(source) == 2:
        x, y = (getattr(item, "shape", ()) for item in source)
        if x and x[:1] == y[:1] and x != y:
            raise InputError("A list holds rows, but these look like columns. Pass (X, y).")
    if isinstance(source, list) and is_instance(source[0], *FRAMES):
        raise InputError("The source is a list of tables. Concatenate them into one.")
