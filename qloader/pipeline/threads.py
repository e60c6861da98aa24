"""Background threads that stop together, and an iterator that runs ahead in one of them."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Self, TypeVar

from qloader.errors import QloaderError
from qloader.sources.stopping import Stopped, stop_when

T = TypeVar("T")

# A thread that is stuck inside a source, on a dead network say, must not hold up an exit.
_JOIN_SECONDS = 3.0


class Crew:
    """The threads of one pass. Closing it wakes and ends them all.

    Each thread calls `setup` first. An error that escapes a thread is raised in all who wait.
    """

    def __init__(self, setup: Callable[[], None] = lambda: None) -> None:
        self._setup = setup
        self._closed = False
        self._failure: Exception | None = None
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []
        self._conditions: list[threading.Condition] = []
        _crews.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def spawn(self, name: str, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                stop_when(lambda: self._closed)
                self._setup()
                job()
            except Stopped:
                pass
            except Exception as error:
                self._failure = error
                self._wake()

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def condition(self, lock: "threading.RLock | None" = None) -> threading.Condition:
        """A condition for `wait`, which `close` will wake."""
        self._conditions.append(condition := threading.Condition(lock))
        return condition

    def wait(self, condition: threading.Condition, ready: Callable[[], object]) -> None:
        """Wait on a held condition until `ready()`, or raise `Stopped` once the crew is closed."""
        if os.getpid() != self._process:
            raise QloaderError(
                "This pass began before a fork, and its threads stayed in the parent. "
                "Start a new pass in the child."
            )
        condition.wait_for(lambda: self._closed or self._failure or ready())
        if self._closed:
            raise Stopped
        if self._failure:
            raise self._failure

    def close(self) -> None:
        if self._closed or os.getpid() != self._process:  # a fork has the locks, but no threads
            return
        self._closed = True
        self._wake()
        if threading.current_thread() in self._threads:  # the garbage collector runs anywhere
            return
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _wake(self) -> None:
        for condition in self._conditions:
            with condition:
                condition.notify_all()


_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()


@atexit.register
def _close_crews() -> None:
    """A daemon thread that is still inside torch or Arrow would abort the interpreter's exit."""
    for crew in list(_crews):
        crew.close()


class Ahead(Iterator[T], Generic[T]):
    """Makes an iterator's next item in a thread while the last one is in use, and no further.

    So two items exist at a time, which is a double buffer. Errors arrive in their turn.
    """

    def __init__(self, crew: Crew, name: str, items: Iterable[T]) -> None:
        self._crew = crew
        self._changed = crew.condition()
        self._slot: list[T] = []
        self._end: list[BaseException] = []
        crew.spawn(name, lambda: self._produce(items))

    @property
    def ready(self) -> bool:
        """Whether `next` would return an item at once."""
        return bool(self._slot)

    def __next__(self) -> T:
        with self._changed:
            self._crew.wait(self._changed, lambda: self._slot or self._end)
            if not self._slot:
                self._end.append(StopIteration())
                raise self._end.pop(0)  # once only: if kept, its traceback would make a cycle
            self._changed.notify()
            return self._slot.pop()

    def _produce(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._slot.append(item)
                    del item
                    self._changed.notify()
                    self._crew.wait(self._changed, lambda: not self._slot)
        except Stopped:
            raise
        except BaseException as error:
            self._finish(error)
        else:
            self._finish(StopIteration())

    def _finish(self, end: BaseException) -> None:
        with self._changed:
            self._end.append(end)
            self._changed.notify()
