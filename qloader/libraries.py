"""Recognise other libraries' objects without the cost of importing those libraries."""

import sys
from types import FrameType


def is_instance(value: object, *classes: str) -> bool:
    """`isinstance` for classes named like "pandas.DataFrame". One never imported has no objects."""
    for name in classes:
        module, _, attribute = name.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module), attribute, ())):
            return True
    return False


def running(function: str) -> FrameType | None:
    """The nearest call, among those that led here, of the function with this qualified name."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != function:
        frame = frame.f_back
    return frame
