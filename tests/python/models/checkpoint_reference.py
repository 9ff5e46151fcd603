"""Comparing a loaded model with what it should hold."""

import thinmm
import torch
from small_models import relative_error, tokens
from thinmm._models.weight import format_of, packed_of
from thinmm._models.window import rows_of

QUANTIZED = ("fp8", "int4", "int8", "mxfp4", "nvfp4")


def own_rows(parameter, part):
    """Of a part of its store, which may hold other layers too."""
    if parameter.ndim == 3 or len(part) != packed_of(parameter).shape[0]:
        return part.cpu()
    return part[slice(*rows_of(parameter))].cpu()


def exact_values(parameter):
    """In float32, with a row for each output if it is quantised."""
    if format_of(parameter) not in QUANTIZED:
        return parameter.detach().float().cpu()
    return own_rows(parameter, thinmm.unpack(packed_of(parameter), dtype=torch.float32))


def assert_same_weights(model, wanted):
    mine, theirs = dict(model.named_parameters()), dict(wanted.named_parameters())
    assert mine.keys() == theirs.keys()
    for name, parameter in mine.items():
        assert torch.equal(exact_values(parameter), exact_values(theirs[name])), name


@torch.no_grad()
def assert_logits(model, wanted, ids=None):
    """Token by token, within the roundings of 16-bit activations. `wanted` may be a model."""
    ids = tokens() if ids is None else ids
    if isinstance(wanted, torch.nn.Module):
        wanted = wanted(ids.to(wanted.device)).logits
    actual = model(ids.to(model.device)).logits
    for mine, theirs in zip(actual.flatten(0, 1), wanted.flatten(0, 1), strict=True):
        assert relative_error(mine, theirs) < 2.0**-5


def assert_as_package(model, reference, roundings=1):
    """`reference` has the package's logits, and for each layer some of its parts, as [N, ...].

    Codes are unsigned, one to an element. Packages round the values to 16 bits.
    """
    assert reference["layers"]
    for name, wanted in reference["layers"].items():
        parameter = model.get_submodule(name).weight
        packed, values = packed_of(parameter), exact_values(parameter)
        codes = own_rows(parameter, thinmm.unpack(packed)).view(torch.uint8)
        if packed.format in ("int4", "mxfp4", "nvfp4"):
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        parts = {"codes": codes, "zero": torch.tensor(8 if packed.format == "int4" else 128)}
        for part in {"scale", "zero", "offset"} & packed.parts().keys():
            parts[part] = own_rows(parameter, packed.parts()[part])
        for part in wanted.keys() - {"values"}:
            pair = (
                t.view(torch.uint8) if t.element_size() == 1 else t
                for t in (parts[part], wanted[part])
            )
            mine, theirs = (t.double() for t in pair)
            assert torch.equal(*torch.broadcast_tensors(mine, theirs)), (name, part)
        # Half a last place for each rounding: of the value itself, or of its row's largest.
        size = values.abs() if roundings == 1 else 2 * values.abs().amax(1, keepdim=True)
        precision = torch.finfo(wanted["values"].dtype)
        bound = roundings * precision.eps / 2 * size.clamp(min=precision.tiny) * 1.001
        assert ((wanted["values"].float() - values).abs() <= bound).all(), name
    assert_logits(model, reference["logits"], reference["tokens"])
