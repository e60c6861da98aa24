"""The epoch of a worker's pass, which the main process is never asked for."""

from typing import Any, NamedTuple

import torch

from qloader.pipeline.checkpoint import Position

_RANKS, _WORKERS = 8, 32  # beyond these, counters are shared, which only skips epochs


class Start(NamedTuple):
    """Where a worker's pass begins."""

    number: int  # among all passes of so many workers
    epoch: int
    is_within: bool  # whether a checkpoint has asked for a later batch than the first
    chosen: int | None  # the epoch that the user set, if they did


class SharedEpochs:
    """Counts each worker's passes, in memory that outlives it and reaches it while it persists."""

    def __init__(self) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, device="cpu").share_memory_()

        self._start = zeros(3)
        self._passes = zeros(_RANKS, _WORKERS, _WORKERS)  # by rank, number of workers and worker
        self._passes_before = zeros(_RANKS, _WORKERS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: tensor.share_memory_() for name, tensor in state.items()})

    @property
    def moved(self) -> bool:
        """Whether workers have begun a pass since the last `restart`."""
        return bool((self._passes.numpy().max(2) > self._passes_before.numpy()).any())

    def restart(self, position: Position, chosen: bool) -> None:
        """Make the next pass begin at a position."""
        self._start.numpy()[:] = position.epoch, bool(position.legs), chosen
        # The most, since a slow worker may have yet to count a pass that was broken off.
        self._passes_before.numpy()[:] = self._passes.numpy().max(2)

    def take(self, rank: int, worker: int, workers: int) -> Start:
        """Count a worker's pass."""
        epoch, is_within, chosen = self._start.tolist()
        team = rank % _RANKS, workers % _WORKERS
        counts = self._passes.numpy()[team]  # torch would refuse, if made in inference mode
        counts[worker % _WORKERS] += 1
        number = int(counts[worker % _WORKERS])
        earlier = max(number - int(self._passes_before.numpy()[team]) - 1, 0)
        return Start(number, epoch + earlier, bool(is_within), epoch if chosen else None)
