"""What a release saved must keep its meaning. Never edit these literals: add a new version's."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from fake_sources import flat
from version1 import cases
from version2 import blank_rows
from version2 import cases as cases2

from qloader import QuantumDataLoader, QuantumMapper, as_states

ROWS = np.arange(24, dtype="<i4")
CHECKPOINT = """{
    "version": 1, "epoch": 3, "batch": 1,
    "settings": {"batch_size": 2, "drop_last": false, "shuffle": true, "seed": 7,
                 "world_size": %(world_size)d, "buffer_bytes": %(buffer_bytes)d},
    "data": {"width": 1, "row_bytes": 4, "rows": 24, "content": "%(content)s"},
    "own_order": {}
}"""
LOADINGS = {
    "whole": {"rank": 0, "world_size": 1, "buffer_bytes": 2**30},
    "second rank": {"rank": 1, "world_size": 2, "buffer_bytes": 64},
    "windows": {"rank": 0, "world_size": 1, "buffer_bytes": 64},
}
CONTENTS = {"array": "bafffbb1dbc94928", "datasets": "bafffbb1dbc94928", "npy": "a6aa9d21f6efe923"}
# The rows that follow the checkpoint.
SEEKING = {
    "whole": [5, 15, 8, 13, 19, 9, 12, 11, 0, 6, 23, 20, 3, 7, 1, 22, 18, 4, 21, 17, 10, 16],
    "second rank": [6, 0, 12, 17, 14, 10, 3, 5, 16, 11],
    "windows": [20, 16, 19, 5, 1, 8, 22, 15, 6, 23, 12, 0, 7, 9, 13, 10, 3, 21, 2, 4, 11, 17],
}

SPLIT_STREAM = """{"version": 1, "epoch": 0, "batch": 1,
    "settings": {"batch_size": 20, "drop_last": false, "shuffle": true, "seed": 0,
                 "world_size": 2, "buffer_bytes": 600},
    "data": {"width": 2, "row_bytes": 24, "length": null, "content": "e3b0c44298fc1c14"},
    "own_order": {"epoch": 0}}"""
SPLIT_STREAM_LEFT = [
    [70, 52, 57, 75, 56, 72, 78, 71, 79, 76, 50, 59, 77, 55, 73, 74, 51, 54, 58, 53],
    [90, 96, 95, 97, 92, 91, 98, 94, 99, 93],
]
SAVED = list(map(json.loads, (cases.FOLDER / "checkpoints.jsonl").read_text().splitlines()))
TABLES = [c for c in SAVED if "rows" in c["state"]["data"] and c["kind"] != "dataloader"]
TABLES = [case for case in TABLES if not case["settings"].get("drop_last")]
SAVED_2 = list(map(json.loads, (cases2.FOLDER / "checkpoints.jsonl").read_text().splitlines()))
BLANK_ROWS = list(map(json.loads, blank_rows.SAVED.read_text().splitlines()))
FIRST_ROWS = next(case for case in BLANK_ROWS if case["kind"] == "first rows")
BLANK_ROWS = [case for case in BLANK_ROWS if case["kind"] != "first rows"]
TABLES_2 = [case for case in SAVED_2 if "length" not in case["state"]["data"]]
TABLES_2 = [case for case in TABLES_2 if not case["settings"].get("drop_last")]

# The `phase` states of these two rows.
FEATURES = [[0.5, 1.0], [2.0, -1.0]]
STORED = [
    [0.5, 0.0, 0.4387912809451864, 0.2397127693021015,
     0.2701511529340699, 0.4207354924039483, 0.0353686008338515, 0.4987474933020273],
    [0.5, 0.0, -0.2080734182735712, 0.4546487134128409,
     0.2701511529340699, -0.4207354924039483, 0.2701511529340699, 0.4207354924039483],
]  # fmt: skip


def source_of(kind, folder):
    if kind == "npy":
        np.save(path := folder / "rows.npy", ROWS)
        return path
    return Dataset.from_dict({"x": ROWS}) if kind == "datasets" else ROWS


@pytest.mark.parametrize("loading", LOADINGS)
@pytest.mark.parametrize("kind", CONTENTS)
def test_a_version_1_checkpoint_gives_the_same_batches(kind, loading, tmp_path):
    source, arguments = source_of(kind, tmp_path), LOADINGS[loading]
    loader = QuantumDataLoader(
        source, "basis", num_qubits=5, batch_size=2, shuffle=True, seed=7, **arguments
    )
    loader.load_state_dict(json.loads(CHECKPOINT % (arguments | {"content": CONTENTS[kind]})))
    states = [batch["state"] if isinstance(batch, dict) else batch for batch in loader]
    assert {len(batch) for batch in states} == {2}
    assert torch.cat(states).real.argmax(1).tolist() == SEEKING[loading]


@pytest.mark.parametrize("case", SAVED, ids=lambda case: case["kind"])
def test_a_version_1_checkpoint_has_the_rows_left_that_it_had(case):
    if case["kind"] == "stream":
        (stream := cases.SOURCES["stream"]()).set_epoch(2)
        if next(iter(stream))["id"] == 0:
            pytest.skip("saved from a stream whose shards move in each epoch, as in datasets 5")
    for rank, left in enumerate(case["left"]):
        loader = cases.loader(case["kind"], rank, **case["settings"])
        loader.load_state_dict(case["state"])
        assert cases.ids_of(islice(loader, 1)) == left[:1]
        again = cases.loader(case["kind"], rank, **case["settings"])
        again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert cases.ids_of(again) == left[1:]


@pytest.mark.parametrize("case", TABLES, ids=lambda case: case["kind"])
def test_a_version_1_checkpoint_of_a_table_resumes_under_other_settings(case):
    settings = case["settings"] | {"world_size": 2, "batch_size": 5, "buffer_bytes": 500}
    loaders = [cases.loader(case["kind"], rank, **settings) for rank in range(2)]
    for loader in loaders:
        loader.load_state_dict(case["state"])
    assert sorted(flat(flat(map(cases.ids_of, loaders)))) == sorted(flat(flat(case["left"])))


def test_a_version_1_checkpoint_of_other_data_is_refused():
    case = next(case for case in SAVED if case["kind"] == "arrays")
    other = QuantumDataLoader((cases.X[::-1], cases.IDS), "angle", **case["settings"])
    with pytest.raises(ValueError, match="data content: saved"):
        other.load_state_dict(case["state"])


@pytest.mark.parametrize(
    ("number", "dtype", "tolerance"),
    [(pa.float32(), torch.complex64, 1e-6), (pa.float64(), torch.complex128, 1e-14)],
)
def test_a_version_1_state_column_is_read_and_written(number, dtype, tolerance, tmp_path):
    column = pa.array(STORED, pa.list_(number))
    pq.write_table(pa.table({"state": column}), tmp_path / "states.parquet")
    states = as_states(pq.read_table(tmp_path / "states.parquet")["state"])
    phases = torch.tensor([[0, a, b, a + b] for a, b in FEATURES], dtype=torch.float64)
    torch.testing.assert_close(states, (1j * phases).exp().to(dtype) / 2, rtol=0, atol=tolerance)

    written = QuantumMapper("phase", dtype=dtype)(pa.table({"x": FEATURES}))["state"]
    assert written.type == column.type
    np.testing.assert_allclose(written.to_pylist(), STORED, rtol=0, atol=tolerance)


def test_a_version_1_checkpoint_of_a_stream_that_was_split_by_node():
    """0.1.0 wrote this on rank 1 of 2. Such a stream now needs rank=0, world_size=1."""
    state = json.loads(SPLIT_STREAM)
    stream = split_dataset_by_node(cases.data_set().to_iterable_dataset(10), 1, 2)
    settings = state["settings"] | {"rank": 0, "world_size": 1}
    (loader := QuantumDataLoader(stream, "angle", **settings)).load_state_dict(state)
    assert cases.ids_of(loader) == SPLIT_STREAM_LEFT


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("version2")


@pytest.mark.parametrize("case", SAVED_2, ids=lambda case: case["kind"])
def test_a_version_2_checkpoint_has_the_rows_left_that_it_had(case, scratch):
    for rank, left in enumerate(case["left"]):
        loader = cases2.loader(case["kind"], rank, scratch, **case["settings"])
        loader.load_state_dict(case["state"])
        assert cases2.ids_of(islice(loader, 1)) == left[:1]
        again = cases2.loader(case["kind"], rank, scratch, **case["settings"])
        again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert cases2.ids_of(again) == left[1:]


@pytest.mark.parametrize("case", TABLES_2, ids=lambda case: case["kind"])
def test_a_version_2_checkpoint_of_a_table_resumes_under_other_settings(case, scratch):
    settings = case["settings"] | {"world_size": 2, "batch_size": 5, "buffer_bytes": 500}
    loaders = [cases2.loader(case["kind"], rank, scratch, **settings) for rank in range(2)]
    for loader in loaders:
        loader.load_state_dict(case["state"])
    assert sorted(flat(flat(map(cases2.ids_of, loaders)))) == sorted(flat(flat(case["left"])))


@pytest.mark.parametrize("case", BLANK_ROWS, ids=lambda case: case["kind"])
def test_a_version_2_checkpoint_that_counted_bare_separators_has_its_rows_left(case, scratch):
    kind, settings, left = case["kind"], case["settings"], []
    every = blank_rows.ids_of(blank_rows.loader(kind, 0, scratch))
    for rank in range(settings["world_size"]):
        loader, again = (blank_rows.loader(kind, rank, scratch, **settings) for _ in range(2))
        loader.load_state_dict(case["state"])
        left += blank_rows.ids_of(islice(loader, 1))
        again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        left += blank_rows.ids_of(again)
    assert sorted(case["seen"] + left) == sorted(every)
    assert case["left"] in (None, left)

    (fresh := blank_rows.loader(kind, rank, scratch, **settings)).set_epoch(3)
    assert blank_rows.ids_of(again) == blank_rows.ids_of(fresh)


def test_a_checkpoint_between_epochs_that_counted_bare_separators_starts_its_epoch(scratch):
    state, settings = BLANK_ROWS[1]["state"], BLANK_ROWS[1]["settings"]
    loader, fresh = (blank_rows.loader("short", 0, scratch, **settings) for _ in range(2))
    loader.load_state_dict(state | {"batch": 0, "order": {}})
    fresh.set_epoch(2)
    assert blank_rows.ids_of(loader) == blank_rows.ids_of(fresh)


def test_a_checkpoint_of_positions_that_are_other_rows_without_the_separators_is_refused(scratch):
    loader = blank_rows.loader("first rows", 0, scratch, **FIRST_ROWS["settings"])
    with pytest.raises(ValueError, match="data blank_rows: saved None, current 7"):
        loader.load_state_dict(FIRST_ROWS["state"])


def test_a_checkpoint_with_more_rows_than_the_bare_separators_explain_is_refused(scratch):
    state, settings = BLANK_ROWS[0]["state"], BLANK_ROWS[0]["settings"]
    loader = blank_rows.loader("short", 0, scratch, **settings)
    with pytest.raises(ValueError, match="data rows: saved 50, current 40"):
        loader.load_state_dict(state | {"data": state["data"] | {"rows": 50}})
