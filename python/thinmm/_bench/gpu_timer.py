"""Times calls on cold weights by replaying CUDA graphs. Needs a side stream to be current."""

import statistics
from collections.abc import Callable, Sequence

import torch

from thinmm._bench.arrays import Array
from thinmm._bench.timer import Call, Copies
from thinmm._capture import garbage_kept

_COLD_BYTES = 400_000_000
_FLUSH_BYTES = 256 * 2**20
_BANDWIDTH_BYTES = 2_000_000_000


class GraphJob:
    def __init__(self, graph: torch.cuda.CUDAGraph, calls: int, output: Array):
        self.graph, self.calls, self._output = graph, calls, output

    def result(self) -> Array:
        self._output.fill_(float("nan"))  # Its memory may hold another contender's right answer.
        self.graph.replay()
        return self._output


class GpuTimer:
    protocols: tuple[str, ...] = ("chain", "mixed")

    def __init__(self) -> None:
        self._flush = torch.rand(_FLUSH_BYTES // 4, device="cuda")
        self._elementwise = torch.zeros(4096, dtype=torch.bfloat16, device="cuda")
        self._events: list[torch.cuda.Event] = []
        # One pool for all graphs saves a cudaMalloc for each. PyTorch cannot reuse a pool once its
        # last graph has gone, so one graph stays.
        self._pool = torch.cuda.graph_pool_handle()
        self._elementwise.add_(1)
        self._pool_keeper = self._capture(lambda: self._elementwise.add_(1), calls=1)
        self._bandwidth = self._measure_bandwidth()

    def copy_count(self, plain_bytes: int, stored_bytes: int) -> int:
        # The same for every format, so that each spreads a replay's fixed cost over as many calls.
        return min(max(_COLD_BYTES // plain_bytes, 4), 200)

    def prepare(self, call: Call, copies: Copies, protocol: str) -> GraphJob:
        def call_each() -> Array:
            for weight in copies.weights:
                output = call(weight)
                if protocol == "mixed":
                    self._elementwise.add_(1)
            return output

        call(copies.weights[0])  # Loads kernels and cuBLAS's workspace outside the capture.
        return self._capture(call_each, len(copies.weights))

    def _capture(self, work: Callable[[], Array], calls: int) -> GraphJob:
        # torch.cuda.graph would synchronise and empty the allocator's cache every time.
        graph = torch.cuda.CUDAGraph()
        with garbage_kept():
            graph.capture_begin(pool=self._pool)
            try:
                output = work()
            finally:
                graph.capture_end()
        return GraphJob(graph, calls, output)

    def microseconds(self, jobs: Sequence[GraphJob], rounds: int) -> list[float]:
        # Nothing waits until the end, and the first round is dropped. That puts the host ahead of
        # the GPU, so that no pair of events includes the time to launch a graph.
        turns = list(jobs) * (rounds + 1)
        while len(self._events) < 2 * len(turns):
            self._events.append(torch.cuda.Event(enable_timing=True))
        timed = list(zip(turns, self._events[0::2], self._events[1::2], strict=False))
        for job, start, end in timed:
            self._flush.sum()
            start.record()
            job.graph.replay()
            end.record()
        torch.cuda.synchronize()
        times = [1000 * start.elapsed_time(end) / job.calls for job, start, end in timed]
        return [statistics.median(times[len(jobs) + i :: len(jobs)]) for i in range(len(jobs))]

    def read_bandwidth(self) -> float:
        return self._bandwidth

    def _measure_bandwidth(self) -> float:
        values = torch.rand(
            min(_BANDWIDTH_BYTES, self.free_bytes() // 2) // 4096 * 1024, device="cuda"
        )
        job = self.prepare(torch.sum, Copies([values] * 4), "chain")
        return values.nbytes / self.microseconds([job], rounds=7)[0] * 1e6

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return int(torch.cuda.mem_get_info()[0] + cached)

    def release_memory(self) -> None:
        # The allocator cannot return cached memory during a capture, and doing it always is slow.
        free, total = torch.cuda.mem_get_info()
        if free < 0.8 * total:
            torch.cuda.empty_cache()
