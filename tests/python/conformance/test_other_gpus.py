"""A GPU newer than those that were compiled for runs the library's PTX. Any GPU can be made to."""

import os
import subprocess
import sys
from pathlib import Path

import neighbours
import pytest


@pytest.mark.gpu
def test_the_ptx_is_right_and_waits_for_a_late_writer(tmp_path):
    pytest.importorskip("cupy")
    library = neighbours.build(tmp_path)
    program = subprocess.run(
        [sys.executable, Path(__file__).with_name("from_ptx.py"), library],
        env={**os.environ, "CUDA_FORCE_PTX_JIT": "1"},
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )
    assert program.returncode == 0, program.stderr
    formats = [line.split()[0] for line in program.stdout.splitlines() if " mma_" in line]
    assert formats == ["plain", "lossless", "fp8"]
