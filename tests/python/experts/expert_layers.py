"""Small layers of routed experts, and what they should give in float64."""

import dataclasses

import thinmm
import torch
from packed_weights import random_weight
from reference import SUM_STEP, Expected, expected, normal, small_integers

# Each is a name for `stack`: a format, and the keywords of `random_weight` that vary it.
FORMATS = {
    "plain": ("plain", {}),
    "tiled": ("tiled", {}),
    "lossless": ("lossless", {}),
    "fp8": ("fp8", {}),
    "fp8 blocks": ("fp8", {"scaling": "block"}),
    "int4": ("int4", {}),
    "int4 g32 zeros": ("int4", {"group_size": 32, "zero": "integer"}),
    "int4 g64 offsets": ("int4", {"group_size": 64, "zero": "offset"}),
    "int4 act-order": ("int4", {"group_size": 32, "act_order": True}),
    "int8": ("int8", {"group_size": -1}),
    "int8 g32": ("int8", {"group_size": 32}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
}


def stack(name, experts, n, k, device, **options):
    """Returns what thinmm is given, and the `Weight` behind it."""
    format, variant = FORMATS[name]
    stored = "tiled" if format == "plain" else format
    weight = random_weight(stored, n, k, device, experts=experts, **variant, **options)
    return weight.codes if format == "plain" else weight.packed, weight


def routing(tokens, top_k, experts, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.rand(tokens, experts, generator=generator).argsort(-1)[:, :top_k]
    weights = torch.rand(tokens, top_k, generator=generator) + 0.1
    return ids.int().to(device), weights.to(device)


def _rounded(reference, dtype):
    """Also how far each value may move, where its error could round it another way."""
    low, middle, high = ((reference.value + s * reference.error).to(dtype) for s in (-1, 0, 1))
    return middle.double(), (high.double() - low.double()).abs()


@dataclasses.dataclass
class Layer:
    """With `exact`, every sum is a small multiple of a power of two, in any order."""

    device: str
    format: str = "plain"
    experts: int = 8
    hidden: int = 192
    width: int = 96
    gate: str | None = "halves"
    activation: str | None = "silu"
    biased: bool = False
    dtype: torch.dtype = torch.bfloat16
    exact: bool = False

    def __post_init__(self):
        rows = self.width * (2 if self.gate else 1)
        options = {"device": self.device, "dtype": self.dtype, "exact": self.exact}
        self.gate_up, self._up = stack(self.format, self.experts, rows, self.hidden, **options)
        self.down, self._down = stack(
            self.format, self.experts, self.hidden, self.width, seed=1, **options
        )
        self.biases = {}
        if self.biased:
            self.biases["gate_up_bias"] = self.draw(self.experts, rows)
            self.biases["down_bias"] = self.draw(self.experts, self.hidden).float()

    def draw(self, *shape, seed=0):
        draw = small_integers if self.exact else normal
        return draw(*shape, dtype=self.dtype, device=self.device, seed=seed)

    def inputs(self, tokens, top_k=3, seed=0):
        x = self.draw(tokens, self.hidden, seed=seed)
        ids, weights = routing(tokens, top_k, self.experts, self.device, seed)
        if self.exact:  # Few values, so that the second sum stays below 2^24 steps too.
            return (
                x * (self.draw(tokens, self.hidden, seed=seed + 1) == 3),
                ids,
                weights.round() + 1,
            )
        return 4 * x, ids, weights

    def run(self, x, ids, weights, **options):
        options = {"activation": self.activation, "gate": self.gate} | self.biases | options
        return thinmm.experts(x, self.gate_up, self.down, ids, weights, **options)

    def _expert(self, expert, x, doubt, constants):
        up_bias, down_bias = [bias[expert] for bias in self.biases.values()] or [None, None]
        up = expected(
            x,
            self._up.values[expert],
            up_bias,
            activation=self.activation,
            gate=self.gate,
            activation_constants=constants,
            # A doubt about x is one about each product, as fp32's error is.
            magnitudes=self._up.magnitudes[expert] * (1 + doubt / ((self.hidden + 2) * SUM_STEP)),
        )
        hidden, moves = _rounded(up, self.dtype)
        magnitudes = self._down.magnitudes[expert]
        down = expected(hidden, self._down.values[expert], down_bias, magnitudes=magnitudes)
        return down.value, down.error + moves @ magnitudes.T * (1 + self.width * SUM_STEP)

    def expected(
        self, x, ids, weights, *, residual=None, weight_on_input=False, activation_constants=()
    ):
        x, weights = x.detach().double(), weights.detach().double()
        value = torch.zeros_like(x) if residual is None else residual.double().clone()
        error, size = torch.zeros_like(x), value.abs()
        for expert in ids[(ids >= 0) & (ids < self.experts)].unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            rows, weight, doubt = x[tokens], weights[tokens, slots, None], 0
            if weight_on_input:  # The product may be rounded to x's dtype.
                rows, weight, doubt = rows * weight, 1, torch.finfo(self.dtype).eps / 2
            term, its_error = self._expert(expert, rows, doubt, activation_constants)
            value.index_add_(0, tokens, weight * term)
            error.index_add_(0, tokens, abs(weight) * its_error)
            size.index_add_(0, tokens, abs(weight * term))
        return Expected(value, error + (ids.shape[-1] + 2) * SUM_STEP * (size + error))
