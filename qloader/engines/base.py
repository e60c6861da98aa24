"""What an engine is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeAlias

import torch
from torch import Tensor

from qloader.engines.simulator import Simulator
from qloader.primitives import Normalize, Primitive, Product, QuadraticPhase
from qloader.primitives.quadratic import moments
from qloader.primitives.steps import Segment

Job: TypeAlias = Primitive | Segment

# write(features, states, validate) fills `states` on the current stream. With `validate` it waits
# for the result, and returns whether a row may be bad. No value makes it access other memory.
Writer: TypeAlias = Callable[[Tensor, Tensor, bool], bool]


class Engine(ABC):
    """Writes primitives and runs steps. It knows no method's or gate's name."""

    name: str

    @abstractmethod
    def obstacle(self, job: Job, device: torch.device) -> str | None:
        """Why this engine cannot run the job, or None where it can."""

    @abstractmethod
    def prepare(self, primitive: Primitive, dtype: torch.dtype, device: torch.device) -> Writer:
        """Do once all the work that does not depend on the rows."""

    @abstractmethod
    def simulator(self, segment: Segment, dtype: torch.dtype, device: torch.device) -> Simulator:
        """Do once all the work on a circuit's steps that does not depend on the values."""

    @abstractmethod
    def gradient(self, primitive: Normalize | Product, x: Tensor, grad: Tensor) -> Tensor:
        """The gradient for some rows of features from that for their states, in any float type."""

    @abstractmethod
    def hadamard(self, states: Tensor) -> Tensor:
        """Apply a Hadamard to every qubit of contiguous states of any norm, maybe in place."""

    def phase_moments(
        self, primitive: QuadraticPhase, layers: Iterable[tuple[Tensor, Tensor]]
    ) -> Tensor:
        """The gradient for the coefficients, from the states and their gradient in each layer.

        They are those just after the layer's phases. Each pair is contiguous, and may be
        overwritten once the next is asked for.
        """
        slopes = ((s.real * g.imag).addcmul_(s.imag, g.real, value=-1) for s, g in layers)
        return moments(primitive, reduce(Tensor.add_, slopes))
