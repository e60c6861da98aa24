"""The features that `sweep.py` times, each beside the same work done by hand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, islice
from math import pi
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from measure import DEVICE
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from torch import Tensor

from qloader import (
    Circuit,
    Data,
    QuantumDataLoader,
    Source,
    encode,
    from_pennylane,
    from_qiskit,
    mix,
    presets,
)


@dataclass(frozen=True)
class Size:
    n: int
    batch: int
    rows: int
    source_rows: int  # where the feature lies in the source, and a row costs little
    kernel_rows: int

    def features(self, rows: int, width: int | None = None) -> np.ndarray:
        return np.random.default_rng(0).uniform(0, 1, (rows, width or self.n))


@dataclass
class Case:
    """A source's row `id` has the features `x[id]`."""

    x: np.ndarray
    method: Any = "angle"
    settings: dict[str, Any] = field(default_factory=dict)
    plain: str = "angle"  # the method of the baseline
    # The feature's own work, by hand: on each batch, and once for each reading of the rows.
    each_batch: Callable[[Tensor], Tensor] | None = None
    each_reading: Callable[[], object] | None = None
    states: Callable[[Tensor], Tensor] = lambda x: encode(x, "angle")  # what should come out
    source: Callable[[], Any] | None = None  # by default, the arrays
    ids: np.ndarray | None = None  # the rows of a pass, by default all
    repeats_rows: bool = False
    checkpoint: dict[str, Any] | None = None

    @cached_property
    def on_device(self) -> Tensor:
        return torch.from_numpy(self.x).to(DEVICE)


def circuit_case(x: np.ndarray, method: Any, by_hand: Callable[[Tensor], Circuit]) -> Case:
    def states(rows: Tensor) -> Tensor:
        return by_hand(rows).state()

    return Case(x, method, each_batch=states, states=states)


def methods(size: Size) -> Iterator[tuple[str, Case]]:
    import pennylane as qml
    from qiskit import QuantumCircuit
    from qiskit.circuit import ParameterVector

    n, x = size.n, size.features(size.rows)
    weights = torch.from_numpy(size.features(3, 2 * n)).to(DEVICE)
    ring, pairs = [(k, (k + 1) % n) for k in range(n)], list(combinations(range(n), 2))
    first, second = torch.tensor(pairs, device=DEVICE).T

    def reupload(x: Tensor, bit_order: str = "little") -> Circuit:
        circuit = Circuit(n, bit_order=bit_order)
        for _ in range(3):
            circuit.ry(x).cx(ring).rz(x)
        return circuit

    def in_pennylane(x: Tensor) -> None:
        for _ in range(3):
            qml.AngleEmbedding(x, range(n), rotation="Y")
            for pair in ring:
                qml.CNOT(pair)
            qml.AngleEmbedding(x, range(n), rotation="Z")

    def recorded(x: Tensor) -> Circuit:
        qml.tape.make_qscript(in_pennylane)(x)  # the user's function has to run
        return reupload(x, "big")

    in_qiskit, angles = QuantumCircuit(n), ParameterVector("x", n)
    for _ in range(3):
        for k in range(n):
            in_qiskit.ry(angles[k], k)
        in_qiskit.cx(*zip(*ring, strict=True))
        for k in range(n):
            in_qiskit.rz(angles[k], k)

    def pauli(x: Tensor) -> Circuit:
        single, double = 2 * x, 2 * (pi - x[:, first]) * (pi - x[:, second])
        circuit = Circuit(n).h().ry(single).rxx(double, pairs).h().ry(single).rxx(double, pairs)
        return circuit.pauli_rotation(-2 * (single.sum(1) + double.sum(1)), "I0")

    def qaoa(x: Tensor) -> Circuit:
        circuit = Circuit(n, bit_order="big")
        for layer in weights:
            circuit.rx(x).rzz(layer[:n], ring).ry(layer[n:])
        return circuit.rx(x)

    def zz(x: Tensor) -> Tensor:
        return encode(x, presets.ZZFeatureMap())

    yield "angle", Case(x)
    yield "circuit", circuit_case(x, reupload, reupload)
    yield "pauli", circuit_case(x, presets.PauliFeatureMap(paulis=["Y", "XX"]), pauli)
    yield "pauli_zz", Case(x, presets.PauliFeatureMap(), each_batch=zz, states=zz)
    yield "qaoa", circuit_case(x, presets.QAOAEmbedding(weights=weights), qaoa)
    yield "qiskit", circuit_case(x, from_qiskit(in_qiskit), reupload)
    yield "pennylane", circuit_case(x, from_pennylane(in_pennylane, n), recorded)

    z = size.features(size.rows, 2 << n).astype(np.float32).view(np.complex64)
    z = z / np.linalg.norm(z, axis=1, keepdims=True)
    yield "complex", Case(3 * z, "amplitude", plain="amplitude", states=lambda z: z / 3)
    yield "state", Case(z, "state", plain="amplitude", states=lambda z: z)


def transforms(size: Size) -> Iterator[tuple[str, Case]]:
    x = size.features(size.rows, 3 * size.n)
    layer = torch.nn.Linear(3 * size.n, size.n, device=DEVICE, dtype=torch.float64)
    layer.requires_grad_(False)
    scaler = make_pipeline(PCA(size.n), MinMaxScaler()).fit(x)

    def projected(x: Tensor) -> Tensor:
        return encode(layer(x), "angle")

    def scaled(x: Tensor) -> Tensor:
        return encode(scaler.transform(x.cpu().numpy()), "angle", device=DEVICE)

    yield "function", Case(x, settings={"transform": layer}, each_batch=layer, states=projected)
    case = Case(x, settings={"transform": scaler}, states=scaled)
    yield "sklearn", replace(case, each_reading=lambda: scaler.transform(x))


class Arrays(Source):
    def __init__(self, x: np.ndarray) -> None:
        self.x = x

    def __len__(self) -> int:
        return len(self.x)

    def read(self, start: int, stop: int) -> Any:
        return {"x": self.x[start:stop], "id": np.arange(start, stop)}


def sources(size: Size, folder: Path) -> Iterator[tuple[str, Case]]:
    """Each gives about `source_rows` rows in a pass."""
    rows = size.source_rows
    both, ids = size.features(2 * rows), np.arange(2 * rows)
    x, labels = both[:rows], ids % 7 // 3

    def parquet(name: str, x: np.ndarray, nulls: np.ndarray | None = None, **others: Any) -> Case:
        offsets = np.arange(len(x) + 1, dtype=np.int32) * size.n
        lists = pa.ListArray.from_arrays(offsets, x.ravel())
        lists = lists if nulls is None else pc.if_else(nulls, None, lists)
        table = pa.table({"x": lists, "id": ids[: len(x)], "label": labels[: len(x)]})
        pq.write_table(table, path := folder / f"{name}.parquet", row_group_size=rows // 7)
        read = {"source": lambda: path, "each_reading": lambda: pq.read_table(path)}
        return Case(x, settings={"keep": "id", **others}, **read)

    def view(case: Case, choose: Callable[[Data], Data], **changes: Any) -> Case:
        return replace(case, source=lambda: choose(Data(case.source())), **changes)

    yield "own_source", Case(x, source=lambda: Arrays(x))
    yield "parquet", (single := parquet("single", x))
    double = parquet("double", both)
    yield "filter", view(double, lambda d: d.filter(pc.field("label") == 0), ids=ids[labels == 0])
    chosen = np.random.default_rng(1).permutation(ids)[:rows]
    yield "select", view(double, lambda d: d.select(chosen), ids=chosen)

    def half(data: Data) -> Data:
        return data.split(0.5, 0.5, stratify="label")[0]

    yield "split", view(double, half, ids=half(Data(double.source())).to_numpy("id").ravel())
    yield "balance", view(single, lambda d: d.balance("label"), repeats_rows=True)

    def mixed(data: Data) -> Data:
        return mix([data.select(slice(rows // 3)), data.select(slice(rows // 3, None))], [1, 1])

    yield "mix", view(single, mixed, repeats_rows=True)

    bad = ids[:rows] % 97 == 50
    spoilt = parquet("nan", np.where(bad[:, None], np.nan, x), on_bad_row="skip")
    yield "skip_nan", replace(spoilt, ids=ids[:rows][~bad])
    yield "skip_null", replace(parquet("null", x, bad, on_bad_row="skip"), ids=ids[:rows][~bad])

    loader = QuantumDataLoader(double.source(), "angle", batch_size=size.batch, shuffle=True)
    batches = iter(loader)
    taken = torch.cat([batch["id"] for batch in islice(batches, rows // size.batch)]).cpu()
    checkpoint = loader.state_dict()
    batches.close()
    resumed = replace(double, settings={}, checkpoint=checkpoint)
    yield "resume", replace(resumed, ids=np.setdiff1d(ids, taken.numpy()))

    csv, hdf5, npz = (folder / f"rows.{suffix}" for suffix in ("csv", "h5", "npz"))
    names = [f"x{k}" for k in range(size.n)]
    pyarrow.csv.write_csv(pa.table([*x.T, ids[:rows]], [*names, "id"]), csv)
    case = Case(x, settings={"features": names}, source=lambda: csv)
    yield "csv", replace(case, each_reading=lambda: pyarrow.csv.read_csv(csv))

    def read_hdf5() -> object:
        with h5py.File(hdf5) as file:
            return [array[:] for array in file.values()]

    with h5py.File(hdf5, "w") as file:
        file.create_dataset("x", data=x, chunks=True)
        file["id"] = ids[:rows]
    yield "hdf5", Case(x, source=lambda: hdf5, each_reading=read_hdf5)
    np.savez(npz, x=x, id=ids[:rows])
    yield "npz", Case(x, source=lambda: npz, each_reading=lambda: dict(np.load(npz)))
