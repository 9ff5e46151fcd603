"""Derivatives, against those of the float64 formula."""

import pytest
import thinmm
import torch
from packed_weights import random_weight
from reference import ACTIVATIONS, GATED_ACTIVATIONS, gate_factors, normal, rms_norm
from thinmm._formats import FORMATS

N, K = 12, 32
# Limits that some of the sums exceed.
CONSTANTS = {"swiglu_oai": (1.5, 1.2), "swiglu_clamp": (1.5,), "situ": (1.0, 2.0)}
EPILOGUES = [
    *((activation, gate) for activation in ACTIVATIONS for gate in (None, "halves")),
    *((activation, "interleaved") for activation in ("silu", *GATED_ACTIVATIONS)),
]


def formula(x, weight, bias=None, *, activation=None, gate=None, residual=None, **options):
    if "norm" in options:
        x = rms_norm(x, options["norm"], options["norm_eps"], options["norm_offset"])
    value = x @ weight.mT + (0 if bias is None else bias)
    value, up = gate_factors(value, gate) if gate else (value, 1)
    if activation in GATED_ACTIVATIONS:
        value, up = GATED_ACTIVATIONS[activation](value, up, *options["activation_constants"])
    else:
        value = ACTIVATIONS[activation](value)
    return value * up + (0 if residual is None else residual)


def assert_near(actual, wanted):
    """A derivative is rounded to bf16 twice, once before a sum whose terms may cancel."""
    assert actual.shape == wanted.shape
    assert (actual.double() - wanted).norm() <= 2 * torch.finfo(torch.bfloat16).eps * wanted.norm()


def gradients(function, operands):
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, normal(*result.shape, seed=9).to(result))


def assert_same_gradients(ours, theirs, operands):
    wanted = gradients(theirs, [operand.double() for operand in operands])
    for operand, actual, each in zip(operands, gradients(ours, operands), wanted, strict=True):
        assert actual.dtype == operand.dtype
        assert_near(actual, each)


def layer_and_operands(activation, gate, device="cpu"):
    def layer(multiply):
        return lambda x, weight, bias, residual: multiply(
            x,
            weight,
            bias,
            residual=residual,
            activation=activation,
            gate=gate,
            activation_constants=CONSTANTS.get(activation),
        )

    shapes = [(2, 3, K), (N, K), (N,), (2, 3, N // 2 if gate else N)]
    return layer, [normal(*shape, device=device) / 2 for shape in shapes]


@pytest.mark.parametrize(("activation", "gate"), EPILOGUES)
def test_every_operand_gets_its_gradient(activation, gate, device):
    layer, operands = layer_and_operands(activation, gate, device)
    assert_same_gradients(layer(thinmm.linear), layer(formula), operands)


@pytest.mark.parametrize(("activation", "gate"), EPILOGUES)
def test_forward_mode_agrees(activation, gate):
    layer, operands = layer_and_operands(activation, gate)
    changes = [normal(*operand.shape, seed=1) for operand in operands]
    _, actual = torch.func.jvp(layer(thinmm.linear), tuple(operands), tuple(changes))
    wide = [tuple(each.double() for each in group) for group in (operands, changes)]
    assert_near(actual, torch.func.jvp(layer(formula), *wide)[1])


def normed(multiply):
    return lambda x, weight, norm: multiply(x, weight, norm=norm, norm_eps=0.25, norm_offset=1.0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_pass_through_the_norm_and_reach_its_weight(is_compiled, device):
    operands = [normal(*shape, device=device) for shape in [(2, 3, K), (N, K), (K,)]]
    ours = normed(thinmm.linear)
    if is_compiled:
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same_gradients(ours, normed(formula), operands)
    x, weight, norm = operands
    assert_same_gradients(
        lambda norm: ours(x, weight, norm),
        lambda norm: normed(formula)(x.double(), weight.double(), norm),
        [norm.float()],
    )


def test_forward_mode_passes_through_the_norm():
    operands, changes = ([normal(*s, seed=i) for s in [(3, K), (N, K), (K,)]] for i in (0, 1))
    _, actual = torch.func.jvp(normed(thinmm.linear), tuple(operands), tuple(changes))
    wide = [tuple(each.double() for each in group) for group in (operands, changes)]
    assert_near(actual, torch.func.jvp(normed(formula), *wide)[1])


def test_compiled_gradients_agree(device):
    layer, operands = layer_and_operands("swiglu_oai", "interleaved", device)
    ours = torch.compile(layer(thinmm.linear), fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same_gradients(ours, layer(formula), operands)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3, K), (K, N)), ((2, 3, K), (K, N)), ((3, K), (2, K, N)), ((2, 1, 3, K), (4, K, N))],
)
def test_matmul_gradients_sum_over_broadcast_dimensions(a_shape, b_shape):
    operands = [normal(*a_shape), normal(*b_shape), normal(N, dtype=torch.float32)]
    assert_same_gradients(
        lambda a, b, bias: thinmm.matmul(a, b, bias, out_dtype=torch.float32),
        lambda a, b, bias: a @ b + bias,
        operands,
    )


@pytest.mark.parametrize("rows", [(), (0,), (200,)])
def test_gradients_of_a_vector_of_no_rows_and_of_many(rows, device):
    operands = [normal(*shape, device=device) for shape in ((*rows, K), (N, K), (N,))]
    assert_same_gradients(thinmm.linear, formula, operands)


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_pass_through_a_packed_weight(format, device):
    weight = random_weight(format, N, K, device)
    packed, values = weight.packed, weight.values
    assert_same_gradients(
        lambda x, bias: thinmm.linear(x, packed, bias, activation="gelu"),
        lambda x, bias: formula(x, values, bias, activation="gelu"),
        [normal(3, K, device=device), normal(N, device=device)],
    )


def test_gradients_can_be_differentiated_again():
    def slope_of(multiply):
        def slope(x, weight):
            result = multiply(x, weight, activation="silu")
            return torch.autograd.grad(result.sum(), x, create_graph=True)[0]

        return slope

    operands = [normal(3, K) / 4, normal(N, K)]
    assert_same_gradients(slope_of(thinmm.linear), slope_of(formula), operands)


def test_per_sample_gradients_with_torch_func():
    def per_sample(multiply, x, weight):
        gradient = torch.func.grad(lambda w, row: multiply(row, w, activation="relu").sum())
        return torch.func.vmap(gradient, (None, 0))(weight, x)

    x, weight = normal(5, K), normal(N, K)
    wanted = per_sample(formula, x.double(), weight.double())
    assert_near(per_sample(thinmm.linear, x, weight), wanted)


def test_out_is_refused_and_untouched_when_a_gradient_would_be_lost():
    out, weight = torch.zeros(3, N), normal(N, K).requires_grad_()
    with pytest.raises(RuntimeError, match="the weight requires a gradient") as raised:
        thinmm.linear(normal(3, K), weight, out=out)
    assert raised.value.code == "TMM0302"
    assert not out.any()
    with pytest.raises(RuntimeError, match="x requires a gradient"):
        x = normal(3, K)
        torch.func.jvp(lambda x: thinmm.linear(x, weight.detach(), out=out), (x,), (x,))
