"""The saved state of a loader: a position, and everything that gives the position its meaning."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from qloader.data.pipeline import blank_rows, version1
from qloader.data.pipeline.digests import Digest
from qloader.data.pipeline.order import Recipe
from qloader.data.pipeline.settings import Batching, Settings
from qloader.data.sources.stream import Stream
from qloader.data.sources.table import Table
from qloader.data.spans import Spans, joined
from qloader.errors import InputError, whole_number

VERSION = 2
_RECIPES = {1: version1.Recipe1, 2: Recipe, "2 with blank rows": blank_rows.BlankRowsRecipe}
_ELASTIC = ("batch_size", "world_size", "buffer_bytes")


class Leg(NamedTuple):
    """A part of an epoch that ran under one batch size and number of ranks."""

    batching: Batching
    batches: int  # on each rank


@dataclass(frozen=True)
class Position:
    """Where in training the first row lies that has not been handed out."""

    epoch: int
    legs: tuple[Leg, ...] = ()
    recipe: Recipe | None = None  # once the epoch has begun
    digest: Digest | None = None  # of the rows of a stream that have been read
    own_order: Mapping[str, Any] = field(default_factory=dict)  # see `Stream.own_order`

    def under(self, batching: Batching) -> tuple[tuple[Leg, ...], int]:
        """The legs that are over, and the batch at which the one under `batching` goes on."""
        if self.legs and self.legs[-1].batching == batching:
            return self.legs[:-1], self.legs[-1].batches
        return self.legs, 0


def positions_left(total: int, legs: tuple[Leg, ...]) -> Spans:
    """Each leg splits what is left among its ranks, and hands out the start of each share."""
    left = Spans.between(0, total)
    for batching, batches in legs:
        total, ranks = len(left), range(batching.world_size)
        if batches > (count := batching.count(total)):
            raise InputError(f"The checkpoint was saved after batch {batches} of only {count}.")
        if batches == count:  # what `drop_last` left out stays out
            return Spans.between(0, 0)
        shares = (
            batching.share(total, r)[batching.rows_before(total, r, batches) :] for r in ranks
        )
        left = left[joined([Spans.between(share.start, share.stop) for share in shares])]
    return left


def save(position: Position, settings: Settings, source: Table | Stream) -> dict[str, Any]:
    """A state in plain JSON values, which is the same on every rank."""
    _, batching = settings.ranks(source)
    earlier, batch = position.under(batching)
    order = {}
    if position.legs and position.recipe is not None:
        version = next(key for key, kind in _RECIPES.items() if type(position.recipe) is kind)
        order = {"version": version, **asdict(position.recipe)}
    chosen = {name: getattr(settings, name) for name in ("shuffle", "seed", "buffer_bytes")}
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batch": batch,
        "earlier": [
            [leg.batching.batch_size, leg.batching.world_size, leg.batches] for leg in earlier
        ],
        "order": order,
        "settings": asdict(batching) | chosen,
        "data": json.loads(json.dumps(source.identity)),
        "own_order": dict(position.own_order),
    } | ({"digest": position.digest._asdict()} if position.digest else {})


def load(state: Mapping[str, Any], settings: Settings, source: Table | Stream) -> Position:
    """The position in a saved state, provided that it still means the same rows."""
    current = save(Position(0), settings, source)
    malformed = InputError(
        f"This is not a loader's state, which is a dict of {', '.join(current)}. "
        "Pass what state_dict() returned."
    )
    try:
        if state["version"] not in range(1, VERSION + 1):
            raise InputError(
                f"The checkpoint has version {state['version']!r}, but this qloader reads versions "
                f"up to {VERSION}. Resume with the qloader that saved it, or call set_epoch to "
                "start afresh."
            )
        state = version1.upgrade(state, source) if state["version"] == 1 else state
        if not all(isinstance(state[key], type(value)) for key, value in current.items()):
            raise malformed
        position = _position(state)
        if isinstance(source, Table) and blank_rows.were_numbered(state["data"], source):
            position = _without_blank_rows(position, state["data"]["rows"], source)
            state = {**state, "data": current["data"]}
    except (KeyError, TypeError, IndexError, AttributeError):
        raise malformed from None

    # A stream has no row numbers to share out anew, so it can change only between epochs.
    free = () if isinstance(source, Stream) and position.legs else _ELASTIC
    changes = [
        f"\n  {prefix}{key}: saved {state[group].get(key)!r}, current {current[group].get(key)!r}"
        for group, prefix in (("settings", ""), ("data", "data "))
        for key in current[group] | state[group]
        if state[group].get(key) != current[group].get(key) and (prefix or key not in free)
    ]
    if changes:
        raise InputError(
            f"The checkpoint does not match this loader over {source.name}:{''.join(changes)}\n"
            "Resume with the same data and arguments, or call set_epoch to start an epoch afresh."
        )
    if isinstance(source, Table):
        positions_left(len(source), position.legs)
    return position


def _without_blank_rows(position: Position, rows: int, table: Table) -> Position:
    if position.recipe is None:
        return position
    left = positions_left(rows, position.legs)
    spans = [left.starts.tolist(), left.sizes.tolist()]
    recipe = blank_rows.BlankRowsRecipe(
        **asdict(position.recipe), has_blanks=rows > len(table), left=spans
    )
    done, _ = recipe.parts(table, position.epoch)
    row_by_row = replace(position.legs[-1].batching, batch_size=1, world_size=1)
    return replace(position, legs=(Leg(row_by_row, len(done)),), recipe=recipe)


def _position(state: Mapping[str, Any]) -> Position:
    settings = state["settings"]
    counts = [*state["earlier"], [settings["batch_size"], settings["world_size"], state["batch"]]]
    legs = []
    for size, ranks, batches in (leg[:3] for leg in counts):
        size, ranks = whole_number("batch_size", size, 1), whole_number("world_size", ranks, 1)
        if whole_number("batch", batches, 0):
            legs.append(Leg(Batching(size, settings["drop_last"], ranks), batches))
    epoch = whole_number("epoch", state["epoch"], 0)
    if not legs:
        return Position(epoch, own_order=state["own_order"])
    kind = _RECIPES[state["order"]["version"]]
    recipe = kind(*(state["order"][each.name] for each in fields(kind)))
    digest = Digest(**state["digest"]) if "digest" in state else None
    return Position(epoch, tuple(legs), recipe, digest, state["own_order"])
