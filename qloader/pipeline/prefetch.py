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
from itertools import accumulate, pairwise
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


class _Chunk(NamedTuple):
    """Batches that are on the device, and are encoded in one launch."""

    plan: Plan
    features: Tensor
    sizes: list[int]
    skip: int  # as in `Stage`
    kept: dict[Hashable, Any]  # a tensor or a list for each column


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
                lanes.hand_over(launched, chunk.kept.values())
                kept = {name: _split(column, chunk.sizes) for name, column in chunk.kept.items()}
                batches = assemble(_split(launched.states, chunk.sizes), kept)
                yield Encoded(batches[chunk.skip :], chunk.sizes[chunk.skip :], clock() - began)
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
        groups = [sizes[start : start + step] for start in range(0, len(sizes), step)]
        rows = list(map(sum, groups))
        pieces = zip(*(_split(column, rows) for column in (features, *kept.values())), strict=True)
        chunks = [
            _Chunk(
                plan,
                piece,
                group,
                max(stage.skip - at * step, 0),
                dict(zip(kept, others, strict=True)),
            )
            for at, (group, (piece, *others)) in enumerate(zip(groups, pieces, strict=True))
        ]
        return chunks[stage.skip // step :]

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


def _split(column: Any, sizes: list[int]) -> Sequence[Any]:
    if isinstance(column, Tensor):
        # Unlike `split`'s views, these share no autograd state, so one can be edited in place.
        return column.unsafe_split_with_sizes(sizes)
    return [list(column[low:high]) for low, high in pairwise(accumulate(sizes, initial=0))]
