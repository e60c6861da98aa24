"""From paths, globs, folders and URLs to a list of files."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa

from qloader.errors import InputError, QloaderError
from qloader.sources.remote import RangeReader, redact, scrub

_WILDCARD = re.compile(r"[*?[]")
_WINDOW = 2**16
# Not every file in such a folder belongs to the data, so reading all would repeat or leak rows.
_MANAGED_FOLDERS = {
    "dataset_dict.json": "datasets.load_from_disk({!r})['train']",
    "state.json": "datasets.load_from_disk({!r})",
    "_delta_log": "deltalake.DeltaTable({!r}).file_uris()",
}


@dataclass
class File:
    """A file of any fsspec filesystem."""

    filesystem: Any = field(repr=False)
    path: str = field(repr=False)
    size: int
    name: str  # holds no credentials
    root: str = field(repr=False)  # the folder that it was asked for by
    in_folder: bool = False  # whether it was found in a folder, which may hold other things too

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @cached_property
    def magic(self) -> bytes:
        """The first bytes, which tell the format."""
        with self.reading(), self.open() as file:
            return file.read(min(self.size, 64))

    def open(self) -> pa.NativeFile:
        """Open the file for one thread to read."""
        if not self.is_local:
            return pa.PythonFile(RangeReader(self.filesystem, self.path, self.size), mode="r")
        if os.path.getsize(self.path) != self.size:
            raise InputError(f"{self.name}: the file has changed since the loader was made.")
        return pa.OSFile(self.path)

    def contents(self) -> pa.Buffer:
        """Map a local file into memory, or fetch a remote one."""
        with pa.memory_map(self.path) if self.is_local else self.open() as file:
            return file.read_buffer(self.size)

    def digest(self, windows: int) -> bytes:
        """Hash all of a small file, and windows from end to end of a large one."""
        hashed = sha256(str(self.size).encode())
        size = min(self.size, _WINDOW)
        count = min(windows, -(-self.size // size))
        with self.reading(), self.open() as file:
            for start in np.linspace(0, self.size - size, count).astype(int).tolist():
                hashed.update(file.read_at(size, start))
        return hashed.digest()

    def reading(self) -> Any:
        """A context that names this file in any fault of the library that reads it."""
        return _faults(self.name, self.path, "the file is cut off, corrupt or out of reach")


def find_files(paths: Sequence[str]) -> list[File]:
    """Return the files of each path in turn, those of a glob or a folder in sorted order."""
    files = []
    for path in paths:
        with _faults(redact(path), path, "it cannot be opened"):
            files += _expand(path)
    return files


def _expand(url: str) -> list[File]:
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(url)
    name = redact(url)
    if path.startswith(("http://", "https://")):  # no folders here, and "?" is not a wildcard
        size = filesystem.size(path)
        if size is None:
            raise InputError(f"{name}: the server does not tell the file's size. Download it.")
        return [File(filesystem, path, size, name, root="")]
    if filesystem.isfile(path):
        return [File(filesystem, path, filesystem.size(path), name, posixpath.dirname(path))]

    if filesystem.isdir(path):
        root, folders, found = path, [path], {}
    elif wildcard := _WILDCARD.search(path):
        root = posixpath.dirname(path[: wildcard.start()])
        matches = filesystem.glob(path, detail=True)
        matches = {match: info for match, info in matches.items() if _is_visible(match, root)}
        folders = [match for match, info in matches.items() if info["type"] == "directory"]
        found = {match: info for match, info in matches.items() if info["type"] != "directory"}
    else:
        raise InputError(f"{name}: no such file or folder.")

    named = set(found) if not path.endswith("*") else set()
    for folder in folders:
        found |= _walk(filesystem, folder, name)
    files = [
        File(filesystem, match, _size(filesystem, match, info), "", root, match not in named)
        for match, info in sorted(found.items())
        if _is_visible(match, root)
    ]
    for file in files:
        file.name = file.path if file.is_local else redact(filesystem.unstrip_protocol(file.path))
    if not files:
        raise InputError(f"{name}: no files match. Check the path.")
    return files


def _walk(filesystem: Any, folder: str, name: str) -> dict[str, Any]:
    found = {}
    entries = {entry["name"].rstrip("/"): entry for entry in filesystem.ls(folder, detail=True)}
    names = set(map(posixpath.basename, entries))
    if "dataset_info.json" not in names:
        names.discard("state.json")
    for marker, line in _MANAGED_FOLDERS.items():
        if marker in names:
            raise InputError(
                f"{name}: another library keeps track of this folder's files ({marker}). "
                f"Pass {line.format(name)} as the source."
            )
    for path, entry in entries.items():
        if path != folder and _is_visible(path, folder):
            is_link = entry.get("islink") and filesystem.isdir(path)
            is_folder = entry["type"] == "directory" or is_link
            found |= _walk(filesystem, path, name) if is_folder else {path: entry}
    return found


def _size(filesystem: Any, path: str, info: dict[str, Any]) -> int:
    return os.path.getsize(path) if info.get("islink") else info["size"]


def _is_visible(path: str, root: str) -> bool:
    """Writers mark their own files, such as _SUCCESS and .part-0.crc, with the first letter."""
    parts = path.removeprefix(root).split("/")
    return not any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in parts)


@contextmanager
def _faults(name: str, url: str, problem: str) -> Iterator[None]:
    try:
        yield
    except (QloaderError, MemoryError):
        raise
    except Exception as cause:  # each filesystem and decoder has types of its own
        if isinstance(cause, FileNotFoundError):
            cause = cause.__cause__ or cause  # type: ignore[assignment]
        detail = scrub(f"{type(cause).__name__}: {cause}", url)
        error = InputError(f"{name}: {problem} ({detail}). Check it, or fetch it again.")
        try:
            raise error from None
        finally:
            error.__context__ = None  # the cause may quote the URL's credentials
