"""Times eager calls on weights that rotate through more memory than the caches hold."""

import functools
import itertools
import math
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import thinmm
from thinmm._bench.arrays import Array
from thinmm._bench.timer import Call, Copies

_TURN_SECONDS = 0.01
_ASSUMED_CACHE_BYTES = 64 * 2**20
_MAX_COPIES = 2**16  # Only a weight of a few kilobytes would need more.
_MAX_SPOILED = 64  # Ends the wait on an allocator that reuses nothing.


class EagerJob:
    def __init__(self, call: Call, copies: Copies):
        self._call, self._turns = call, copies.turns
        self._calls_a_turn = 1

    def result(self) -> Array:
        """Freed memory may hold an earlier call's right answer. So outputs are filled with NaN and
        freed, until the call is given one of them again.
        """
        weight, spoiled = next(self._turns), set()
        for _ in range(_MAX_SPOILED):
            output = self._call(weight)
            values = thinmm.convert(output, "numpy", copy=False)
            if values.ctypes.data in spoiled:
                return output
            spoiled.add(values.ctypes.data)
            values[...] = np.nan
            del output, values
        return self._call(weight)

    def take_turn(self) -> float:
        """Returns seconds a call, and sizes the next turn by it."""
        call, weights = self._call, list(itertools.islice(self._turns, self._calls_a_turn))
        start = time.perf_counter()
        for weight in weights:
            call(weight)
        seconds = (time.perf_counter() - start) / len(weights)
        self._calls_a_turn = math.ceil(_TURN_SECONDS / seconds)
        return seconds


class CpuTimer:
    protocols: tuple[str, ...] = ("eager",)

    def __init__(self, threads: int, cache_bytes: int, *, with_torch: bool):
        self._threads, self._with_torch = threads, with_torch
        self._cold_bytes = 4 * (cache_bytes or _ASSUMED_CACHE_BYTES)

    def copy_count(self, plain_bytes: int, stored_bytes: int) -> int:
        return min(math.ceil(self._cold_bytes / stored_bytes), _MAX_COPIES)

    def prepare(self, call: Call, copies: Copies, protocol: str) -> EagerJob:
        return EagerJob(call, copies)

    def microseconds(self, jobs: Sequence[EagerJob], rounds: int) -> list[float]:
        turns = [[job.take_turn() for job in jobs] for _ in range(rounds + 1)]
        return [1e6 * statistics.median(times) for times in zip(*turns[1:], strict=True)]

    def read_bandwidth(self) -> float:
        """Measured anew each time, as other programs' share of the memory comes and goes."""
        medians = (statistics.median(_seconds(read) for _ in range(3)) for read in self._reads)
        return self._streamed.nbytes / min(medians)

    @functools.cached_property
    def _streamed(self) -> NDArray[np.float32]:
        return np.ones((max(2 * self._cold_bytes, 2**28) // 16384, 4096), np.float32)

    @functools.cached_property
    def _reads(self) -> list[Callable[[], object]]:
        """Several streaming reads, since no one loop saturates every machine."""
        pool = ThreadPoolExecutor(self._threads)
        parts = np.array_split(self._streamed.view(np.uint32), self._threads)
        reads: list[Callable[[], object]] = [lambda: list(pool.map(np.max, parts))]
        if self._with_torch:
            import torch

            tensor, ones = torch.from_numpy(self._streamed), torch.ones(4096)
            reads += [tensor.sum, lambda: tensor.mv(ones)]
        return reads

    def free_bytes(self) -> int:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if found := re.search(r"MemAvailable:\s*(\d+) kB", _system_file("/proc/meminfo")):
            free = int(found[1]) * 1024
        container_limit = _system_file("/sys/fs/cgroup/memory.max").strip()
        return min(free, int(container_limit)) if container_limit.isdigit() else free

    def release_memory(self) -> None:
        """Nothing is cached."""


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
