"""`QuantumDataLoader`: joins a source, its order, the prefetcher and an encoding."""

import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from qloader.columns.batches import snapshot
from qloader.columns.choice import Columns
from qloader.columns.transformers import apply_function
from qloader.encoding.methods import Method
from qloader.encoding.plan import Encoding
from qloader.errors import whole_number
from qloader.pipeline import checkpoint, lookahead
from qloader.pipeline.checkpoint import Position
from qloader.pipeline.lanes import Lanes, lanes_for
from qloader.pipeline.loading import Loading
from qloader.pipeline.order import Order
from qloader.pipeline.prefetch import Prefetcher
from qloader.pipeline.reader import Reader
from qloader.pipeline.threads import Crew
from qloader.sources import open_source
from qloader.sources.base import Stream, Table


@dataclass(slots=True)
class _Pass:
    """How far one iterator has come."""

    epoch: int = 0
    batch: int = 0  # the next one's number in the epoch
    underway: bool = False  # whether a checkpoint should go on from here
    own_order: dict[str, Any] = field(default_factory=dict)  # the source's, as the pass began
    batches: int = 0
    rows: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0


class QuantumDataLoader:
    """Reads, shuffles and splits a data set, and yields its batches as state vectors.

    A batch has the form of the source's rows: a dict with `"state"` in place of the feature
    columns, a tuple with the states first, or a tensor. It is ready on the current stream when
    it is handed out, and is never overwritten.

    >>> data = {"x": [[3.0, 4.0], [0.0, 2.0], [1.0, 0.0]], "label": [7, 8, 9]}
    >>> loader = QuantumDataLoader(data, "amplitude", batch_size=2, device="cpu")
    >>> len(loader), loader.num_qubits, loader.engine
    (2, 1, 'torch')
    >>> batch = next(iter(loader))
    >>> batch["state"].real, batch["label"]
    (tensor([[0.6000, 0.8000],
            [0.0000, 1.0000]]), tensor([7, 8]))

    Args:
        source: Files, a `datasets` or torch data set, a data frame, arrays, or a `DataLoader`.
        method, num_qubits, dtype, engine, bit_order, validate: As for `encode`.
        device: Where batches arrive. Default: the current GPU at the time of use, else the CPU.
        features: The column to encode, or several, joined in the order given.
        keep: The other columns to pass along. Default: all.
        fill_null: What replaces a null or NaN feature. Default: such a row is an error.
        transform: A fitted scikit-learn transformer, or a row-wise function from tensor to tensor
            that runs on the device. It is applied to the features before they are encoded.
        batch_size, drop_last: As for `DataLoader`, within each rank.
        shuffle, seed: Whether, and how, each pass takes a new order.
        rank, world_size: Default: from `torch.distributed` at the time of use.
        buffer_bytes: How much decoded data is held and shuffled together.
        progress: Whether the first rank shows a progress bar.
    """

    # Not a `DataLoader`, since Lightning and accelerate would split one over the ranks again.

    def __init__(
        self,
        source: Any,
        method: str | Method,
        *,
        num_qubits: int | None = None,
        dtype: torch.dtype = torch.complex64,
        device: torch.device | str | int | None = None,
        engine: str = "auto",
        bit_order: str | None = None,
        validate: bool = True,
        features: Hashable | Sequence[Hashable] | None = None,
        keep: Hashable | Sequence[Hashable] | None = None,
        fill_null: float | None = None,
        transform: Any = None,
        batch_size: int = 64,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        buffer_bytes: int = 2**30,
        progress: bool = False,
    ) -> None:
        self._encoding = Encoding(method, num_qubits, dtype, device, engine, bit_order, validate)
        order = Order(batch_size, drop_last, shuffle, seed, buffer_bytes=buffer_bytes)
        self._loading = Loading(order, rank, world_size)
        columns = Columns(features, keep, fill_null, transform)
        self._transform = columns.device_transform
        self._source = self._open(source, columns)
        self._loading.check(self._source)
        self._reader = Reader(self._source)
        self._progress = progress

        self._newest = _Pass()
        self._upcoming = Position(0)  # where the next pass starts
        self._epoch_was_set = False
        self._loaded: Mapping[str, Any] | None = None
        if self._source.width and self._transform is None:
            _ = self.num_qubits  # a wrong width is an error here, and not at the first batch

    @property
    def num_qubits(self) -> int:
        """The n of the `(rows, 2**n)` states."""
        # Any engine would agree, and this one leaves the GPU alone until a rank has chosen its own.
        on_host = replace(self._encoding, engine="torch")
        return on_host.plan(self._width, torch.device("cpu")).num_qubits

    @property
    def engine(self) -> str:
        """The name of the engine that encodes on the current device."""
        return self._encoding.plan(self._width, self._encoding.default_device()).engine

    @property
    def batch_size(self) -> int:
        """The rows in a full batch."""
        return self._loading.order.batch_size

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning, and loops written for `DataLoader`, set the epoch here."""
        return self

    def __len__(self) -> int:
        """The batches in an epoch, which are as many on every rank."""
        count = self._reader.batch_count(self._order())
        if count is None:
            raise TypeError(f"{self._source.name} has no length, so the loader has none.")
        return count

    def __iter__(self) -> Iterator[Any]:
        """Begin a pass. It takes its epoch, ranks and device when its first batch is asked for."""
        self._newest = _Pass()
        return self._batches(self._newest)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded position within that same epoch stays.

        A stream, or a `DataLoader`'s sampler, that has a `set_epoch` of its own is told too.

        >>> loader = QuantumDataLoader([[0], [1], [2]], "basis", num_qubits=2, shuffle=True)
        >>> first = next(iter(loader))
        >>> loader.set_epoch(0)
        >>> torch.equal(next(iter(loader)), first)
        True
        """
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self._upcoming.epoch:
            self._upcoming, self._loaded = Position(epoch), None
            self._source.restore({})
        self._source.set_epoch(epoch)
        self._epoch_was_set, self._newest.underway = True, False

    def state_dict(self) -> dict[str, Any]:
        """Where the newest iterator stands, in a few JSON values that all ranks agree on.

        >>> def make():
        ...     return QuantumDataLoader([[0], [1], [2]], "basis", num_qubits=2, batch_size=1)
        >>> loader, resumed = make(), make()
        >>> _ = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch.real.argmax().item() for batch in resumed]
        [1, 2]
        """
        newest = self._newest
        taken = Position(newest.epoch, newest.batch)
        position = lookahead.trained_position(taken) or (
            taken if newest.underway else self._upcoming
        )
        is_within = newest.underway and position.epoch == newest.epoch
        own_order = newest.own_order if is_within else self._source.own_order()
        return checkpoint.save(position, self._order(), self._source, own_order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict()`. Other data or arguments are refused."""
        self._upcoming = checkpoint.load(state, self._order(), self._source)
        self._loaded = dict(state)
        self._source.restore(state["own_order"])
        self._epoch_was_set = self._newest.underway = False

    def stats(self) -> dict[str, float]:
        """How the newest pass has gone, up to its latest batch.

        A `wait_fraction` near 0 means that the model is the bottleneck, and near 1 the loader.

        >>> loader = QuantumDataLoader([[0.1], [0.2], [0.3]], "angle", batch_size=2)
        >>> _ = list(loader)
        >>> list(loader.stats())
        ['batches', 'rows', 'seconds', 'rows_per_second', 'wait_seconds', 'wait_fraction']
        """
        run = self._newest
        per_second = 1 / run.seconds if run.seconds else 0.0
        return {
            "batches": run.batches,
            "rows": run.rows,
            "seconds": run.seconds,
            "rows_per_second": run.rows * per_second,
            "wait_seconds": run.wait_seconds,
            "wait_fraction": run.wait_seconds * per_second,
        }

    def __repr__(self) -> str:
        encoding, loading = self._encoding, self._loading
        shown: dict[str, Any] = {"method": encoding.method}
        if self._source.width:
            shown |= {"num_qubits": self.num_qubits, "engine": self.engine}
        shown |= {"device": str(encoding.default_device()), "dtype": encoding.dtype}
        if isinstance(self._source, Table) or not self._source.batched:
            shown |= {"batch_size": self.batch_size, "shuffle": loading.order.shuffle}
        if loading.world_size is not None:
            shown |= {"rank": loading.rank, "world_size": loading.world_size}
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({self._source.name}, {arguments})"

    def _open(self, source: Any, columns: Columns) -> Table | Stream:
        return open_source(source, columns)

    def _order(self) -> Order:
        return self._loading.resolve(self._source)

    @cached_property
    def _width(self) -> int:
        """The features that are encoded. A transform is tried on a row to find them."""
        source = self._source
        if self._transform is None or not source.width:
            return source.width
        if isinstance(source, Table):
            row = next(source.read(int(np.flatnonzero(source.part_rows)[0]), 0, 1)).features
        else:  # reading a stream may use it up
            assert source.first_row is not None
            row = source.first_row
        lanes = Lanes(self._encoding.default_device())
        return apply_function(self._transform, lanes.upload(snapshot(row))).shape[1]

    def _batches(self, run: _Pass) -> Iterator[Any]:
        if (finished := lookahead.finished_epochs()) is not None:
            self.set_epoch(max(finished, self._upcoming.epoch))
        start, epoch_was_set = self._upcoming, self._epoch_was_set
        yield from self._epoch(run, start)
        if start.batch and not run.batches:  # the checkpoint was saved after an epoch's last batch
            self._finish_starting(start)
            if not epoch_was_set:
                yield from self._epoch(run, self._upcoming)
        run.underway = False

    def _epoch(self, run: _Pass, start: Position) -> Iterator[Any]:
        clock = time.perf_counter
        began = clock()
        order = self._order()
        if self._loaded is not None:  # the ranks may have come up since it was loaded
            checkpoint.load(self._loaded, order, self._source)
        count = self._reader.batch_count(order)
        self._reader.warn_of_layout(order)
        lanes = lanes_for(self._encoding.default_device())
        run.epoch, run.batch = start
        run.own_order = self._source.own_order()

        with Crew(lanes.enter_thread) as crew, ExitStack() as stack:
            bar = None
            if self._progress and order.rank == 0:
                from tqdm.auto import tqdm

                bar = tqdm(desc=f"epoch {start.epoch}", total=count, initial=start.batch)
                stack.enter_context(bar)
            stages = self._reader.stages(order, *start, crew, lanes.allocate)
            prefetcher = Prefetcher(self._source, self._encoding, self._transform, lanes)
            for batches, sizes, waited in prefetcher.encode(stages, crew):
                if not run.batches:
                    self._finish_starting(start)
                run.wait_seconds += waited
                for batch, rows in zip(batches, sizes, strict=True):
                    lanes.follow()
                    run.batch += 1
                    run.batches += 1
                    run.rows += rows
                    run.seconds = clock() - began
                    run.underway = True
                    if bar is not None:
                        bar.update()
                    yield batch
                del batches, batch  # or their memory would outlive the consumer's use of it

    def _finish_starting(self, start: Position) -> None:
        """Move on the next pass's epoch, now that this one has taken its own."""
        self._upcoming, self._epoch_was_set, self._loaded = Position(start.epoch + 1), False, None
