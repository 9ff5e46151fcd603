"""thinmm.decoder.rescale and embed against float64."""

import pytest
import thinmm
import torch
from float64_decoder import assert_rounded, capped, normed
from packed_weights import refused
from reference import normal
from thinmm.decoder import Norm, embed, rescale


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [1, 77, 4096, 4097, 9000])
@pytest.mark.parametrize("has_norm", [False, True])
def test_every_option_at_once(device, dtype, width, has_norm):
    x, factors, residual = normal(3, 3, width + 5, dtype=dtype, device=device)[..., 2:-3]
    norm = Norm(normal(width, dtype=dtype, device=device), 0.05, 1.0) if has_norm else None
    term = factors.double() * capped(0.7 * normed(x, norm), 2.0)
    wanted, size = residual.double() + term, residual.abs() + term.abs()
    options = {"scale": 0.7, "cap": 2.0, "factors": factors, "residual": residual}
    result = rescale(x, norm, **options)
    assert_rounded(result, wanted, size)
    for name in ("x", "factors", "residual"):
        arrays = {"x": x} | options
        arrays[name] = arrays[name].clone()
        assert torch.equal(rescale(norm=norm, **arrays, out=arrays[name]), result)


def test_a_norm_alone_with_a_float32_weight(device):
    x = 100 * normal(5, 576, dtype=torch.float16, device=device)  # Its squares overflow float16.
    norm = Norm(normal(576, dtype=torch.float32, device=device))
    assert_rounded(rescale(x, norm), normed(x, norm))


@pytest.mark.parametrize("format", ["plain", "lossless", "fp8", "int4"])
@pytest.mark.parametrize("scale", [None, 11.5])
def test_embedding_rows(device, format, scale):
    table = values = normal(50, 256, device=device)
    if format != "plain":
        table = thinmm.pack(values, format, quantize=format != "lossless")
        values = thinmm.unpack(table, dtype=values.dtype)
    tokens = torch.tensor([49, 0, 7, 7], device=device)
    rows = embed(tokens, table, scale=scale, dtype=values.dtype)
    assert torch.equal(rows, values[tokens] * (scale or 1))


@pytest.mark.parametrize("token", [-1, 50, 2**40])
def test_a_token_outside_the_table_is_never_read(device, token):
    table, tokens = normal(50, 16, device=device), torch.tensor([3, token], device=device)
    if device == "cpu":
        with refused("UNPACK_ROW"):
            embed(tokens, table)
    else:
        rows = embed(tokens, table)
        assert torch.equal(rows[0], table[3]) and rows[1].isnan().all()


@pytest.mark.parametrize("options", [{"scale": 0}, {"cap": -1.0}, {"norm": (1, 2)}])
def test_an_option_that_means_nothing_is_refused(options):
    with refused("OPTION_VALUE"):
        rescale(normal(2, 8), **options)
