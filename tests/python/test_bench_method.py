"""The parts that a published figure rests on: the check, the timers and the arithmetic."""

import itertools
import math

import pytest
import torch
from thinmm._bench import cpu_timer, tables
from thinmm._bench.arrays import NumpyArrays, TorchArrays
from thinmm._bench.cpu_timer import CpuTimer
from thinmm._bench.layers import Layer
from thinmm._bench.machine import open_machine
from thinmm._bench.plot import draw
from thinmm._bench.reference import Reference
from thinmm._bench.results import Case, Results, load_results
from thinmm._bench.summary import summarise
from thinmm._bench.timer import Copies

SMALL, MEDIUM, LARGE = Layer("s", 1000, 1000), Layer("m", 2000, 2000), Layer("l", 8000, 4000, True)


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def arrays(request):
    return NumpyArrays() if request.param == "numpy" else TorchArrays(request.param)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_check_passes_one_rounding_and_catches_small_faults(arrays, dtype):
    x, weight = arrays.normal((4, 4096), 1, dtype), arrays.normal((64, 4096), 0.02, dtype)
    bias = arrays.normal((64,), 1, dtype)
    reference = Reference(arrays, dtype, x, weight, None, bias)

    def product(terms):
        wide = [arrays.cast(array, "float64") for array in (x[:, :terms], weight[:, :terms], bias)]
        return arrays.cast(wide[0] @ wide[1].T + wide[2], dtype)

    right = product(4096)
    assert reference.wrong_values(right, rounds_once=True) == 0
    assert reference.wrong_values(product(4095), rounds_once=True) > 20
    assert reference.wrong_values(product(4096 - 64), rounds_once=False) > 20
    assert reference.wrong_values(right[:1], rounds_once=True) == 256
    right[2, 3] = float("nan")
    assert reference.wrong_values(right, rounds_once=False) == 1


def test_the_cpu_timer_takes_turns_through_the_copies_and_reports_medians(monkeypatch):
    now, used = [0.0], []
    monkeypatch.setattr(cpu_timer.time, "perf_counter", lambda: now[0])

    def contender(name, seconds):
        def call(weight):
            used.append((name, weight))
            now[0] += seconds.pop(0)

        return call

    timer, copies = CpuTimer(1, 1000, with_torch=False), Copies([0, 1, 2])
    calls = contender("a", [9, 1, 7, 2]), contender("b", [0.5, 4, 3, 5])
    jobs = [timer.prepare(call, copies, "eager") for call in calls]
    assert timer.microseconds(jobs, rounds=3) == [2e6, 4e6]
    assert used == list(zip("abababab", [0, 1, 2, 0, 1, 2, 0, 1], strict=True))


@pytest.mark.parametrize("blocks", [1, 2, 9])
@pytest.mark.parametrize("rows_written", [0, 3, 4])
def test_the_cpu_check_never_sees_an_earlier_calls_answer(blocks, rows_written):
    freed = itertools.cycle([torch.ones(4, 8, dtype=torch.bfloat16) for _ in range(blocks)])

    def call(_weight):
        output = next(freed)
        output[:rows_written] = 1
        return output

    result = CpuTimer(1, 1000, with_torch=False).prepare(call, Copies([0]), "eager").result()
    assert result[:rows_written].eq(1).all()
    assert result[rows_written:].isnan().all()


def test_the_cpu_check_uses_the_first_copy_and_ends_if_no_memory_is_reused():
    outputs = []

    def call(weight):
        outputs.append(torch.full((2,), weight))
        return outputs[-1]

    job = CpuTimer(1, 1000, with_torch=False).prepare(call, Copies([5.0, 6.0]), "eager")
    assert job.result().tolist() == [5, 5]


def test_the_cpu_rotates_over_four_times_the_cache_in_each_format():
    timer = CpuTimer(1, 3000, with_torch=False)
    assert [timer.copy_count(2000, stored) for stored in (2000, 1100, 10**6)] == [6, 11, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(("protocol", "additions"), [("chain", 0), ("mixed", 5)])
def test_a_graph_calls_each_copy_once(protocol, additions):
    with open_machine("cuda") as machine:
        timer = machine.timer
        assert [timer.copy_count(n, n) for n in (10**3, 10**7, 10**9)] == [200, 40, 4]
        counters = [torch.zeros(1, device="cuda") for _ in range(5)]
        job = timer.prepare(lambda counter: counter.add_(1) * 1, Copies(counters), protocol)
        before = [counter.item() for counter in counters], timer._elementwise[0].item()
        assert job.result().item() == 1
        assert [c.item() - old for c, old in zip(counters, before[0], strict=True)] == [1] * 5
        assert timer._elementwise[0].item() - before[1] == additions


@pytest.fixture
def results():
    cases = [
        Case(SMALL, 1, "chain", 2000, {"cuBLAS": 8, "static": 2, "invariant": 4}),
        Case(MEDIUM, 16, "chain", 2000, {"cuBLAS": 8, "static": 16, "invariant": 32}),
        Case(LARGE, 32, "chain", 2000, {"cuBLAS": 60, "lossless": 40}, {"lossless": 48_000_000}),
        Case(LARGE, 128, "chain", 2000, {"cuBLAS": 60, "lossless": 10}, failures={"fp8": "wrong"}),
        Case(LARGE, 256, "mixed", 2000, {"cuBLAS": 60, "static": 60}),
    ]
    return Results({"hardware": "a $GPU^{$"}, "bfloat16", cases, complete=True)


def test_the_summary_has_geometric_means_and_worst_cases_by_m_and_size(results):
    groups = {(g.protocol, g.m, g.mode, g.size): (g.speedup, g.worst) for g in summarise(results)}
    assert groups["chain", (1, 16), "static", "all"] == (round(math.sqrt(2), 4), 0.5)
    assert groups["chain", (1, 16), "static", "small"] == (4, 4)
    assert groups["chain", (1, 16), "static", "medium"] == (0.5, 0.5)
    assert groups["chain", (32, 128), "lossless", "large"] == (3, 1.5)
    assert groups["chain", (32,), "lossless", "all"] == (1.5, 1.5)
    assert groups["mixed", (256,), "static", "all"] == (1, 1)
    assert "takes 2.000 of static's time (chain)" in tables.notes(results)[1]


def test_the_floor_counts_the_packed_weight_and_x_and_the_output_and_the_bias(results):
    moved = 48_000_000 + 2 * (32 * 4000 + 32 * 8000 + 8000)
    (group,) = (g for g in summarise(results) if g.m == (32,) and g.size == "all")
    assert group.floor_share == pytest.approx(moved / 2e12 / 40e-6, abs=1e-4)


def test_the_faster_peer_counts():
    assert Case(SMALL, 1, "eager", 50, {"F.linear": 9, "oneDNN": 5, "default": 1}).peer_us == 5


def test_results_survive_their_file_with_one_line_a_case(results, tmp_path):
    path = tmp_path / "results.json"
    path.write_text(results.to_json([]))
    assert load_results(path) == results
    assert sum(line.startswith('{"name"') for line in path.read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"static":2', '"static":0'),
        ('"static":2', '"static":NaN'),
        ('"n":1000', '"n":"x"'),
        ('"cases"', '"other"'),
        ("bench-1", "tune-1"),
        ("{", "["),
        ('"us":{', '"us":1,"x":{'),
    ],
)
def test_a_damaged_results_file_is_refused(results, tmp_path, old, new):
    path = tmp_path / "results.json"
    path.write_text(results.to_json([]).replace(old, new))
    with pytest.raises(ValueError, match="is not a result of"):
        load_results(path)


def test_the_chart_shows_each_layers_speed_up_and_keeps_names_as_text(results, tmp_path):
    figure = draw(results)
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[2, pytest.approx(4)], [8, 0.5]]
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == "static  1.41"
    figure.savefig(tmp_path / "chart.png", dpi=20)  # The hardware's name is no valid formula.
