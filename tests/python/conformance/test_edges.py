"""Shapes, addresses and values at which other libraries have failed."""

import math

import pytest
import thinmm
import torch
from problems import (
    FORMATS,
    Values,
    assert_all,
    assert_none,
    in_format,
    problems_for_every_tactic,
    run_every_tactic,
)
from reference import Expected, Guarded, assert_exact, expected


@pytest.mark.parametrize("format", FORMATS)
def test_every_tactic_is_exact_on_small_integers(format, device):
    for problem in problems_for_every_tactic(format, device):
        problem.assert_right([problem.run(tactic) for tactic in problem.tactics])


@pytest.mark.gpu
def test_the_problems_reach_every_tactic_of_a_hopper_gpu():
    gpu = thinmm.devices()[1]
    if gpu.capability != 90:
        pytest.skip("some tactics need compute capability 9.0")
    problems = [p for format in FORMATS for p in problems_for_every_tactic(format, "cuda")]
    assert {tactic for problem in problems for tactic in problem.tactics} == set(gpu.tactics)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 64), (1, 1, 1), (3, 1, 2048), (5, 8, 8)])
def test_every_tactic_finishes_when_most_of_its_threads_have_no_work(m, n, k, format, device):
    source = Values(device)
    x, weight = source.integers(m, k), in_format(format, source.integers(n, k), source)
    assert_all(*run_every_tactic(x, weight.argument), expected(x, weight.values))


@pytest.mark.parametrize("format", ["plain", "tiled", "lossless", "fp8", "int4", "nvfp4"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 64), (3, 0, 64), (3, 16, 0), (300, 16, 0)])
def test_empty_dimensions_give_an_empty_result_or_the_bias(m, n, k, format, device):
    source = Values(device)
    weight, bias = in_format(format, source.integers(n, k), source), source.integers(n)
    assert torch.equal(
        thinmm.linear(source.integers(m, k), weight.argument, bias), bias.expand(m, n)
    )


@pytest.fixture
def exact_cublas():
    """Off Hopper the larger M go to cuBLAS, which by default rounds partial sums."""
    settings = torch.backends.cuda.matmul
    before = settings.allow_bf16_reduced_precision_reduction
    settings.allow_bf16_reduced_precision_reduction = False
    yield
    settings.allow_bf16_reduced_precision_reduction = before


@pytest.mark.usefixtures("exact_cublas")
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("format", ["plain", "lossless", "fp8"])
@pytest.mark.parametrize("n", [1, 8, 50257])
def test_narrow_and_odd_n_work_at_every_m(n, format, batch_invariant, device):
    source = Values(device)
    is_quick = device == "cuda" or n < 100
    k, counts = (2048, range(1, 129)) if is_quick else (16, (1, 3, 25))
    x, weight = source.integers(max(counts), k), in_format(format, source.integers(n, k), source)
    right = (x.double() @ weight.values.double().t()).to(x.dtype)
    wrong = [
        (thinmm.linear(x[:m], weight.argument, batch_invariant=batch_invariant) != right[:m]).any()
        for m in counts
    ]
    assert_none(wrong, counts, "wrong at these M")


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("operand", ["x", "weight", "bias", "residual", "out"])
def test_any_operand_may_start_one_element_past_an_aligned_address(operand, m, device):
    source, n, k = Values(device, dtype=torch.float16), 64, 256
    shapes = {"x": (m, k), "weight": (n, k), "bias": (n,), "out": (m, n)}
    if operand == "residual":
        shapes["residual"] = (m, n)
    call = {name: source.integers(*shape) for name, shape in shapes.items()}
    shifted = Guarded.holding(call[operand], offset=1)
    call[operand] = shifted.tensor
    reference = expected(call["x"], call["weight"], call["bias"], residual=call.get("residual"))
    tactics = (None, *thinmm.plan_linear(**call).tactics)
    results = []
    for tactic in tactics:
        call["out"].fill_(math.nan)
        results.append(thinmm.linear(**call, tactic=tactic).clone())
    assert_all(results, tactics, reference)
    shifted.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "lossless", "fp8"])
def test_a_weight_of_more_than_2_to_the_31_elements(format):
    source, n, k, period = Values("cuda"), 524_289 + 1024, 4096, 1021
    x, pattern = source.integers(1, k), source.integers(period, k)
    repeated = torch.arange(n, device="cuda") % period
    if format == "fp8":
        codes = pattern.to(torch.float8_e4m3fn).view(torch.uint8)[repeated]
        scale = torch.ones(1, 1, device="cuda")
        weight = thinmm.pack(codes.view(torch.float8_e4m3fn), format, scale=scale)
    else:
        weight = in_format(format, pattern[repeated], source).argument
    reference = Expected(*(part[:, repeated] for part in expected(x, pattern)))
    assert_all(*run_every_tactic(x, weight), reference)


@pytest.mark.parametrize("operand", ["x", "weight", "residual", "out"])
def test_rows_may_lie_more_than_2_to_the_31_elements_apart(operand, device):
    source, size = Values(device), 64
    call = {name: source.integers(3, size) for name in ("x", "weight")}
    call |= {name: source.integers(3, 3) for name in ("residual", "out")}
    # Only the pages that hold the three rows are ever touched.
    far = call[operand].new_empty_strided(call[operand].shape, (2**30 + size, 1))
    call[operand] = far.copy_(call[operand])
    reference = expected(call["x"], call["weight"], residual=call["residual"])
    tactics, results = thinmm.plan_linear(**call).tactics, []
    for tactic in tactics:
        call["out"].fill_(math.nan)
        results.append(thinmm.linear(**call, tactic=tactic).clone())
    assert_all(results, tactics, reference)


@pytest.mark.gpu
def test_more_rows_or_batches_than_a_grid_s_second_dimension_holds():
    source, count = Values("cuda"), 65_536 + 3
    x, weight = source.integers(count * 128, 8), source.integers(8, 8)
    result = thinmm.linear(x, weight, batch_invariant=True)
    assert torch.equal(result, x @ weight.t())
    a, b = source.integers(count, 2, 64), source.integers(count, 8, 64)
    assert_exact(thinmm.matmul(a, b.mT), expected(a, b))


@pytest.mark.parametrize("format", ["plain", "lossless"])
def test_a_router_s_fp32_logits_keep_what_bf16_would_round_away(format, device):
    x = torch.ones(2, 2048, dtype=torch.bfloat16, device=device)
    values = torch.ones(8, 2048, dtype=torch.bfloat16, device=device)
    values[:, 0] = torch.arange(8) / 8
    weight = in_format(format, values, Values(device)).argument
    results, tactics = run_every_tactic(x, weight, out_dtype=torch.float32)
    assert_all(results, tactics, expected(x, values))
    assert (results.argmax(-1) == 7).all()


def differs(results, right):
    """Elementwise, with NaN equal to NaN."""
    return (results != right) & ~(results.isnan() & right.isnan())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("m", [1, 24, 128])
def test_all_256_fp8_codes_have_their_values(m, dtype, device):
    """Row i of the weight holds code i once, and zeros."""
    codes = torch.arange(256, dtype=torch.uint8, device=device).diag().view(torch.float8_e4m3fn)
    weight = thinmm.pack(codes, "fp8", scale=torch.ones(1, 1, device=device))
    x = torch.ones(m, 256, dtype=dtype, device=device)
    results, tactics = run_every_tactic(x, weight, out_dtype=torch.float32)
    right = codes.float().diagonal()
    assert right.isnan().sum() == 2
    assert_none(differs(results, right), tactics, "decoded a code wrongly")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("k", [200, 1003])
@pytest.mark.parametrize("m", [5, 70])
def test_infinity_and_nan_spoil_only_their_own_sums(m, k, format, device):
    """A kernel that fills a partial tile by repeating an element would turn infinity into NaN."""
    source, n = Values(device), 70
    values = source.integers(n, k)
    values[:, [0, -1]] = 1
    values[3, -1] = 1 if format.startswith("fp8") else 2.0**-60  # An exception, if lossless.
    values[-1, 1] = math.nan
    weight, x = in_format(format, values, source), source.integers(m, k)
    x[:, -1] = 0
    x[0, 0], x[2, 5], x[-1, -1] = -math.inf, math.nan, math.inf
    right = (x.double()[:, None] * weight.values.double()).sum(-1).float()
    results, tactics = run_every_tactic(x, weight.argument, out_dtype=torch.float32)
    assert_none(differs(results, right), tactics, "mishandled a value that is not finite")
