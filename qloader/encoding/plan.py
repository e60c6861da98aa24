"""From the user's settings to a plan: one primitive on one engine."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from qloader.encoding.devices import empty_rows, parse_device, resolve_device
from qloader.encoding.methods import Method, find_method, require_qubits
from qloader.encoding.rows import to_device
from qloader.engines import ENGINES, Writer, choose_engine
from qloader.errors import InputError, require_one_of, whole_number
from qloader.primitives import Primitive
from qloader.primitives.checks import check_each_row, check_rows


@dataclass(frozen=True)
class Plan:
    """How rows of one width are encoded on one device."""

    primitive: Primitive
    dtype: torch.dtype
    device: torch.device
    engine: str
    write: Writer = field(repr=False)

    @property
    def num_qubits(self) -> int:
        return self.primitive.num_qubits

    @property
    def state_bytes(self) -> int:
        return self.dtype.itemsize << self.num_qubits

    def check(self, x: Tensor) -> None:
        """Raise `RowError` for the first row that cannot be encoded."""
        check_rows(self.primitive, x)

    def allocate(self, rows: int) -> Tensor:
        return empty_rows(rows, 1 << self.primitive.num_qubits, self.dtype, self.device)

    def fill(self, x: Tensor, states: Tensor, validate: bool = False) -> None:
        """Encode `(rows, width)` features on the current stream. Only `validate` waits for it."""
        # An engine notices a bad value as it passes; finding and naming it is the slow path.
        if x.shape[0] and self.write(x, states, validate):
            check_each_row(self.primitive, x)

    def run(self, x: Tensor, validate: bool = False) -> Tensor:
        """Encode features from any device. A batch too large is refused before they are moved."""
        states = self.allocate(x.shape[0])
        self.fill(to_device(x, self.device), states, validate)
        return states


@dataclass(frozen=True)
class Encoding:
    """The encoding keywords that every interface takes, checked. `encode` describes them."""

    method: str | Method
    num_qubits: int | None = None
    dtype: torch.dtype = torch.complex64
    device: torch.device | str | int | None = None
    engine: str = "auto"
    bit_order: str | None = None
    validate: bool = True

    def __post_init__(self) -> None:
        method = find_method(self.method)
        if isinstance(self.method, str):
            object.__setattr__(self, "method", str(method))
        if self.num_qubits is not None:
            object.__setattr__(self, "num_qubits", whole_number("num_qubits", self.num_qubits, 1))
            require_qubits(self.num_qubits)
        if self.device is not None:
            object.__setattr__(self, "device", parse_device(self.device))
        require_one_of("dtype", self.dtype, (torch.complex64, torch.complex128))
        require_one_of("engine", self.engine, ("auto", *ENGINES))
        require_one_of("bit_order", self.bit_order, (None, "little", "big"))

    def default_device(self) -> torch.device:
        """The named device, else the current GPU, else the CPU."""
        return resolve_device(self.device)

    def lower(self, width: int) -> Primitive:
        """The primitive for rows of `width` features, on however many qubits they take."""
        if width == 0:
            raise InputError("The rows have no features.")
        method = find_method(self.method)
        big_endian = method.big_endian if self.bit_order is None else self.bit_order == "big"
        return method.lower(width, self.num_qubits, big_endian)

    def plan(self, width: int, device: torch.device) -> Plan:
        primitive = self.lower(width)
        require_qubits(primitive.num_qubits)
        return make_plan(primitive, self.dtype, device, self.engine)


@cache  # for good: a captured CUDA graph needs its kernels to stay loaded
def make_plan(primitive: Primitive, dtype: torch.dtype, device: torch.device, engine: str) -> Plan:
    chosen = choose_engine(engine, primitive, dtype, device)
    return Plan(primitive, dtype, device, chosen.name, chosen.prepare(primitive, dtype, device))
