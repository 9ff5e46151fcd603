"""Weights and assertions for the tests of packing and of models."""

import contextlib
import dataclasses
import functools

import pytest
import thinmm
import torch
from reference import normal, small_integers
from thinmm._formats import FORMATS

FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# With more rows, a call with a packed weight is offered to the framework's own GEMM.
MOST_PACKED_ROWS = 768
EDGE_SHAPES = [(1, 1), (1, 2048), (7, 13), (16, 64), (33, 200), (130, 577), (257, 129)]


def assert_same_bits(a, b):
    assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    a, b = (t.detach().clone(memory_format=torch.contiguous_format).view(-1) for t in (a, b))
    assert torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@contextlib.contextmanager
def refused(name, match=None):
    with pytest.raises(thinmm.Error, match=match) as caught:
        yield
    assert thinmm.explain(caught.value).name == name


def trained(n, k, device="cpu", seed=0):
    """Values of a trained weight's size."""
    return normal(n, k, device=device, seed=seed) * 0.02


def every_pattern(device, dtype=torch.bfloat16):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


def random_bits(n, k, device):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**15), 2**15, (n, k), generator=generator, dtype=torch.int16)
    return bits.view(torch.bfloat16).to(device)


def with_outliers(weight):
    """One value in 2000 lies far outside any window of exponents."""
    weight = weight.clone()
    weight.view(-1)[::4001] *= 2.0**30
    weight.view(-1)[7::4001] *= 2.0**-60
    return weight


def scale_shape(scaling, n, k):
    return {"tensor": (1, 1), "channel": (n, 1), "block": (-(-n // 128), -(-k // 128))}[scaling]


def fp8_checkpoint(n, k, scaling, device, scale_dtype=torch.float32, seed=0):
    """Codes, their scales, and the exact float64 weight that they stand for."""
    codes = (normal(n, k, dtype=torch.float32, seed=seed) * 60).clamp(-448, 448).to(FP8)
    scale = normal(*scale_shape(scaling, n, k), dtype=torch.float32, seed=seed + 1).exp() / 1000
    scale = scale.to(scale_dtype)
    spread = scale.float()
    if scaling == "block":
        spread = spread.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    return codes.to(device), scale.to(device), (codes.double() * spread.double()).to(device)


def two_to_a_byte(nibbles):
    even = torch.nn.functional.pad(nibbles, (0, nibbles.shape[-1] % 2)).to(torch.uint8)
    return even[..., 0::2] | even[..., 1::2] << 4


@dataclasses.dataclass
class Weight:
    """What `pack` takes, and the values that it stands for, worked out without thinmm."""

    format: str
    codes: torch.Tensor  # Or the 16-bit values.
    parts: dict  # The keywords for `pack`.
    values: torch.Tensor  # float64
    magnitudes: torch.Tensor  # For `expected`.

    @functools.cached_property
    def packed(self):
        return thinmm.pack(self.codes, self.format, **self.parts)


def coded_weight(format, codes, device="cpu", **parts):
    """A format with groups, from one code in each element and `pack`'s other arguments."""
    k = codes.shape[-1]
    size = FORMATS[format].group_size or parts.get("group_size") or k // parts["scale"].shape[-1]
    groups = parts.get("group_index", torch.arange(k) // (size if size > 0 else max(k, 1))).long()

    def spread(part):
        return part.double().gather(-1, groups.unsqueeze(-2).expand(codes.shape))

    if format in ("mxfp4", "nvfp4"):
        numbers = torch.tensor(E2M1, dtype=torch.float64)[codes.long()]
    elif "zero" in parts:
        numbers = codes - spread(parts["zero"])
    elif "offset" in parts or codes.dtype == torch.int8:
        numbers = codes.double()
    else:
        numbers = codes.double() - (8 if format == "int4" else 128)
    values = numbers * spread(parts["scale"])
    if "row_scale" in parts:
        values = values * parts["row_scale"].double().unsqueeze(-1)
    offsets = spread(parts["offset"]) if "offset" in parts else torch.zeros(())
    if FORMATS[format].code_bits == 4:
        codes, parts = two_to_a_byte(codes), parts | ({"k": k} if k % 2 else {})
    parts = {name: p.to(device) if torch.is_tensor(p) else p for name, p in parts.items()}
    values, magnitudes = (
        values + offsets if "offset" in parts else values,
        values.abs() + offsets.abs(),
    )
    return Weight(format, codes.to(device), parts, values.to(device), magnitudes.to(device))


def random_weight(
    format,
    n,
    k,
    device="cpu",
    *,
    experts=None,
    dtype=torch.bfloat16,
    group_size=128,
    zero="fixed",
    scale_dtype=None,
    signed=True,
    act_order=False,
    scaling="channel",
    exact=False,
    seed=0,
):
    """A `Weight` of any format, with values of about 0.02.

    Args:
        dtype: Of 16-bit values and, unless `scale_dtype` is given, of an integer format's scales.
        group_size: Of an integer format, as are the next: `zero` is "fixed", "integer" or
            "offset"; `signed` picks int8's codes; `act_order` adds a shuffled group index.
        scaling: Of fp8: "tensor", "channel" or "block".
        exact: Make the values small multiples of 1/4, for `assert_exact` with `small_integers`.
    """
    stack = () if experts is None else (experts,)
    generator = torch.Generator().manual_seed(hash((seed, n, k)) % 2**32)

    def whole(low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high + 1, (*stack, *shape), generator=generator).to(dtype)

    def factors(size, *shape):
        if exact:
            return 2.0 ** whole(0, 1, *shape)
        return size * (torch.randn((*stack, *shape), generator=generator) / 2).exp()

    traits = FORMATS[format]
    if not traits.has_groups:
        draw = small_integers if exact else normal
        numbers = draw(*stack, n, k, dtype=torch.float32, seed=seed)
        if not traits.is_lossy:
            values = (numbers if exact else numbers * 0.02).to(device, dtype)
            return Weight(format, values, {}, values.double(), values.double().abs())
        codes = (numbers if exact else numbers * 60).clamp(-448, 448).to(FP8)
        spread = scale = factors(0.02 / 60, *scale_shape(scaling, n, k))
        if scaling == "block":
            spread = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :n, :k]
        values = (codes.double() * spread.double()).to(device)
        return Weight(format, codes.to(device), {"scale": scale.to(device)}, values, values.abs())

    size = traits.group_size or (group_size if group_size > 0 else max(k, 1))
    shape = n, -(-k // size)
    code_dtype = torch.int8 if format == "int8" and signed else torch.uint8
    low = -128 if code_dtype == torch.int8 else 0
    high = low + 2**traits.code_bits - 1
    codes = whole(low, high, n, k, dtype=code_dtype)
    if format == "mxfp4":
        exponents = whole(126, 128, *shape) if exact else whole(118, 121, *shape)
        parts = {"scale": exponents.to(torch.uint8).view(torch.float8_e8m0fnu)}
    elif format == "nvfp4":
        parts = {"scale": factors(40, *shape).clamp(max=448).to(FP8), "row_scale": factors(2e-4, n)}
    else:
        signs = whole(0, 1, *shape) * 2 - 1
        scale = (factors(0.06 / (high - low), *shape) * signs).to(scale_dtype or dtype)
        parts = {"scale": scale, "group_size": group_size}
        if zero == "integer":
            parts["zero"] = whole(low, high + (format == "int4"), *shape, dtype=code_dtype)
        if zero == "offset":
            steps = whole(4 * low, 4 * high, *shape) / 4
            parts["offset"] = (-scale.float() * steps).to(scale.dtype)
        if act_order:
            parts["group_index"] = (torch.randperm(k, generator=generator) // size).int()
    return coded_weight(format, codes, device, **parts)


def _variant(format, **options):
    words = (
        str(v).removeprefix("torch.") if type(v) is not bool else f"{k}={v}"
        for k, v in options.items()
    )
    return pytest.param({"format": format, **options}, id="-".join([format, *words]))


# Keywords for `random_weight`: every format with groups, and every value of each option once.
GROUPED = [
    *(_variant(name) for name, format in FORMATS.items() if format.has_groups),
    _variant("int4", group_size=32, zero="integer", scale_dtype=torch.float16),
    _variant("int4", group_size=64, zero="offset"),
    _variant("int4", group_size=96, scale_dtype=torch.float32),
    _variant("int4", group_size=-1, zero="integer"),
    _variant("int4", group_size=256, zero="offset", scale_dtype=torch.float32),
    _variant("int4", group_size=64, zero="integer", act_order=True),
    _variant("int8", group_size=-1, scale_dtype=torch.float32),
    _variant("int8", group_size=32, signed=False, scale_dtype=torch.float16),
    _variant("int8", group_size=64, zero="integer"),
    _variant("int8", group_size=160, zero="integer", signed=False),
    _variant("int8", group_size=32, zero="offset", signed=False, scale_dtype=torch.float16),
    _variant("int8", zero="offset", act_order=True),
]
UNGROUPED = [
    *(_variant(name) for name, format in FORMATS.items() if not format.has_groups),
    _variant("fp8", scaling="tensor"),
    _variant("fp8", scaling="block"),
]
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def assert_same_values(a, b):
    """Equal, or both NaN."""
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def assert_holds(packed, weight):
    """`packed` gives back the codes and parts of a `Weight`, and the values that they stand for."""
    assert packed.shape == weight.values.shape
    assert_same_bits(thinmm.unpack(packed), weight.codes)
    for name in FORMATS[weight.format].parts:
        given, kept = weight.parts.get(name), getattr(packed, name)
        if given is None:
            assert kept is None
        elif kept is None:
            assert name == "group_index"
            assert torch.equal(given, given.sort().values)
        else:
            assert_same_bits(kept, given.expand(kept.shape))
    if FORMATS[weight.format].is_lossy:
        assert_same_values(thinmm.unpack(packed, dtype=torch.float32), weight.values.float())
