"""One amplitude is 1 and the rest are 0."""

import triton
import triton.language as tl

from qloader.engines.kernels.arithmetic import report
from qloader.engines.kernels.launch import Chip, Launch
from qloader.primitives import OneHot


@triton.jit
def one_hot_kernel(
    x: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    scratch: tl.tensor, flag: tl.tensor, checked: tl.tensor,
    N: tl.constexpr, BASE: tl.constexpr, PLACE_VALUES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Compare each position in a tile of ROWS × COLUMNS amplitudes with its row's index.

    The index is never used as an address, so no value can cause a stray write.
    """
    start = tl.program_id(0).to(tl.int64) * (ROWS * COLUMNS)
    row = (start >> N) + tl.arange(0, ROWS)[:, None]
    index = tl.zeros((ROWS, 1), tl.int32)
    bad = row < 0
    for k in tl.static_range(len(PLACE_VALUES)):
        value = tl.load(x + row * row_stride + k * stride, mask=row < rows, other=0).to(tl.float64)
        digit = tl.where((value >= 0) & (value < BASE), value, 0).to(tl.int32)
        bad |= digit.to(tl.float64) != value
        index += digit * PLACE_VALUES[k]
    report(flag, checked, bad)
    part = tl.arange(0, 2 * COLUMNS)[None, :]
    hot = 2 * (index - (start & ((1 << N) - 1)).to(tl.int32))
    offset = tl.arange(0, ROWS)[:, None] * (2 * COLUMNS) + part
    tl.store(out + 2 * start + offset, tl.where(part == hot, 1.0, 0.0), mask=row < rows)


def launches(primitive: OneHot, chip: Chip) -> list[Launch]:
    # Small tiles are fastest, but HIP allows a grid only 2^32 threads.
    span = 512 if primitive.digits == 1 and not chip.amd else 4096
    columns = min(span, 1 << primitive.num_qubits)
    constants = dict(
        N=primitive.num_qubits,
        BASE=primitive.base,
        PLACE_VALUES=primitive.place_values,
        ROWS=span // columns,
        COLUMNS=columns,
    )
    return [Launch(one_hot_kernel, span, constants)]
