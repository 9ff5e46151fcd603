"""Calls with many rows go to PyTorch's own GEMM, and keep their meaning there."""

import types

import numpy as np
import pytest
import thinmm
import torch
from packed_weights import GROUPED, MOST_PACKED_ROWS, random_weight
from reference import Guarded, assert_close, assert_exact, expected, normal, small_integers
from thinmm import _hooks
from thinmm._torch import many_rows

M, N, K = MOST_PACKED_ROWS + 4, 40, 256


def wide_product(a, b, out_dtype, *, out):
    return torch.matmul(a.to(out_dtype), b.to(out_dtype), out=out)


@pytest.fixture
def gemms(device, monkeypatch):
    """Counts PyTorch's GEMMs. The CPU is made to take every route that a GPU takes."""
    calls, real = [], many_rows._gemm
    monkeypatch.setattr(many_rows, "_gemm", lambda *given: calls.append(real(*given)))
    with torch.library._scoped_library("aten", "IMPL") as library:
        if device == "cpu":
            monkeypatch.setattr(many_rows, "_torch_is_faster", lambda *_: True)
            library.impl("mm.dtype_out", wide_product, "CPU")
            library.impl("bmm.dtype_out", wide_product, "CPU")
        yield calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_wide_result", [False, True])
@pytest.mark.parametrize(
    "wanted",
    [
        *("", "bias", "wide_bias", "residual", "wide_residual", "bias residual", "gelu", "halves"),
        *("bias relu", "gelu_tanh residual", "bias silu halves wide_residual"),
    ],
)
def test_every_epilogue_is_still_rounded_once(wanted, has_wide_result, dtype, device, gemms):
    options = {}
    for word in wanted.split():
        name, width = word.removeprefix("wide_"), N // 2 if "halves" in wanted else N
        if name in ("bias", "residual"):
            shape = (N,) if name == "bias" else (2, M // 2, width)
            kind = dtype if name == word else torch.float32
            options[name] = normal(*shape, dtype=kind, device=device)
        else:
            options["gate" if word == "halves" else "activation"] = word
    x = normal(M // 2, 2, K, dtype=dtype, device=device).transpose(0, 1)
    weight = normal(N, K, dtype=dtype, device=device)
    result = thinmm.linear(x, weight, out_dtype="float32" if has_wide_result else None, **options)
    assert len(gemms) == 1
    assert result.dtype == (torch.float32 if has_wide_result else dtype)
    assert result.is_contiguous()
    assert_close(result, expected(x, weight, **options))


@pytest.mark.parametrize("kind", ["strided", "batched", "one column", "odd sizes", "x", "w", "out"])
def test_any_bias_is_added_before_the_rounding(kind, device, gemms):
    """The last three kinds name an operand that is not aligned."""

    def operand(name, *shape):
        return Guarded.holding(normal(*shape, device=device), offset=int(kind == name)).tensor

    n, k = {"one column": (1, K), "odd sizes": (N + 1, K + 1)}.get(kind, (N, K))
    batch = (2,) if kind == "batched" else ()
    x, weight, out = operand("x", M, k), operand("w", *batch, n, k), operand("out", *batch, M, n)
    bias = normal(2 * n + 1, device=device)[1 :: 2 if kind == "strided" else 1][:n]
    assert_close(thinmm.matmul(x, weight.mT, bias, out=out), expected(x, weight, bias))
    assert len(gemms) == 1


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_out_may_be_strided_and_may_be_the_residual(dtype, padding, activation, device, gemms):
    x, weight = small_integers(M, K, device=device), small_integers(N, K, device=device)
    residual = small_integers(M, N, dtype=dtype, device=device)
    guarded = Guarded.holding(residual, offset=1, padding=padding)
    out, version = guarded.tensor, guarded.tensor._version
    assert thinmm.linear(x, weight, out=out, residual=out, activation=activation) is out
    assert_exact(out, expected(x, weight, residual=residual, activation=activation))
    assert thinmm.linear(x, weight, out=out, activation=activation) is out
    assert_exact(out, expected(x, weight, activation=activation))
    assert len(gemms) == 2
    assert out._version > version
    guarded.assert_intact()


@pytest.mark.parametrize("extra", ["nothing", "bias", "residual", "activation"])
@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,))])
def test_matmul_broadcasts(a_batch, b_batch, extra, device, gemms):
    a, b = (
        small_integers(*a_batch, M, K, device=device),
        small_integers(*b_batch, K, N, device=device),
    )
    options = {
        "nothing": {},
        "bias": {"bias": small_integers(N, device=device)},
        "residual": {"residual": small_integers(*(a @ b).shape, device=device)},
        "activation": {"activation": "relu"},
    }[extra]
    assert_exact(thinmm.matmul(a, b, **options), expected(a, b.mT, **options))
    assert len(gemms) == 1


@pytest.mark.parametrize("format", ["tiled", "lossless", "fp8"])
def test_a_packed_weight_is_unpacked_only_past_its_own_threshold(format, device, gemms):
    packed = thinmm.pack(normal(N, K, device=device), format, quantize=format == "fp8")
    values = thinmm.unpack(packed, dtype=torch.float32 if format == "fp8" else None)
    bias = normal(N, device=device)
    for m, count in ((MOST_PACKED_ROWS, 0), (MOST_PACKED_ROWS + 1, 1)):
        x = normal(m, K, device=device)
        assert_close(thinmm.linear(x, packed, bias), expected(x, values, bias))
        assert len(gemms) == count


@pytest.mark.parametrize(("scale_shape", "count"), [((1, 1), 1), ((1, 2), 0)])
def test_fp8_scales_never_round_the_weight(scale_shape, count, device, gemms):
    codes = normal(N, K, device=device).to(torch.float8_e4m3fn)
    scale = normal(*scale_shape, dtype=torch.float32, device=device).abs()
    x, packed = normal(M, K, device=device), thinmm.pack(codes, "fp8", scale=scale)
    values = codes.double() * scale.double().repeat_interleave(K // scale_shape[1], 1)
    assert_close(thinmm.linear(x, packed, out_dtype=torch.float32), expected(x, values))
    assert len(gemms) == count


@pytest.mark.parametrize("variant", GROUPED)
def test_a_weight_with_groups_is_rounded_to_the_dtype_of_x_unless_rows_must_be_invariant(
    variant, device, gemms
):
    weight, x = random_weight(n=N, k=K, device=device, **variant), normal(M, K, device=device)
    result = thinmm.linear(x, weight.packed, out_dtype=torch.float32)
    assert_close(result, expected(x, weight.values.float().bfloat16()))
    result = thinmm.linear(x, weight.packed, out_dtype=torch.float32, batch_invariant=True)
    assert_close(result, expected(x, weight.values, magnitudes=weight.magnitudes))
    assert len(gemms) == 1


@pytest.mark.parametrize("activation", ["relu2", "swiglu_oai", "swiglu_clamp", "situ"])
def test_the_norm_and_an_interleaved_gate_keep_their_meaning(activation, device, gemms):
    x, weight, norm = (normal(*shape, device=device) for shape in [(M, K), (N, K), (K,)])
    options = {"norm": norm, "norm_offset": 1.0, "activation": activation, "gate": "interleaved"}
    assert_close(thinmm.linear(x, weight / 4, **options), expected(x, weight / 4, **options))
    assert len(gemms) == 1


def test_any_frameworks_adapter_can_take_many_rows_and_refused_calls(monkeypatch):
    def many_rows(name, call):
        return NotImplemented if call.activation else (name, len(call.x))

    hooks = types.SimpleNamespace(many_rows=many_rows, take_refused=lambda _, call: call.x.dtype)
    monkeypatch.setattr(_hooks, "_module_of", {"numpy": hooks}.get)
    x, weight = np.ones((M, K), np.float16), np.ones((N, K), np.float16)
    for each in (weight, thinmm.pack(weight)):
        assert thinmm.linear(x, each) == ("linear", M)
    assert thinmm.linear(x, weight, activation="relu").shape == (M, N)
    assert thinmm.linear(x[:128], weight).shape == (128, N)
    assert thinmm.linear(x.astype(np.float32), weight) == np.float32


def test_few_rows_invariant_mode_and_a_forced_tactic_stay_with_thinmm(device, gemms):
    x, weight = small_integers(M, K, device=device), small_integers(N, K, device=device)
    for options in ({"batch_invariant": True}, {"tactic": thinmm.plan_linear(x, weight).tactic}):
        assert_exact(thinmm.linear(x, weight, **options), expected(x, weight))
    thinmm.linear(x[:128], weight)
    assert not gemms
    thinmm.linear(x[:129], weight)
    assert len(gemms) == 1


def test_bad_calls_get_the_errors_that_few_rows_get(device, gemms):
    def error_of(m, change):
        x = normal(m, K, device=device)
        with pytest.raises(thinmm.Error) as raised:
            thinmm.linear(x, **{"weight": normal(N, K, device=device), **change(x)})
        return raised.value.code

    for change in (
        lambda x: {"weight": x[:, 1:]},
        lambda x: {"weight": x.half()},
        lambda x: {"bias": x[0, :1]},
        lambda x: {"residual": x[:1, :N]},
        lambda x: {"out": x[:, :N]},
        lambda x: {"out": x.new_empty(0)},
        lambda x: {"activation": "swish"},
    ):
        assert error_of(M, change) == error_of(2, change)
    assert not gemms


def test_autocast_does_not_change_the_dtype(device, gemms):
    x, weight, bias = (normal(*shape, device=device) for shape in ((M, K), (N, K), (N,)))
    with torch.autocast(device, torch.float16):
        results = [thinmm.linear(x, weight, bias, activation=each) for each in (None, "gelu")]
    assert len(gemms) == 2
    for result, activation in zip(results, (None, "gelu"), strict=True):
        assert result.dtype == torch.bfloat16
        assert_close(result, expected(x, weight, bias, activation=activation))
