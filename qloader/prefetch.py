"""The device's half of a pass: copy stages over, check them, and encode ahead of the consumer.

    decode threads ─ring─> gather thread ─pinned─> copy thread ─device─> the consumer's thread

Threads meet once per stage. A hand-over costs more than a launch, so the consumer's own thread
launches the kernels, each for a *chunk* of several batches and one chunk ahead.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

from torch import Tensor

from qloader.encoding import Encoding, Plan
from qloader.errors import RowError
from qloader.lanes import Lanes, Launched
from qloader.reader import Stage
from qloader.sources.base import Source
from qloader.threads import Ahead, Crew, label
from qloader.transformers import apply_function, blame_function


class _Chunk(NamedTuple):
    """Batches that are on the device, and are encoded in one launch."""

    plan: Plan
    features: Tensor
    sizes: list[int]
    skip: int  # as in `Stage`
    kept: dict[Hashable, Sequence[Any]]  # each column's batches
    storages: list[Tensor]  # the tensors that those are views of


class Encoded(NamedTuple):
    """Batches that are ready for the consumer."""

    batches: list[Any]
    sizes: list[int]
    waited: float  # the seconds that the consumer spent getting them


@dataclass(frozen=True)
class Prefetcher:
    """Turns stages into batches of states."""

    source: Source
    encoding: Encoding
    transform: Callable[[Tensor], Tensor] | None
    lanes: Lanes

    def encode(self, stages: Iterator[Stage], crew: Crew) -> Iterator[Encoded]:
        """Yield the stages' batches, a chunk at a time."""
        lanes, assemble, clock = self.lanes, self.source.assemble, time.perf_counter
        gathered = Ahead(crew, "qloader.gather", stages)
        uploaded = Ahead(crew, "qloader.copy", self._uploads(gathered))
        queue: deque[_Chunk] = deque()

        def launch() -> tuple[_Chunk, Launched]:
            chunk = queue.popleft()
            with label("qloader.encode"):
                return chunk, lanes.launch(chunk.plan, chunk.features)

        ahead = None
        with closing(lanes):
            while True:
                began = clock()
                if ahead is None and not queue:
                    with label("qloader.wait"):
                        queue.extend(next(uploaded, ()))
                    if not queue:
                        return
                chunk, launched = ahead or launch()
                ahead = None
                if launched.states.nbytes <= lanes.ahead_bytes:
                    if not queue and uploaded.ready:  # a slow source must not hold this chunk back
                        queue.extend(next(uploaded))
                    ahead = launch() if queue else None
                lanes.hand_over(launched, chunk.storages)
                # Unlike `split`'s views, these share no autograd state: each can be edited in place.
                batches = assemble(launched.states.unsafe_split_with_sizes(chunk.sizes), chunk.kept)
                yield Encoded(batches[chunk.skip :], chunk.sizes[chunk.skip :], clock() - began)
                del batches, launched

    def features(self, rows: Tensor) -> Tensor:
        """Apply the user's transform, if there is one."""
        return apply_function(self.transform, rows)

    def _uploads(self, stages: Iterator[Stage]) -> Iterator[list[_Chunk]]:
        for stage in stages:
            chunks = self._upload(stage)
            del stage  # its pinned buffer is the next to be filled
            yield chunks

    def _upload(self, stage: Stage) -> list[_Chunk]:
        lanes, sizes = self.lanes, stage.sizes
        kept: dict[Hashable, Sequence[Any]] = {}
        storages = []
        with lanes.copying(), label("qloader.copy"):
            features = self.features(lanes.upload(stage.block.features))
            lanes.lend(features)
            for name, column in stage.block.kept.items():
                if column.dtype == object:
                    kept[name] = [column[rows].tolist() for rows in _slices(sizes)]
                else:
                    storages.append(lanes.upload(column))
                    kept[name] = storages[-1].unsafe_split_with_sizes(sizes)
            plan = self.encoding.plan(features.shape[1], lanes.device)
            if self.encoding.validate:
                self._check(plan, features, stage)

        step = max(lanes.chunk_bytes // (plan.state_bytes * max(*sizes, 1)), 1)
        groups = [slice(start, start + step) for start in range(0, len(sizes), step)]
        pieces = features.unsafe_split_with_sizes([sum(sizes[group]) for group in groups])
        return [
            _Chunk(
                plan,
                piece,
                sizes[group],
                max(stage.skip - group.start, 0),
                {name: batches[group] for name, batches in kept.items()},
                storages,
            )
            for group, piece in zip(groups, pieces, strict=True)
            if group.stop > stage.skip
        ]

    def _check(self, plan: Plan, features: Tensor, stage: Stage) -> None:
        try:
            with label("qloader.check"):
                plan.check(features)
        except RowError as error:
            error.row = int(stage.source_rows()[error.row])
            if self.transform is not None:
                blame_function(error)
            self.source.locate(error)
            raise


def _slices(sizes: list[int]) -> Iterator[slice]:
    return starmap(slice, pairwise(accumulate(sizes, initial=0)))
