"""experts and route under JAX's transformations."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import thinmm
from arrays import raises
from jax_helpers import assert_equal, assert_slope, integers, jax, normal, on_device, wide

__all__ = ["on_device"]
IDS = np.array([[0, 3], [2, 2], [-1, 1], [4, 0]], np.int32)


def layer_of(format="plain"):
    weights = normal(4, 128, 128, scale=0.1), normal(4, 128, 64, scale=0.1)
    if format == "plain":
        return weights
    return tuple(thinmm.pack(each, format, quantize=format != "lossless") for each in weights)


@pytest.mark.parametrize("format", ["plain", "lossless", "mxfp4"])
def test_routed_block_has_the_bits_of_eager_calls(format):
    def block(x, router, layer, biases):
        ids, weights = thinmm.route(thinmm.linear(x, router), 2, score="sigmoid", scale=2.5)
        options = {"residual": x, "batch_invariant": True, "activation": "gelu"}
        return thinmm.experts(x, *layer, ids, weights, **biases, **options)

    biases = {"gate_up_bias": normal(4, 128), "down_bias": normal(4, 128, seed=1)}
    arguments = normal(2, 3, 128), normal(4, 128), layer_of(format), biases
    expected = block(*arguments)
    assert_equal(jax.jit(block)(*arguments), expected)
    mapped = jax.jit(jax.vmap(block, (0, None, None, None)))
    assert_equal(mapped(*arguments), expected)
    assert "while" not in mapped.lower(*arguments).as_text()


def test_layers_of_packed_experts_are_scanned():
    x, ids, weights = normal(4, 128), jnp.asarray(IDS), normal(4, 2, dtype="float32")
    layer = layer_of("mxfp4")
    layers = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), layer)

    def step(x, layer):
        return thinmm.experts(x, *layer, ids, weights), None

    scanned = jax.jit(lambda x, layers: jax.lax.scan(step, x, layers)[0])
    assert_equal(scanned(x, layers), step(step(x, layer)[0], layer)[0])


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_gradients_of_every_operand(weight_on_input):
    x, up, down = integers(4, 8), integers(4, 8, 8), integers(4, 8, 8, seed=1)
    weights, up_bias, down_bias = integers(4, 2, dtype="float32"), integers(4, 8), integers(4, 8)
    x, up, down, weights = (jnp.sign(each) for each in (x, up, down, weights))
    operands = x, up, down, weights, up_bias + 0.5, down_bias, x

    def ours(x, up, down, weights, up_bias, down_bias, residual):
        options = {"gate_up_bias": up_bias, "down_bias": down_bias, "residual": residual}
        options |= {"activation": "relu", "gate": None, "weight_on_input": weight_on_input}
        return thinmm.experts(
            x, up, down, jnp.asarray(IDS), weights, **options, out_dtype="float32"
        ).sum()

    def slot_by_slot(x, up, down, weights, up_bias, down_bias, residual):
        total = residual.sum()
        for (token, slot), e in np.ndenumerate(IDS):
            before, after = (weights[token, slot], 1)[:: 1 if weight_on_input else -1]
            if 0 <= e < 4:
                hidden = jax.nn.relu(up[e] @ (before * x[token]) + up_bias[e])
                total += after * (down[e] @ hidden + down_bias[e]).sum()
        return total

    everything = tuple(range(len(operands)))
    found = jax.jit(jax.value_and_grad(ours, everything))(*operands)
    expected = jax.jit(jax.value_and_grad(slot_by_slot, everything))(
        *(each.astype("float32") for each in operands)
    )
    jax.tree.map(assert_equal, found, expected)


def test_gradient_passes_through_packed_experts():
    x, ids, weights = normal(4, 128), jnp.asarray(IDS), normal(4, 2, dtype="float32")
    gradient = jax.jit(jax.grad(lambda x, layer: thinmm.experts(x, *layer, ids, weights).sum()))
    expected = gradient(x, layer_of())
    assert abs(wide(expected)).max() > 0
    assert_equal(gradient(x, layer_of("lossless")), expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_slope_of_the_routing_weights_is_the_kernels(score):
    logits, factors = normal(4, 4, dtype="float32"), normal(4, dtype="float32")
    options = {"renormalize": score != "softmax", "scale": 2.5, "expert_scale": factors}
    route = functools.partial(thinmm.route, score=score, chosen=jnp.asarray(IDS), **options)
    assert_slope(lambda logits: route(logits, 2)[1], logits)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, layer, ids: thinmm.route(x, 129),
        lambda x, layer, ids: thinmm.route(x, 2, score="tanh"),
        lambda x, layer, ids: thinmm.experts(x, *layer, ids, x),
        lambda x, layer, ids: thinmm.experts(x, *layer[::-1], ids, x[:, :2]),
        lambda x, layer, ids: thinmm.experts(x, *layer, ids, x[:, :2], out_dtype="int8"),
        lambda x, layer, ids: thinmm.experts(x, *layer, None, x[:, :2]),
    ],
)
def test_errors_are_those_of_an_eager_call(call):
    arguments = normal(4, 128), layer_of("lossless"), jnp.asarray(IDS)
    with pytest.raises(thinmm.Error) as eager:
        call(*arguments)
    with raises(eager.value.code):
        jax.jit(call).trace(*arguments)
