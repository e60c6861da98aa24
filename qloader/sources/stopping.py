"""Lets a source that is running the user's code see that its pass has been given up."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_thread = threading.local()


class Stopped(BaseException):
    """Unwinds a thread whose pass has been given up."""


def stop_when(is_given_up: Callable[[], bool]) -> None:
    """Set what `check_wanted` looks at in this thread."""
    _thread.is_given_up = is_given_up


def check_wanted() -> None:
    """Raise `Stopped` if this thread's pass has been given up."""
    if hasattr(_thread, "is_given_up") and _thread.is_given_up():
        raise Stopped


def until_stopped(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, and raise `Stopped` rather than ask for one that nobody wants."""
    for item in items:
        yield item
        check_wanted()
