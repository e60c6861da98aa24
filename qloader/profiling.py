"""Names for the stages in torch's profiler."""

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

_NO_LABEL = nullcontext()


def label(name: str) -> AbstractContextManager[object]:
    """Name a stage in torch's profiler. Unguarded, a label costs as much as a kernel launch."""
    return profiler.record_function(name) if profiler._is_profiler_enabled else _NO_LABEL
