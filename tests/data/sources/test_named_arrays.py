"""HDF5 and .npz files, whose arrays are columns."""

import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from functools import partial
from unittest.mock import patch
from zipfile import ZipFile

import h5py
import numpy as np
import pytest
from reading import IDS, ROWS, X, assert_reads, read, refusal

from qloader import Data, QuantumDataLoader


def hdf5(path, arrays, chunk_rows=None, userblock_size=None):
    with h5py.File(path := path.with_suffix(".h5"), "w", userblock_size=userblock_size) as file:
        for name, array in arrays.items():
            array = np.asarray(array)
            array = array.astype(h5py.string_dtype()) if array.dtype.kind == "U" else array
            options = {}
            if chunk_rows and array.ndim:
                chunks = (min(chunk_rows, len(array)), *array.shape[1:])
                options = {"chunks": chunks, "compression": "gzip"}
            file.create_dataset(name, data=array, **options)
    return path


def npz(path, arrays, save=np.savez):
    save(path := path.with_suffix(".npz"), **arrays)
    return path


WRITERS = {
    "hdf5": hdf5,
    "chunks": partial(hdf5, chunk_rows=7),
    "user block": partial(hdf5, userblock_size=512),
    "npz": npz,
    "compressed npz": partial(npz, save=np.savez_compressed),
}


@pytest.fixture(params=WRITERS)
def save(request, tmp_path):
    return partial(WRITERS[request.param], tmp_path / "a")


@pytest.mark.parametrize("x", [X, np.asfortranarray(X.reshape(ROWS, 2, 2)), X.astype(">f8")])
def test_short_lists_and_scalars_are_not_columns(save, x):
    assert_reads(save({"classes": ["cat", "dog"], "label": IDS, "x": x, "version": 2}))


def test_the_features_decide_the_rows_and_what_is_kept(save):
    path = save({"y_train": IDS[:80], "x_train": X[:80], "y_test": IDS[80:], "x_test": X[80:]})
    assert_reads(path, slice(80), "y_train", features="x_train")
    assert_reads(path, slice(80, None), "y_test", features="x_test")
    refusal(path, "features='x_train'")
    refusal(path, "'y_test' has 21 rows where 'x_train' has 80", features="x_train", keep="y_test")
    refusal(path, "x_train", "Did you mean 'x_test'", features="X_test")


def test_labels_that_are_wider_than_the_features_are_not_advised(save):
    y = np.eye(10)[IDS % 10]
    path = save({"y_train": y[:80], "x_train": X[:80], "y_test": y[80:], "x_test": X[80:]})
    assert "features='y" not in str(refusal(path))


def test_text_and_nested_names(save):
    names = [f"é{row}" for row in range(ROWS)]
    features, kept = read(save({"jets/x": X, "jets/name": names}))
    assert (features.tolist(), kept["jets/name"].tolist()) == (X.tolist(), names)


def test_a_shuffled_epoch_past_the_buffer_has_every_row_once(save):
    options = {"batch_size": 8, "shuffle": True, "buffer_bytes": 1000}
    loader = QuantumDataLoader(save({"x": X, "label": IDS}), "angle", **options)
    assert sorted(label for batch in loader for label in batch["label"].tolist()) == IDS.tolist()


def test_a_cut_off_file_is_named(save):
    path = save({"x": X})
    path.write_bytes(path.read_bytes()[:-100])
    refusal(path, str(path), "cut off")


def test_a_bad_row_is_named(save):
    x = X.copy()
    x[77] = 0
    with pytest.raises(ValueError, match=r"a\.\w+, row 77, column 'x'"):
        list(QuantumDataLoader(save({"x": x}), "amplitude"))


def test_the_fields_of_a_compound_data_set_are_columns(tmp_path):
    events = np.zeros(ROWS, [("p", "f8", 4), ("id", "i8")])
    events["p"], events["id"] = X, IDS
    assert_reads(hdf5(tmp_path / "a", {"events": events}), label="events/id")


def test_hdf5_is_read_by_whole_chunks_and_lazily(tmp_path):
    x = np.ones((6000, 512))
    path = hdf5(tmp_path / "a", {"x": x, "unused": x[:, :3]}, chunk_rows=1500)
    take, starts = h5py.Dataset.__getitem__, []

    def spy(array, rows):
        starts.append(rows.start)
        return take(array, rows)

    with patch.object(h5py.Dataset, "__getitem__", spy):
        loader = QuantumDataLoader(path, "amplitude", features="x", keep=[])
        assert starts == [0]
        assert sum(len(batch["state"]) for batch in loader) == 6000
    assert sorted(starts[1:]) == [0, 1500, 3000, 4500]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_while_hdf5_is_being_read(tmp_path):
    path, done = hdf5(tmp_path / "a", {"x": X, "label": IDS}, chunk_rows=1), threading.Event()

    def keep_reading():
        while not done.is_set():
            assert_reads(path)

    assert_reads(path)
    (thread := threading.Thread(target=keep_reading)).start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=assert_reads, args=[path])
            child.start()
            child.join(30)
            child.kill()
            assert child.exitcode == 0
    finally:
        done.set()
        thread.join()


def test_a_huge_row_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (40, 2**36), "f4", chunks=(1, 2**10))
    refusal(tmp_path / "a.h5", "A row of 'x' has 68,719,476,736 values")


def zipped(path):
    with ZipFile(path.with_suffix(".zip"), "w") as archive:
        archive.write(path, "a.h5")
    return f"zip://a.h5::{path.with_suffix('.zip')}"


def virtual(path, parts):
    """A file whose "x" has half of its rows in each of two (file, data set) parts."""
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for rows, part in zip((slice(50), slice(50, None)), parts, strict=True):
        layout[rows] = h5py.VirtualSource(*part, X[rows].shape)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("x", layout)
        file["label"] = IDS
    return path


def test_a_virtual_data_set_gives_its_rows_or_an_error(tmp_path):
    first, second = hdf5(tmp_path / "b", {"x": X[:50]}), hdf5(tmp_path / "c", {"x": X[50:]})
    assert_reads(path := virtual(tmp_path / "a.h5", [(str(first), "x"), ("c.h5", "x")]))
    refusal(zipped(path), "'x' cannot be read", "another file")
    refusal(virtual(tmp_path / "d.h5", [("b.h5", "x"), (".", "y")]), "y in", "missing")
    opened = Data(path)
    second.unlink()
    refusal(opened, "c.h5")
    refusal(path, "part c.h5 is missing")
    assert read(path, features="label")[0].ravel().tolist() == IDS.tolist()


@pytest.mark.parametrize("kind", ["soft", "hard", "external"])
def test_links_are_followed_but_not_out_of_a_remote_file(tmp_path, kind):
    other = hdf5(tmp_path / "b", {"raw/x": X})
    with h5py.File(path := hdf5(tmp_path / "a", {"a/x": X, "label": IDS}), "a") as file:
        links = {"soft": h5py.SoftLink("/a"), "external": h5py.ExternalLink(other, "raw")}
        file["linked"], file["a/loop"] = links.get(kind, file["a"]), file["/"]
        file["through"] = h5py.SoftLink("/linked/x")
    assert Data(path).columns == ["a/x", "label", "linked/x", "through"]
    for name in ("linked/x", "through"):
        assert_reads(path, features=name, keep="label")
        if kind == "external":
            refusal(zipped(path), "another file", features=name)
        else:
            assert_reads(zipped(path), features=name, keep="label")
    if kind == "external":
        other.unlink()
        refusal(path, "'linked' cannot be read", "missing")


def test_a_filter_from_hdf5plugin_is_loaded_or_named(tmp_path):
    plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((99, 9)), **plugin.Zstd())
    code = f"""
import sys, pytest, qloader
data, sys.modules["hdf5plugin"] = qloader.Data({str(path)!r}), None
with pytest.raises(qloader.QloaderError, match="filter 32015.*pip install hdf5plugin"):
    data.to_numpy()
del sys.modules["hdf5plugin"]
assert data.to_numpy().sum() == 99 * 9
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("options", [{}, {"locking": False}, {"libver": "latest"}])
def test_a_file_that_this_process_holds_open(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        file["x"], file["label"] = X, IDS
        assert_reads(tmp_path / "a.h5")


@pytest.mark.parametrize("chunk_rows", [None, 1, 7])
def test_scattered_rows_take_few_opens(tmp_path, chunk_rows):
    x = np.arange(20_000 * 8.0).reshape(-1, 8)
    rows = np.sort(np.random.default_rng(0).integers(len(x), size=200))
    view = Data(hdf5(tmp_path / "a", {"x": x}, chunk_rows)).select(rows)
    with patch.object(h5py, "File", side_effect=h5py.File) as opens:
        assert view.to_numpy().tolist() == x[rows].tolist()
    assert opens.call_count < 12


def test_hdf5_without_h5py(tmp_path, monkeypatch):
    path = hdf5(tmp_path / "a", {"x": X})
    monkeypatch.setitem(sys.modules, "h5py", None)
    refusal(path, "a.h5", "pip install h5py")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_array_is_not_loaded_into_memory(tmp_path, save):
    path = npz(tmp_path / "a", {"x": np.ones((2**12, 2**10))}, save)
    tracemalloc.start()
    QuantumDataLoader(path, "amplitude")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_damage_inside_an_npz_array_is_named(tmp_path):
    path = npz(tmp_path / "a", {"x": np.tile(X, (9, 1))})
    path.write_bytes(path.read_bytes().replace(X[50].tobytes(), X[51].tobytes()))
    refusal(path, "a.npz", "corrupt")


def test_objects_in_an_npz_file_are_never_unpickled(tmp_path):
    arrays = {"x": X, "label": IDS, "settings": {"a": 1}, "objects": np.array([{}] * ROWS)}
    path = npz(tmp_path / "a", arrays)
    with patch("pickle.load", side_effect=AssertionError):
        assert_reads(path, keep="label")
        refusal(path, "a.npz", "could run code")


def test_an_npz_file_of_dicts_says_so(tmp_path):
    refusal(npz(tmp_path / "a", {"train": {"x": X}}), "a.npz", "Python objects")
    refusal(npz(tmp_path / "a", {"train": {"x": X}, "y": IDS}), "Python objects", features="train")
    assert_reads(npz(tmp_path / "a", {"x": X, "label": IDS, "settings": {"a": 1}}))


def test_chunks_that_are_dealt_to_several_pools_give_every_row_once(tmp_path):
    ids = np.arange(1200)
    path = hdf5(tmp_path / "a", {"x": ids / 2, "id": ids}, chunk_rows=3)
    batches = list(QuantumDataLoader(path, None, features="x", shuffle=True, buffer_bytes=2000))
    assert sorted(row for batch in batches for row in batch["id"].tolist()) == ids.tolist()
