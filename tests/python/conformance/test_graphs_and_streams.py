"""Calls share no state, so graphs, streams and threads cannot disturb one another."""

import math
from concurrent.futures import ThreadPoolExecutor

import neighbours
import pytest
import thinmm
import torch
from packed_weights import MOST_PACKED_ROWS
from problems import (
    FORMATS,
    Values,
    assert_all,
    assert_none,
    capture,
    in_format,
    problems_for_every_tactic,
    run_every_tactic,
)
from reference import assert_exact, expected


def run_all(problem):
    return [problem.run(tactic) for tactic in problem.tactics]


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_replays_on_new_values_and_on_another_stream(format):
    for problem in problems_for_every_tactic(format, "cuda"):
        x = torch.full_like(problem.x, math.nan)
        graph, results = capture(lambda p=problem, x=x: run_all(p._replace(x=x)))
        x.copy_(problem.x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
            problem.assert_right(results)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "lossless", "fp8"])
@pytest.mark.parametrize("m", [0, 300, MOST_PACKED_ROWS + 1])
def test_no_rows_and_many_rows_can_be_captured(m, format):
    source = Values("cuda")
    x, weight = source.integers(m, 512), in_format(format, source.integers(256, 512), source)
    thinmm.linear(x, weight.argument)  # cuBLAS cannot start up during a capture.
    graph, result = capture(lambda: thinmm.linear(x, weight.argument) + x.sum() * 0)
    graph.replay()
    assert_exact(result, expected(x, weight.values))


@pytest.mark.gpu
def test_a_graph_survives_larger_calls_and_touches_no_other_memory():
    source = Values("cuda")
    x, weight = source.integers(1, 7168), source.integers(128, 7168)
    graph, (results, tactics) = capture(lambda: run_every_tactic(x, weight))
    run_every_tactic(source.integers(128, 16384), source.integers(2048, 16384))
    torch.cuda.empty_cache()
    canaries = [torch.ones(1 << bits, device="cuda") for bits in range(8, 25) for _ in range(2)]
    graph.replay()
    assert_all(results, tactics, expected(x, weight))
    assert (torch.cat(canaries) == 1).all()


@pytest.mark.gpu
def test_work_is_queued_on_the_current_stream():
    source = Values("cuda")
    fresh, weight = source.integers(4, 512), source.integers(256, 512)
    x = torch.full_like(fresh, math.nan)
    thinmm.linear(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.copy_(fresh)
        assert_exact(thinmm.linear(x, weight), expected(fresh, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_overlapping_streams_share_one_weight(format):
    for problem in problems_for_every_tactic(format, "cuda"):
        variants = [problem, problem._replace(x=-problem.x)]
        streams, results = [torch.cuda.Stream() for _ in variants], []
        torch.cuda.synchronize()
        for variant, stream in zip(variants, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)  # Lets both queues fill before either starts.
                results.append(run_all(variant))
        torch.cuda.synchronize()
        for variant, result in zip(variants, results, strict=True):
            variant.assert_right(result)


@pytest.mark.gpu
def test_every_tactic_finishes_on_a_fraction_of_the_gpu():
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    problems = [p for format in FORMATS for p in problems_for_every_tactic(format, "cuda")]
    outs = [p.residual.new_zeros(len(p.tactics), *p.residual.shape) for p in problems]
    context = green_contexts.GreenContext.create(num_sms=32, device_id=0)
    torch.cuda.synchronize()
    stream = context.Stream()
    with torch.cuda.stream(stream):
        for problem, stack in zip(problems, outs, strict=True):
            for tactic, out in zip(problem.tactics, stack, strict=True):
                problem.run(tactic, out=out)
    stream.synchronize()
    for problem, stack in zip(problems, outs, strict=True):
        problem.assert_right(stack)


@pytest.mark.parametrize("format", ["plain", "lossless"])
def test_threads_share_one_weight(format, device):
    problem = problems_for_every_tactic(format, device)[0]
    variants = [problem._replace(x=problem.x.roll(shift, 1)) for shift in range(4)]
    with ThreadPoolExecutor(len(variants)) as pool:
        for variant, results in zip(variants, pool.map(run_all, variants), strict=True):
            variant.assert_right(results)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "lossless", "fp8"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 128, 2880), (64, 2048, 4096)])
def test_results_keep_their_bits_when_loads_fall_behind(m, n, k, format):
    source = Values("cuda")
    x, weight = source.normal(m, k), in_format(format, source.with_outliers(n, k), source)
    idle, tactics = run_every_tactic(x, weight.argument, out_dtype=torch.float32)
    assert_all(idle, tactics, expected(x, weight.values), exact=False)

    host = torch.empty(32 << 20, dtype=torch.uint8, pin_memory=True)
    traffic, beside = (
        torch.empty(4, len(host), dtype=torch.uint8, device="cuda"),
        torch.cuda.Stream(),
    )
    neighbours.copy(host, traffic[0], late=False)

    def work():
        beside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(beside):
            neighbours.copy(host, traffic[0], late=False)
            neighbours.copy(traffic[0], host, late=False)
        results = []
        for tactic in tactics:
            traffic[1:].zero_()  # Evicts the weight from the L2 cache.
            results.append(
                thinmm.linear(x, weight.argument, out_dtype=torch.float32, tactic=tactic)
            )
        torch.cuda.current_stream().wait_stream(beside)
        return torch.stack(results)

    graph, busy = capture(work)
    differs = torch.zeros_like(idle, dtype=torch.bool)
    for _ in range(10):
        graph.replay()
        differs |= busy != idle
    assert_none(differs, tactics, "changed under memory pressure")


@pytest.mark.gpu
def test_every_tactic_runs_on_a_second_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1"):
        source = Values(device)
        x, weight = source.integers(16, 4096), source.integers(256, 4096)
        assert_all(*run_every_tactic(x, weight), expected(x, weight))
    assert torch.cuda.current_device() == 0
