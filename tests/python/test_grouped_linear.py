"""Multiplying by the formats with groups: int4, int8, MXFP4 and NVFP4."""

import math

import pytest
import thinmm
import torch
from packed_weights import (
    FP8,
    GROUPED,
    assert_same_bits,
    assert_same_values,
    coded_weight,
    each_dtype,
    random_weight,
)
from reference import (
    SUM_STEP,
    Guarded,
    assert_close,
    assert_exact,
    expected,
    normal,
    small_integers,
)

each_variant = pytest.mark.parametrize("variant", GROUPED)
FP32 = torch.finfo(torch.float32)


def reference_for(x, weight, bias=None, **options):
    return expected(x, weight.values, bias, magnitudes=weight.magnitudes, **options)


def by_each_tactic(x, packed, check, **options):
    """Names every tactic whose result fails the check, and not only the first."""
    failures = []
    for tactic in thinmm.plan_linear(x, packed, **options).tactics:
        try:
            check(thinmm.linear(x, packed, tactic=tactic, **options))
        except AssertionError as failure:
            failures.append(f"{tactic}: {failure}")
    assert not failures, f"M = {len(x)}, {len(failures)} tactics:\n" + "\n".join(failures[:6])


@each_dtype
@each_variant
def test_any_n_k_and_m(device, variant, dtype):
    for n, k in [(1, 1), (7, 13), (16, 64), (33, 200), (130, 577), (5, 0), (0, 5)]:
        weight = random_weight(n=n, k=k, device=device, **variant)
        for m in (0, 1, 3, 17, 100):
            x = Guarded.holding(normal(m, k, dtype=dtype, device=device), padding=8).tensor
            out = Guarded(m, n, dtype=dtype, device=device)
            assert_close(thinmm.linear(x, weight.packed, out=out.tensor), reference_for(x, weight))
            out.assert_intact()


@each_dtype
@each_variant
def test_no_tactic_drops_or_doubles_a_term(device, variant, dtype):
    n, k = (203, 2888) if device == "cuda" else (43, 1096)
    weight = random_weight(n=n, k=k, device=device, exact=True, **variant)
    for m in (1, 9, 40, 128) if device == "cuda" else (1, 9, 40):
        x = small_integers(m, k, dtype=dtype, device=device, seed=1)
        exact = reference_for(x, weight)
        by_each_tactic(
            x, weight.packed, lambda y, to=exact: assert_exact(y, to), out_dtype="float32"
        )


@each_variant
@pytest.mark.parametrize("m", [1, 20, 130])
def test_every_option(device, variant, m):
    weight = random_weight(n=76, k=328, device=device, **variant)
    x, bias = normal(m, 328, device=device), normal(76, device=device)
    for fused in (
        {"activation": "gelu", "norm": normal(328, device=device)},
        {"activation": "silu", "gate": "halves", "residual": normal(m, 38, device=device)},
        {"activation": "swiglu_oai", "gate": "interleaved"},
    ):
        reference = reference_for(x, weight, bias, **fused)
        for options in ({}, {"out_dtype": torch.float32}, {"batch_invariant": True, "pdl": False}):
            assert_close(thinmm.linear(x, weight.packed, bias, **fused, **options), reference)


@each_variant
def test_x_may_have_any_strides(device, variant):
    weight = random_weight(n=24, k=200, device=device, **variant)
    for x in (
        normal(200, 3, 2, device=device).permute(2, 1, 0),
        Guarded.holding(normal(5, 200, device=device), offset=1, padding=3).tensor,
    ):
        assert_close(thinmm.linear(x, weight.packed), reference_for(x, weight))


@each_variant
def test_batch_invariance_holds_up_to_prefill_sizes(device, variant):
    packed = random_weight(n=40, k=1096, device=device, **variant).packed
    x, options = normal(800, 1096, device=device), {"batch_invariant": True, "out_dtype": "float32"}
    whole = thinmm.linear(x, packed, **options)
    for rows in (slice(7, 8), slice(3, 19), slice(100, 170)):
        assert_same_bits(thinmm.linear(x[rows], packed, **options), whole[rows])


def telling_scales(dtype):
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    sizes = [0, least, 3 * least, limits.tiny - least, limits.tiny, 1 + limits.eps, 1 / 3, 1000]
    sizes += [limits.max / 512, limits.max]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=torch.float64).to(
        dtype
    )


def every_code_and_scale(kind, device):
    """Each row has one scale, and every code."""
    format, *details = kind.split()
    if format in ("mxfp4", "nvfp4"):
        every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
        codes = (torch.arange(32) + every_byte) % 16
        if format == "mxfp4":
            return coded_weight(format, codes, device, scale=every_byte.view(torch.float8_e8m0fnu))
        parts = {"scale": every_byte.repeat(1, 2).view(FP8), "row_scale": torch.full((256,), 1 / 3)}
        return coded_weight(format, codes, device, **parts)
    code_dtype, zero, scale_dtype = details
    scale = telling_scales(getattr(torch, scale_dtype)).repeat(3)[:, None]
    count, k = (16, 32) if format == "int4" else (256, 256)
    codes = (torch.arange(k) + torch.arange(len(scale))[:, None]) % count
    lowest = -128 if code_dtype == "int8" else 0
    zeros = torch.tensor([0, 5, count - (format == "int8")]) + lowest
    zeros = zeros.repeat_interleave(len(scale) // 3)[:, None]
    parts = {
        "fixed": {},
        "integer": {"zero": zeros.to(getattr(torch, code_dtype))},
        "offset": {"offset": (scale.double() * -zeros / 257).to(scale.dtype)},
    }[zero]
    codes = (codes + lowest).to(getattr(torch, code_dtype))
    return coded_weight(format, codes, device, scale=scale, **parts)


KINDS = [
    "mxfp4",
    "nvfp4",
    *(
        f"{codes} {zero} {scale}"
        for codes in ("int4 uint8", "int8 int8", "int8 uint8")
        for zero in ("fixed", "integer", "offset")
        for scale in ("bfloat16", "float16", "float32")
    ),
]


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_unpacks_to_its_value_with_every_kind_of_scale(device, kind):
    weight = every_code_and_scale(kind, device)
    assert_same_bits(weight.packed.scale, weight.parts["scale"])
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert_same_values(
            thinmm.unpack(weight.packed, dtype=dtype), weight.values.float().to(dtype)
        )


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_every_code_multiplies_as_its_value_with_every_kind_of_scale(device, kind, dtype):
    """x picks one column, and lifts it so that subnormal weights give results of full precision."""
    weight = every_code_and_scale(kind, device)
    k = weight.values.shape[1]
    for lift in (1.0, 2.0**40 if dtype == torch.bfloat16 else 2.0**15):
        x = torch.eye(k, dtype=dtype, device=device) * lift
        exact, magnitudes = weight.values.T * lift, weight.magnitudes.T * lift
        allowed = 2 * SUM_STEP * magnitudes + FP32.tiny
        overflows = (magnitudes > FP32.max).any(0)
        for rows in (1, 16, 128) if device == "cuda" or k == 32 else (4, 128):
            parts = [
                thinmm.linear(part, weight.packed, out_dtype="float32") for part in x.split(rows)
            ]
            result = torch.cat(parts).double()
            right = torch.where(exact.isnan(), result.isnan(), (result - exact).abs() <= allowed)
            wrong = (~right & ~overflows).any(0)
            scales = weight.parts["scale"].double()[wrong, 0].tolist()
            assert not scales, f"wrong with x = {lift}, M = {rows}, at the scales {scales[:12]}"


@each_variant
def test_a_nan_in_x_or_in_one_scale_spoils_only_its_own_results(device, variant):
    weight = random_weight(n=40, k=328, device=device, **variant)
    nan = torch.tensor(math.nan).to(weight.parts["scale"].dtype)
    weight.parts["scale"][5, -1] = nan
    x = normal(3, 328, device=device)
    x[1, 327] = math.nan
    spoilt = torch.zeros(3, 40, dtype=torch.bool, device=device)
    spoilt[1], spoilt[:, 5] = True, True
    assert torch.equal(thinmm.linear(x, weight.packed).isnan(), spoilt)


@pytest.mark.gpu
@each_variant
def test_a_captured_graph_sees_what_is_repacked(variant):
    old, new = (random_weight(n=96, k=512, device="cuda", seed=s, **variant) for s in (0, 1))
    x, graph = normal(4, 512, device="cuda"), torch.cuda.CUDAGraph()
    thinmm.linear(x, old.packed)
    with torch.cuda.graph(graph):
        result = thinmm.linear(x, old.packed)
    thinmm.repack(old.packed, new.codes, **new.parts)
    graph.replay()
    assert_close(result, reference_for(x, new))
