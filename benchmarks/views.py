"""What it costs to choose rows: loaders over views, skipping, and views of very many rows.

    python benchmarks/views.py --out views.json

Loaders read Parquet of 12 float64 features and a label, at batch size 64, with a consumer that does
nothing. The small file fits the buffer, and the large one is ten times as large as it.
"""

import argparse
import statistics
import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from measure import Result, at_least, at_most, drain, parser, report, seconds

from qloader import Data, QuantumDataLoader

ROW_BYTES = 13 * 8


def epoch(source: Any, **arguments: Any) -> None:
    drain(QuantumDataLoader(source, "angle", **arguments))


def time_loaders(folder: Path, rows: int, buffers: float, repeats: int) -> Iterator[Result]:
    x = np.random.default_rng(0).random(rows * 12)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x, 12), "id": np.arange(rows)})
    pq.write_table(
        table, path := folder / "rows.parquet", row_group_size=rows // 256, use_dictionary=False
    )
    data = Data(path)
    train, val = data.split(0.9, 0.1)
    tenth = data.filter(pc.bit_wise_and(pc.field("id") * 2_654_435_761, 1023) < 102)
    for shuffle in (False, True):
        arguments = {"shuffle": shuffle, "buffer_bytes": int(rows * ROW_BYTES / buffers)}
        ids = [
            b["id"] for view in (train, val) for b in QuantumDataLoader(view, "angle", **arguments)
        ]
        assert torch.cat(ids).sort().values.tolist() == list(range(rows))

        epochs = [partial(epoch, source, **arguments) for source in (data, train, tenth)]
        epochs.append(partial(epoch, data, on_bad_row="skip", **arguments))
        rounds = [list(map(seconds, epochs)) for _ in range(repeats)]
        plain, split, filtered, skipping = map(statistics.median, zip(*rounds, strict=True))
        yield {
            "rows": rows,
            "buffers": buffers,
            "shuffle": shuffle,
            "plain_rate": rows / plain,
            "split_rate_over_plain": at_least(0.9 * plain / split, 0.8),
            "tenth_time_over_plain": at_most(filtered / plain, 1),
            "skip_time_over_plain": at_most(skipping / plain, 1.05),
        }


def time_views(folder: Path, rows: int) -> Iterator[Result]:
    labels = np.random.default_rng(0).integers(0, 10, rows, np.int8)
    pq.write_table(pa.table({"x": labels, "label": labels}), path := folder / "narrow.parquet")
    data, wanted = Data(path), int((labels < 9).sum())
    assert len(data.filter(pc.field("label") < 9)) == wanted
    actions = {
        "filter": lambda: data.filter(pc.field("label") < 9),
        "split": lambda: data.split(0.8, 0.2),
        "stratified split": lambda: data.split(0.8, 0.2, stratify="label"),
    }
    for name, action in actions.items():
        tracemalloc.start()  # which sees NumPy's memory
        elapsed, peak = seconds(action), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield {
            "action": name,
            "rows": rows,
            "seconds": elapsed,
            "bytes_a_row": at_most(peak / rows, 16),
        }


def measure(options: argparse.Namespace) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for rows, buffers in ((500_000, 0.5), (4_000_000, 10)):
            yield from time_loaders(
                Path(folder), int(rows * options.scale), buffers, options.repeats
            )
        yield from time_views(Path(folder), int(1e8 * options.scale))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--scale", type=float, default=1.0, help="multiplies the number of rows")
    arguments.add_argument("--repeats", type=int, default=5, help="timed runs, for a median")
    options = arguments.parse_args()
    report(measure(options), options.out)
