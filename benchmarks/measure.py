"""What all benchmarks share: clocks, targets, and a report that is printed and saved as data."""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

Result = dict[str, Any]


def seconds(work: Callable[[], object], wait: bool = ON_GPU) -> float:
    """The time until the device has done the work too."""
    if wait:
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if wait:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def median_us(work: Callable[[], object], budget: float = 0.02, wait: bool = ON_GPU) -> float:
    """The median of as many calls as fit `budget` seconds, and at least 3, after a first one."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(work, wait))
    return statistics.median(times) * 1e6


def at_least(value: float, target: float) -> Result:
    return {"value": value, "at_least": target, "met": value >= target}


def at_most(value: float, target: float) -> Result:
    return {"value": value, "at_most": target, "met": value <= target}


def show(value: Any) -> str:
    if isinstance(value, dict) and "met" in value:
        return f"{show(float(value['value']))}{'' if value['met'] else ' MISSED'}"
    if isinstance(value, dict):
        return "[" + "  ".join(f"{key} {show(item)}" for key, item in value.items()) + "]"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)[:60]


def parser(description: str | None, cases: Iterable[str] = ()) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--out", type=Path, help="write the results here, as JSON")
    if cases := list(cases):
        result.add_argument("--cases", nargs="+", choices=cases, default=cases)
    return result


def report(results: Iterable[Result], out: Path | None) -> None:
    """Print each result as it comes, and save it, so that a run that is cut short leaves some."""
    machine = {
        "device": torch.cuda.get_device_name() if ON_GPU else platform.machine(),
        "cores": os.cpu_count(),
        "versions": _versions("torch", "triton", "pyarrow", "datasets", "pennylane", "qiskit"),
    }
    lines = []
    for result in results:
        print(show(result)[1:-1], flush=True)
        lines.append(json.dumps(_rounded(result)))
        if out:
            body = ",\n".join(lines)
            out.write_text(f'{{"machine": {json.dumps(machine)}, "results": [\n{body}\n]}}\n')


def _versions(*names: str) -> dict[str, str]:
    found = {}
    for name in names:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
