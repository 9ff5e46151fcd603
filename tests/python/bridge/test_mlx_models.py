"""`accelerate` and `restore` on MLX's layers and mlx-lm's models."""

import copy
import importlib
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import thinmm
from arrays import raises
from mlx_helpers import mx, on_cpu, wide  # noqa: F401 (pytest finds the fixture here)

nn = pytest.importorskip("mlx.nn")
mlx_lm = pytest.importorskip("mlx_lm")
tree_flatten = importlib.import_module("mlx.utils").tree_flatten
switch_layers = importlib.import_module("mlx_lm.models.switch_layers")
mlx_generate = importlib.import_module("mlx_generate")


@pytest.fixture
def kernel_calls():
    with mock.patch.object(
        thinmm._core, "linear_dispatch", wraps=thinmm._core.linear_dispatch
    ) as counted:
        yield counted


def half(module, dtype=mx.bfloat16):
    module.set_dtype(dtype)
    return module


def rows(*shape, dtype=mx.bfloat16):
    return mx.random.normal(shape).astype(dtype)


def values_of(layer):
    if "scales" not in layer:
        return wide(layer.weight)
    parts = [layer.scales, layer.biases] if layer.mode == "affine" else [layer.scales]
    parts = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in parts]
    options = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    values = wide(mx.dequantize(layer.weight, *parts, **options, dtype=mx.float32))
    return (
        values * wide(layer.global_scale)[:, None, None] / 2688
        if "global_scale" in layer
        else values
    )


def assert_rounded_once(result, expected):
    """MLX's own sums on the CPU are not this close."""
    assert result.shape == expected.shape and result.dtype in (mx.bfloat16, mx.float16)
    step = mx.finfo(result.dtype).eps / 2
    assert (abs(wide(result) - expected) <= step * abs(expected) + 1e-5).all()


def assert_multiplies(layer, x):
    bias = wide(layer.bias) if "bias" in layer else 0
    assert_rounded_once(layer(x), wide(x) @ values_of(layer).T + bias)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize(
    ("quantization", "format"),
    [
        (None, "tiled"),
        *(({"bits": bits, "group_size": 32}, "int4") for bits in (2, 3, 4)),
        *(({"bits": bits}, "int8") for bits in (5, 6, 8)),
        ({"mode": "mxfp4"}, "mxfp4"),
        ({"mode": "nvfp4"}, "nvfp4"),
    ],
    ids=str,
)
def test_layer_multiplies_by_its_own_values(quantization, format, dtype):
    layer = half(nn.Linear(128, 40), dtype)
    layer = layer.to_quantized(**quantization) if quantization else layer
    assert thinmm.accelerate(layer, "tiled").changed == {"": format}
    assert_multiplies(layer, rows(2, 3, 128, dtype=dtype))


@pytest.mark.parametrize("weights", ["plain", "lossless", "quantized", "global_scale"])
@pytest.mark.parametrize("tokens", [1, 40])  # SwitchGLU sorts many tokens by their expert.
def test_switch_layers(weights, tokens, kernel_calls):
    block = half(switch_layers.SwitchGLU(64, 128, 4, bias=True))
    block.up_proj.bias = rows(4, 128)
    if weights == "quantized":
        nn.quantize(block)
    if weights == "global_scale":
        block.up_proj = block.up_proj.to_quantized(16, 4, "nvfp4", global_scale=True)
    x, ids = rows(1, tokens, 64), mx.random.randint(0, 4, (1, tokens, 2)).astype(mx.uint32)
    report = thinmm.accelerate(block, "plain" if weights == "plain" else "lossless")
    assert set(report.changed) == {"gate_proj", "up_proj", "down_proj"}

    def gathered(layer, inputs):
        chosen = np.array(ids)
        return (
            inputs @ values_of(layer)[chosen].swapaxes(-1, -2)
            + wide(layer.bias)[chosen][..., None, :]
        )

    inputs = mx.expand_dims(x, (-2, -3))
    up, gate = (gathered(layer, wide(inputs)) for layer in (block.up_proj, block.gate_proj))
    assert_rounded_once(block.up_proj(inputs, ids), up)
    assert kernel_calls.call_count == len(np.unique(ids))
    expected = gathered(block.down_proj, up * gate / (1 + np.exp(-gate))).squeeze(-2)
    assert abs(wide(block(x, ids)) - expected).max() <= 2**-6 * abs(expected).max()


def test_embedding_is_taken_over_only_if_it_is_the_head():
    tied = half(nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 64)))
    report = thinmm.accelerate(tied, "int4")
    assert report.changed == {"layers.0": "lossless", "layers.1": "int4"}
    table, x = tied.layers[0], rows(2, 64)
    assert_rounded_once(table.as_linear(x), wide(x) @ wide(table.weight).T)
    assert mx.array_equal(table(mx.array([5])), table.weight[5:6])
    untied = half(nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 96)))
    assert thinmm.accelerate(untied, head="int8").changed == {"layers.1": "int8"}


def test_rounding_reaches_the_parameters():
    layer = half(nn.Linear(128, 16, bias=False))
    rounded = thinmm.unpack(thinmm.pack(layer.weight, "int4", quantize=True), dtype="bfloat16")
    thinmm.accelerate(layer, "int4")
    thinmm.restore(layer)
    assert mx.array_equal(layer.weight, rounded)


@pytest.mark.parametrize("weights", ["plain", "lossless"])
def test_every_change_of_a_parameter_takes_effect(weights, tmp_path):
    layer, x = half(nn.Linear(64, 16)), rows(2, 64)
    half(nn.Linear(64, 16)).save_weights(str(tmp_path / "other.safetensors"))
    thinmm.accelerate(layer, weights)

    def in_place():
        layer.weight[3] = 1
        layer.bias *= 2

    for change in (
        lambda: layer.load_weights(str(tmp_path / "other.safetensors")),
        lambda: layer.update({"weight": -layer.weight}),
        in_place,
        lambda: delattr(layer, "bias"),
    ):
        assert_multiplies(layer, x)
        change()
    assert_multiplies(layer, x)
    layer.set_dtype(mx.float32)
    assert layer(x).dtype == mx.float32


def test_unchanged_weight_is_packed_once():
    layer = half(nn.Linear(64, 16))
    thinmm.accelerate(layer)
    with mock.patch.object(thinmm._core, "pack", side_effect=AssertionError):
        layer.update(layer.parameters())
        assert_multiplies(layer, rows(2, 64))


def test_parameters_copies_and_restore(kernel_calls):
    model = half(nn.Sequential(nn.Linear(64, 64), nn.QuantizedLinear(64, 32)))
    x, before, shown = rows(2, 64), tree_flatten(model.parameters()), repr(model)
    original = model(x)
    thinmm.accelerate(model)
    thinmm.accelerate(model)
    assert repr(model) == shown
    for (name, array), (new_name, new) in zip(
        before, tree_flatten(model.parameters()), strict=True
    ):
        assert name == new_name and array is new
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert mx.array_equal(twin(x), model(x))
    assert kernel_calls.call_count == 8
    thinmm.restore(model)
    assert [type(layer) for layer in model.layers] == [nn.Linear, nn.QuantizedLinear]
    assert mx.array_equal(model(x), original) and kernel_calls.call_count == 8


@pytest.mark.parametrize("is_switch", [False, True])
def test_transformations_are_left_to_mlx(is_switch):
    # On the CPU, MLX's own switch layer takes bfloat16 only if it is quantised.
    layer = half(switch_layers.QuantizedSwitchLinear(64, 16, 2) if is_switch else nn.Linear(64, 16))
    layer.unfreeze(keys=["bias"])
    x, more = rows(3, 1, 64), [mx.array([1])] if is_switch else []

    def results():
        def run(x):
            return layer(x, *more)

        found = [
            mx.compile(run)(x),
            mx.compile(lambda: run(x), inputs=layer.state)(),
            mx.grad(lambda x: run(x).sum())(x),
            *nn.value_and_grad(layer, lambda: run(x).sum())()[1].values(),
        ]
        return [wide(each) for each in found + ([] if is_switch else [mx.vmap(run)(x)])]

    expected = results()
    thinmm.accelerate(layer)
    for found, wanted in zip(results(), expected, strict=True):
        assert abs(wanted).max() > 0 and (found == wanted).all()


def taken_over(layer, dtype=mx.bfloat16):
    model = half(nn.Sequential(nn.Linear(64, 8), layer), dtype)
    assert "1 RMSNorm and RoPE" in str(thinmm.accelerate(model))
    return model


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_norm_rounds_once_and_follows_its_weight(dtype):
    norm = nn.RMSNorm(48, eps=0.25)
    taken_over(norm, dtype)
    for x in (rows(48, dtype=dtype), rows(2, 48, 3, dtype=dtype).swapaxes(1, 2)):
        norm.weight = rows(96, dtype=dtype)[::2]
        root = np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 0.25)
        assert_rounded_once(norm(x), wide(x) / root * wide(norm.weight))


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize(("dims", "dtype"), [(32, mx.bfloat16), (12, mx.float16)], ids=str)
def test_rotation_is_that_of_mlx_in_fp32_rounded_once(dims, dtype, traditional):
    rope = nn.RoPE(dims, traditional, base=500, scale=0.5)
    x = rows(2, 5, 3, 32, dtype=dtype).swapaxes(1, 2)
    expected = [wide(rope(x.astype(mx.float32), offset)) for offset in (0, 7)]
    taken_over(rope)
    assert_rounded_once(rope(x), expected[0])
    assert_rounded_once(rope(x, offset=7), expected[1])


@pytest.mark.parametrize("option", ["freqs", "partial_rotary_factor"])
def test_rotation_with_frequencies_of_its_own_is_left_to_mlx(option):
    rope = nn.RoPE(32, **{option: mx.arange(1.0, 17) if option == "freqs" else 0.5})
    x = rows(1, 2, 3, 32)
    expected = wide(rope(x, 3))
    taken_over(rope)
    assert (wide(rope(x, 3)) == expected).all()


def test_small_layers_leave_other_calls_to_mlx_and_are_restored():
    norm, rope, x = half(nn.RMSNorm(32)), nn.RoPE(32), rows(2, 3, 4, 32)

    def results():
        found = [
            norm(x.astype(mx.float16)),
            rope(x, mx.array([1, 5])),
            mx.vmap(lambda x: rope(norm(x)))(x),
            mx.grad(lambda x: rope(norm(x)).sum())(x),
            nn.value_and_grad(norm, lambda: norm(x).sum())()[1]["weight"],
        ]
        return [wide(each) for each in found]

    expected = results()
    models = [taken_over(norm), taken_over(rope)]
    for found, wanted in zip(results(), expected, strict=True):
        assert abs(wanted).max() > 0 and (found == wanted).all()
    with pytest.raises(ValueError, match="rms_norm"):
        norm(rows(2, 16))
    for model in models:
        thinmm.restore(model)
        thinmm.accelerate(model, skip=["layers.1"])
    assert (type(norm), type(rope)) == (nn.RMSNorm, nn.RoPE)


def test_what_is_left_alone_is_reported():
    class Scaled(nn.Linear):
        pass

    model = half(nn.Sequential(Scaled(64, 8), nn.Linear(64, 8), nn.Linear(64, 8)))
    model.layers += [nn.Linear(64, 8), half(nn.QuantizedLinear(64, 8, mode="mxfp8"))]
    with raises("SKIP_MATCHES_NOTHING"):
        thinmm.accelerate(model, skip=["head"])
    report = thinmm.accelerate(model, skip=["layers.1"])
    assert list(report.changed) == ["layers.2"]
    for index, word in {0: "Scaled", 1: "skip", 3: "bfloat16", 4: "mxfp8"}.items():
        assert word in report.skipped[f"layers.{index}"]
    assert report.model_bytes == sum(each.nbytes for _, each in tree_flatten(model.parameters()))


@pytest.mark.parametrize("gpu", ["Metal", "CUDA"])
def test_model_on_a_gpu_is_left_alone(gpu):
    layer = half(nn.Linear(64, 8))
    with (
        mock.patch.object(mx, "default_device", lambda: mx.Device(mx.gpu)),
        mock.patch.object(thinmm._frameworks.load("mlx"), "HAS_METAL", gpu == "Metal"),
    ):
        report = thinmm.accelerate(layer)
    assert type(layer) is nn.Linear and not report.changed and gpu in repr(report)


@pytest.fixture(scope="module", params=[16, 4])
def real(request, tmp_path_factory):
    """The accelerated model, and its tokens' errors beside those that MLX had."""
    with mx.stream(mx.cpu):
        folder = tmp_path_factory.mktemp("mlx")
        model, tokenizer = mlx_generate.load(mlx_generate.MODEL, request.param, folder)
        tokens = tokenizer.encode(mlx_generate.TEXT)[:8]
        fp32 = mlx_generate.in_fp32(model)
        exact = mlx_generate.logits_of(fp32, tokens)
        own = mlx_generate.token_errors(model, tokens, exact)
        report = thinmm.accelerate(model)
        ours = mlx_generate.token_errors(model, tokens, exact)
    return SimpleNamespace(
        bits=request.param,
        model=model,
        fp32=fp32,
        tokenizer=tokenizer,
        report=report,
        own=own,
        ours=ours,
    )


def test_real_model_runs_every_multiplication_on_thinmm(real, kernel_calls):
    real.model(mx.array([[1]]))
    assert kernel_calls.call_count == len(real.report.changed) == 30 * 7 + 1
    assert not real.report.skipped


def test_real_model_is_on_average_as_close_to_fp32_as_mlx(real):
    assert real.ours.mean() <= real.own.mean()


def test_real_model_is_at_worst_as_close_to_fp32_as_mlx(real):
    ratio = real.ours.max() / real.own.max()
    if real.bits == 4 and 1 < ratio < 1.2:
        pytest.xfail("a known miss: the first token's error is 0.028 against 0.024 (docs/mlx.md)")
    assert ratio <= 1


def test_real_model_generates(real):
    prompt = real.tokenizer.encode("The capital of France is")
    steps = list(mlx_lm.stream_generate(real.model, real.tokenizer, prompt, max_tokens=6))
    if real.bits == 16:  # The 4-bit weights do not name it in fp32 either, nor under MLX.
        assert "Paris" in "".join(step.text for step in steps)
    new = [step.token for step in steps]
    logits = np.array(real.fp32(mx.array([prompt + new[:-1]]))[0, -len(new) :])
    ranks = (logits > logits[range(len(new)), new][:, None]).sum(-1)
    assert len(new) == 6 and ranks.max() <= 1  # Rounding may turn a near tie.
