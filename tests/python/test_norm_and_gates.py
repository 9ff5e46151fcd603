"""The options that stand between a model's multiplications: x's norm, and the gated activations."""

import math

import pytest
import thinmm
import torch
from packed_weights import UNGROUPED, assert_same_bits, each_dtype, random_weight, refused
from reference import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    Guarded,
    assert_close,
    assert_exact,
    expected,
    normal,
    small_integers,
)
from thinmm import _options

N, K = 72, 200
CONSTANTS = {"swiglu_oai": (2.0, 0.5), "swiglu_clamp": (1.5,), "situ": (1.0, 3.0)}


def test_the_reference_knows_every_activation():
    assert {*ACTIVATIONS, *GATED_ACTIVATIONS} == {None, *_options.ACTIVATIONS}


@each_dtype
@pytest.mark.parametrize("gate", ["halves", "interleaved"])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATED_ACTIVATIONS])
def test_every_activation_with_every_gate(device, activation, gate, dtype):
    """Sums of about 7 lie on both sides of each limit."""
    weight, bias = (normal(*shape, dtype=dtype, device=device) / 2 for shape in [(N, K), (N,)])
    for m in (1, 19, 70):
        x = normal(m, K, dtype=dtype, device=device)
        for constants in {None, CONSTANTS.get(activation)}:
            options = {"activation": activation, "gate": gate, "activation_constants": constants}
            options["residual"] = normal(m, N // 2, dtype=dtype, device=device)
            result = thinmm.linear(x, weight, bias, out_dtype=torch.float32, **options)
            assert_close(result, expected(x, weight, bias, **options))


@pytest.mark.parametrize("variant", [None, *UNGROUPED])
@pytest.mark.parametrize("n", [4, 268])
def test_every_tactic_pairs_the_interleaved_columns(device, variant, n):
    made = random_weight(n=n, k=136, device=device, exact=True, **(variant or {"format": "tiled"}))
    weight, bias = made.packed if variant else made.codes, small_integers(n, device=device)
    for m in (1, 9, 70):
        x = small_integers(m, 136, device=device, seed=1)
        exact = expected(x, made.values, bias, gate="interleaved")
        for tactic in thinmm.plan_linear(x, weight, bias, gate="interleaved").tactics:
            out = Guarded(m, n // 2, device=device)
            thinmm.linear(x, weight, bias, gate="interleaved", tactic=tactic, out=out.tensor)
            assert_exact(out.tensor, exact)
            out.assert_intact()


def test_a_constant_that_is_left_out_keeps_its_default(device):
    x, weight = normal(3, K, device=device), normal(N, K, device=device)

    def result(constants):
        options = {"activation": "swiglu_oai", "gate": "halves", "activation_constants": constants}
        return thinmm.linear(x, weight, **options)

    assert_same_bits(result(3), result((3.0, 1.702)))
    assert_same_bits(result([None, 2]), result((7, 2)))
    assert not torch.equal(result(3), result(None))


@pytest.mark.parametrize("activation", ["relu2", *GATED_ACTIVATIONS])
def test_no_limit_hides_a_nan(device, activation):
    x, weight, bias = normal(2, K, device=device), normal(8, K, device=device), torch.zeros(8)
    bias[0] = bias[3] = math.nan
    result = thinmm.linear(x, weight, bias.to(device), activation=activation, gate="interleaved")
    assert result.isnan().tolist() == [[True, True, False, False]] * 2


@each_dtype
@pytest.mark.parametrize("variant", [None, *UNGROUPED])
@pytest.mark.parametrize("k", [1, 13, 200, 2056])
def test_x_is_normed_first(device, variant, k, dtype):
    made = random_weight(n=24, k=k, device=device, dtype=dtype, **(variant or {"format": "tiled"}))
    weight = made.packed if variant else made.codes
    for m, norm_dtype, options in [
        (1, dtype, {}),
        (5, torch.float32, {"norm_eps": 0.5, "norm_offset": 1.0}),
        (70, dtype, {"norm_eps": 0, "activation": "silu", "gate": "halves"}),
    ]:
        x = Guarded.holding(3 * normal(m, k, dtype=dtype, device=device), padding=3).tensor
        before, norm = x.clone(), normal(2 * k, dtype=norm_dtype, device=device)[::2]
        result = thinmm.linear(x, weight, norm=norm, out_dtype=torch.float32, **options)
        assert_close(result, expected(x, made.values, norm=norm, **options))
        assert torch.equal(x, before)


def test_the_norm_is_rounded_to_the_dtype_of_x_once(device):
    x = torch.tensor([[2, -2] * 32], dtype=torch.bfloat16, device=device)
    norm = torch.linspace(1, 2, 64, device=device)
    eye = torch.eye(64, dtype=torch.bfloat16, device=device)
    result = thinmm.linear(x, eye, norm=norm, norm_eps=0, out_dtype=torch.float32)
    assert torch.equal(result, (norm * x / 2).bfloat16().float())


def test_batches_of_any_layout_are_normed_row_by_row(device):
    a = normal(3, 5, 2, 4, K, device=device)[:, :3, :, 1:].transpose(0, 2)
    b, norm = normal(3, K, N, device=device), normal(K, device=device)
    assert_close(thinmm.matmul(a, b, norm=norm), expected(a, b.mT, norm=norm))
    assert_close(thinmm.linear(a, b[0].T, norm=norm), expected(a, b[0].T, norm=norm))


def test_a_normed_row_does_not_depend_on_the_others(device):
    x, weight = normal(150, 1096, device=device), normal(N, 1096, device=device)
    options = {"norm": normal(1096, device=device), "batch_invariant": True, "out_dtype": "float32"}
    x[0] = 0
    whole = thinmm.linear(x, weight, **options)
    assert not whole[0].any()
    for rows in (slice(7, 8), slice(3, 19), slice(100, 140)):
        assert_same_bits(thinmm.linear(x[rows], weight, **options), whole[rows])


@pytest.mark.gpu
def test_normed_calls_follow_each_other_in_a_graph():
    weight, norm = normal(K, K, device="cuda") / 16, normal(K, device="cuda")
    x, graph = normal(4, K, device="cuda"), torch.cuda.CUDAGraph()

    def chain():
        y = x
        for _ in range(20):
            y = thinmm.linear(y, weight, norm=norm, residual=y, static_weight=True)
        return y

    chain()
    with torch.cuda.graph(graph):
        result = chain()
    x.copy_(normal(4, K, device="cuda", seed=1))
    graph.replay()
    assert_same_bits(result, chain())


@pytest.mark.parametrize(
    ("name", "words", "options"),
    [
        ("ACTIVATION_NEEDS_GATE", "situ", {"activation": "situ"}),
        ("INTERLEAVED_WIDTH", "it is 6", {"gate": "interleaved"}),
        ("OPTION_VALUE", "no more constants", {"activation": "silu", "activation_constants": 2}),
        ("OPTION_VALUE", "norm_eps cannot be -1", {"norm_eps": -1}),
        ("OPTION_VALUE", "norm_offset cannot be inf", {"norm_offset": math.inf}),
        ("OPERAND_SHAPE", r"norm has shape \[6\].*\[8\]", {"norm": normal(6)}),
        ("OPERAND_DTYPE", "norm cannot be float16", {"norm": normal(8, dtype=torch.float16)}),
        *(
            (
                "OPTION_VALUE",
                words,
                {"activation": "situ", "gate": "halves", "activation_constants": c},
            )
            for words, c in [("be 0", 0), ("be -1", -1), ("be nan", math.nan), ("two", (1, 2, 3))]
        ),
    ],
)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_options_that_do_not_go_together_are_refused(name, words, options, needs_gradient):
    with refused(name, words):
        thinmm.linear(normal(2, 8).requires_grad_(needs_gradient), normal(6, 8), **options)


def test_the_result_may_not_replace_the_norm():
    norm = normal(8)
    with refused("OUT_OVERLAPS_INPUT", "norm"):
        thinmm.linear(normal(8), normal(8, 8), norm=norm, out=norm)
