"""Routed experts under autograd and torch.compile."""

import pytest
import thinmm
import torch
from expert_layers import Layer
from packed_weights import assert_same_bits, refused
from reference import ACTIVATIONS, GATED_ACTIVATIONS, gate_factors, normal
from torch.autograd import forward_ad


def in_float64(layer, ids, on_input, x, weights, gate_up, down, gate_up_bias, down_bias, residual):
    exists, ids = (ids >= 0)[..., None], ids.long()
    weights = weights[..., None]
    inputs = x[:, None] * (weights if on_input else torch.ones_like(weights))
    sums = torch.einsum("tjh,tjnh->tjn", inputs, gate_up[ids]) + gate_up_bias[ids]
    if layer.gate:
        hidden = torch.mul(*GATED_ACTIVATIONS[layer.activation](*gate_factors(sums, layer.gate)))
    else:
        hidden = ACTIVATIONS[layer.activation](sums)
    outputs = torch.einsum("tji,tjhi->tjh", hidden, down[ids]) + down_bias[ids]
    return residual + (exists * outputs * (1 if on_input else weights)).sum(1)


@pytest.mark.parametrize(
    ("format", "activation", "gate", "on_input"),
    [
        ("plain", "swiglu_oai", "interleaved", False),
        ("plain", "relu2", None, True),
        ("lossless", "situ", "halves", False),
        ("int4", "swiglu_clamp", "halves", True),
    ],
)
def test_gradients_are_those_of_float64(device, format, activation, gate, on_input):
    layer = Layer(device, format, 4, 64, 32, gate, activation, biased=True)
    x, ids, weights = layer.inputs(6)
    ids[0, 1], ids[1, 2] = -1, ids[1, 0]
    stacks = [layer.gate_up, layer.down]
    given = [x, weights, *stacks, *layer.biases.values(), layer.draw(6, 64, seed=3)]
    dtype = torch.float32 if format == "int4" else None
    wide = [t if torch.is_tensor(t) else thinmm.unpack(t, dtype=dtype) for t in given]
    wide = [t.double().requires_grad_() for t in wide]
    followed = [
        (t.requires_grad_(), w) for t, w in zip(given, wide, strict=True) if torch.is_tensor(t)
    ]
    change = layer.draw(6, 64, seed=4)
    layer.run(x, ids, weights, residual=given[-1], weight_on_input=on_input).backward(change)
    in_float64(layer, ids, on_input, *wide).backward(change.double())
    for tensor, reference in followed:
        # The hidden values and the gradient are each rounded to bfloat16.
        slack = 2**-7 * reference.grad.abs().max().item()
        torch.testing.assert_close(tensor.grad.double(), reference.grad, rtol=0, atol=slack)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_the_routers_weights_have_the_slope_of_their_values(score):
    logits, direction = (normal(3, 8, dtype=torch.float32, seed=seed) for seed in (0, 1))
    options = {"score": score, "scale": 2.0, "expert_scale": torch.arange(1.0, 9)}
    ids, plain = thinmm.route(logits, 3, **options)
    ahead, behind = (
        thinmm.route(logits + step * direction, 3, chosen=ids, **options)[1]
        for step in (0.01, -0.01)
    )
    _, weights = thinmm.route(logits.requires_grad_(), 3, **options)
    weights.sum().backward()
    assert_same_bits(weights, plain)
    slope = (ahead - behind).sum(-1) / 0.02
    torch.testing.assert_close((logits.grad * direction).sum(-1), slope, rtol=0.01, atol=1e-3)


def test_derivatives_that_are_missing_are_refused():
    layer = Layer("cpu", hidden=32, width=8)
    x, ids, weights = layer.inputs(2)
    with forward_ad.dual_level(), refused("EXPERTS_DERIVATIVE"):
        layer.run(forward_ad.make_dual(x, x), ids, weights)
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(layer.run(x, ids, weights).sum(), x, create_graph=True)
    with refused("EXPERTS_DERIVATIVE"):
        gradient.sum().backward()
    with refused("OUT_WITH_GRADIENT"):
        layer.run(x, ids, weights, out=torch.empty_like(x))
    with refused("GRADIENT_ACROSS_FRAMEWORKS"):
        layer.run(thinmm.convert(x.detach(), "numpy"), ids, weights.requires_grad_())
    with refused("OPTION_VALUE"):
        layer.run(x, ids, weights, gate=1)


@pytest.mark.parametrize("format", ["plain", "lossless"])
@pytest.mark.parametrize("into", [False, True])
def test_a_compiled_layer_has_one_graph_and_the_same_bits(device, format, into):
    layer = Layer(device, format, hidden=64, width=32, biased=True)

    def block(x):
        ids, weights = thinmm.route(x[:, :8], 2)
        return layer.run(x, ids, weights, residual=x, out=torch.empty_like(x) if into else None)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (2, 5):
        x = layer.inputs(tokens)[0]
        assert_same_bits(compiled(x), block(x))
    if not into:
        x.requires_grad_()
        assert_same_bits(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled, block)))


def test_meta_tensors_give_the_shapes():
    x = torch.empty(3, 16, dtype=torch.bfloat16, device="meta")
    ids, weights = thinmm.route(x[:, :4], 2)
    stacks = x.new_empty(4, 16, 16), x.new_empty(4, 16, 8)
    result = thinmm.experts(x, *stacks, ids, weights, out_dtype="float32")
    assert (ids.shape, result.shape, result.dtype) == ((3, 2), (3, 16), torch.float32)
