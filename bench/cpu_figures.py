"""The CPU figures that `thinmm bench` does not give.

peak         M = 16 to 128, as a share of the multiply-add instruction's peak; needs `cc`
others       NumPy's fp32 BLAS and MLX's CPU back end
formats      packed weights beside plain bf16 ones
layouts      fp16 and [K, N] weights beside plain bf16 ones
scaling      time against the weight's size
alternating  calls that take turns with PyTorch's threaded operations
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import figures
import thinmm
import torch
from thinmm._bench.layers import Layer
from thinmm._bench.machine import Machine, describe_device, open_machine
from thinmm._bench.tables import Table
from thinmm._bench.timer import Job
from thinmm._bench.workload import Batch, Contender, Workload

SHAPES = [(3072, 576), (1024, 3072), (4096, 4096), (4096, 14336), (50257, 768)]
SQUARE = (4096, 4096)
FORMAT_SHAPES = [(3072, 768), (4096, 4096)]
FORMAT_MODES = ["lossless", "fp8", "int8", "int4", "mxfp4", "nvfp4"]
SCALED = [((2048, 4096), (20480, 4096)), ((4096, 2048), (4096, 20480))]
ROUNDS = 15
PEAK_ROUNDS = 1_000_000
PAUSE_SECONDS = 0.3  # Lets one library's threads stop spinning before the next one's start.


def workload_of(machine: Machine, n: int, k: int) -> Workload:
    return Workload(machine, Layer("", n, k))


def checked(machine: Machine, contender: Contender) -> Job:
    job = machine.timer.prepare(contender.call, contender.copies, "eager")
    result = job.result()
    if not isinstance(result, torch.Tensor):
        result = thinmm.convert(result, "torch")
    if contender.reference.wrong_values(result, rounds_once=contender.rounds_once):
        raise SystemExit("a result differs from the float64 reference")
    return job


def microseconds(machine: Machine, contenders: Sequence[Contender]) -> list[float]:
    return machine.timer.microseconds([checked(machine, c) for c in contenders], ROUNDS)


def peak_meter() -> Callable[[], float]:
    """Returns a function that measures products a microsecond, on all of thinmm's threads."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("cpu_peak.c")
        level = f"-DLEVEL_{describe_device('cpu').isa}"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", level, source, "-o", library], check=True)
        multiply_add = ctypes.CDLL(str(library)).multiply_add
    multiply_add.argtypes, multiply_add.restype = [ctypes.c_int64], ctypes.c_int64
    threads = thinmm.get_threads()
    pool = ThreadPoolExecutor(threads)

    def rate(rounds: int) -> float:
        """Each thread times itself, so that starting late does not lower the peak."""
        start = time.perf_counter()
        return float(multiply_add(rounds) / (time.perf_counter() - start) / 1e6)

    def measure() -> float:
        time.sleep(PAUSE_SECONDS / 10)
        return sum(pool.map(rate, [PEAK_ROUNDS] * threads))

    return measure


def peak(machine: Machine) -> Table:
    measure_peak, ms = peak_meter(), (16, 32, 64, 128)
    rows = []
    for n, k in SHAPES:
        workload = workload_of(machine, n, k)
        jobs = [checked(machine, Batch(workload, m).thinmm("default")) for m in ms]
        turns = [[measure_peak(), *machine.timer.microseconds(jobs, 1)] for _ in range(ROUNDS)]
        peaks, *series = zip(*turns, strict=True)
        # The highest: whenever two of its threads share a core, the meter reads too low.
        best, times = max(peaks), map(statistics.median, series)
        shares = [f"{m * n * k / us / best:.0%}" for m, us in zip(ms, times, strict=True)]
        rows.append([f"{n}, {k}", f"{2 * best / 1e3:.0f}", *shares])
    header = ["N, K", "peak GFLOP/s", *(f"M = {m}" for m in ms)]
    return Table("Share of the measured multiply-add peak", header, rows, 1)


def others(machine: Machine) -> Table:
    import mlx.core as mx

    def mlx_multiply(x: mx.array, weight: mx.array) -> mx.array:
        y = mx.matmul(x, weight.T, stream=mx.default_stream(mx.Device(mx.cpu)))
        mx.eval(y)
        return y

    workload = workload_of(machine, *SQUARE)
    wide = workload.replicate(lambda: workload.weight.float().numpy().copy())
    in_mlx = workload.replicate(lambda: thinmm.convert(workload.weight, "mlx", copy=True))
    rows = []
    for m in (1, 4, 16, 128):
        batch = Batch(workload, m)
        ours, theirs, x = batch.thinmm("default"), batch.peer("F.linear"), batch.x.float().numpy()
        contenders = [
            ours,
            replace(theirs, call=partial(lambda x, weight: x @ weight.T, x), copies=wide),
            replace(
                theirs, call=partial(mlx_multiply, thinmm.convert(batch.x, "mlx")), copies=in_mlx
            ),
        ]
        times = []
        for contender in contenders:
            job = checked(machine, contender)
            time.sleep(PAUSE_SECONDS)
            times += machine.timer.microseconds([job], min(ROUNDS, 7))
        rows.append([str(m), f"{times[0]:.0f}", *(f"{us / times[0]:.2f}" for us in times[1:])])
    title = f"Speed-up over other libraries, N = {SQUARE[0]}, K = {SQUARE[1]}"
    return Table(title, ["M", "thinmm, us", "NumPy, fp32", "MLX, bf16"], rows, 1)


def formats(machine: Machine) -> Table:
    rows = []
    for n, k in FORMAT_SHAPES:
        most = Batch(workload_of(machine, n, k), 16)
        for m in (1, 4, 16):
            batch = most.first_rows(m)
            contenders = [batch.thinmm(mode) for mode in ("default", *FORMAT_MODES)]
            contenders.append(batch.peer("F.linear"))
            base, *times = microseconds(machine, contenders)
            rows.append([f"{n}, {k}", str(m), f"{base:.0f}", *(f"{base / us:.2f}" for us in times)])
    header = ["N, K", "M", "plain, us", *FORMAT_MODES, "F.linear"]
    return Table("Speed relative to thinmm on a plain bf16 weight", header, rows, 2)


def layouts(machine: Machine) -> Table:
    workload = workload_of(machine, *SQUARE)
    in_fp16 = workload_of(replace(machine, dtype="float16"), *SQUARE)
    by_columns = workload.replicate(lambda: workload.weight.T.contiguous().T)
    rows = []
    for m in (1, 4, 16, 128):
        batch = Batch(workload, m)
        plain = batch.thinmm("default")
        contenders = [plain, Batch(in_fp16, m).thinmm("default"), replace(plain, copies=by_columns)]
        base, *times = microseconds(machine, contenders)
        rows.append([str(m), f"{base:.0f}", *(f"{base / us:.2f}" for us in times)])
    title = f"Speed relative to a plain bf16 weight, N = {SQUARE[0]}, K = {SQUARE[1]}"
    return Table(title, ["M", "plain, us", "fp16", "stored as K, N"], rows, 1)


def scaling(machine: Machine) -> Table:
    ms, rows = (1, 16, 128), []
    for shapes in SCALED:
        workloads = [workload_of(machine, n, k) for n, k in shapes]
        times = [
            microseconds(machine, [Batch(workload, m).thinmm("default") for workload in workloads])
            for m in ms
        ]
        names = [f"{n}, {k}" for n, k in shapes]
        rows.append([*names, *(f"{large / small:.1f}" for small, large in times)])
    header = ["from N, K", "to N, K", *(f"M = {m}" for m in ms)]
    return Table("How many times as long ten times the weight takes", header, rows, 2)


def alternating(machine: Machine) -> Table:
    values = torch.ones(2**18)  # Enough for PyTorch to use its threads.

    def pytorch(_: object) -> torch.Tensor:
        return values.mul_(1.0)

    def both(multiply: Callable[[object], object], weight: object) -> object:
        pytorch(weight)
        return multiply(weight)

    rows = []
    for n, k in SHAPES[:3]:
        ours = Batch(workload_of(machine, n, k), 1).thinmm("default")
        jobs = [
            checked(machine, ours),
            machine.timer.prepare(pytorch, ours.copies, "eager"),
            checked(machine, replace(ours, call=partial(both, ours.call))),
        ]
        times = machine.timer.microseconds(jobs, ROUNDS)
        ratio = times[2] / (times[0] + times[1])
        rows.append([f"{n}, {k}", *(f"{us:.0f}" for us in times), f"{ratio:.2f}"])
    header = ["N, K", "thinmm alone", "PyTorch alone", "alternating", "over the sum"]
    return Table("Microseconds for M = 1 and for an elementwise PyTorch call", header, rows, 1)


def main() -> None:
    tables = {
        table.__name__: table for table in (peak, others, formats, layouts, scaling, alternating)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=tables)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the table too")
    args = parser.parse_args()
    with open_machine("cpu") as machine:
        figures.publish(tables[args.table](machine), "cpu", args.json)


if __name__ == "__main__":
    main()
