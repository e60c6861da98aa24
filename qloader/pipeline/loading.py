"""From the loading keywords to one process's order: its rank, and who splits the source."""

from dataclasses import dataclass, replace

from torch import distributed

from qloader.errors import InputError, whole_number
from qloader.pipeline.order import Order
from qloader.sources.base import Source, Stream


@dataclass(frozen=True)
class Loading:
    """The loading keywords, checked. Ranks are looked up at the time of use."""

    order: Order  # as for a single rank
    rank: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("rank", 0), ("world_size", 1)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        if self.rank is not None and self.world_size is not None:
            _require_within(self.rank, self.world_size)

    def check(self, source: Source) -> None:
        """Refuse to do again what a user's own `DataLoader` does."""
        if not (isinstance(source, Stream) and source.batched):
            return
        asked = {
            "shuffle": self.order.shuffle,
            "drop_last": self.order.drop_last,
            "rank": self.rank,
            "world_size": self.world_size not in (None, 1),
        }
        if names := [name for name, value in asked.items() if value]:
            raise InputError(
                f"A DataLoader's batches, order and split are kept as they are, so leave out "
                f"{' and '.join(names)} here. Set it on the DataLoader or its sampler."
            )

    def resolve(self, source: Source) -> Order:
        """The order for this process, as `torch.distributed` stands now."""
        rank, world_size = self.rank, self.world_size
        if distributed.is_available() and distributed.is_initialized():
            if world_size is None:
                world_size = distributed.get_world_size()
            if rank is None and world_size > 1:
                rank = distributed.get_rank()
        world_size = world_size or 1
        if rank is None and world_size > 1:
            raise InputError(
                f"world_size is {world_size}, but torch.distributed is not initialised, so there "
                "is no rank. Pass rank too."
            )
        rank = rank or 0
        _require_within(rank, world_size)

        is_unclear = isinstance(source, Stream) and source.already_split is None
        if is_unclear and world_size > 1 and None in (self.rank, self.world_size):
            raise InputError(
                f"There are {world_size} ranks, and no way to tell whether {source.name} splits "
                "itself among them. If it does, pass rank=0, world_size=1. If every rank gets "
                f"the same rows, pass rank={rank}, world_size={world_size} to have them split."
            )
        return replace(self.order, rank=rank, world_size=world_size)


def _require_within(rank: int, world_size: int) -> None:
    if rank >= world_size:
        raise InputError(
            f"rank is {rank}, but world_size is {world_size}. Pass both, with the rank from 0 "
            "to world_size - 1."
        )
