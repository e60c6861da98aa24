"""Profile a training loop, and find how much of the loader's GPU work hides behind the model's.

    python benchmarks/overlap.py --trace trace.json

The trace opens in Perfetto. It needs a GPU.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from measure import Result, parser, report
from torch import nn

from qloader import QuantumDataLoader

ROWS, WIDTH, QUBITS = 16_384, 784, 14


def record(folder: Path, trace: Path) -> None:
    x = np.random.default_rng(0).random((ROWS, WIDTH))
    table = pa.table({"x": list(x), "label": np.arange(ROWS) % 10})
    pq.write_table(table, folder / "rows.parquet", row_group_size=1024)
    loader = QuantumDataLoader(folder / "rows.parquet", "amplitude", num_qubits=QUBITS)
    model = nn.Sequential(nn.Linear(2 << QUBITS, 4096), nn.ReLU(), nn.Linear(4096, 10)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def epoch() -> None:
        for batch in loader:
            scores = model(torch.view_as_real(batch["state"]).flatten(1))
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["label"]).backward()
            optimizer.step()
        torch.cuda.synchronize()

    epoch()
    with torch.profiler.profile() as profile:
        epoch()
    profile.export_chrome_trace(str(trace))


def overlaps(trace: Path) -> Iterator[Result]:
    events = json.loads(trace.read_text())["traceEvents"]
    on_gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]
    streams = [event["args"]["stream"] for event in on_gpu]
    training = max(set(streams), key=streams.count)
    busy = np.array(
        [(e["ts"], e["ts"] + e["dur"]) for e in on_gpu if e["args"]["stream"] == training]
    )
    for work, name in [("copy", "Memcpy HtoD (Pinned"), ("encoding", "normalize_kernel")]:
        own = [event for event in on_gpu if event["name"].startswith(name)]
        clipped = (np.clip(busy, event["ts"], event["ts"] + event["dur"]) for event in own)
        total = sum(event["dur"] for event in own)
        yield {
            "work": work,
            "count": len(own),
            "us": total,
            "on_side_streams": all(event["args"]["stream"] != training for event in own),
            "share_beside_training_kernels": sum(np.diff(c).sum() for c in clipped) / total,
        }


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--trace", type=Path, help="keep the trace here")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), trace := options.trace or Path(folder, "trace.json"))
        report(overlaps(trace), options.out)
