"""The dataset, collator and mapper beside `encode` and the loader, for every method.

    python benchmarks/interfaces.py --out interfaces.json
    python benchmarks/interfaces.py --methods phase iqp --sizes large --workers 4

Figures are rows/s over data in memory, at batch size 64 with a consumer that does nothing, after
the results have been checked against the formulas. Workers are persistent, and already running.
`map` writes a cache file in batches of 1,000 rows. At n = 12 it should take at most 1.3 times as
long as a map that returns ready-made arrays.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from measure import DEVICE, ON_GPU, Result, at_most, drain, parser, report, seconds
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from qloader import (
    QuantumCollator,
    QuantumDataLoader,
    QuantumDataset,
    QuantumMapper,
    as_states,
    encode,
)

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from formulas import METHODS, assert_states, features, formula

BATCH = 64
SIZES = {"small": (4, 1_024), "large": (12, 8_192 if ON_GPU else 3_000)}  # qubits and rows
MAP_ROWS = 3_000  # at most
AMPLITUDE_WIDTH = 784  # at most


class Case:
    """One method's rows, each labelled with its number."""

    def __init__(self, method: str, n: int, rows: int, repeats: int) -> None:
        self.method, self.n, self.rows, self.repeats = method, n, rows, repeats
        self.x = features(method, self.n, self.rows)[:, :AMPLITUDE_WIDTH].copy()
        self.labels = np.arange(self.rows)
        self.settings = {"method": method, "num_qubits": self.n}

    def check(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Every row comes once, and each batch's last state is its row's."""
        ends, seen = [], []
        for states, labels in batches:
            ends.append(states[-1].clone())
            seen.append(labels.cpu().numpy())
        assert np.array_equal(np.sort(np.concatenate(seen)), self.labels)
        rows = [labels[-1] for labels in seen]
        assert_states(torch.stack(ends), formula(self.x[rows], self.method, self.n))

    def rate(self, batches: Callable[[], Iterable[Any]]) -> float:
        self.check(batches())
        return self.rows / statistics.median(
            seconds(lambda: drain(batches())) for _ in range(self.repeats)
        )


def time_loading(case: Case, workers: int) -> Result:
    arrays = case.x, case.labels
    tensors = TensorDataset(*map(torch.from_numpy, arrays))
    dataset, collator = QuantumDataset(arrays, **case.settings), QuantumCollator(**case.settings)
    shared = {"num_workers": workers, "persistent_workers": True}
    loaders: dict[str, Callable[[], Iterable[Any]]] = {
        "loader": lambda: QuantumDataLoader(arrays, **case.settings),
        "dataset": lambda: DataLoader(dataset, None),
        "dataset_workers": lambda: DataLoader(dataset, None, **shared),
        "collator": lambda: DataLoader(tensors, BATCH, collate_fn=collator),
        "collator_workers": lambda: DataLoader(tensors, BATCH, collate_fn=collator, **shared),
    }

    def encoded(batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((encode(x, device=DEVICE, **case.settings), y.to(DEVICE)) for x, y in batches)

    slices = list(zip(*(tensor.split(BATCH) for tensor in tensors.tensors), strict=True))
    result = {"encode": case.rate(lambda: encoded(slices))}
    result["dataloader_then_encode"] = case.rate(lambda: encoded(DataLoader(tensors, BATCH)))
    for name, make in loaders.items():
        result[name] = case.rate(make().__iter__)
    return result


def time_mapping(case: Case) -> Result:
    source = datasets.Dataset.from_dict({"x": case.x, "label": case.labels})
    mapper = QuantumMapper(**case.settings, batched=True)
    ready = mapper({"x": case.x[:1000]})["state"].copy()

    def ready_made(batch: Any) -> dict[str, np.ndarray]:
        return {"state": ready[: batch.pa_table.num_rows]}

    def run(function: Callable[[Any], Any], use: Callable[[Any], Any] = len) -> float:
        with tempfile.TemporaryDirectory() as folder:
            # A given fingerprint, or the ready-made arrays would be hashed too.
            where = {"cache_file_name": f"{folder}/map.arrow", "new_fingerprint": "benchmark"}
            began = time.perf_counter()
            mapped = source.map(function, batched=True, **where)
            elapsed = time.perf_counter() - began
            use(mapped)
        return elapsed

    def read_back(mapped: datasets.Dataset) -> None:
        labels = torch.from_numpy(case.labels)
        result["as_states"] = case.rate(lambda: [(as_states(mapped["state"]), labels)])

    result: Result = {}
    run(mapper, read_back)
    times = [(run(mapper), run(ready_made)) for _ in range(case.repeats)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    result |= {"map": case.rows / ours, "ready_made_map": case.rows / theirs}
    ratio = ours / theirs
    return result | {"map_over_ready_made": at_most(ratio, 1.3) if case.n == 12 else ratio}


def measure(options: Any) -> Iterator[Result]:
    for n, rows in map(SIZES.__getitem__, options.sizes):
        for method in options.methods:
            loading = time_loading(Case(method, n, rows, options.repeats), options.workers)
            mapping = time_mapping(Case(method, n, min(rows, MAP_ROWS), options.repeats))
            yield {"method": method, "n": n, "rows": rows, **loading, **mapping}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments.add_argument("--workers", type=int, default=2, help="of a DataLoader that has any")
    arguments.add_argument("--repeats", type=int, default=3, help="timed runs, for a median")
    options = arguments.parse_args()
    datasets.disable_progress_bars()
    report(measure(options), options.out)


if __name__ == "__main__":
    main()
