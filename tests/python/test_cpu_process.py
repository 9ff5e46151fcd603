"""What depends on the whole process: thread pools, forks, the GIL and the instruction set."""

import os
import platform
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import thinmm

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LEVELS = ["generic", "neon"]
if platform.machine() == "x86_64":
    LEVELS = ["generic", "avx2", "avx512", "avx512_bf16"]

PRELUDE = """
import os, signal
import ml_dtypes, numpy as np

def multiply():
    import thinmm
    random = np.random.default_rng(0)
    x, weight = (random.integers(-3, 4, (rows, 1100)).astype(np.float32) for rows in (5, 600))
    for dtype in (ml_dtypes.bfloat16, np.float16):
        plain = weight.astype(dtype)
        for stored in (plain, np.asfortranarray(plain), thinmm.pack(plain)):
            y = thinmm.linear(x.astype(dtype), stored, out_dtype=np.float32)
            assert np.array_equal(y, np.einsum("mk,nk", x, weight))

def threads():
    return len(os.listdir("/proc/self/task"))

def multiply_in_a_child():
    if (child := os.fork()) == 0:
        signal.alarm(100)
        multiply()
        os._exit(threads())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
"""


def run_alone(code, **variables):
    """Runs `code` in a new process, which has three threads to use."""
    variables |= {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1", "MKL_DYNAMIC": "FALSE"}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
        env=os.environ | variables | {"PYTHONPATH": str(Path(thinmm.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@on_linux
def test_without_openmp_a_pool_starts_only_for_large_calls_and_again_after_a_fork():
    run_alone("""
        import thinmm
        small = np.ones((16, 64), np.float16)
        thinmm.linear(small, small)
        assert threads() == 1
        multiply()
        assert threads() == 3 and "omp" not in open("/proc/self/maps").read().replace("comp", "")
        multiply_in_a_child()
    """)


@on_linux
def test_pytorchs_threads_are_shared_and_a_child_does_not_wait_for_them():
    run_alone("""
        import torch
        torch.ones(10**6).sum()
        multiply_in_a_child()  # Forked before thinmm was imported.

        import thinmm
        before = set(os.listdir("/proc/self/task"))
        for _ in range(3):
            multiply()
            torch.ones(10**6).sum()
        assert set(os.listdir("/proc/self/task")) == before
        multiply_in_a_child()

        torch.set_num_threads(2)
        assert thinmm.get_threads() == 2
    """)


def test_a_thread_with_a_small_stack_can_multiply():
    run_alone("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import thinmm

        threading.stack_size(max(64 * 1024, os.sysconf("SC_THREAD_STACK_MIN")))
        x, weight = (np.ones((rows, 1024), ml_dtypes.bfloat16) for rows in (1, 512))
        with ThreadPoolExecutor(1) as thread:
            for stored in (weight, thinmm.pack(weight), thinmm.pack(weight, "int4", quantize=True)):
                assert (thread.submit(thinmm.linear, x, stored).result() == 1024).all()
    """)


def test_other_python_threads_run_during_a_call():
    x, weight = np.ones((64, 1024), np.float16), np.ones((2048, 1024), np.float16)
    out = thinmm.linear(x, weight)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The GIL now changes hands only where it is released.
    try:
        other.start()
        go.set()
        for _ in range(500):
            if not ran:
                thinmm.linear(x, weight, out=out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_can_be_forced_but_none_above_the_machines(level, monkeypatch):
    monkeypatch.delenv("THINMM_ISA", raising=False)
    report = """
        import thinmm
        multiply()
        x = np.ones((8, 64), ml_dtypes.bfloat16)
        print(thinmm.devices()[0].isa, thinmm.plan_linear(x, x).tactic)
    """
    isa, tactic = run_alone(report, THINMM_ISA=level)
    best, _ = run_alone(report)
    assert isa == min(level, best, key=LEVELS.index)
    assert tactic == ("reference" if isa == "generic" else f"{isa}_rows")


@on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 has the levels to detect")
def test_the_level_found_is_the_one_that_the_kernel_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = [
        {"avx2", "fma", "f16c"},
        {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        {"avx512_bf16", "avx512vbmi", "avx512_vnni"},
    ]
    level = next((i for i, needed in enumerate(needs) if not needed <= flags), len(needs))
    found = run_alone("import thinmm; print(thinmm.devices()[0].isa)", THINMM_ISA="")
    assert found == [LEVELS[level]]


KEEPS_SUBNORMALS = LEVELS[1]  # The bf16 dot product flushes them in any mode.
SUBNORMALS = """
import thinmm, torch
x = torch.full((16, 1024), 2.0**15, dtype=torch.float16)
scale = torch.full((4096, 1), 2.0**-140)
weight = thinmm.pack(torch.ones(4096, 1024, dtype=torch.int8), "int8", scale=scale)
subnormals = torch.full((2**20,), 2.0**-140)

def flushed():
    # How many results are zero, of thinmm's and of PyTorch's.
    ours = torch.cat([thinmm.linear(x, weight, out_dtype="float32") for _ in range(20)])
    return [int((each.view(torch.int32) == 0).sum()) for each in (ours, subnormals * 2)]
"""


def test_all_threads_flush_subnormals_while_the_caller_does():
    program = """
assert flushed() == [0, 0]
torch.set_flush_denormal(True)
assert flushed()[0] == 20 * 16 * 4096
torch.set_flush_denormal(False)
assert flushed() == [0, 0]
"""
    run_alone(SUBNORMALS + program, THINMM_ISA=KEEPS_SUBNORMALS)


def test_xla_flushes_no_subnormal_of_thinmm_nor_later_of_pytorch():
    """XLA flushes while a program runs, and threads that start then would do so for ever."""
    pytest.importorskip("jax")
    program = """
import jax, thinmm, torch
jax.config.update("jax_cpu_enable_async_dispatch", False)
x, weight = (np.full((rows, 1024), 2.0**-70, ml_dtypes.bfloat16) for rows in (4, 1024))
linear = lambda x, weight: thinmm.linear(x, weight, out_dtype="float32")
assert (np.asarray(jax.jit(linear)(x, weight)).view(np.int32) == 2**19).all()
"""
    run_alone(program + SUBNORMALS + "assert flushed() == [0, 0]", THINMM_ISA=KEEPS_SUBNORMALS)
