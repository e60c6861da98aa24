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
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import Any, NamedTuple

from torch import Tensor

from qloader.columns.transformers import apply_function, blame_function
from qloader.encoding.plan import Encoding, Plan
from qloader.errors import RowError
from qloader.pipeline.lanes import Lanes, Launched
from qloader.pipeline.reader import Stage
from qloader.pipeline.threads import Ahead, Crew
from qloader.profiling import label
from qloader.sources.base import Source

# With more batches alive at once, Python's collector would take them for long-lived objects, and
# every so often stop to scan the whole process.
_CHUNK_BATCHES = 128


class _Uploaded(NamedTuple):
    """What the chunks of a stage share."""

    plan: Plan
    kept: list[Any]  # a tensor or an array of objects for each column
    batches: dict[Hashable, Iterator[Any]]  # each kept column's, from the next chunk's on


class _Chunk(NamedTuple):
    """Batches that are on the device, and are encoded in one launch."""

    stage: _Uploaded
    features: Tensor
    sizes: list[int]
    skip: int  # as in `Stage`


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
                return chunk, lanes.launch(chunk.stage.plan, chunk.features)

        ahead = None
        with closing(lanes):
            while True:
                began = clock()
                if ahead is None and not queue:
                    with label("qloader.wait"):
                        queue.extend(next(uploaded, ()))
                    if not queue:
                        return
                (stage, _, sizes, skip), launched = ahead or launch()
                ahead = None
                if launched.states.nbytes <= lanes.ahead_bytes:
                    if not queue and uploaded.ready:  # a slow source must not hold this chunk back
                        queue.extend(next(uploaded))
                    ahead = launch() if queue else None
                lanes.hand_over(launched, stage.kept)
                kept = {name: [*islice(each, len(sizes))] for name, each in stage.batches.items()}
                batches = assemble(_split(launched.states, sizes), kept)
                yield Encoded(batches[skip:], sizes[skip:], clock() - began)
                del batches, launched

    def _uploads(self, stages: Iterator[Stage]) -> Iterator[list[_Chunk]]:
        for stage in stages:
            chunks = self._upload(stage)
            del stage  # its pinned buffer is the next to be filled
            yield chunks

    def _upload(self, stage: Stage) -> list[_Chunk]:
        lanes, sizes = self.lanes, stage.sizes
        with lanes.copying(), label("qloader.copy"):
            features = apply_function(self.transform, lanes.upload(stage.block.features))
            kept = {
                name: column if column.dtype == object else lanes.upload(column)
                for name, column in stage.block.kept.items()
            }
            lanes.lend(features, kept.values())
            plan = self.encoding.plan(features.shape[1], lanes.device)
            if self.encoding.validate:
                self._check(plan, features, stage)

        step = lanes.chunk_bytes // (plan.state_bytes * max(*sizes, 1))
        step = min(max(step, 1), _CHUNK_BATCHES)
        first, skip = divmod(stage.skip, step)
        groups = _groups(sizes, step)
        pieces = _split(features, list(map(sum, groups)))
        batches = {name: _batches(column, sizes, first * step) for name, column in kept.items()}
        shared = _Uploaded(plan, list(kept.values()), batches)
        skips = chain([skip], repeat(0))
        return list(map(_Chunk, repeat(shared), pieces[first:], groups[first:], skips))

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


def _groups(sizes: list[int], step: int) -> list[list[int]]:
    return [sizes[start : start + step] for start in range(0, len(sizes), step)]


def _batches(column: Any, sizes: list[int], first: int) -> Iterator[Any]:
    """A column's batches from number `first` on, cut many at a time however small a chunk is."""
    groups = _groups(sizes, _CHUNK_BATCHES)
    pieces = _split(column, list(map(sum, groups)))
    return islice(chain.from_iterable(map(_split, pieces, groups)), first, None)


def _split(column: Any, sizes: list[int]) -> Sequence[Any]:
    if isinstance(column, Tensor):
        # Unlike `split`'s views, these share no autograd state, so one can be edited in place.
        return column.unsafe_split_with_sizes(sizes)
    return [list(column[low:high]) for low, high in pairwise(accumulate(sizes, initial=0))]
