"""Keep alive what a captured CUDA graph reads."""

from typing import TypeVar

import torch

from qloader.support.devices import is_capturing

T = TypeVar("T")
_KEPT: dict[int, object] = {}


def keep_for_graphs(cached: T, device: torch.device) -> T:
    """A graph holds addresses and no references, so what it uses must outlive its cache."""
    if is_capturing(device):
        _KEPT[id(cached)] = cached
    return cached
