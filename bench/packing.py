"""How fast weights are packed, repacked and unpacked, and how much extra memory packing takes."""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import figures
import thinmm
import torch
from thinmm._bench.arrays import TorchArrays
from thinmm._bench.coded import CodedWeight
from thinmm._bench.machine import choose_device
from thinmm._bench.tables import Table
from thinmm._bench.workload import CODINGS
from thinmm._formats import FORMATS

SHAPES = {"cuda": [(4096, 4096), (28672, 4096), (128256, 4096)], "cpu": [(4096, 4096)]}


def gigabytes_a_second(work: Callable[[], object], weight: torch.Tensor, nbytes: int) -> str:
    """By wall-clock time, with allocation and synchronisation."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        if weight.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return f"{nbytes / statistics.median(times) / 1e9:.1f}"


def resident_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def extra_host_megabytes(pack: Callable[[], thinmm.PackedWeight]) -> str:
    """By the process's peak resident size, which only Linux can reset."""
    if sys.platform != "linux":
        return "-"
    ctypes.CDLL(None).malloc_trim(0)  # Or freed pages would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    packed = pack()
    return f"{(resident_bytes('VmHWM') - before - packed.nbytes) / 1e6:z.1f}"


def extra_megabytes(pack: Callable[[], thinmm.PackedWeight], weight: torch.Tensor) -> str:
    """The peak beyond the weight and the result. thinmm gets all its GPU memory from PyTorch."""
    if not weight.is_cuda:
        return extra_host_megabytes(pack)
    torch.cuda.reset_peak_memory_stats()
    packed = pack()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del packed
    return f"{extra / 1e6:.3f}"


def measure(name: str, weight: torch.Tensor, format: str, nbytes: int, **options: Any) -> list[str]:
    pack = partial(thinmm.pack, weight, format, **options)
    packed = pack()
    if not options.get("quantize") and not torch.equal(thinmm.unpack(packed), weight):
        raise SystemExit(f"{name} does not give the weight back")
    n, k = packed.shape
    jobs = pack, partial(thinmm.repack, packed, weight, **options), partial(thinmm.unpack, packed)
    return [
        f"{n}, {k}",
        name,
        f"{8 * packed.nbytes / (n * k):.3f}",
        *(gigabytes_a_second(job, weight, nbytes) for job in jobs),
        extra_megabytes(pack, weight),
    ]


def measure_shape(arrays: TorchArrays, n: int, k: int) -> list[list[str]]:
    weight, rows = arrays.normal((n, k), 0.02, "bfloat16"), []
    for name, format in FORMATS.items():
        label = f"{name}, rounding" if format.is_lossy else name
        rows.append(measure(label, weight, name, weight.nbytes, quantize=format.is_lossy))
    for name, coding in CODINGS.items():
        coded = CodedWeight(arrays, coding, n, k, "bfloat16")
        label = f"{name}, from codes"
        rows.append(measure(label, coded.codes, coding.format, coded.nbytes, **coded.parts))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures.add_arguments(parser)
    args = parser.parse_args()
    device = choose_device(args.device)
    rows = [row for shape in SHAPES[device] for row in measure_shape(TorchArrays(device), *shape)]
    header = ["N, K", "format", "bits a weight", "pack", "repack", "unpack", "extra MB"]
    title = (
        "Packing, in GB a second of what is given: normal bf16 values, or codes and their scales"
    )
    figures.publish(Table(title, header, rows, 2), device, args.json)


if __name__ == "__main__":
    main()
