"""A capture survives an older graph that only the garbage collector can free."""

import gc
import weakref

import pytest
import torch
from thinmm._bench.gpu_timer import GpuTimer
from thinmm._bench.timer import Copies
from thinmm._capture import garbage_kept


class Garbage:
    def __init__(self, held):
        self.held, self.cycle = held, self


def allocate_enough_for_a_collection():
    return [[] for _ in range(100_000)]


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_is_kept_and_the_collector_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyError), garbage_kept():
            garbage = weakref.ref(Garbage(None))
            allocate_enough_for_a_collection()
            assert garbage()
            raise KeyError
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.gpu
def test_the_benchmark_captures_while_an_older_graph_becomes_garbage():
    def doubled(values):
        if torch.cuda.is_current_stream_capturing() and older:
            Garbage(older.pop())
            allocate_enough_for_a_collection()
        return 2 * values

    with torch.cuda.stream(torch.cuda.Stream()):
        timer, copies, older = GpuTimer(), Copies([torch.ones(4, device="cuda")]), []
        older.append(timer.prepare(doubled, copies, "chain"))
        job = timer.prepare(doubled, copies, "chain")
        assert not older and job.result().tolist() == [2] * 4
