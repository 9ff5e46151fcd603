"""What a multiplication should give, how far fp32 sums may stray from it, and test inputs."""

import math
from typing import NamedTuple

import torch

# One step of an fp32 sum. Twice the usual unit roundoff, since tensor cores truncate as they sum.
SUM_STEP = 2.0**-23
# The steepest slope of any activation: GELU's, 1.129.
ACTIVATION_SLOPE = 1.13
# Evaluating an activation in fp32 takes a few roundings and an exp or erfc good to a few ulps.
ACTIVATION_ERROR = 8 * SUM_STEP

ACTIVATIONS = {
    None: lambda v: v,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda v: torch.nn.functional.gelu(v, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "relu2": lambda v: torch.relu(v) ** 2,
}
# These need a gate, and change both of its factors.
GATED_ACTIVATIONS = {
    "swiglu_oai": lambda gate, up, limit=7, alpha=1.702: (
        gate.clamp(max=limit) * torch.sigmoid(alpha * gate.clamp(max=limit)),
        up.clamp(-limit, limit) + 1,
    ),
    "swiglu_clamp": lambda gate, up, limit=10: (
        torch.nn.functional.silu(gate.clamp(max=limit)),
        up.clamp(-limit, limit),
    ),
    "situ": lambda gate, up, b=4, c=25: (
        b * torch.tanh(gate / b) * torch.sigmoid(gate),
        c * torch.tanh(up / c),
    ),
}


class Expected(NamedTuple):
    """The float64 result, and each element's largest error before it is rounded for output."""

    value: torch.Tensor
    error: torch.Tensor


def gate_factors(product, gate):
    if gate == "interleaved":
        return product[..., 0::2], product[..., 1::2]
    return product.tensor_split(2, -1)


def rms_norm(x, norm, eps=1e-6, offset=0.0):
    """In float64, and not yet rounded."""
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (norm.double() + offset)


def _rounded_norm(x, *arguments):
    """Also how far each value may move, where fp32's error could round it the other way."""
    exact = rms_norm(x, *arguments).detach()
    slack = (x.shape[-1] / 2 + 8) * SUM_STEP
    low, middle, high = ((exact * (1 + s)).to(x.dtype).double() for s in (-slack, 0, slack))
    return middle, (high - low).abs()


def expected(
    x,
    weight,
    bias=None,
    *,
    activation=None,
    gate=None,
    residual=None,
    activation_constants=(),
    norm=None,
    norm_eps=1e-6,
    norm_offset=0.0,
    magnitudes=None,
):
    """The reference for `linear`. For `matmul`, pass `b.mT` as the weight.

    `magnitudes` stands in for the weight's in the bound, where each value is a sum of two terms.
    """
    x, doubt = (x, None) if norm is None else _rounded_norm(x, norm, norm_eps, norm_offset)
    x, weight = x.detach().double(), weight.detach().double()
    magnitudes = weight.abs() if magnitudes is None else magnitudes
    value, magnitude = x @ weight.mT, x.abs() @ magnitudes.mT
    if bias is not None:
        bias = bias.detach().double()
        value, magnitude = value + bias, magnitude + bias.abs()
    # In any order, a term passes through at most k additions, a scale, and the bias's addition.
    steps = x.shape[-1] + 2
    underflow = steps * torch.finfo(torch.float32).tiny
    error = math.expm1(steps * SUM_STEP) * magnitude + underflow
    if doubt is not None:
        error = error + doubt @ magnitudes.mT

    if gate:
        (value, up), (error, up_error) = gate_factors(value, gate), gate_factors(error, gate)
    if activation:
        reach = value.abs() + error
        slope = 2 * reach if activation == "relu2" else ACTIVATION_SLOPE
        error = slope * error + ACTIVATION_ERROR * (reach**2 if activation == "relu2" else reach)
    if activation in GATED_ACTIVATIONS:
        up_error = up_error + ACTIVATION_ERROR * (up.abs() + up_error + 1)
        value, up = GATED_ACTIVATIONS[activation](value, up, *(activation_constants or ()))
    else:
        value = ACTIVATIONS[activation](value)
    if gate:
        error = error * (up.abs() + up_error) + value.abs() * up_error
        value = value * up
        error = error + SUM_STEP * (value.abs() + error)
    if residual is not None:
        value = value + residual.detach().double()
        error = error + SUM_STEP * (value.abs() + error)
    return Expected(value, error)


def assert_close(actual, reference):
    """Every element is within the reference's error plus one rounding. A NaN fails."""
    assert actual.shape == reference.value.shape
    limits = torch.finfo(actual.dtype)
    rounding = limits.eps / 2 * (reference.value.abs() + reference.error).clamp(min=limits.tiny)
    allowed = reference.error + rounding
    actual = actual.detach().to(reference.value.device)
    _assert_everywhere((actual.double() - reference.value).abs() <= allowed, actual, reference)


def assert_exact(actual, reference):
    """For `small_integers`, with no activation but relu: the result is the reference, rounded."""
    assert actual.shape == reference.value.shape
    actual = actual.detach().to(reference.value.device)
    _assert_everywhere(actual == reference.value.to(actual.dtype), actual, reference)


def _assert_everywhere(right, actual, reference):
    if not right.all():
        first = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{(~right).sum().item()} of {right.numel()} elements are wrong; at {first}, "
            f"{actual[first].item()} should be {reference.value[first].item()}"
        )


def _generator(seed, shape):
    return torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)


def normal(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    """Standard normal values that depend only on the shape and the seed."""
    return torch.randn(shape, generator=_generator(seed, shape)).to(device, dtype)


def small_integers(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    """Values from -3 to 3. Sums of up to a million of their products are exact in fp32."""
    return torch.randint(-3, 4, shape, generator=_generator(seed, shape)).to(device, dtype)


class Guarded:
    """A tensor amid NaN: a stray read spoils the result, and `assert_intact` finds a stray write.

    `offset` moves its start off a 16-byte boundary and `padding` parts its rows, both in elements.
    """

    BAND = 256

    def __init__(self, *shape, dtype=torch.bfloat16, device="cpu", offset=0, padding=0):
        strides = torch.empty((*shape[:-1], shape[-1] + padding), device="meta").stride()
        size = math.prod(shape[:-1]) * (shape[-1] + padding) + offset + 2 * self.BAND
        self._buffer = torch.full((size,), math.nan, dtype=dtype, device=device)
        self._layout = (shape, strides, self.BAND + offset)
        self.tensor = self._buffer.as_strided(*self._layout)

    @classmethod
    def holding(cls, values, **layout):
        guarded = cls(*values.shape, dtype=values.dtype, device=values.device, **layout)
        guarded.tensor.copy_(values)
        return guarded

    def assert_intact(self):
        outside = self._buffer.clone()
        outside.as_strided(*self._layout).fill_(math.nan)
        assert outside.isnan().all(), "memory beside the tensor was written"
