"""Every feature through every interface that takes it, to find the worst gaps.

    python benchmarks/sweep.py --out sweep.json
    python benchmarks/sweep.py --cases circuit csv --interfaces loader map --sizes small

A cell is a time over a baseline from the same run, after its states have been checked. The baseline
is the same interface with a plain method over ready arrays, plus the feature's own work by hand:
the bare `Circuit` or transform on ready tensors, or the file format's own reader. A kernel's
baseline is the bare states and the kernel's formula in torch. So 1 means that nothing is lost.

`loader` is a new loader's first epoch, and `dataset` a later one. `workers` are two that persist.
A cell that fails is listed at the end, and fails the run.
"""

import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from measure import DEVICE, ON_GPU, Result, drain, medians_us, parser, report, show
from sweep_cases import Case, Size, methods, sources, transforms
from torch import Tensor
from torch.utils.data import DataLoader

import qloader
from qloader import Circuit, QuantumDataLoader, QuantumDataset

SIZES = {
    "small": Size(n=5, batch=24, rows=700, source_rows=700, kernel_rows=70),
    "large": Size(11, 200, 3_000, 40_000, 2_500) if ON_GPU else Size(11, 200, 1_000, 30_000, 400),
}
SINGLE_ROWS = 60  # that `map` is given one at a time
MAP_ROWS = 1_500  # at most
WORST = 25

Run = Callable[[], Iterable[Any]]  # gives batches


def by_slices(make: Callable[[Any], Callable[[Tensor], Tensor]], case: Case, size: Size) -> Run:
    encode, ids = make(case.method), torch.arange(len(case.x))
    slices = list(zip(case.on_device.split(size.batch), ids.split(size.batch), strict=True))
    return lambda: ({"state": encode(x), "id": ids} for x, ids in slices)


def loading(kind: type[QuantumDataLoader], case: Case, size: Size) -> Any:
    source = case.source() if case.source else {"x": case.x, "id": np.arange(len(case.x))}
    return kind(source, case.method, batch_size=size.batch, shuffle=True, **case.settings)


def resumed(loader: QuantumDataLoader, case: Case) -> QuantumDataLoader:
    if case.checkpoint:
        loader.load_state_dict(case.checkpoint)
    return loader


def by_loader(case: Case, size: Size) -> Run:
    return lambda: resumed(loading(QuantumDataLoader, case, size), case)


def by_dataset(case: Case, size: Size) -> Run:
    dataset = loading(QuantumDataset, case, size)
    return lambda: DataLoader(resumed(dataset, case), None)


def by_workers(case: Case, size: Size) -> Run:
    dataset = loading(QuantumDataset, case, size)
    return DataLoader(dataset, None, num_workers=2, persistent_workers=True).__iter__


def by_collator(case: Case, size: Size) -> Run:
    samples = [{"x": row, "id": index} for index, row in enumerate(case.x)]
    collator = qloader.QuantumCollator(case.method, **case.settings)
    return DataLoader(samples, size.batch, collate_fn=collator).__iter__


def by_map(batched: bool, case: Case, size: Size) -> Run:
    x = case.x[: MAP_ROWS if batched else SINGLE_ROWS]
    rows = datasets.Dataset.from_dict({"x": x, "id": np.arange(len(x))})
    mapper = qloader.QuantumMapper(case.method, **case.settings)
    return lambda: [rows.map(mapper, batched=batched)]


INTERFACES: dict[str, Callable[[Case, Size], Run]] = {
    "encode": partial(by_slices, lambda method: partial(qloader.encode, method=method)),
    "encoder": partial(by_slices, qloader.QuantumEncoder),
    "loader": by_loader,
    "dataset": by_dataset,
    "workers": by_workers,
    "collator": by_collator,
    "map": partial(by_map, True),
    "map_rows": partial(by_map, False),
}


def fidelities(states: Tensor) -> Tensor:
    return (states @ states.mH).abs().square()


def projections(states: Tensor) -> Tensor:
    circuit = Circuit(states)
    vectors = circuit.expectations([f"{p}{k}" for k in range(circuit.num_qubits) for p in "XYZ"])
    return (-torch.cdist(vectors, vectors).square()).exp()


KERNELS = {  # ours, and the formula
    "fidelity_kernel": (qloader.fidelity_kernel, fidelities),
    "projected_kernel": (qloader.projected_kernel, projections),
    "QuantumKernel": (
        lambda x, method: qloader.QuantumKernel(method)(x),
        lambda states: fidelities(states).cpu().double(),
    ),
}


def takes(interface: str, case: Case) -> bool:
    if case.source is not None:
        return interface in ("loader", "dataset") or (
            interface == "workers" and not case.checkpoint
        )
    if case.settings:
        return interface not in ("encode", "encoder", *KERNELS)
    if case.method == "angle":  # the others' baseline, which `interfaces.py` times
        return interface in KERNELS
    return not (interface.startswith("map") and np.iscomplexobj(case.x))  # Arrow has no such type


def check(case: Case, batches: Iterable[Any], rows: int) -> None:
    """The right rows come, and each batch's last state is its row's."""
    ends, seen = [], []
    for batch in batches:
        is_stored = isinstance(batch, datasets.Dataset)
        ends.append(
            (qloader.as_states(batch[-1]) if is_stored else batch["state"])[-1].cpu().clone()
        )
        seen.append(np.array(batch["id"][:] if is_stored else batch["id"].tolist()))
    ids = np.sort(np.concatenate(seen))
    wanted = np.arange(rows) if case.ids is None else np.sort(case.ids)
    assert len(ids) == len(wanted)
    assert case.repeats_rows or np.array_equal(ids, wanted)
    expected = case.states(case.on_device[[int(each[-1]) for each in seen]])
    torch.testing.assert_close(torch.stack(ends), expected.cpu(), atol=2e-5, rtol=0)


@cache
def plain_run(interface: str, method: str, rows: int, size: Size) -> Run:
    x = size.features(rows, 1 << size.n).astype(np.float32) if method == "amplitude" else None
    return INTERFACES[interface](Case(size.features(rows) if x is None else x, method), size)


def time_interface(interface: str, case: Case, size: Size) -> list[float]:
    """The feature's time, and then the parts of its baseline."""
    run = INTERFACES[interface](case, size)
    rows, batch = {"map": (MAP_ROWS, 1_000), "map_rows": (SINGLE_ROWS, 1)}.get(
        interface, (len(case.x), size.batch)
    )
    check(case, run(), min(rows, len(case.x)))
    plain = plain_run(interface, case.plain, size.source_rows if case.source else size.rows, size)
    works: list[Callable[[], object]] = [lambda: drain(run()), lambda: drain(plain())]
    if case.each_batch:
        slices = case.on_device[:rows].split(batch)
        works.append(lambda: drain(map(case.each_batch, slices)))
    if (transformer := case.settings.get("transform")) and interface in ("collator", "map_rows"):
        if case.each_reading:  # these see no more than a batch at a time
            arrays = np.split(case.x[:rows], range(batch, min(rows, len(case.x)), batch))
            works.append(lambda: drain(map(transformer.transform, arrays)))
    elif case.each_reading and interface != "dataset":  # which holds its rows by now
        works.append(case.each_reading)
    return medians_us(*works, budget=0.02)


def time_kernel(interface: str, case: Case, size: Size) -> list[float]:
    kernel, formula = KERNELS[interface]
    x = case.on_device[: size.kernel_rows]
    works = partial(kernel, x, method=case.method), lambda: formula(case.states(x))
    ours, theirs = (torch.as_tensor(work()).cpu() for work in works)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    return medians_us(*works, budget=0.02)


def measure(options: Any, cells: list[tuple[float, str]], failed: list[str]) -> Iterator[Result]:
    for label in options.sizes:
        size = SIZES[label]
        with tempfile.TemporaryDirectory() as folder:
            for name, case in chain(methods(size), transforms(size), sources(size, Path(folder))):
                if options.cases and name not in options.cases:
                    continue
                result: Result = {}
                for interface in filter(partial(takes, case=case), options.interfaces):
                    cell = f"{name} through {interface}, {label}"
                    timer = time_kernel if interface in KERNELS else time_interface
                    try:
                        ours, *parts = timer(interface, case, size)
                    except Exception:  # the other cells are still worth having
                        traceback.print_exc()
                        failed.append(cell)
                        continue
                    result[interface] = {"ms": ours / 1e3, "over": ours / sum(parts)}
                    cells.append((ours / sum(parts), f"{cell}: {show(ours / 1e3)} ms"))
                if result:
                    yield {"case": name, "size": label, **result}
        plain_run.cache_clear()  # which ends its workers


def main() -> None:
    arguments, interfaces = parser(__doc__), [*INTERFACES, *KERNELS]
    arguments.add_argument("--cases", nargs="+", help="as named in sweep_cases.py")
    arguments.add_argument("--interfaces", nargs="+", choices=interfaces, default=interfaces)
    arguments.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = arguments.parse_args()
    datasets.disable_progress_bars()
    cells, failed = list[tuple[float, str]](), list[str]()
    report(measure(options, cells, failed), options.out)
    print(f"\nThe worst of {len(cells)} cells, on {DEVICE}:")
    for ratio, cell in sorted(cells, reverse=True)[:WORST]:
        print(f"{ratio:7.2f}  {cell}")
    if failed or not cells:
        sys.exit("Failed: " + "; ".join(failed) if failed else "No cell has these names.")


if __name__ == "__main__":
    main()
