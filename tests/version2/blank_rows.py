"""CSV files that end in lines of bare separators, which 0.2 took for rows. Never change them.

Running this file with qloader 0.2.0 (commit 6e95d02) wrote `blank_rows.jsonl`.
"""

import json
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.compute as pc

from qloader import Data, QuantumDataLoader, mix

ID = pc.field("id")
SAVED = Path(__file__).with_suffix(".jsonl")
# For each file: its rows, the letters in each row's note, and what follows the rows.
FILES = {
    "short": [(40, 1, ",,\n" * 9)],
    "windows": [(40, 1, ",,\r\n\r\n,,\r\n,,\r\n\x1a")],
    "three files": [(20, 1, ",,\n" * 5), (15, 1, ""), (25, 1, ",,\n,,")],
    "row groups": [(60, 100_000, ",,\n" * 7)],
}
# Here the last two pieces of text hold no value, and were row groups of their own.
LONG_END = [(100, 100_000, ",,\n" * 1_500_000)]
# For each view: its files, and how it is made.
VIEWS = {
    "filter": (FILES["three files"], lambda data: data.filter(ID > 4)),
    "filter, long end": (LONG_END, lambda data: data.filter(ID > 4)),
    "filter that keeps nulls": (FILES["three files"], lambda data: data.filter(~ID.isin([4]))),
    "split of a filter": (
        FILES["three files"],
        lambda data: data.filter(ID > 4).split(0.8, 0.2)[0],
    ),
    "last rows": (FILES["short"], lambda data: data.select(slice(5, None))),
    "mix": (FILES["short"], lambda data: mix([data, data])),
    "first rows": (FILES["three files"], lambda data: data.select(slice(40))),
}


def loader(kind, rank, scratch, **settings):
    files, view = VIEWS.get(kind) or (FILES[kind], Data)
    (folder := scratch / kind).mkdir(exist_ok=True)
    for number, (rows, letters, end) in enumerate(files):
        lines = (f"{row / 8},{100 * number + row},{'n' * letters}\n" for row in range(rows))
        if not (path := folder / f"{number}.csv").exists():
            path.write_bytes(f"x,id,note\n{''.join(lines)}{end}".encode())
    columns = {"features": "x", "keep": "id", "on_bad_row": "skip"}
    return QuantumDataLoader(view(Data(folder)), "angle", rank=rank, **columns, **settings)


def ids_of(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def record(kind, shuffle, world_size, buffer_bytes, scratch):
    """The state after two batches of epoch 2, the rows before it, and on one rank those after."""
    settings = {"shuffle": shuffle, "world_size": world_size, "buffer_bytes": buffer_bytes}
    settings, seen = settings | {"batch_size": 6}, []
    for rank in range(world_size):
        (made := loader(kind, rank, scratch, **settings)).set_epoch(2)
        seen += ids_of(islice(batches := iter(made), 2))
        state = made.state_dict()
    left = ids_of(batches) if world_size == 1 else None
    return {"kind": kind, "settings": settings, "state": state, "seen": seen, "left": left}


if __name__ == "__main__":
    loadings = [(False, 1, 600), (True, 1, 2**30), (True, 2, 600), ("buffer", 1, 600)]
    with TemporaryDirectory() as scratch:
        cases = [*product(FILES, loadings), *product(VIEWS, loadings[2:])]
        records = [record(kind, *how, Path(scratch)) for kind, how in cases]
    SAVED.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records))
