"""Ask a recorded circuit for a result, as one operator under a compiler or a tracer.

The operator is made of other operations, so `torch.compile` looks through it, and `torch.export`
keeps it as one node. Either way, all the rules of `derivatives.py` still hold for it.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qloader.circuits import observables, results
from qloader.circuits.final import Final
from qloader.circuits.structure import Structure, from_json
from qloader.errors import InputError
from qloader.support.compat import assume_constant_result, is_recorded

_RESULTS: dict[str, Callable[..., Tensor]] = {
    "state": results.state,
    "probabilities": results.probabilities,
    "density_matrix": results.density_matrix,
    "sample": results.sample,
    "expectations": observables.expectations,
}


def answer(
    name: str, arguments: tuple[Any, ...], structure: Structure, device: torch.device,
    start: Tensor | None, numbers: list[Any], misreadings: Any, weights: Any,
) -> Tensor:  # fmt: skip
    """`arguments` are the result's plain values, and `weights` its only array."""
    if not is_recorded():
        return _evaluate(name, arguments, structure, device, start, numbers, misreadings, weights)
    if torch.jit.is_tracing():
        raise InputError("torch.jit.trace cannot record a Circuit. Use torch.export.export.")
    arrays = (None if x is None else torch.as_tensor(x) for x in (misreadings, weights))
    return torch.ops.qloader.circuit(
        _to_json(name, arguments, structure.as_plain()),
        device,
        start,
        [*map(torch.as_tensor, numbers)],
        *arrays,
    )


def _evaluate(name: str, arguments: tuple[Any, ...], *others: Any) -> Tensor:
    *circuit, weights = others
    return _RESULTS[name](Final(*circuit), *arguments, *([] if weights is None else [weights]))


@assume_constant_result
def _to_json(*values: Any) -> str:
    return json.dumps(values)


@lru_cache(maxsize=128)
def _parsed(text: str) -> tuple[str, tuple[Any, ...], Structure]:
    name, arguments, structure = from_json(text)
    return name, arguments, Structure.of_plain(structure)


torch.library.define(
    "qloader::circuit",
    "(str text, Device device, Tensor? start, Tensor[] numbers, Tensor? misreadings, "
    "Tensor? weights) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)


def _operator(text: str, *others: Any) -> Tensor:
    return _evaluate(*_parsed(text), *others)


# The second key runs it before `torch.func` takes the tensors apart, which a `Function` needs.
for _key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
    torch.library.impl("qloader::circuit", _key, _operator)
