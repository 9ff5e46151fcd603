"""linear, matmul and unpack under JAX's transformations."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import thinmm
from arrays import raises
from jax_helpers import assert_equal, assert_slope, integers, jax, normal, on_device, wide
from thinmm._formats import FORMATS
from thinmm._options import ACTIVATIONS

__all__ = ["on_device"]


def test_plain_weights_are_exact_under_jit():
    for dtype in ("bfloat16", "float16"):
        x, weight = integers(2, 3, 72, dtype=dtype), integers(40, 72, dtype=dtype)
        bias, residual = integers(40, dtype="float32"), integers(2, 3, 40, dtype=dtype)
        expected = wide(x) @ wide(weight).T + wide(bias) + wide(residual)
        assert_equal(jax.jit(thinmm.linear)(x, weight, bias, residual=residual), expected)
        assert_equal(jax.jit(thinmm.matmul)(x, weight.T, bias, residual=residual), expected)
    assert jax.jit(thinmm.linear)(x[:0], weight).shape == (0, 3, 40)


@pytest.mark.parametrize("format", FORMATS)
def test_packed_weight_is_an_argument_or_a_constant(format):
    x = normal(5, 256)
    packed = thinmm.pack(normal(48, 256), format, quantize=FORMATS[format].is_lossy)
    expected = thinmm.linear(x, packed)
    assert_equal(jax.jit(thinmm.linear)(x, packed), expected)
    assert_equal(jax.jit(lambda x: thinmm.linear(x, packed))(x), expected)
    assert_equal(jax.jit(lambda weight: thinmm.linear(x, weight))(packed), expected)
    assert_equal(thinmm.linear(x, jax.jit(lambda weight: weight)(packed)), expected)

    rows = jnp.asarray([47, 0, 5])
    assert_equal(jax.jit(thinmm.unpack)(packed), thinmm.unpack(packed))
    looked_up = jax.jit(lambda rows: thinmm.unpack(packed, rows, dtype="bfloat16"))(rows)
    assert_equal(looked_up, thinmm.unpack(packed, dtype="bfloat16")[rows])


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "silu", "gate": "halves", "out_dtype": jnp.float32},
        {"activation": "swiglu_oai", "gate": "interleaved", "activation_constants": [2, 1.5]},
        {"batch_invariant": True, "static_weight": True, "pdl": False},
        {"norm": np.linspace(0, 1, 128, dtype=np.float32), "norm_eps": 0.5, "norm_offset": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_give_the_bits_of_an_eager_call(options):
    x, weight = normal(3, 128), normal(64, 128)
    if "norm" in options:
        options = options | {"norm": jnp.asarray(options["norm"])}
    function = functools.partial(thinmm.linear, **options)
    traced, eager = jax.jit(function)(x, weight), function(x, weight)
    assert traced.dtype == eager.dtype
    assert_equal(traced, eager)


def test_tactic_can_be_forced():
    x, weight = normal(3, 128), normal(64, 128)
    for tactic in thinmm.plan_linear(x, weight).tactics[:2]:
        function = functools.partial(thinmm.linear, tactic=tactic)
        assert_equal(jax.jit(function)(x, weight), function(x, weight))


def test_numpy_array_beside_a_traced_one_is_a_constant():
    x, weight = integers(3, 64), np.asarray(integers(16, 64))
    assert_equal(jax.jit(lambda x: thinmm.linear(x, weight))(x), wide(x) @ wide(weight).T)


def test_program_holds_one_custom_call_and_no_callback():
    text = jax.jit(thinmm.linear).lower(normal(1, 64), thinmm.pack(normal(16, 64))).as_text()
    assert text.count("custom_call") == text.count("custom_call @thinmm") == 1


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("INNER_DIMENSION", lambda x, w: thinmm.linear(x[:, :32], w)),
        ("INPUT_DTYPE", lambda x, w: thinmm.linear(x.astype("float32"), w)),
        ("OPERAND_SHAPE", lambda x, w: thinmm.linear(x, w, x)),
        ("OPERAND_DTYPE", lambda x, w: thinmm.linear(x, w, out_dtype="int32")),
        ("OPTION_VALUE", lambda x, w: thinmm.linear(x, w, activation="tanh")),
        ("UNKNOWN_TACTIC", lambda x, w: thinmm.linear(x, w, tactic="x" * 100)),
        ("OUT_READ_ONLY", lambda x, w: thinmm.linear(x, w, out=x[:, :16])),
        ("NOT_AN_ARRAY", lambda x, w: thinmm.linear(x, w, [0] * 16)),
        ("NOT_AN_ARRAY", lambda x, w: thinmm.linear(x, None)),
        ("NOT_AN_ARRAY", lambda x, w: thinmm.linear(None, w)),
        ("MATMUL_PACKED", lambda x, w: thinmm.matmul(x, w)),
        ("UNPACK_ARGUMENT", lambda x, w: thinmm.unpack(w, x[0])),
        ("TRACED_ARRAY", lambda x, w: thinmm.pack(x)),
    ],
)
def test_errors_keep_their_codes_while_tracing(name, call):
    with raises(name):
        jax.jit(call).trace(normal(3, 64), thinmm.pack(normal(16, 64)))


@pytest.mark.parametrize("device", ["cpu"])
def test_error_while_running_carries_its_code():
    packed = thinmm.pack(normal(16, 64))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as caught:
        jax.jit(thinmm.unpack)(packed, jnp.asarray([16])).block_until_ready()
    code = thinmm.explain("UNPACK_ROW").code
    assert code in str(caught.value) and thinmm.explain(str(caught.value)).code == code


@pytest.mark.parametrize("function", [thinmm.linear, thinmm.matmul])
def test_vmap_over_any_operands(function):
    weight_shape = (16, 32) if function is thinmm.linear else (2, 32, 16)
    shapes = [(3, 32), weight_shape, (16,), (*weight_shape[:-2], 3, 16)]

    def layer(x, weight, bias, residual):
        return function(x, weight, bias, residual=residual)

    for axes in itertools.product([0, None], repeat=4):
        if 0 not in axes or (axes[2] == 0 and axes[3] == 0):
            continue
        arrays = [
            integers(*(() if a is None else (4,)), *s) for a, s in zip(axes, shapes, strict=True)
        ]
        pairs = [(np.asarray(array), axis) for array, axis in zip(arrays, axes, strict=True)]
        each = [layer(*(a if axis is None else a[i] for a, axis in pairs)) for i in range(4)]
        assert_equal(jax.jit(jax.vmap(layer, axes))(*arrays), np.stack(each))


def test_mapped_rows_share_one_read_of_the_weight():
    x, weight = integers(64, 2, 5), integers(16, 64)
    mapped = jax.jit(jax.vmap(jax.vmap(thinmm.linear, (1, None)), (2, None)))
    packed = thinmm.pack(weight)
    assert "while" not in mapped.lower(x, packed).as_text()
    assert_equal(mapped(x, packed), wide(x).T @ wide(weight).T)


def test_stack_of_packed_layers_is_scanned_mapped_and_indexed():
    x, weights = normal(2, 64), normal(3, 64, 64, scale=0.1)
    stack = thinmm.pack(weights)
    layers = [thinmm.pack(weight) for weight in weights]
    expected = functools.reduce(thinmm.linear, layers, x)

    def scanned(x, stack):
        return jax.lax.scan(lambda x, layer: (thinmm.linear(x, layer), None), x, stack)[0]

    def unrolled(x, stack):
        return functools.reduce(thinmm.linear, map(stack.expert, range(3)), x)

    assert_equal(jax.jit(lambda x: unrolled(x, stack))(x), expected)
    assert_equal(jax.jit(scanned)(x, stack), expected)
    assert_equal(jax.jit(unrolled)(x, stack), expected)
    each = np.stack([thinmm.linear(x, layer) for layer in layers])
    assert_equal(jax.vmap(thinmm.linear, (None, 0))(x, stack), each)


@pytest.mark.parametrize("function", [thinmm.linear, thinmm.matmul])
def test_gradients_of_every_operand(function):
    x, weight, bias, residual = integers(3, 16), integers(8, 16), integers(8), integers(3, 8)
    pull = integers(3, 8, dtype="float32", seed=1)

    def loss(x, weight, bias, residual):
        weight = weight if function is thinmm.linear else weight.T
        return (function(x, weight, bias, residual=residual, out_dtype="float32") * pull).sum()

    found = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(x, weight, bias, residual)
    expected = wide(pull) @ wide(weight), wide(pull).T @ wide(x), wide(pull).sum(0), wide(pull)
    for each in zip(found, expected, strict=True):
        assert_equal(*each)


def test_gradient_passes_through_a_packed_weight_under_vmap_and_scan():
    x, weights = integers(3, 64), integers(2, 64, 64)

    def loss(x, stack):
        def add(total, layer):
            return total + thinmm.linear(x, layer, out_dtype="float32").sum(), None

        return jax.lax.scan(add, 0.0, stack)[0]

    gradient = jax.jit(jax.vmap(jax.grad(loss), (0, None)))(x, thinmm.pack(weights))
    assert_equal(gradient, np.broadcast_to(wide(weights).sum((0, 1)), (3, 64)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_slope_of_each_activation_is_the_kernels(activation):
    x, weight = integers(2, 16), integers(16, 16) / 8
    bias = integers(16, dtype="float32") + 1 / 16  # No sum is at a kink.
    gate = "interleaved" if activation in ("silu", "swiglu_oai") else "halves"
    options = {"activation": activation, "gate": gate, "out_dtype": "float32"}
    options["activation_constants"] = 2 if ACTIVATIONS[activation] else None
    assert_slope(lambda bias: thinmm.linear(x, weight, bias, **options), bias)


def test_gradient_through_the_norm():
    x, gain, identity = normal(2, 16), normal(16, dtype="float32"), jnp.eye(16, dtype="bfloat16")
    options = {"norm_eps": 0.25, "norm_offset": 1, "out_dtype": "float32"}
    of_x, of_gain = jax.grad(
        lambda x, gain: thinmm.linear(x, identity, norm=gain, **options).sum(), (0, 1)
    )(x, gain)
    factor = ((wide(x) ** 2).mean(-1, keepdims=True) + 0.25) ** -0.5
    unit, pull = wide(x) * factor, wide(gain) + 1
    expected = factor * (pull - unit * (pull * unit).mean(-1, keepdims=True))
    np.testing.assert_allclose(wide(of_x), expected, rtol=2**-7, atol=1e-5)
    np.testing.assert_allclose(wide(of_gain), unit.sum(0), rtol=1e-4, atol=1e-5)


def test_second_derivative():
    x, weight = integers(16), integers(4, 16)

    def loss(bias):
        return thinmm.linear(x, weight, bias, activation="relu2", out_dtype="float32").sum()

    expected = np.diag(2.0 * (wide(weight) @ wide(x) + 0.5 > 0))
    assert_equal(jax.jit(jax.hessian(loss))(jnp.full(4, 0.5)), expected)


def test_weight_that_the_program_has_just_written_is_read_in_full():
    """On a GPU, a kernel that read its weight early would see the step before's bytes."""
    x, weights = integers(1, 2048), integers(8, 2048, 2048)
    stack = thinmm.pack(weights, "tiled")
    layer = functools.partial(thinmm.linear, x, out_dtype="float32")
    sliced = jax.jit(lambda stack: jax.lax.map(layer, stack))
    expected = np.asarray(x, np.float32) @ np.asarray(weights, np.float32).mT
    for _ in range(3):
        assert_equal(sliced(stack), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_calls_are_captured_in_a_command_buffer():
    packed, gain = thinmm.pack(normal(256, 256, scale=1 / 16)), normal(256)

    def chain(x, packed):
        return functools.reduce(lambda x, _: thinmm.linear(x, packed, norm=gain), range(8), x)

    options = {"xla_gpu_enable_command_buffer": "CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    compiled = jax.jit(chain).lower(normal(2, 256), packed).compile(options)
    for seed in range(4):  # New buffers make XLA capture again.
        x = normal(2, 256, seed=seed)
        assert_equal(compiled(x, packed), chain(x, packed))


def test_benchmark_checks_and_times_every_contender(device, monkeypatch):
    import jax_chain

    small = {"HIDDEN": 64, "INNER": 128, "ROUNDS": 1}
    small["SHAPES"] = [(96, 64), (64, 64), (256, 64), (64, 128)]
    for name, value in small.items():
        monkeypatch.setattr(jax_chain, name, value)
    rows = jax_chain.chain_table(device, 1).rows
    assert {(m, name) for m, name, *_ in rows} >= {("1", "lossless"), ("16", "XLA, [K, N]")}
    with pytest.raises(SystemExit, match="doubled"):
        jax_chain.check({"XLA": lambda: normal(4), "doubled": lambda: 2 * normal(4)})
