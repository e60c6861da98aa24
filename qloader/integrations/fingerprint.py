"""A digest of the code behind a transform, which its pickle leaves out."""

import sys
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from types import FunctionType, ModuleType


def code_digest(transform: object) -> str:
    """Hash the source files of the functions, classes and modules that a pickle only names."""
    if transform is None:
        return ""
    import dill  # what `datasets` pickles with

    modules: set[str] = set()

    class Watcher(dill.Pickler):
        def persistent_id(self, value: object) -> None:
            if isinstance(value, FunctionType | type):
                modules.add(value.__module__)
            elif isinstance(value, ModuleType):
                modules.add(value.__name__)

    Watcher(BytesIO(), recurse=True).dump(transform)
    # The main script's code is in the pickle itself.
    named = modules - {"__main__", "__mp_main__"}
    files = [str(getattr(sys.modules.get(name), "__file__", "")) for name in sorted(named, key=str)]
    sources = (Path(file) for file in files if file.endswith(".py"))
    return sha256(b"".join(path.read_bytes() for path in sources if path.is_file())).hexdigest()
