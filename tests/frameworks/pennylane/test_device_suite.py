"""PennyLane's own tests of a device, beside what its default devices pass of them."""

import re
import subprocess
import sys

import pytest
from pennylane.devices.tests import get_device_tests

# The only reasons to skip. PennyLane's own devices skip for each of them too.
EXCUSES = re.compile(
    r"old (device )?interface|analytic(al)? mode|shots|only works with|qutrit devices|'jax'"
    r"|mixed-state simulator"
    r"|test_gates.py:\d+: operation not supported",  # a test of the old interface
    re.IGNORECASE,
)


@pytest.mark.parametrize(
    ("kind", "shots", "least"), [("qubit", None, 399), ("qubit", 20_000, 374), ("mixed", None, 399)]
)
def test_the_suite_passes(kind, shots, least, tmp_path):
    options = (
        f"--device=qloader.{kind} --shots={shots} -q -rsf --no-flaky-report -pno:cacheprovider"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", get_device_tests(), *options.split(), "-prestore_jax"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) >= least
    skips = re.findall(r"^SKIPPED.*", run.stdout, re.MULTILINE)
    assert [line for line in skips if not EXCUSES.search(line)] == []
