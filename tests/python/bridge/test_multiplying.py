"""linear, matmul and pack on every framework's arrays. Small integers make the sums exact."""

import numpy as np
import pytest
import thinmm
from arrays import (
    EACH_PLACE,
    PAIRS_ON_ONE_DEVICE,
    assert_same_bits,
    make,
    module,
    numpy_dtype,
    place_of,
    raises,
)

BF16 = numpy_dtype("bfloat16")
RNG = np.random.default_rng(0)
X, WEIGHT, BIAS = (RNG.integers(-3, 4, s).astype(np.float32) for s in [(3, 128), (48, 128), (48,)])
EXPECTED = X @ WEIGHT.T + BIAS


def operands(place, dtype=BF16):
    return [make(place, values.astype(dtype)) for values in (X, WEIGHT, BIAS)]


@pytest.mark.parametrize(("first", "rest"), PAIRS_ON_ONE_DEVICE)
@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bfloat16", "float16"])
def test_result_is_of_the_framework_of_x(first, rest, dtype):
    x, (_, weight, bias) = operands(first, dtype)[0], operands(rest, dtype)
    for result in (thinmm.linear(x, weight, bias), thinmm.matmul(x, weight.T, bias)):
        assert place_of(result) == first
        assert_same_bits(result, EXPECTED.astype(dtype))


@pytest.mark.parametrize("place", EACH_PLACE)
def test_out_dtype_is_taken_in_the_frameworks_own_words(place):
    library = module(place[0])
    own = getattr(library, "numpy", library).float32 if place[0] == "jax" else library.float32
    for dtype in (own, "float32"):
        assert_same_bits(thinmm.linear(*operands(place), out_dtype=dtype), EXPECTED)


@pytest.mark.parametrize("place", EACH_PLACE)
def test_results_are_fresh_and_may_be_empty(place):
    x, weight, bias = operands(place)
    first, second = thinmm.linear(x, weight, bias), thinmm.linear(x, weight)
    assert_same_bits(first, EXPECTED.astype(BF16))
    assert_same_bits(second, (X @ WEIGHT.T).astype(BF16))
    assert_same_bits(thinmm.linear(x[:0], weight), np.empty((0, 48), BF16))


@pytest.mark.parametrize("place", EACH_PLACE)
def test_only_mutable_arrays_can_be_out(place):
    blank = np.zeros(EXPECTED.shape, BF16)
    out = make(place, blank)
    if place[0] in ("jax", "mlx"):
        with pytest.raises(thinmm.Error, match="read-only"):
            thinmm.linear(*operands(place), out=out)
        assert_same_bits(out, blank)
    else:
        assert thinmm.linear(*operands(place), out=out) is out
        assert_same_bits(out, EXPECTED.astype(BF16))


@pytest.mark.parametrize("place", EACH_PLACE)
@pytest.mark.parametrize("format", ["tiled", "lossless"])
def test_packed_weight_multiplies_and_unpacks_in_its_framework(place, format):
    x, weight, bias = operands(place)
    packed = thinmm.pack(weight, format)
    del weight
    result, unpacked = thinmm.linear(x, packed, bias), thinmm.unpack(packed)
    assert place_of(result) == place_of(unpacked) == place
    assert_same_bits(result, EXPECTED.astype(BF16))
    assert_same_bits(unpacked, WEIGHT.astype(BF16))


def test_torch_result_is_an_ordinary_tensor(device):
    result = thinmm.linear(*operands(("torch", device)))
    assert result.untyped_storage().resizable()


def test_negated_view_is_multiplied_with_its_sign(device):
    x, weight, _ = operands(("torch", device))
    negated = module("torch")._neg_view(x)
    assert_same_bits(thinmm.linear(negated, weight, out_dtype="float32") + 0, 0 - X @ WEIGHT.T)


@pytest.mark.parametrize(
    ("framework", "transform"),
    [("jax", "jit"), ("jax", "grad"), ("mlx", "compile"), ("mlx", "vmap"), ("mlx", "grad")],
)
def test_tracing_is_refused_by_name(framework, transform):
    x, weight, _ = operands((framework, "cpu"))
    transformed = getattr(module(framework), transform)
    multiplying = [lambda w: thinmm.linear(x, w).sum()] if framework == "mlx" else []
    for function in (thinmm.pack, *multiplying):
        with raises("TRACED_ARRAY", transform):
            transformed(function)(weight)


def test_mlx_gradient_is_refused_after_ordinary_calls_too():
    x, weight, _ = operands(("mlx", "cpu"))
    for _ in range(2):
        thinmm.linear(x, weight)
        with raises("TRACED_ARRAY", "grad"):
            module("mlx").grad(lambda x: thinmm.linear(x * 2, weight).sum())(x)
