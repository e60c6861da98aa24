"""What the later stages get from any kind of batch: decoded columns."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from torch import Tensor

# The first axis is rows. Host data is NumPy, which may be read-only, strided or the user's own
# memory. A tensor is data that is already on a GPU. Values that are not numbers are a
# one-dimensional object array, and reach the user as a list.
Column: TypeAlias = np.ndarray | Tensor


@dataclass(frozen=True, slots=True)
class Block:
    """Some consecutive rows of a source.

    All blocks of a source have the same width and kept columns, and a kept column has one dtype
    and shape throughout.
    """

    features: Column  # (rows, width), real numbers, after `fill_null` and a scikit-learn transform
    kept: dict[Hashable, Column]

    def __len__(self) -> int:
        return len(self.features)
