"""Digests of a transform: of its fitted state, and of the code that its pickle leaves out."""

import dis
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from importlib.util import find_spec, resolve_name
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


def fitted_digest(transformer: object) -> bytes:
    """Hash a transformer's state. It is empty for none, and where the state cannot be told."""
    if transformer is not None:
        with suppress(Exception):  # a session or a lock does not pickle
            _NamingPickler(state := BytesIO()).dump(transformer)
            return sha256(state.getbuffer()).digest()
    return b""


class _NamingPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_local = isinstance(value, FunctionType | type) and "<" in value.__qualname__
        return (type, (value.__qualname__,)) if is_local else NotImplemented  # never loaded


def code_digest(*functions: object) -> str:
    """Hash the files of what a pickle only names, and of the user's modules that those import."""
    pending, sources = _named_modules(functions), {}
    while pending:
        if (name := pending.pop()) in sources or name in ("__main__", "__mp_main__"):
            continue  # the main script's code is in the pickle itself
        sources[name] = b""
        if (path := _source_file(name)) is not None:
            sources[name] = path.read_bytes()
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            if not _is_library(package, path):
                pending.update(_source_imports(sources[name], package))
    return sha256(b"".join(sources[name] for name in sorted(sources))).hexdigest()


def _is_library(package: str, path: Path) -> bool:
    """Whether a module is installed. To follow its imports would take minutes."""
    parts = package.split(".") if package else []
    root = path.parents[min(len(parts), len(path.parents) - 1)]  # its entry in `sys.path`
    return parts[:1] == ["qloader"] or _holds_libraries(root)


@cache
def _holds_libraries(folder: Path) -> bool:
    if folder.name in ("site-packages", "dist-packages") or folder == Path(dis.__file__).parent:
        return True
    # As `pip install --target` leaves it. Beside the user's script, any module may be theirs.
    return folder != Path(sys.path[0]).absolute() and any(folder.glob("*.dist-info"))


def _named_modules(value: object) -> set[str]:
    import dill  # what `datasets` pickles with

    modules: set[str] = set()

    class Watcher(dill.Pickler):
        def persistent_id(self, value: object) -> None:
            if isinstance(value, FunctionType | type):
                modules.add(str(value.__module__))
            elif isinstance(value, ModuleType):
                modules.add(value.__name__)
            elif isinstance(value, CodeType):
                modules.update(_imports(value, ""))

    Watcher(BytesIO(), recurse=True).dump(value)
    return modules


@lru_cache(maxsize=1024)  # `map` hashes its function in every call
def _source_imports(source: bytes, package: str) -> frozenset[str]:
    try:
        return frozenset(_imports(compile(source, "<module>", "exec"), package))
    except SyntaxError:  # its bytes still count
        return frozenset()


def _imports(code: CodeType, package: str) -> Iterator[str]:
    """The modules that some code may import, at any depth. It is only read, and never run."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[at - 2 : at])
            with suppress(ImportError):
                parts = resolve_name("." * level + instruction.argval, package).split(".")
                yield from (".".join(parts[: depth + 1]) for depth in range(len(parts)))
                yield from (".".join([*parts, member]) for member in members or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)


def _source_file(name: str) -> Path | None:
    """Found without importing anything, so it is the same before a function's first call."""
    file = getattr(sys.modules.get(name), "__file__", None)
    parent, _, last = name.rpartition(".")
    if file is None and not parent:
        with suppress(ImportError, ValueError):
            file = getattr(find_spec(name), "origin", None)
    elif file is None and (above := _source_file(parent)) and above.stem == "__init__":
        inside = above.with_name(f"{last}.py"), above.with_name(last) / "__init__.py"
        file = next(filter(Path.is_file, inside), None)
    path = Path(str(file))
    return path if path.suffix == ".py" and path.is_file() else None
