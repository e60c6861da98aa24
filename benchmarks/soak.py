"""A million batches from one loader, to see whether memory and threads stay flat.

    python benchmarks/soak.py --out soak.json

The loader shuffles a Parquet file of five times its buffer, for as many epochs as it takes, and
every epoch's rows are counted. The first quarter of the run lets the allocators settle. Growth is
the last quarter's peak over the second quarter's, so the host's 16 MiB would catch a leak of about
34 bytes a batch. It reads /proc, and so needs Linux.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from measure import ON_GPU, Result, at_most, parser, report

from qloader import QuantumDataLoader

QUBITS, BATCH, ROWS = 4, 8, 500_000
SAMPLES = 400
MIB = 2**20
# What may grow by how much. A sample can miss threads that are just starting or ending.
ALLOWED = {
    "host_mib": 16,
    "device_mib": 1,
    "device_reserved_mib": 2,
    "threads": 2,
    "open_files": 2,
}


def sample() -> dict[str, float]:
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    found = {
        "host_mib": resident_pages * os.sysconf("SC_PAGE_SIZE") / MIB,
        "threads": len(os.listdir("/proc/self/task")),
        "open_files": len(os.listdir("/proc/self/fd")),
    }
    if ON_GPU:  # the peak since the last sample, as a launch's memory comes and goes
        found["device_mib"] = torch.cuda.max_memory_allocated() / MIB
        found["device_reserved_mib"] = torch.cuda.memory_reserved() / MIB
        torch.cuda.reset_peak_memory_stats()
    return found


def soak(path: Path, batches: int) -> Iterator[Result]:
    x = np.random.default_rng(0).random(ROWS * QUBITS)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x, QUBITS), "y": np.arange(ROWS)})
    pq.write_table(table, path, row_group_size=8192, use_dictionary=False)
    loader = QuantumDataLoader(
        path, "angle", batch_size=BATCH, shuffle=True, buffer_bytes=table.nbytes // 5
    )
    samples, step, epochs, every = [], 0, 0, max(batches // SAMPLES, 1)
    began = time.perf_counter()
    while step < batches:
        for _ in loader:
            step += 1
            if step % every == 0:
                samples.append(sample())
        assert loader.stats()["rows"] == ROWS
        epochs += 1
    elapsed = time.perf_counter() - began

    yield {"batches": step, "epochs": epochs, "engine": loader.engine, "seconds": elapsed}
    for name in samples[0]:
        values = np.array([found[name] for found in samples], float)
        peaks = [part.max().item() for part in np.array_split(values, 4)]
        yield {
            "what": name,
            "peaks": {f"q{quarter}": peak for quarter, peak in enumerate(peaks, 1)},
            "growth": at_most(peaks[3] - peaks[1], ALLOWED[name]),
        }


def measure(options: argparse.Namespace) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield from soak(Path(folder) / "soak.parquet", options.batches)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--batches", type=int, default=1_000_000, help="at least this many")
    options = arguments.parse_args()
    report(measure(options), options.out)
