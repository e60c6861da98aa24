"""`QuantumCollator` and `QuantumDataset` in torch's own `DataLoader`."""

import copy
from collections import OrderedDict, namedtuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fake_sources import NumberedTable, features_of, flat, ids_of
from formulas import METHODS, assert_states, features, formula
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from qloader import QuantumCollator, QuantumDataLoader, QuantumDataset
from qloader.integrations.epochs import SharedEpochs

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*pin_memory.* no accelerator"),
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Pair = namedtuple("Pair", ["x", "id"])


def columns(rows):
    return {"x": features_of(range(rows)), "id": np.arange(rows)}


def samples(rows):
    return [{"x": x, "id": id} for id, x in enumerate(features_of(range(rows)))]


def through(dataset, workers, **arguments):
    return DataLoader(dataset, batch_size=None, num_workers=workers, **arguments)


def both(rows, workers, collating=None, **arguments):
    """A DataLoader with the collator and one over the dataset, at batch size 4."""
    collating = collating or {}
    collator = QuantumCollator("angle", **collating)
    dataset = QuantumDataset(rows, "angle", batch_size=4, **collating)
    collated = DataLoader(rows, 4, collate_fn=collator, num_workers=workers, **arguments)
    return collated, through(dataset, workers, **arguments)


def assert_delivered(loader, rows, device=DEVICE):
    batches = list(loader)
    assert {type(batch) for batch in batches} == {dict}
    assert {value.device.type for batch in batches for value in batch.values()} == {device}
    assert sorted(flat(ids_of(batches))) == list(range(rows))


def assert_fails(loader, message):
    batches = iter(loader)
    with pytest.raises(ValueError, match=message):
        list(batches)
    if loader.num_workers:  # left to the garbage collector, each would take five seconds to end
        batches._shutdown_workers()


class Stream(IterableDataset):
    """Shuffles differently in every process, and may shard itself by worker."""

    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        worker, rows = get_worker_info(), samples(50)
        if self.shards and worker:
            rows = rows[worker.id :: worker.num_workers]
        return (rows[index] for index in torch.randperm(len(rows)))


@pytest.mark.parametrize("workers", [0, 2, 4])
def test_each_row_comes_once_on_the_default_device(workers):
    for loader in both(samples(10), workers):
        assert len(loader) == 3
        assert_delivered(loader, 10)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_spawned_workers(gpu):
    device = "cuda" if gpu else "cpu"
    options = {"multiprocessing_context": "spawn", "persistent_workers": True, "pin_memory": gpu}
    scaler = FunctionTransformer().fit(features_of(range(2)))
    collator = QuantumCollator("angle", device=device, transform=scaler)
    collated = DataLoader(samples(10), 4, collate_fn=collator, num_workers=1, **options)
    assert_delivered(collated, 10, device)
    scaler.set_params(func=np.sin)
    assert_fails(collated, "fitted again")
    dataset = QuantumDataset(columns(50), "angle", batch_size=4, shuffle=True, device=device)
    loader = through(dataset, 2, **options)
    first = ids_of(loader)
    assert_delivered(loader, 50, device)
    assert ids_of(loader) != first
    dataset.set_epoch(0)
    assert ids_of(loader) == first


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory(workers):
    for loader in both(samples(10), workers, pin_memory=True):
        assert_delivered(loader, 10, "cuda")
    for loader in both(samples(10), workers, {"device": "cpu"}, pin_memory=True):
        assert all(batch["state"].is_pinned() for batch in loader)
    for loader in both(list(features_of(range(4))), workers, pin_memory=True):
        assert [(type(states), states.is_cuda) for states in loader] == [(torch.Tensor, True)]
    for loader in both([np.array([np.nan])], workers, pin_memory=True):
        assert_fails(loader, "row 0: feature 0 is NaN")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_runs_in_the_main_process(workers):
    weight, seen = torch.ones((), device=DEVICE), []

    def transform(x):
        seen.append(x.device.type)
        return x * weight

    for loader in both(samples(10), workers, {"transform": transform}):
        seen.clear()
        assert_delivered(loader, 10)
        assert set(seen) == {DEVICE}


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_never_use_a_transformer_that_has_been_fitted_again(persistent):
    x = features("angle", 2, 10)
    scaler = make_pipeline(FunctionTransformer(lambda rows: rows + 1), MinMaxScaler()).fit(x)
    for loader in both(list(x), 1, {"transform": scaler}, persistent_workers=persistent):
        scaler.fit(x)
        for _ in range(2):
            assert_states(torch.cat(list(loader)), formula(scaler.transform(x), "angle", 2))
        scaler.fit(2 * x)
        if persistent:
            assert_fails(loader, "fitted again")
        else:
            assert_states(torch.cat(list(loader)), formula(scaler.transform(x), "angle", 2))


@pytest.mark.parametrize("method", METHODS)
def test_the_collator_encodes_every_method(method):
    x = features(method, 3, 33)
    collator = QuantumCollator(method, num_qubits=3, dtype=torch.complex128)
    assert_states(collator(list(x)), formula(x, method, 3))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_has_the_form_of_the_samples(workers):
    x = features("angle", 2, 4)
    expected = formula(x, "angle", 2)
    tensors = TensorDataset(torch.tensor(x), torch.arange(4))
    for rows in (tensors, [Pair(row, id) for id, row in enumerate(x)]):
        for loader in both(rows, workers):
            [(states, ids)] = loader
            assert_states(states, expected)
            assert ids.tolist() == [0, 1, 2, 3]
    table = datasets.Dataset.from_dict({"x": x, "text": list("abcd"), "other": range(4)})
    for loader in both(table, workers, {"keep": "text"}):
        [batch] = loader
        assert list(batch) == ["state", "text"] and batch["text"] == list("abcd")
        assert_states(batch["state"], expected)


@pytest.mark.parametrize(
    "rows",
    [
        [(np.array([0.1, 0.2]), 0), [np.array([0.3, 0.4]), 1]],
        [{"x": [0.1, 0.2], "id": 0}, {"id": 1, "x": [0.3, 0.4]}],
        [{"x": [0.1, 0.2], "id": 0}, OrderedDict(x=[0.3, 0.4], id=1)],
    ],
)
def test_samples_may_differ_in_type_and_in_their_columns_order(rows):
    batch = QuantumCollator("angle")(rows)
    states, ids = batch.values() if isinstance(batch, dict) else batch
    assert_states(states, formula([[0.1, 0.2], [0.3, 0.4]], "angle", 2))
    assert ids.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("usual", "odd", "names"),
    [
        ({"x": [1], "id": 0}, {"x": [1], "key": 0}, "'x', 'key'"),
        ({"x": [1]}, {"x": [1], "id": 0}, "'x', 'id'"),
        (([1], 0), ([1], 0, 0), "0, 1, 2"),
        (([1], 0), np.ones(2), "0"),
    ],
)
def test_a_sample_with_other_columns_is_named(usual, odd, names):
    with pytest.raises(ValueError, match=rf"row 2: its columns are \[{names}\] where"):
        QuantumCollator("angle")([usual, usual, odd])


def test_wide_rows_arrive_intact():
    x = features("amplitude", 15, 9)
    collator = QuantumCollator("amplitude")
    collated = DataLoader(x, 4, collate_fn=collator, num_workers=1)
    for loader in (collated, through(QuantumDataset(x, "amplitude", batch_size=4), 1)):
        assert_states(torch.cat(list(loader)), formula(x, "amplitude", 15))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("bad", "problem"), [([0, np.nan], "is NaN"), ([0.0], "has 1 values")])
def test_errors_name_the_row(workers, bad, problem):
    rows = samples(50)
    rows[41]["x"] = np.array(bad)
    for loader, row in zip(both(rows, workers), (1, 41), strict=True):
        assert_fails(loader, f"row {row}, column 'x': .*{problem}")


def test_the_collator_goes_on_after_a_bad_batch():
    rows = samples(8)
    rows[0]["x"] = np.array([0, np.inf])
    batches = iter(both(rows, 1)[0])
    with pytest.raises(ValueError, match="infinite"):
        next(batches)
    assert ids_of(batches) == [[4, 5, 6, 7]]


def test_mistakes_say_what_to_do():
    collator, dataset = QuantumCollator("angle"), QuantumDataset(columns(10), "angle")
    cases = {
        "batch_size=None": DataLoader(dataset),
        "Give the DataLoader a batch_size": DataLoader(samples(2), None, collate_fn=collator),
        "use it in the training loop": DataLoader(
            samples(2), collate_fn=lambda rows: collator(rows)["state"], num_workers=1
        ),
        "Make it before": DataLoader(
            samples(2), collate_fn=lambda rows: QuantumCollator("angle")(rows), num_workers=1
        ),
        "make another collator": DataLoader(
            [[0.1], [0.1, 0.2]], collate_fn=QuantumCollator("angle")
        ),
        "only once": through(QuantumDataset(iter(samples(50)), "angle"), 2),
    }
    for message, loader in cases.items():
        assert_fails(loader, message)


def test_copies_work_without_their_original():
    for loader in map(copy.deepcopy, both(samples(10), 1)):
        assert_delivered(loader, 10)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("group", [2, 200])
def test_workers_shuffle_anew_each_epoch(tmp_path, group, persistent):
    table = pa.table({"x": list(features_of(range(200))), "id": range(200)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group)
    dataset = QuantumDataset(tmp_path / "a.parquet", "angle", batch_size=16, shuffle=True)
    loader = through(dataset, 2, persistent_workers=persistent)
    epochs = [ids_of(loader) for _ in range(3)]
    for epoch in epochs:
        assert sorted(flat(epoch)) == list(range(200)) and len(epoch) == len(loader)
        assert all(min(ids) < 100 <= max(ids) for ids in epoch)  # sorted data is mixed
    assert len({frozenset(epoch[0]) for epoch in epochs}) == 3
    next(iter(loader))
    dataset.set_epoch(1)
    assert ids_of(loader) == epochs[1]
    next(iter(loader))
    dataset.set_epoch(2)
    assert ids_of(loader) == epochs[2] and dataset.stats()["rows"] == 200


@pytest.mark.parametrize(
    "make",
    [
        lambda: Stream(shards=True),
        lambda: Stream(shards=False),
        lambda: datasets.Dataset.from_dict(columns(50)).to_iterable_dataset(5).shuffle(seed=0),
        lambda: DataLoader(samples(50), 8, shuffle=True),
    ],
)
def test_a_stream_gives_each_row_once_whether_or_not_it_shards_itself(make):
    loader = through(QuantumDataset(make(), "angle", batch_size=8), 2, persistent_workers=True)
    next(iter(loader))
    for _ in range(2):
        assert_delivered(loader, 50)


def test_many_workers_agree_on_the_epoch():
    epochs = SharedEpochs()
    for epoch in range(2):
        for rank, workers in (0, 1), (0, 2), (0, 34), (8, 34), (8, 128):
            assert {epochs.take(rank, k, workers).epoch for k in range(workers)} == {epoch}
    with pytest.raises(ValueError, match="up to 128"):
        epochs.take(0, 0, 129)


def test_set_epoch_reaches_a_stream_in_a_persistent_worker():
    stream = datasets.Dataset.from_dict(columns(50)).to_iterable_dataset(5).shuffle(seed=0)
    dataset = QuantumDataset(stream, "angle")
    loader = through(dataset, 1, persistent_workers=True)
    first = ids_of(loader)
    dataset.set_epoch(3)
    assert first != ids_of(loader) == ids_of(dataset)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("rows", [9, 129])
def test_workers_give_exactly_their_ranks_batches(shuffle, drop_last, rows):
    arguments = {"batch_size": 4, "shuffle": shuffle, "drop_last": drop_last, "world_size": 2}
    table, found = NumberedTable([10] * (rows // 10) + [9]), []
    for rank in range(2):
        dataset = QuantumDataset(table, "angle", rank=rank, buffer_bytes=1000, **arguments)
        found += (batches := ids_of(through(dataset, 2)))
        assert sorted(map(len, batches)) == sorted(map(len, ids_of(dataset)))
    assert len(set(flat(found))) == len(flat(found)) == rows - drop_last


def test_without_workers_it_is_the_loader():
    arguments = {"batch_size": 8, "shuffle": True, "seed": 3}
    dataset = QuantumDataset(columns(200), "angle", **arguments)
    loader = QuantumDataLoader(columns(200), "angle", **arguments)
    for _ in range(2):
        assert ids_of(through(dataset, 0)) == ids_of(loader)
    batches = iter(through(dataset, 0))
    next(batches)
    loader.load_state_dict(dataset.state_dict())
    assert ids_of(batches) == ids_of(loader)


def test_workers_refuse_a_position_within_an_epoch():
    dataset = QuantumDataset(columns(50), "angle", batch_size=8)
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    assert_fails(through(dataset, 1), "num_workers=0")
    dataset.set_epoch(4)
    next(iter(through(dataset, 1)))
    with pytest.raises(ValueError, match="num_workers=0"):
        dataset.state_dict()


def test_workers_refuse_data_that_has_changed(tmp_path):
    np.save(tmp_path / "0.npy", np.ones((3, 2)))
    dataset = QuantumDataset(tmp_path, "angle")
    np.save(tmp_path / "1.npy", np.ones((3, 2)))
    assert_fails(through(dataset, 1), "had 3 rows and now has 6")


def test_a_dataset_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        dataset = QuantumDataset(columns(10), "angle", batch_size=4)
    assert sorted(torch.cat([batch["id"] for batch in through(dataset, 2)]).tolist()) == [
        *range(10)
    ]
