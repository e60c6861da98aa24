"""The programs that `headline.py` times. Each imports what it needs itself, since that counts.

PennyLane trains on `default.qubit`, with all seeds in one call, and tests in NumPy, which compiles
nothing. Its models go to the chip in Aer's simulator, which takes the noise model as it is.
"""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Scores = Callable[[Any, Any], Any]  # from features and weights
Trainer = tuple[Callable[[Any, Any], None], Callable[[], Any]]  # a step, and the weights now


class Stopwatch:
    def __init__(self, began: float, patience: float) -> None:
        self.parts: dict[str, float] = {}
        self.floor: dict[str, float] = {}
        self.extrapolated, self._last, self._patience = 0.0, began, patience

    def lap(self, part: str) -> float:
        """Add the time since the last lap to `part`."""
        seconds, self._last = time.time() - self._last, time.time()
        self.parts[part] = self.parts.get(part, 0) + seconds
        return seconds

    def rounds(self, part: str, count: int) -> Iterator[int]:
        """Time each round of a loop, and extrapolate those that come after the patience ends."""
        laps: list[float] = []
        while len(laps) < count and sum(laps) < self._patience:
            yield len(laps)
            laps.append(self.lap(part))
        self.pace = float(np.median(laps))
        self.extrapolated += (rest := self.pace * (count - len(laps)))
        self.parts[part] += rest

    def train(self, epoch: Callable[[], object], epochs: int, steps: int) -> None:
        """`epoch` must wait for its result. What the first takes beyond the others is compiling."""
        epoch()
        first = self.lap("compiling")
        for _ in self.rounds("training", epochs - 1):
            epoch()
        self.parts["compiling"] = first - self.pace
        self.parts["training"] += self.pace
        self.step_ms = 1000 * self.pace / steps


def example() -> Any:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    return import_module("study")


def adam(weights: Any) -> Any:
    import torch

    return torch.optim.Adam([weights], lr=0.05, fused=True)


def study_qloader(folder: Path, watch: Stopwatch) -> Arrays:
    for name in ("torch", "datasets", "sklearn.decomposition", "qiskit_aer", "qloader"):
        import_module(name)
        watch.lap(f"import {name}")
    study = example()
    train, test = study.loaders(study.datasets.load_from_disk(folder / "mnist"))
    (batch,) = test
    watch.lap("loading")
    model = study.untrained()
    watch.lap("model")
    optimizer = adam(model.weights)
    watch.lap("optimizer")

    def epoch() -> None:
        study.train_epoch(model, optimizer, train)
        model.weights.cpu()

    watch.train(epoch, study.EPOCHS, len(train))
    with study.torch.no_grad():
        scores = model(batch["features"]).cpu().numpy()
        watch.lap("ideal test")
        chip = study.on_chip(model.weights)(batch["features"]).cpu().numpy()
        watch.lap("chip")
    return {"weights": model.weights.numpy(force=True), "scores": scores, "chip": chip}


def readme_scores(states: Any, weights: Any) -> Any:
    from qloader import Circuit

    circuit = Circuit(states)
    for angles in weights:
        circuit.ry(angles).cz([(k, k + 1) for k in range(7)])
    return circuit.expectations("Z")[:, 0]


def readme_qloader(folder: Path, watch: Stopwatch) -> Arrays:
    import torch

    from qloader import QuantumDataLoader, graphed

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.Parameter(torch.zeros(3, 8))

        def forward(self, states: Any) -> Any:
            return readme_scores(states, self.weights)

    watch.lap("imports")
    loader = QuantumDataLoader(folder / "train.parquet", "angle", batch_size=64, shuffle=True)
    model = graphed(Classifier().to("cuda" if torch.cuda.is_available() else "cpu"))
    optimizer = adam(weights := model.weights)
    watch.lap("loading and optimizer")

    def epoch(batches: Any = loader, model: Any = model, optimizer: Any = optimizer) -> None:
        for batch in batches:
            loss = (model(batch["state"]) - batch["label"]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    watch.train(epoch, 5, len(loader))
    # What torch alone takes for this loop, with no loader and no circuit.
    batches, bias = list(loader), weights.new_zeros(1, requires_grad=True)
    bare = Stopwatch(time.time(), np.inf)
    bare.train(partial(epoch, batches, lambda _: bias, adam(bias)), 9, len(batches))
    watch.floor = {"bare_step_ms": bare.step_ms}
    (batch,) = QuantumDataLoader(folder / "train.parquet", "angle", batch_size=1000)
    scores = readme_scores(batch["state"], weights).numpy(force=True)
    return {"weights": weights.numpy(force=True), "scores": scores}


def with_torch(scores: Scores, first_weights: np.ndarray) -> Trainer:
    """The seeds are folded into the rows of one call."""
    import torch

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    weights, seeds = torch.tensor(first_weights, requires_grad=True), len(first_weights)
    optimizer = adam(weights)

    def step(x: np.ndarray, signs: np.ndarray) -> None:
        by_row = weights.repeat_interleave(len(x), 0).T.unbind() if seeds > 1 else weights[0]
        found = scores(torch.tensor(x).repeat(seeds, 1), by_row).view(seeds, -1)
        optimizer.zero_grad()
        (found - torch.tensor(signs)).square().mean(1).sum().backward()
        optimizer.step()

    return step, lambda: weights.numpy(force=True)


def with_jax(scores: Scores, first_weights: np.ndarray) -> Trainer:
    """`jax.vmap` runs the seeds, and the whole step is under `jax.jit`."""
    import jax
    import optax

    # PennyLane 0.45 needs this, and JAX 0.11 has dropped it.
    jax.core.is_concrete = lambda x: not isinstance(x, jax.core.Tracer)
    mapped, optimizer = jax.vmap(scores, (None, 0)), optax.adam(0.05)
    latest = jax.device_put((first_weights, optimizer.init(first_weights)))

    @jax.jit
    def update(weights: Any, state: Any, x: Any, signs: Any) -> Any:
        gradient = jax.grad(lambda w: ((mapped(x, w) - signs) ** 2).mean(1).sum())(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    def step(x: np.ndarray, signs: np.ndarray) -> None:
        nonlocal latest
        latest = update(*latest, x, signs)

    return step, lambda: np.asarray(latest[0])


def fit(trainer: Trainer, x: Any, signs: Any, size: int, epochs: int, watch: Stopwatch) -> Any:
    """The trained weights. Dropping a short last batch spares JAX a second compilation."""
    (step, weights), rng, steps = trainer, np.random.default_rng(0), len(x) // size
    watch.lap("model")

    def epoch() -> None:
        for rows in rng.permutation(len(x))[: steps * size].reshape(steps, size):
            step(x[rows], signs[rows])
        weights()

    watch.train(epoch, epochs, steps)
    return weights()


def study_pennylane(folder: Path, watch: Stopwatch, trainer: Callable[..., Trainer]) -> Arrays:
    import datasets
    import pennylane as qml
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MaxAbsScaler

    given = pickle.loads((folder / "given.pickle").read_bytes())
    watch.lap("imports")
    dataset = datasets.load_from_disk(folder / "mnist")
    train, test = dataset[given["train"]], dataset[given["test"]]
    pixels, held = (np.float32(part["image"]).reshape(-1, 784) for part in (train, test))
    n = given["chip"].num_qubits
    reduce = make_pipeline(PCA(n, random_state=0), MaxAbsScaler()).fit(pixels)
    x, held = reduce.transform(pixels), reduce.transform(held)
    signs = np.float32(np.sign(train["label"] - np.mean(train["label"])))
    watch.lap("loading")

    @qml.qnode(qml.device("default.qubit", wires=n), diff_method="backprop")
    def scores(x: Any, weights: Any) -> Any:
        w, zero = iter(weights), 0 * weights[0]
        for _ in range(len(weights) // (3 * n)):
            for k in range(n):
                qml.RX(next(w) * x[:, k], k)
                qml.Rot(zero, next(w), next(w), k)  # RY and RZ, which are faster as one gate
            for k in reversed(range(1, n)):
                qml.CNOT([k, k - 1])
        return qml.expval(qml.Z(0))

    weights = fit(trainer(scores, given["weights"]), x, signs, 32, given["epochs"], watch)
    ideal = np.array([scores(held, own) for own in weights])
    watch.lap("ideal test")
    return {"weights": weights, "scores": ideal, "chip": in_aer(given, held, weights, watch)}


def in_aer(given: dict[str, Any], x: Any, weights: Any, watch: Stopwatch) -> np.ndarray:
    """By default Aer fuses no gates at this size. Fusing them more than doubles its speed."""
    from qiskit import ClassicalRegister, transpile
    from qiskit_aer import AerSimulator

    circuit, features, parameters = given["circuit"]
    circuit.add_register(ClassicalRegister(1))
    native = transpile(circuit, given["chip"], seed_transpiler=0)
    native.measure(native.layout.final_index_layout()[0], 0)
    options = {"precision": "single", "fusion_threshold": 1, "max_parallel_experiments": 0}
    simulator = AerSimulator.from_backend(given["chip"], method="density_matrix", **options)
    watch.lap("chip")
    ones = []
    for seed in watch.rounds("chip", len(weights)):
        columns = np.hstack([x, np.tile(weights[seed], (len(x), 1))]).T.tolist()
        binds = dict(zip([*features, *parameters], columns, strict=True))
        job = simulator.run(native, parameter_binds=[binds], shots=given["shots"])
        ones.append([counts.get("1", 0) for counts in job.result().get_counts()])
    return 1 - 2 * np.array(ones) / given["shots"]


def readme_pennylane(folder: Path, watch: Stopwatch, trainer: Callable[..., Trainer]) -> Arrays:
    import pennylane as qml
    import pyarrow.parquet as pq

    watch.lap("imports")
    table = pq.read_table(folder / "train.parquet")
    x, signs = np.float32(table["x"].to_pylist()), np.float32(table["label"])
    watch.lap("loading")

    @qml.qnode(qml.device("default.qubit", wires=8), diff_method="backprop")
    def scores(x: Any, weights: Any) -> Any:
        qml.AngleEmbedding(2 * x, range(8), rotation="Y")
        for angles in weights:
            qml.AngleEmbedding(angles, range(8), rotation="Y")
            for k in range(7):
                qml.CZ([k, k + 1])
        return qml.expval(qml.Z(0))

    (weights,) = fit(trainer(scores, np.zeros((1, 3, 8), "float32")), x, signs, 64, 5, watch)
    return {"weights": weights, "scores": scores(x, weights)}


if __name__ == "__main__":
    case, way, folder, patience, launched = sys.argv[1:]
    watch = Stopwatch(float(launched), np.inf if way == "qloader" else float(patience))
    if way == "qloader":
        run = {"study": study_qloader, "readme": readme_qloader}[case](Path(folder), watch)
    else:
        program = {"study": study_pennylane, "readme": readme_pennylane}[case]
        run = program(Path(folder), watch, {"torch": with_torch, "jax": with_jax}[way])
    run["times"] = {"seconds": sum(watch.parts.values()), "extrapolated": watch.extrapolated}
    run["times"] |= {"step_ms": watch.step_ms, **watch.floor, "parts": watch.parts}
    Path(folder, f"{case}_{way}.pickle").write_bytes(pickle.dumps(run))
