"""With programmatic dependent launch, a kernel starts while its predecessor is still at work."""

import math

import neighbours
import pytest
import thinmm
import torch
from problems import (
    FORMATS,
    Values,
    assert_none,
    capture,
    in_format,
    naming,
    problems_for_every_tactic,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def own_stream():
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def eagerly(work):
    work()  # Loads the kernels, which may wait for the device.
    return work()


def in_a_graph(work):
    work()
    graph, results = capture(work)
    graph.replay()
    torch.cuda.synchronize()
    return results


def after_late_writer(problem, operand, between=None, **options):
    """Work that runs each tactic on an operand that holds NaN until after the kernel starts."""
    fresh = problem.weight.argument if operand == "weight" else getattr(problem, operand)
    late = torch.empty_like(fresh)

    def run(tactic):
        late.fill_(math.nan)
        neighbours.copy(late, fresh, late=True)
        if between:
            between(tactic)
        return problem.run(tactic, **{operand: late}, **options)

    return lambda: [run(tactic) for tactic in problem.tactics]


@pytest.mark.parametrize("launch", [eagerly, in_a_graph])
@pytest.mark.parametrize("format", FORMATS)
def test_x_bias_and_residual_are_read_after_a_late_writer(format, launch):
    for problem in problems_for_every_tactic(format, "cuda"):
        for operand in ("x", "bias", "residual"):
            for static in (False, True):
                with naming(f"late {operand}, static_weight={static}"):
                    work = after_late_writer(problem, operand, static_weight=static)
                    problem.assert_right(launch(work))


@pytest.mark.parametrize("launch", [eagerly, in_a_graph])
@pytest.mark.parametrize("format", ["plain", "transposed"])
def test_the_weight_is_read_after_a_late_writer_unless_it_is_static(format, launch):
    for problem in problems_for_every_tactic(format, "cuda"):
        problem.assert_right(launch(after_late_writer(problem, "weight")))
        without_pdl = after_late_writer(problem, "weight", static_weight=True, pdl=False)
        problem.assert_right(launch(without_pdl))


@pytest.mark.parametrize("launch", [eagerly, in_a_graph])
def test_a_broken_static_promise_does_read_stale_weights(launch):
    """The control: if this fails, the tests above prove nothing."""
    if thinmm.devices()[1].capability < 90:
        pytest.skip("kernels overlap from compute capability 9.0")
    problem = problems_for_every_tactic("plain", "cuda")[0]
    one_row = problem._replace(x=problem.x[:1], residual=problem.residual[:1], tactics=(None,) * 20)
    results = launch(after_late_writer(one_row, "weight", static_weight=True))
    assert torch.stack(results).isnan().any()


@pytest.mark.parametrize("first_call", ["same", "no_sums"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_call_in_between_does_not_hide_a_late_writer(format, first_call):
    for problem in problems_for_every_tactic(format, "cuda"):

        def between(tactic, problem=problem):
            if first_call == "same":
                problem.run(tactic, static_weight=True)
            else:
                thinmm.linear(problem.x[:, :0], problem.x[:, :0], static_weight=True)

        for operand in ("x", "weight") if format in ("plain", "transposed") else ("x",):
            with naming(f"late {operand}"):
                problem.assert_right(in_a_graph(after_late_writer(problem, operand, between)))


@pytest.mark.parametrize("calls_between", [0, 1])
@pytest.mark.parametrize("format", FORMATS)
def test_out_is_written_after_a_late_reader(format, calls_between):
    for problem in problems_for_every_tactic(format, "cuda"):

        def work(problem=problem):
            outs, seen = problem.residual.new_zeros(
                2, len(problem.tactics), *problem.residual.shape
            )
            for tactic, out, read in zip(problem.tactics, outs, seen, strict=True):
                neighbours.copy(read, out, late=True)
                for _ in range(calls_between):
                    problem.run(tactic, static_weight=True)
                problem.run(tactic, out=out, static_weight=True)
            return outs, seen

        outs, seen = in_a_graph(work)
        assert_none(seen != 0, problem.tactics, "wrote before the reader had finished")
        problem.assert_right(outs)


@pytest.mark.parametrize("m", [1, 16, 100])
@pytest.mark.parametrize("format", ["plain", "tiled", "lossless"])
def test_each_call_of_a_chain_reads_the_last_one_s_result(format, m):
    """Each call rotates the columns by one, back and forth between two buffers."""
    source, k = Values("cuda"), 2048
    rotation = torch.eye(k, device="cuda", dtype=torch.bfloat16).roll(1, 0)
    weight, x = in_format(format, rotation, source).argument, source.integers(m, k)
    tactics = 3 * thinmm.plan_linear(x, weight).tactics

    def work():
        this, other = x.clone(), torch.full_like(x, math.nan)
        for tactic in tactics:
            thinmm.linear(this, weight, out=other, static_weight=True, tactic=tactic)
            this, other = other, this
        return this

    assert torch.equal(in_a_graph(work), x.roll(len(tactics), 1))
