"""Every kernel compiles for NVIDIA's and AMD's chips, which takes no GPU, and fits them."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

# The architecture, its threads per warp, and the shared memory that a block may have.
CHIPS = {
    "sm_75": (75, 32, 64 << 10),
    "sm_80": (80, 32, 163 << 10),
    "sm_86": (86, 32, 99 << 10),  # sm_89 has the same code and room
    "sm_90": (90, 32, 227 << 10),
    "gfx942": ("gfx942", 64, 64 << 10),
    "gfx90a": ("gfx90a", 64, 64 << 10),
    "gfx1100": ("gfx1100", 32, 64 << 10),
}
# These take every kernel. The others differ from one of them only in their Hadamard layers.
WHOLE = ("sm_75", "sm_90", "gfx942")
# sm_80 has the code of sm_86 in complex64, and more room. In complex128 sm_86 has that of sm_75.
ONLY = {"sm_80": [torch.complex128], "sm_86": [torch.complex64]}


def compile_kernels(name):
    """Yield what each kernel's compiled code shows."""
    from triton.backends.compiler import GPUTarget

    from qloader import presets
    from qloader.encoding.plan import Encoding
    from qloader.engines import ENGINES
    from qloader.engines.gpu import encodings
    from qloader.engines.gpu.launch import Chip

    arch, warp, _ = CHIPS[name]
    amd = name.startswith("gfx")
    target = GPUTarget("hip" if amd else "cuda", arch, warp)
    jobs = [("iqp", 17, 153), (presets.ZZFeatureMap(), 12, 12)]  # the largest tiles
    if name in WHOLE:
        jobs += [("iqp", 8, 36)]
        if arch != 75:  # only matrix units have other tiles for these
            jobs += [("iqp", 12, 78), ("iqp", 13, 91), ("iqp", 24, 300)]
        jobs += [("amplitude", 14, 2**14), ("amplitude", 16, 2**15), ("amplitude", 16, 2**16)]
        jobs += [("state", 30, 2**30), ("basis", 9, 1), ("phase", 14, 14)]
    for dtype in ONLY.get(name, [torch.complex64, torch.complex128]):
        matrix_units = arch != 75  # as the engines choose
        if amd:
            with mock.patch("qloader.engines.gpu._architecture", return_value=arch):
                matrix_units = ENGINES["rocm"].matrix_units(dtype, None)
        chip = Chip(dtype, amd, matrix_units)
        for method, n, width in jobs:
            launches = encodings.launches(primitive := Encoding(method, n).lower(width), chip)
            if method in ("amplitude", "phase"):
                launches += encodings.gradient_launches(primitive, chip)
            if method == "amplitude" and dtype == torch.complex64:
                launches += encodings.launches(primitive, chip, is_complex=True)
                launches += encodings.normalize.transposed_launches(primitive, chip)
            for launch in launches:
                is_adjacent = not launch.constants.get("TRANSPOSED")
                kernel = launch.compile(torch.float32, is_adjacent, chip, target)
                code = kernel.asm["amdgcn" if amd else "ptx"]
                growth = 1
                if kernel.name == "normalize_kernel" and arch == 90:
                    wider = launch.compile(torch.float64, is_adjacent, chip, target)
                    growth = len(wider.asm["ptx"]) / len(code)
                yield {
                    "growth": growth,
                    "case": f"{method} {n} {dtype} {kernel.name}",
                    "kernel": kernel.name,
                    "wants_matrix": matrix_units
                    and (kernel.name == "fold_kernel" or "H" in launch.constants.get("STEPS", "")),
                    "has_matrix": bool(re.search(r"v_mfma|mma\.sync|wgmma\.mma_async", code)),
                    "shared": kernel.metadata.shared,
                    "spills": re.findall(
                        r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", code
                    ),
                }


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", CHIPS)
def test_every_kernel_compiles_and_fits(name):
    # In a process of its own, since this one's kernels belong to the interpreter.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, __file__, name], env=environment)
    kernels = json.loads(output)
    kinds = ["pass", *["fold"] * (name not in ("sm_75", "gfx1100"))]
    if name in WHOLE:
        kinds += ["measure", "normalize", "reread", "copy", "check_norms", "one_hot", "product"]
        kinds += ["normalize_gradient", "product_gradient"]
    assert {kernel["kernel"] for kernel in kernels} >= {f"{kind}_kernel" for kind in kinds}
    for kernel in kernels:
        assert kernel["has_matrix"] == kernel["wants_matrix"], kernel["case"]
        # Code grows with float64 features where threads repeat each other's work.
        assert kernel["growth"] < 2, kernel["case"]
        assert kernel["shared"] <= CHIPS[name][2], kernel["case"]
        assert kernel["spills"] == (["0", "0"] if "gfx" in name else []), kernel["case"]


if __name__ == "__main__":
    print(json.dumps(list(compile_kernels(sys.argv[1]))))
