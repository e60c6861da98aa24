"""Run a fitted scikit-learn transformer on a block's features."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from qloader.columns import Columns
from qloader.errors import InputError, RowError


def apply_transformer(columns: Columns, parts: dict[Hashable, np.ndarray]) -> np.ndarray:
    """Return the `(rows, width)` output for the feature columns in `parts`."""
    inputs = {name: _checked(name, part) for name, part in parts.items()}
    rows = len(next(iter(inputs.values())))
    table = _as_table(inputs, columns.fitted_names)
    try:
        output = columns.transformer.transform(table)
    except ValueError as error:  # not fitted, or fitted on something else
        raise InputError(f"transform failed on the features of {list(parts)}: {error}") from error
    output = np.asarray(output.toarray() if hasattr(output, "toarray") else output)
    if output.dtype.kind not in "biuf" or output.shape[:1] != (rows,):
        raise InputError(
            f"transform turned {rows} rows into {output.dtype} of shape {output.shape}. "
            "It must give one row of real numbers for each."
        )
    return output.reshape(rows, -1)


def _checked(name: Hashable, part: np.ndarray) -> np.ndarray:
    """Flatten a column's rows, and refuse what scikit-learn would refuse without naming a row."""
    part = part.reshape(len(part), -1)
    if part.dtype == object:
        return part
    # A copy, as a transformer may work in place; float64, so that the stored type does not matter.
    part = part.astype(np.float64)
    if not (finite := np.isfinite(part)).all():
        row, feature = map(int, np.argwhere(~finite)[0])
        is_nan = np.isnan(part[row, feature])
        problem = (
            "NaN. Clean the row or pass fill_null=0.0" if is_nan else "infinite. Clean the row"
        )
        raise RowError(row, f"feature {feature} is {problem}.", column=name)
    return part


def _as_table(inputs: dict[Hashable, np.ndarray], names: list[str]) -> Any:
    parts = list(inputs.values())
    if not names:
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    from pandas import DataFrame

    if list(inputs) == names:
        return DataFrame({name: part.ravel() for name, part in inputs.items()})
    # The features of one array have no names, so their positions are all there is to go by.
    if len(parts) == 1 and parts[0].shape[1] == len(names):
        return DataFrame(parts[0], columns=names)
    raise InputError(
        f"transform was fitted on the columns {names}, but the features are {list(inputs)}. "
        "Give it those columns, or fit it on these."
    )
