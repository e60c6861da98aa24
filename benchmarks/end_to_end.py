"""From a Parquet file to a model's forward pass: qloader beside QDP, PennyLane and Qiskit.

    python benchmarks/end_to_end.py --out end-to-end.json
    python benchmarks/end_to_end.py --cases angle --qubits 8 12 --scale 0.05

Each result is the µs per row that a library adds to the same loop on ready-made states. The
libraries' maps differ, so each peer stands beside the method or preset that equals its own, and is
timed only after their states have been seen to agree:

                QDP, streaming  PennyLane, default.qubit  Qiskit, Statevector
    amplitude   amplitude       AmplitudeEmbedding        the normalised row; `initialize`
    angle       angle           AngleEmbedding, about Y   ry(2x), for want of such a map
    entangling  iqp             IQPEmbedding              zz_feature_map

qloader is timed on a new loader's whole first epoch, its making included. A peer is timed from its
second batch on, for a fraction of a second, and the simulators on smaller batches where 64 rows
would take seconds. Where qloader adds less than the loop's own noise, the ratio is taken against
that noise, and is marked as a lower bound. Files hold float64 lists and lie in the page cache.

Not measured: Qiskit's `initialize` above 8 qubits, the Lightning and Aer simulators, and QDP's
backend for AMD, which reads no Parquet. QDP's loader needs an NVIDIA GPU.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from measure import DEVICE, ON_GPU, Result, at_least, full_width, parser, report, seconds
from torch import Tensor, nn

from qloader import QuantumDataLoader, presets

BATCH = 64
PEER_SECONDS = 0.2
TOLERANCE = 1e-4  # the L2 distance up to which two states count as the same
LEAST_NOISE = 0.01  # the part of the loop's time that no number of runs is trusted to resolve
STEPS = {8: 4096, 12: 4096, 16: 2048}  # a loop of about as long as a peer is timed for
AMPLITUDE_STEPS = {8: 1024, 12: 128, 16: 16}  # its rows are wide: up to 512 MiB a file

# Each case's peers, and what equals their map in qloader.
CASES: dict[str, dict[str, Any]] = {
    "amplitude": dict.fromkeys(["qdp", "pennylane", "qiskit", "qiskit-initialize"], "amplitude"),
    "angle": {"qdp": "angle", "pennylane": presets.AngleEmbedding("Y"), "qiskit": "angle"},
    "entangling": {
        "qdp": "iqp",
        "pennylane": presets.IQPEmbedding(),
        "qiskit": presets.ZZFeatureMap(),
    },
}


@dataclass(frozen=True)
class Job:
    """One map on one number of qubits, and the file of its features."""

    case: str
    method: Any
    n: int
    scale: float
    folder: Path

    @property
    def width(self) -> int:
        return full_width(self.method, self.n)

    @property
    def steps(self) -> int:
        steps = AMPLITUDE_STEPS if self.method == "amplitude" else STEPS
        return max(round(steps[self.n] * self.scale), 2)

    @property
    def path(self) -> Path:
        return self.folder / f"{self.width}-{self.steps}.parquet"

    def write(self) -> None:
        """QDP reads nothing but a single column of float64 lists."""
        rows = self.steps * BATCH
        x = np.random.default_rng(0).random(rows * self.width)
        lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * self.width, x)
        options = {"row_group_size": rows // 32, "use_dictionary": False}
        pq.write_table(pa.table({"x": lists}), self.path, **options)

    def ours(self) -> Iterator[Tensor]:
        loader = QuantumDataLoader(self.path, self.method, num_qubits=self.n, batch_size=BATCH)
        for batch in loader:
            yield batch["state"]

    def simulated(self, simulate: Callable[[np.ndarray], Any], rows: int) -> Iterator[Tensor]:
        file = pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20)
        for batch in file.iter_batches(rows):
            x = batch["x"].flatten().to_numpy().reshape(len(batch), -1)
            yield torch.from_numpy(np.asarray(simulate(x), np.complex64)).to(DEVICE)


def qdp(job: Job) -> Iterator[Tensor]:
    import qumat_qdp

    if not ON_GPU:
        raise RuntimeError("QDP's loader needs a GPU")
    loader = qumat_qdp.QuantumDataLoader(0, job.n, BATCH, job.steps, job.method)
    for batch in loader.source_file(str(job.path), streaming=True):
        states = torch.from_dlpack(batch)
        yield states if states.dtype == torch.complex64 else states.to(torch.complex64)


def pennylane(job: Job) -> Iterator[Tensor]:
    """A batch in one call, by parameter broadcasting."""
    import pennylane as qml

    embed = {
        "amplitude": partial(qml.AmplitudeEmbedding, normalize=True),
        "angle": partial(qml.AngleEmbedding, rotation="Y"),
        "entangling": qml.IQPEmbedding,
    }[job.case]

    @qml.qnode(qml.device("default.qubit", wires=job.n), diff_method=None)
    def circuit(x: np.ndarray) -> Any:
        embed(x, wires=range(job.n))
        return qml.state()

    rows = {"amplitude": BATCH, "angle": 16, "entangling": 4}[job.case] if job.n > 12 else BATCH
    yield from job.simulated(circuit, rows)


def qiskit(job: Job) -> Iterator[Tensor]:
    """Row by row: amplitudes straight into a `Statevector`, and angles bound into a circuit."""
    from qiskit.circuit import ParameterVector, QuantumCircuit
    from qiskit.circuit.library import zz_feature_map
    from qiskit.quantum_info import Statevector

    def rotations() -> QuantumCircuit:
        circuit = QuantumCircuit(job.n)
        for qubit, angle in enumerate(ParameterVector("x", job.n)):
            circuit.ry(2 * angle, qubit)
        return circuit

    if job.case == "amplitude":
        prepare, rows = normalized, BATCH
    else:
        circuit = rotations() if job.case == "angle" else zz_feature_map(job.n)
        prepare, rows = circuit.assign_parameters, 1 if job.n > 12 else 8
    yield from job.simulated(lambda x: [Statevector(prepare(row)).data for row in x], rows)


def qiskit_initialize(job: Job) -> Iterator[Tensor]:
    """Amplitudes as a circuit, which Qiskit builds and simulates gate by gate."""
    from qiskit.circuit import QuantumCircuit
    from qiskit.quantum_info import Statevector

    def simulate(x: np.ndarray) -> list[np.ndarray]:
        circuit = QuantumCircuit(job.n)
        circuit.initialize(normalized(x[0]))
        return [Statevector(circuit).data]

    if job.n > 8:
        raise RuntimeError("seconds a row at 12 qubits, and 32 GiB at 16")
    yield from job.simulated(simulate, 1)


def normalized(row: np.ndarray) -> np.ndarray:
    return row / np.sqrt(np.square(row).sum())


# Each peer's states, and how many times qloader's added time its own is to be.
PEERS = {
    "qdp": (qdp, 10),
    "pennylane": (pennylane, 100),
    "qiskit": (qiskit, 100),
    "qiskit-initialize": (qiskit_initialize, 100),
}


@cache
def model(n: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(2 << n, 64), nn.ReLU(), nn.Linear(64, 10))


def loop(n: int, batches: Iterable[Tensor]) -> float:
    """The seconds that the model takes over `batches`, their making included."""
    forward = model(n).to(DEVICE)

    def run() -> None:
        with torch.no_grad():
            for states in batches:
                forward(torch.view_as_real(states))

    return seconds(run)


def ready_loop(n: int, ready: list[Tensor], steps: int) -> float:
    return loop(n, islice(cycle(ready), steps))


@cache
def first_batch(job: Job) -> Tensor:
    return next(job.ours()).clone()


@cache
def our_cost(job: Job, repeats: int) -> Result:
    """Medians of runs that take turns, so that a drift in the machine's speed reaches both."""
    ready = [first_batch(job).clone() for _ in range(8)]
    ready_loop(job.n, ready, 8)
    runs = [(ready_loop(job.n, ready, job.steps), loop(job.n, job.ours())) for _ in range(repeats)]
    bare, loaded = (np.array(runs) * 1e6 / (job.steps * BATCH)).T.tolist()
    usual = statistics.median(bare)
    return {
        "rows": job.steps * BATCH,
        "loop_us": usual,
        "added_us": statistics.median(loaded) - usual,
        "noise_us": max(max(bare) - min(bare), LEAST_NOISE * usual),
    }


def peer_cost(job: Job, batches: Iterator[Tensor]) -> Result:
    first = next(batches).clone()
    distance = (first - first_batch(job)[: len(first)]).norm(dim=1).max().item()
    if not distance < TOLERANCE:
        raise ValueError(f"its states are {distance:.2g} from qloader's")
    steps = 0

    def until_deadline() -> Iterator[Tensor]:
        nonlocal steps
        deadline = time.perf_counter() + PEER_SECONDS
        for states in batches:
            steps += 1
            yield states
            if time.perf_counter() > deadline:
                return

    ready_loop(job.n, [first], 2)
    added = loop(job.n, until_deadline()) - ready_loop(job.n, [first], steps)
    rows = steps * len(first)
    return {"batch": len(first), "rows": rows, "distance": distance, "added_us": added / rows * 1e6}


def compare(job: Job, peer: str, repeats: int) -> Result:
    states, target = PEERS[peer]
    first_batch(job)  # an error here is qloader's, and ends the run
    try:
        theirs = peer_cost(job, states(job))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        return {"ours": our_cost(job, repeats), "not_measured": f"{type(error).__name__}: {error}"}
    ours = our_cost(job, repeats)
    ratio = max(theirs["added_us"], 0) / max(ours["added_us"], ours["noise_us"])
    return {
        "ours": ours,
        "theirs": theirs,
        "ratio": at_least(ratio, target),
        "is_lower_bound": ours["added_us"] < ours["noise_us"],
    }


def measure(options: argparse.Namespace) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            (peer, Job(case, CASES[case][peer], n, options.scale, Path(folder)))
            for case, n, peer in product(options.cases, options.qubits, options.peers)
            if peer in CASES[case]
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Job.write, {job.path: job for _, job in jobs}.values()))
        for peer, job in jobs:
            case = {"case": job.case, "n": job.n, "peer": peer, "method": str(job.method)}
            yield case | compare(job, peer, options.repeats)


if __name__ == "__main__":
    arguments = parser(__doc__, CASES)
    arguments.add_argument("--qubits", nargs="+", type=int, choices=STEPS, default=list(STEPS))
    arguments.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments.add_argument("--scale", type=float, default=1.0, help="multiplies every file's size")
    arguments.add_argument("--repeats", type=int, default=3, help="timed runs, for a median")
    options = arguments.parse_args()
    torch.manual_seed(0)
    report(measure(options), options.out)
