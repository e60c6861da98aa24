"""Run the user's `transform`: a fitted scikit-learn transformer, or a function of tensors."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qloader.columns.arrays import renumbered
from qloader.columns.choice import Columns
from qloader.encoding.rows import as_tensor
from qloader.errors import InputError, RowError
from qloader.primitives.checks import not_finite
from qloader.profiling import label


def apply_function(transform: Callable[[Tensor], Tensor] | None, rows: Tensor) -> Tensor:
    """Return a function's `(rows, width)` output on the rows' device, if there is a function."""
    if transform is None:
        return rows
    with torch.no_grad(), label("qloader.transform"):
        result = transform(rows)
    if not isinstance(result, Tensor):
        got = f"a {type(result).__name__}"
    elif result.shape[:1] != rows.shape[:1] or result.is_complex():
        got = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
    else:
        return as_tensor(result.detach()).unsqueeze(-1).flatten(1).to(rows.device)
    raise InputError(
        f"transform was given {len(rows)} rows and returned {got}. "
        "It must return a real tensor with one row for each."
    )


def blame_function(error: RowError) -> None:
    """Say that an error is about a function's output, whose features are no column's."""
    error.problem, error.feature = f"after transform, {error.problem}", None


def apply_transformer(
    columns: Columns, names: list[Hashable], parts: list[np.ndarray]
) -> np.ndarray:
    """Return the `(rows, width)` output for the feature columns of these names and values."""
    rows = len(parts[0])
    table = _as_table(names, list(map(_checked, names, parts)), columns.fitted_names)
    try:
        output = columns.transformer.transform(table)
    except ValueError as error:  # not fitted, fitted on something else, or an unseen category
        if rows > 1:
            _blame_row(columns, names, parts)
        raise InputError(f"transform failed on the features: {error}") from error
    output = np.asarray(output.toarray() if hasattr(output, "toarray") else output)
    if output.dtype.kind not in "biuf" or output.shape[:1] != (rows,):
        raise InputError(
            f"transform turned {rows} rows into {output.dtype} of shape {output.shape}. "
            "It must give one row of real numbers for each."
        )
    return output.reshape(rows, -1)


def _blame_row(columns: Columns, names: list[Hashable], parts: list[np.ndarray]) -> None:
    """Raise for the first row that the transformer refuses, by trying each half in turn."""
    middle = len(parts[0]) // 2
    for start, stop in ((0, middle), (middle, len(parts[0]))):
        try:
            with renumbered(start.__add__):
                apply_transformer(columns, names, [part[start:stop] for part in parts])
        except InputError as error:
            if isinstance(error, RowError) or stop - start > 1:
                raise
            raise RowError(start, str(error)) from error.__cause__


def _checked(name: Hashable, part: np.ndarray) -> np.ndarray:
    """Flatten a column's rows, and refuse what scikit-learn would refuse without naming a row."""
    part = part.reshape(len(part), -1)
    if part.dtype == object:
        return part
    # A copy, as a transformer may work in place; float64, so that the stored type does not matter.
    part = part.astype(np.float64)
    if not (finite := np.isfinite(part)).all():
        row, feature = map(int, np.argwhere(~finite)[0])
        raise RowError(row, not_finite(feature, part[row, feature]), column=name)
    return part


def _as_table(names: list[Hashable], parts: list[np.ndarray], fitted: list[str]) -> Any:
    if not fitted:
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    from pandas import DataFrame

    if names == fitted and all(part.shape[1] == 1 for part in parts):
        return DataFrame({name: part[:, 0] for name, part in zip(names, parts, strict=True)})
    # The features of one array have no names, so their positions are all there is to go by.
    if len(parts) == 1 and parts[0].shape[1] == len(fitted) > 1:
        return DataFrame(parts[0], columns=fitted)
    raise other_names_error(fitted, names)


def other_names_error(fitted: list[str], names: list[Hashable]) -> InputError:
    """The error for features that are not the ones a transformer was fitted on."""
    return InputError(
        f"transform was fitted on the columns {fitted}, but the features are {names}. "
        "Give it those columns, or fit it on these."
    )
