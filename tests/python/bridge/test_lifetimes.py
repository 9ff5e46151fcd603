"""Who keeps memory alive, for how long, and on which thread it goes."""

import contextlib
import gc
import itertools
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import thinmm
from arrays import ON_DEVICE, PAIRS_ON_ONE_DEVICE, assert_same_bits, make, module, raises
from capsules import NAME, USED_NAME, Versioned, capsule_pointer, rename_capsule

VALUES = np.arange(4096, dtype=np.float32)


@pytest.mark.parametrize(("source", "target"), PAIRS_ON_ONE_DEVICE)
def test_result_outlives_its_source(source, target):
    module(target[0])
    result = thinmm.convert(make(source, VALUES), target[0])
    reusers = [make(source, -VALUES) for _ in range(8)]
    assert_same_bits(result, VALUES)
    assert_same_bits(reusers[0], -VALUES)


def test_result_outlives_a_parameter_that_is_given_other_memory():
    torch, base = module("torch"), VALUES.copy()
    parameter, memory = torch.nn.Parameter(torch.from_numpy(base)), weakref.ref(base)
    result = thinmm.convert(parameter, "numpy")
    parameter.data = torch.zeros(3)
    del base
    assert memory() is not None
    del result
    assert memory() is None


def test_result_outlives_a_deleted_jax_array():
    array = make(("jax", "cpu"), VALUES) + 0
    result = thinmm.convert(array, "numpy")
    array.delete()
    (make(("jax", "cpu"), -VALUES) + 0).block_until_ready()
    assert_same_bits(result, VALUES)


def test_lazy_mlx_array_of_another_thread_is_refused_and_stays_usable():
    lazy = make(("mlx", "cpu"), VALUES) + 1
    with ThreadPoolExecutor(1) as pool:
        with raises("MLX_OTHER_THREAD", "mx.eval"):
            pool.submit(thinmm.convert, lazy, "numpy").result()
        with raises("MLX_OTHER_THREAD", "mx.eval"):
            pool.submit(thinmm.call, np.negative, lazy, using="numpy").result()
        module("mlx").eval(lazy)
        assert_same_bits(pool.submit(thinmm.convert, lazy, "numpy").result(), VALUES + 1)


def test_deleter_may_run_on_another_thread_without_the_gil(monkeypatch):
    loans, source = [], VALUES.copy()
    monkeypatch.setattr(module("mlx"), "asarray", lambda loan, **_: loans.append(loan))
    thinmm.convert(source, "mlx")
    capsule = loans.pop().__dlpack__(max_version=(1, 0))
    pointer, memory = capsule_pointer(capsule, NAME), weakref.ref(source)
    rename_capsule(capsule, USED_NAME)
    del source, capsule
    assert memory() is not None
    # ctypes lets go of the GIL around a call.
    thread = threading.Thread(target=Versioned.from_address(pointer).deleter, args=(pointer,))
    thread.start()
    thread.join()
    assert memory() is None


def test_interpreter_exits_cleanly_with_results_alive():
    script = """
import numpy as np, thinmm
array = thinmm.convert(np.ones(3, "f4").__dlpack__(), "numpy")
kept = [thinmm.convert(array, to) for to in ("torch", "jax", "mlx")]
kept.append(kept)
"""
    module("mlx")
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def convert_a_million_times():
    sources = [make((each, "cpu"), VALUES[:8]) for each in ON_DEVICE["cpu"]]
    sources.append(sources[1][::-1])
    cases = list(itertools.product(sources, ON_DEVICE["cpu"], (None, True, False)))

    def convert_all(rounds):
        count = 0
        for number in range(rounds):
            # JAX's import and a refusal each take as long as twenty of the rest.
            for array, to, copy in cases if number % 10 == 0 else quick:
                with contextlib.suppress(thinmm.Error):
                    thinmm.convert(array, to, copy=copy)
                count += 1
        gc.collect()
        return count

    def references():
        return [sys.getrefcount(each) for each in (*sources, sources[0].dtype, sources[1].dtype)]

    quick = [case for case in cases if case[1] != "jax" and case[2] is not False]
    convert_all(1000)
    before, blocks, resident = references(), sys.getallocatedblocks(), resident_bytes()
    assert convert_all(31_000) >= 1_000_000
    assert references() == before
    assert sys.getallocatedblocks() - blocks < 1000  # One leaking case would add 3100.
    assert resident_bytes() - resident < 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_conversions_leak_nothing(in_own_process):
    """The resident size is the whole process's, so no other test may share it."""
    module("mlx")
    if failure := in_own_process(convert_a_million_times):
        raise failure


@pytest.mark.timeout(120)
def test_eight_threads_convert_and_call_at_once(device):
    frameworks = [each for each in ON_DEVICE[device] if module(each)]
    values = np.arange(100_000, dtype=np.float32)  # Long enough for a copy to let go of the GIL.
    sources = [make((each, device), values) for each in frameworks]
    start, handed_over = threading.Barrier(8), [None] * 8

    def work(worker):
        start.wait()
        for array, other in itertools.product(sources, frameworks):
            for copy in (None, True):
                result = thinmm.convert(array, other, copy=copy)
                assert_same_bits(result, values)
                handed_over[(worker + 1) % 8], handed_over[worker] = result, None
            assert_same_bits(thinmm.call(lambda x: x + x, array, using=other), values * 2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
