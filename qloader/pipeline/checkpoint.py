"""The saved state of a loader: a position, and everything that gives the position its meaning."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from qloader.errors import InputError, whole_number
from qloader.pipeline.order import Order
from qloader.sources.base import Source

# Raise this with any change to the order of rows, which would move every saved position.
VERSION = 1


class Position(NamedTuple):
    """The first batch that has not been handed out."""

    epoch: int
    batch: int = 0


def save(
    position: Position, order: Order, source: Source, own_order: dict[str, Any]
) -> dict[str, Any]:
    """A state in plain JSON values, which is the same on every rank."""
    settings = asdict(order)
    del settings["rank"]
    data = json.loads(json.dumps(source.identity()))
    state = {"version": VERSION, **position._asdict(), "settings": settings, "data": data}
    return state | {"own_order": dict(own_order)}


def load(state: Mapping[str, Any], order: Order, source: Source) -> Position:
    """The position in a saved state, provided that it still means the same rows."""
    current = save(Position(0), order, source, {})
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise InputError(
            f"The checkpoint has version {state['version']!r}, but this qloader reads version "
            f"{VERSION}. Resume with the qloader that saved it, or call set_epoch to start afresh."
        )
    if not (
        isinstance(state, Mapping)
        and all(isinstance(state.get(key), type(value)) for key, value in current.items())
    ):
        raise InputError(
            f"This is not a loader's state, which is a dict of {', '.join(current)}. "
            "Pass what state_dict() returned."
        )
    changes = [
        f"\n  {prefix}{key}: saved {state[group].get(key)!r}, current {current[group].get(key)!r}"
        for group, prefix in (("settings", ""), ("data", "data "))
        for key in current[group] | state[group]
        if state[group].get(key) != current[group].get(key)
    ]
    if changes:
        raise InputError(
            f"The checkpoint does not match this loader over {source.name}:{''.join(changes)}\n"
            "Resume with the same data and arguments, or call set_epoch to start an epoch afresh."
        )
    return Position(*(whole_number(key, state[key], 0) for key in Position._fields))
