"""Lightning reads a loader that has no length a batch ahead, and acts as if it had not.

It would save a position one batch too late, and set an epoch after its pass has begun. It offers
a loader no hook for either, so these look at who is calling.
"""

from typing import Any

from qloader.libraries import running
from qloader.pipeline.checkpoint import Position


def trained_position(taken: Position) -> Position | None:
    """Where training stands, if Lightning is saving a loader that it reads ahead of."""
    fetcher: Any = getattr(_fit_loop("on_save_checkpoint"), "_data_fetcher", None)
    held = getattr(fetcher, "batches", None)
    if not taken.batch or held is None or fetcher.length is not None:
        return None
    return Position(taken.epoch, taken.batch - len(held)) if held else Position(taken.epoch + 1)


def finished_epochs() -> int | None:
    """How many epochs Lightning has been through, if it is reading before it sets the epoch."""
    loop = _fit_loop("setup_data")
    return None if loop is None else loop.epoch_progress.current.processed


def _fit_loop(method: str) -> Any:
    frame = running(f"_FitLoop.{method}")
    return frame and frame.f_locals["self"]
