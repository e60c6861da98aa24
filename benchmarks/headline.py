"""How long does a whole program take, from the start of Python? qloader beside PennyLane.

    python benchmarks/headline.py --out benchmarks/results/headline.json

    study    examples/study.py, on a data set that is already on the disk
    readme   the README's training loop

Each way of `headline_ways.py` runs in a new process. Those that compile run twice: "cold", with an
empty cache of compiled code, and "warm", with the cache that the first run left. Times are in
seconds. A peer's part that takes more than `--seconds` is cut short, the rest of it counts at its
median pace, and `extrapolated` says how many seconds that added. The peers need `jax` and `optax`.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from headline_ways import example, readme_scores
from measure import DEVICE, Result, at_least, parser, report

from qloader import encode

WAYS = {"qloader": ["cold", "warm"], "jax": ["cold", "warm"], "torch": ["warm"]}
FIRST_IMPORTS = "import optax, pennylane, torch; torch.optim.Adam([torch.ones(1)])"
CACHES = "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"


class Study:
    """Writes the study's inputs, and checks each way's scores against its own trained weights."""

    def __init__(self, folder: Path) -> None:
        study = self.study = example()
        dataset = study.mnist()
        dataset.save_to_disk(folder / "mnist")
        train, test = study.loaders(dataset.add_column("row", np.arange(len(dataset))))
        (self.batch,) = test
        self.signs = 2 * self.batch["label"].cpu().numpy() - 1
        # The peers get the same split, first weights and chip, without having to import qloader.
        given = {
            "train": sorted(row for batch in train for row in batch["row"].tolist()),
            "test": self.batch["row"].tolist(),
            "weights": study.untrained().weights.numpy(force=True),
            "circuit": study.reuploading(),
            "chip": study.chip(),
            "epochs": study.EPOCHS,
            "shots": study.SHOTS,
        }
        (folder / "given.pickle").write_bytes(pickle.dumps(given))

    @torch.no_grad()
    def check(self, run: Result) -> Result:
        ideal, x = self.study.untrained(), self.batch["features"]
        ideal.weights.copy_(torch.tensor(run["weights"]))
        exact = self.study.on_chip(ideal.weights, shots=None)(x).cpu().numpy()[: len(run["chip"])]
        np.testing.assert_allclose(run["scores"], ideal(x).cpu(), atol=0.02)
        deviations = (run["chip"] - exact) / np.sqrt((1 - exact**2) / self.study.SHOTS)
        assert 0.8 < np.square(deviations).mean() < 1.3, (
            "the chip's scores differ beyond shot noise"
        )
        return {"chip_accuracy": np.mean(run["chip"] * self.signs > 0).item()}


class Readme:
    def __init__(self, folder: Path) -> None:
        self.x = np.random.default_rng(0).random((1000, 8))
        self.signs = np.sign(self.x[:, 0] - 0.5)
        pq.write_table(pa.table({"x": list(self.x), "label": self.signs}), folder / "train.parquet")

    def check(self, run: Result) -> Result:
        weights = torch.tensor(run["weights"], device=DEVICE)
        exact = readme_scores(encode(self.x, "angle"), weights)
        np.testing.assert_allclose(run["scores"], exact.cpu(), atol=0.02)
        return {}


CASES = {"study": Study, "readme": Readme}


def in_new_processes(case: str, way: str, folder: Path, seconds: float) -> dict[str, Result]:
    settings = dict.fromkeys(CACHES, str(folder / f"{case}_{way}"))
    settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    script, runs = Path(__file__).with_name("headline_ways.py"), {}
    for start in WAYS[way]:
        command = [sys.executable, script, case, way, folder, str(seconds), str(time.time())]
        subprocess.run(command, env=os.environ | settings, check=True)
        runs[start] = pickle.loads((folder / f"{case}_{way}.pickle").read_bytes())
    return runs


def compare(folder: Path, options: Namespace) -> Iterator[Result]:
    cases = {name: CASES[name](folder) for name in options.cases}
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = {
            (name, way): pool.submit(in_new_processes, name, way, folder, options.seconds)
            for name in cases
            for way in options.ways
        }
        if options.jobs == 1:
            pool.shutdown()  # the checks wait, so that they take no core from a timed run
        for (name, way), future in futures.items():
            for start, run in future.result().items():
                result = {"case": name, "way": way, "start": start} | run["times"]
                result["loss"] = np.square(run["scores"] - cases[name].signs).mean().item()
                if way != "qloader":
                    ours = futures[name, "qloader"].result()[start]["times"]
                    result["speedup"] = at_least(result["seconds"] / ours["seconds"], 10)
                    result["step_speedup"] = result["step_ms"] / ours["step_ms"]
                yield result | cases[name].check(run)


if __name__ == "__main__":
    arguments = parser(__doc__, CASES)
    arguments.add_argument("--peers", nargs="*", choices=["jax", "torch"], default=["jax", "torch"])
    arguments.add_argument("--seconds", type=float, default=30)
    arguments.add_argument("--jobs", type=int, default=1, help="processes at a time, up to 6")
    options = arguments.parse_args()
    options.ways = ["qloader", *options.peers]
    datasets.disable_progress_bars()
    # No timed run should be the first to read these from the disk, or to make their bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, "-c", FIRST_IMPORTS], check=True)
    with tempfile.TemporaryDirectory() as folder:
        report(compare(Path(folder), options), options.out)
