"""Data that changes under a loader gives the new rows, or an error."""

import pickle
import shelve
import time
from collections import UserDict
from contextlib import suppress
from datetime import date

import datasets
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import torch
from pyarrow import feather, table
from reading import write
from scipy import sparse
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch.utils.data import DataLoader, Subset, TensorDataset

from qloader import Data, QloaderError, QuantumDataLoader, QuantumDataset, mix
from qloader.errors import InputError

KINDS = {
    "arrays": lambda x, y: (x, y),
    "tensors": lambda x, y: (torch.from_numpy(x), torch.from_numpy(y)),
    "samples": lambda x, y: list(zip(x, y[:, None], strict=True)),
    "view": lambda x, y: Data((x, y)).select(np.arange(len(y))[::-1]),
    "mix": lambda x, y: mix([(x[:9], y[:9]), (x[9:], y[9:])]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [2, 600])
@pytest.mark.parametrize("shuffle", [False, True])
def test_arrays_that_are_edited_give_their_new_rows(kind, width, shuffle):
    x, y = np.zeros((1000, width)), np.zeros(1000, int)
    loader = QuantumDataLoader(KINDS[kind](x, y), None, shuffle=shuffle, batch_size=1000)
    for column, place in (y, 0), (y, 500), (x, (999, 1)), (y, 0):
        [(features, labels)] = loader
        assert (features.sum().item(), labels.sum().item()) == (x.sum(), y.sum())
        column[place] += 1


def test_a_frame_is_transformed_again_only_after_an_edit(monkeypatch):
    frame, calls = pd.DataFrame({"x": np.ones(9), "y": 0}), []
    monkeypatch.setattr(FunctionTransformer, "transform", lambda _, x: calls.append(len(x)) or x)
    loader = QuantumDataLoader(frame, None, features="x", transform=FunctionTransformer())
    assert [batch["y"].sum() for _ in range(3) for batch in loader] == [0, 0, 0]
    frame.loc[4, "y"] = 7
    assert [batch["y"].sum() for _ in range(3) for batch in loader] == [7, 7, 7]
    assert calls.count(9) == 2


def replace_y(data):
    data["y"] = np.arange(4) + 10


def add_to_y(data):
    data["y"] += 10


def edit_y(data):
    data.loc[2, "y"] = data.loc[0, "y"]


def edit_item(data):
    (data["y"] if isinstance(data, dict) else data[1])[2] = 0


def retype_y(data):
    data["y"] = data["y"].astype(float)


def reverse_y(data):
    data["y"].reverse()


def edit_shared_y(data):
    _ = data["y"]  # while this lives, pandas copies the column before an edit
    edit_y(data)


def edit_polars_y(frame):
    frame[2, "y"] = frame[0, "y"]


def reverse_polars_y(frame):
    frame.replace_column(1, frame["y"].reverse())


def polars_of(y, dtype=None):
    pl = pytest.importorskip("polars")
    return pl.DataFrame({"x": np.ones(4), "y": pl.Series(y, dtype=dtype and getattr(pl, dtype))})


def frame_of(y):
    return pd.DataFrame({"x": np.ones(4), "y": y})


class Doubling:
    def __getitem__(self, name):
        return 2 * super().__getitem__(name)


class DoublingDict(Doubling, dict):
    pass


class DoublingUserDict(Doubling, UserDict):
    pass


CHANGES = {
    "frame": (lambda: frame_of(range(4)), replace_y),
    "frame, +=": (lambda: frame_of(range(4)), add_to_y),
    "frame, another type": (lambda: frame_of([0, 0, 0, 0]), retype_y),
    "frame, shared": (lambda: frame_of(range(4)), edit_shared_y),
    "frame of arrays": (lambda: frame_of(range(4)).assign(x=list(np.ones((4, 2)))), replace_y),
    "booleans": (lambda: frame_of([True, True, False, False]), edit_y),
    "a null": (lambda: frame_of([0.5, 1.0, None, 3.0]), edit_y),
    "text": (lambda: frame_of(list("abcd")), edit_y),
    "objects": (lambda: frame_of(pd.Series(list("abcd"), dtype=object)), edit_y),
    "categories": (lambda: frame_of(pd.Categorical(list("abcd"))), edit_y),
    "nullable": (lambda: frame_of(pd.array([0, 1, 2, 3], "Int64")), edit_y),
    "nullable, rewritten": (lambda: frame_of(pd.array([0, 1, 2, 3], "Int64")), add_to_y),
    "periods": (lambda: frame_of(pd.period_range("2020-01", periods=4, freq="M")), edit_y),
    "dates": (lambda: frame_of(pd.date_range("2020-01", periods=4, tz="UTC")), edit_y),
    "intervals": (lambda: frame_of(pd.interval_range(0, 4)), edit_y),
    "sparse": (lambda: frame_of(pd.arrays.SparseArray([0, 1, 0, 3])), replace_y),
    "arrow": (lambda: frame_of(pd.array([0, 1, 2, 3], "int64[pyarrow]")), edit_y),
    "polars": (lambda: polars_of([0, 1, 2, 3]), edit_polars_y),
    "polars with a NaN": (lambda: polars_of([0.0, np.nan, 2.0, 3.0]), edit_polars_y),
    "polars, text": (lambda: polars_of(list("abcd")), edit_polars_y),
    "polars, categories": (lambda: polars_of(list("abcd"), "Categorical"), reverse_polars_y),
    "polars, lists": (lambda: polars_of([[0], [1], [2], [3]]), reverse_polars_y),
    "polars, 128 bits": (lambda: polars_of([0, 1, 2, 1 << 40], "Int128"), reverse_polars_y),
    "polars, extended": (lambda: polars_of([0, 1, 2, 3]), lambda f: f.vstack(f, in_place=True)),
    "polars in a tuple": (
        lambda: (np.ones(4), polars_of([0, 1, 2, 3])),
        lambda pair: edit_polars_y(pair[1]),
    ),
    "polars series in a tuple": (lambda: (np.ones(4), polars_of([0, 1, 2, 3])["y"]), edit_item),
    "dict": (lambda: {"x": np.ones(4), "y": np.arange(4), "z": np.ones(4)}, replace_y),
    "UserDict": (lambda: UserDict(x=np.ones(4), y=np.arange(4)), replace_y),
    "UserDict that computes": (lambda: DoublingUserDict(x=np.ones(4), y=np.arange(4)), replace_y),
    "dict that computes": (lambda: DoublingDict(x=np.ones(4), y=np.arange(4)), replace_y),
    "list in a dict": (lambda: {"x": np.ones(4), "y": [0, 1, 2, 3]}, edit_item),
    "list of dates": (lambda: {"x": np.ones(2), "y": [date.min, date.max]}, reverse_y),
    "list in a tuple": (lambda: (np.ones(4), [0, 1, 2, 3]), edit_item),
    "frame in a tuple": (lambda: (np.ones(4), frame_of(range(4))), lambda pair: edit_y(pair[1])),
    "frame with booleans in a tuple": (
        lambda: (np.ones(4), frame_of([True, True, False, False])),
        lambda pair: edit_y(pair[1]),
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.parametrize("view", [lambda data: data, lambda data: mix([Data(data)])])
def test_a_column_that_is_changed_gives_its_new_rows_or_an_error(kind, view):
    make, change = CHANGES[kind]
    x, y = (0, 1) if isinstance(data := make(), tuple) else "xy"

    def labels(loader):
        return [str(batch[y]) for batch in loader]

    loader = QuantumDataLoader(view(data), None, features=x, keep=y)
    old = labels(loader)
    assert labels(loader) == labels(pickle.loads(pickle.dumps(loader))) == old
    change(data)
    new = labels(QuantumDataLoader(data, None, features=x, keep=y))
    assert new != old
    for _ in range(2):
        with suppress(InputError):
            assert labels(loader) == new


def add_ten(batch):
    return {**batch, "y": [y + 10 for y in batch["y"]]}


def unchanged(batch):
    return batch


def relabel(dataset):
    if isinstance(dataset, TensorDataset):
        dataset.tensors = dataset.tensors[0], dataset.tensors[1] + 10
    else:
        dataset.set_transform(add_ten)


def labels_of(batches):
    return [y for b in batches for y in (b["y"] if isinstance(b, dict) else b[1]).tolist()]


DATASETS = {
    "tensors": lambda: TensorDataset(torch.ones(4), torch.arange(4)),
    "hub": lambda: datasets.Dataset.from_dict({"x": [[1.0, 2.0]] * 4, "y": range(4)}),
    "transformed": lambda: DATASETS["hub"]().with_transform(unchanged),
}
SUBSET_CHANGES = {
    "append": lambda subset: subset.dataset.indices.insert(0, 3),
    "edit": lambda subset: subset.indices.__setitem__(0, 2),
    "replace": lambda subset: setattr(subset, "indices", range(3)),
    "another data set": lambda subset: setattr(subset, "dataset", subset.dataset.dataset),
    "labels": lambda subset: relabel(subset.dataset.dataset),
}


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("change", SUBSET_CHANGES)
@pytest.mark.parametrize("indices", [list, np.array, torch.tensor])
def test_a_subset_that_is_changed_is_an_error(kind, change, indices):
    subset = Subset(Subset(DATASETS[kind](), [2, 1, 0]), indices([0, 1]))
    loader = QuantumDataLoader(subset, None)
    assert labels_of(loader) == labels_of(pickle.loads(pickle.dumps(loader))) == [2, 1]
    SUBSET_CHANGES[change](subset)
    assert labels_of(QuantumDataLoader(subset, None)) != [2, 1]
    for each in loader, pickle.loads(pickle.dumps(loader)):
        with pytest.raises(InputError, match=r"has changed.*make a new loader"):
            next(iter(each))


@pytest.mark.parametrize("kind", DATASETS)
def test_a_data_set_with_new_labels_gives_them_or_an_error(kind):
    loader = QuantumDataLoader(dataset := DATASETS[kind](), None)
    relabel(dataset)
    if kind == "transformed":
        assert labels_of(loader) == [10, 11, 12, 13]
    else:
        with pytest.raises(InputError, match="has changed"):
            next(iter(loader))


def test_a_change_that_leaves_a_subset_its_rows_is_no_error():
    loader = QuantumDataLoader(subset := Subset(DATASETS["hub"](), [3, 1]), None)
    subset.indices = np.array([3, 1])
    subset.dataset.set_format("torch")
    assert labels_of(loader) == [3, 1]


def test_setting_the_same_method_as_the_transform_again_is_no_error():
    class Augmenter:
        def apply(self, batch):
            return add_ten(batch)

    dataset = DATASETS["hub"]().with_transform((augmenter := Augmenter()).apply)
    loader = QuantumDataLoader(Subset(dataset, [3, 1]), None)
    dataset.set_transform(augmenter.apply)
    assert labels_of(loader) == [13, 11]


def test_columns_that_are_made_at_each_look_are_not_taken_for_changed(tmp_path):
    class Computed(TensorDataset):
        def __init__(self):
            pass

        tensors = property(lambda self: (torch.ones(2), torch.arange(2)))

    assert labels_of(QuantumDataLoader(Computed(), None)) == [0, 1]
    with shelve.open(str(tmp_path / "a"), writeback=True) as shelf:
        shelf.update(x=np.ones((2, 2)), y=np.arange(2))
        loader = QuantumDataLoader(shelf, None)
    assert labels_of(loader) == [0, 1]


def test_a_pickled_loader_does_not_need_the_files_of_its_data_set(tmp_path):
    DATASETS["hub"]().save_to_disk(tmp_path / "a")
    saved = pickle.dumps(QuantumDataLoader(datasets.load_from_disk(tmp_path / "a"), None))
    (tmp_path / "a").rename(tmp_path / "b")
    assert labels_of(pickle.loads(saved)) == [0, 1, 2, 3]


def test_only_a_change_to_the_values_of_a_used_column_is_an_error():
    frame = frame_of(range(4)).assign(other=0, gone=1)
    loader = QuantumDataLoader(frame, None, features="x", keep=["y", "gone"])
    frame["other"], frame["more"], frame["y"] = 1, 2, frame["y"] + 0
    del frame["gone"]
    assert [batch["y"].tolist() for batch in loader] == [[0, 1, 2, 3]]
    frame["x"] = 2.0
    with pytest.raises(InputError, match=r"'x' of the DataFrame has changed.*make a new loader"):
        next(iter(loader))


def test_a_frame_that_goes_to_a_transformer_by_name_is_watched():
    x = frame_of(range(4))
    loader = QuantumDataLoader((x, np.zeros(4)), None, transform=StandardScaler().fit(x))
    replace_y(x)
    with pytest.raises(InputError, match="'y' of the DataFrame has changed"):
        next(iter(loader))


def test_a_series_whose_values_are_replaced_is_an_error():
    loader = QuantumDataLoader(series := pd.Series([1.0, 2.0]), None)
    series += 1
    with pytest.raises(InputError, match="of the Series has changed"):
        next(iter(loader))


@pytest.mark.parametrize("form", ["csc", "lil", "dok"])
def test_a_sparse_matrix_that_had_to_be_copied_and_is_edited_is_an_error(form):
    loader = QuantumDataLoader(matrix := sparse.eye_array(2, format=form), None)
    assert [batch.tolist() for batch in [*loader, *loader]] == [[[1, 0], [0, 1]]] * 2
    matrix[1, 1] = 5
    with pytest.raises(InputError, match=f"of the {form}_array has changed"):
        next(iter(loader))


@pytest.mark.parametrize("change", [list.pop, lambda samples: samples.append((3.0, 2))])
def test_samples_whose_number_changes_are_an_error(change):
    loader = QuantumDataLoader(samples := [(1.0, 0), (2.0, 1)], None)
    change(samples)
    with pytest.raises(InputError, match=rf"list had 2 rows .* now has {len(samples)}"):
        next(iter(loader))


@pytest.mark.parametrize(
    "use",
    [
        lambda data: data.to_numpy("y"),
        lambda data: data.classes("y"),
        lambda data: data.filter(pc.field("y") > 5),
        lambda data: data.split(0.5, 0.5, stratify="y"),
    ],
)
def test_a_view_does_not_work_from_a_column_that_was_replaced(use):
    data = Data(frame := frame_of(range(4)))
    replace_y(frame)
    assert data.to_numpy("x").tolist() == [[1.0]] * 4
    with pytest.raises(InputError, match="'y' of the DataFrame has changed"):
        use(data)


def test_a_loader_pickles_without_what_else_its_dict_holds():
    data = {"x": np.ones(2), "y": [0, 1], "hook": lambda: None}
    loader = QuantumDataLoader(data, None, features="x", keep="y")
    assert [batch["y"].tolist() for batch in pickle.loads(pickle.dumps(loader))] == [[0, 1]]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_give_a_replaced_column_or_an_error(is_persistent):
    dataset = QuantumDataset(frame := frame_of(range(4)), None, features="x")
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=is_persistent)
    assert [batch["y"].tolist() for batch in [*loader, *loader]] == [[0, 1, 2, 3]] * 2
    replace_y(frame)
    if is_persistent:
        with pytest.raises(InputError, match="'y' of the DataFrame has changed"):
            list(loader)
    else:
        assert [batch["y"].tolist() for batch in loader] == [[10, 11, 12, 13]]


def test_a_file_that_is_rewritten_between_epochs_is_an_error(tmp_path):
    loader = QuantumDataLoader(write(tmp_path / "a"), "angle")
    assert len([*loader, *loader]) == 4
    write(tmp_path / "a", {"x": [[1.0] * 4], "label": [0]})
    with pytest.raises(QloaderError, match="has changed"):
        next(iter(loader))


@pytest.mark.parametrize("rows", [200_000, 10])
@pytest.mark.parametrize(
    "save", [np.save, lambda path, x: feather.write_feather(table({"x": x}), path, "uncompressed")]
)
def test_a_mapped_file_that_is_overwritten_gives_none_of_its_new_rows(tmp_path, save, rows):
    save(path := tmp_path / "a.npy", np.zeros(200_000))
    batches = iter(QuantumDataLoader(path, None, buffer_bytes=24_000))
    next(batches)
    time.sleep(0.1)  # the threads now wait for room, each with a view of the file
    save(path, np.ones(rows))
    with pytest.raises(QloaderError, match="has changed"):
        for batch in batches:
            assert not (batch["features"] if isinstance(batch, dict) else batch).any()
