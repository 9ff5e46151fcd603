"""How fast weights are packed, repacked and unpacked, and how much extra memory packing takes."""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import figures
import thinmm
import torch
from thinmm._bench.arrays import TorchArrays
from thinmm._bench.machine import choose_device
from thinmm._bench.tables import Table
from thinmm._packed import Format

FORMATS: list[Format] = ["tiled", "lossless", "fp8"]
SHAPES = {"cuda": [(4096, 4096), (28672, 4096), (128256, 4096)], "cpu": [(4096, 4096)]}


def gigabytes_a_second(work: Callable[[], object], weight: torch.Tensor) -> str:
    """Wall-clock time, with allocation and synchronisation, over the weight's size in bf16."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        if weight.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return f"{weight.nbytes / statistics.median(times) / 1e9:.1f}"


def resident_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def extra_host_megabytes(weight: torch.Tensor, format: Format) -> str:
    """By the process's peak resident size, which only Linux can reset."""
    if sys.platform != "linux":
        return "-"
    ctypes.CDLL(None).malloc_trim(0)  # Or freed pages would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    packed = thinmm.pack(weight, format, quantize=format == "fp8")
    return f"{(resident_bytes('VmHWM') - before - packed.nbytes) / 1e6:z.1f}"


def extra_megabytes(weight: torch.Tensor, format: Format) -> str:
    """The peak beyond the weight and the result. thinmm gets all its GPU memory from PyTorch."""
    if not weight.is_cuda:
        return extra_host_megabytes(weight, format)
    torch.cuda.reset_peak_memory_stats()
    packed = thinmm.pack(weight, format, quantize=format == "fp8")
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del packed
    return f"{extra / 1e6:.3f}"


def measure(weight: torch.Tensor, format: Format) -> list[str]:
    quantize = format == "fp8"
    packed = thinmm.pack(weight, format, quantize=quantize)
    if not quantize and not torch.equal(thinmm.unpack(packed), weight):
        raise SystemExit(f"{format} does not give the weight back")
    return [
        f"{weight.shape[0]}, {weight.shape[1]}",
        format,
        f"{8 * packed.nbytes / weight.numel():.3f}",
        gigabytes_a_second(lambda: thinmm.pack(weight, format, quantize=quantize), weight),
        gigabytes_a_second(lambda: thinmm.repack(packed, weight), weight),
        gigabytes_a_second(lambda: thinmm.unpack(packed), weight),
        extra_megabytes(weight, format),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures.add_arguments(parser)
    args = parser.parse_args()
    device = choose_device(args.device)
    weights = (TorchArrays(device).normal(shape, 0.02, "bfloat16") for shape in SHAPES[device])
    rows = [measure(w, format) for w in weights for format in FORMATS]
    header = ["N, K", "format", "bits a weight", "pack", "repack", "unpack", "extra MB"]
    title = "Packing normal bf16 weights; speeds in GB of bf16 a second"
    figures.publish(Table(title, header, rows, 2), device, args.json)


if __name__ == "__main__":
    main()
