"""Checkpoints that compressed-tensors and mlx-lm have written. tests/writers has the others."""

import pytest
import thinmm
import torch
from checkpoint_reference import (
    QUANTIZED,
    assert_as_package,
    assert_logits,
    assert_same_weights,
    exact_values,
)
from package_writers import mlx_tensor, write_compressed_tensors, write_mlx
from small_models import logits, tokens
from stored_formats import FORMATS, small_model, write_checkpoint
from transformers import AutoModelForCausalLM

pytest.importorskip("compressed_tensors")
UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    "scheme",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "W4A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
    ],
)
def test_compressed_tensors(scheme, tmp_path):
    reference = write_compressed_tensors(small_model(), tmp_path, scheme)
    model = thinmm.load(tmp_path, device="cpu")
    assert_as_package(model, reference, roundings=2 if "NVFP4" in scheme else 1)
    assert len(model.thinmm_report.fused) == 2


@pytest.mark.parametrize(
    ("mode", "bits", "group", "tied"),
    [
        ("affine", 4, 64, True),
        ("affine", 8, 32, False),
        ("mxfp4", 4, 32, True),
        ("nvfp4", 4, 16, False),
    ],
)
def test_mlx(mode, bits, group, tied, tmp_path):
    theirs, wanted = write_mlx(small_model(tie_word_embeddings=tied), tmp_path, group, bits, mode)
    import mlx.core as mx

    layers = {}
    for name, layer in theirs.named_modules():
        if "scales" in layer:
            how = {"group_size": group, "bits": bits, "mode": mode}
            values = mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **how)
            layers[name] = {"values": mlx_tensor(values), "scale": mlx_tensor(layer.scales)}
            if mode == "affine":
                ones = mx.ones(layer.scales.shape)
                codes = mx.dequantize(layer.weight, ones, 0 * ones, **how)
                layers[name] |= {"codes": mlx_tensor(codes), "offset": mlx_tensor(layer.biases)}
    assert "model.embed_tokens" in layers
    reference = {"layers": layers, "tokens": tokens(), "logits": wanted}
    assert_as_package(thinmm.load(tmp_path, device="cpu"), reference, 2 if mode == "affine" else 1)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_mlx_experts(kind, tmp_path):
    original = small_model(
        kind, num_hidden_layers=2 if kind == "gpt_oss" else 1
    )  # One of each type.
    _, wanted = write_mlx(original, tmp_path, 64, 8, "affine")
    model = thinmm.load(tmp_path, device="cpu")
    assert_logits(model, wanted)
    changed = model.thinmm_report.changed
    assert {changed[name] for name in changed if "experts" in name} == {
        "mxfp4" if kind == "gpt_oss" else "int8"
    }


@pytest.mark.parametrize(
    "name",
    ["gptq-v1", "gptq-8-bit", "fp8-tensor", "fp8-block", "modelopt-nvfp4", "compressed-mxfp4"],
)
def test_the_package_reads_what_is_saved(name, tmp_path):
    exact = write_checkpoint(tmp_path, *FORMATS[name])
    thinmm.load(tmp_path, device="cpu").save_pretrained(tmp_path / "saved")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_logits(theirs, exact)  # Its first call decompresses it.
    torch.testing.assert_close(
        theirs.get_submodule(UP).weight.float(), exact.get_submodule(UP).weight, rtol=2**-7, atol=0
    )


@pytest.mark.parametrize("scheme", ["W8A16", "W4A16_ASYM", "FP8_BLOCK", "NVFP4A16"])
def test_accelerate_takes_over_the_codes_that_transformers_loaded(scheme, tmp_path):
    reference = write_compressed_tensors(small_model(), tmp_path, scheme)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    report = thinmm.accelerate(model)
    assert sum(format in QUANTIZED for format in report.changed.values()) == 7
    assert len(report.fused) == 2
    assert_as_package(model, reference, roundings=2 if "NVFP4" in scheme else 1)
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(thinmm.load(tmp_path / "saved", device="cpu"), model)


@pytest.mark.parametrize("cause", ["named in skip", "no longer compressed", "3-bit"])
def test_accelerate_leaves_quantised_layers_working_and_says_why(cause, tmp_path):
    write_compressed_tensors(small_model(), tmp_path, "W3A16" if cause == "3-bit" else "W8A16")
    wanted = logits(used := AutoModelForCausalLM.from_pretrained(tmp_path))
    model = used if "compressed" in cause else AutoModelForCausalLM.from_pretrained(tmp_path)
    report = thinmm.accelerate(model, skip=["o_proj"] if "skip" in cause else [])
    assert cause in report.skipped[UP]
    assert_logits(model, wanted)
    assert torch.equal(
        exact_values(model.get_submodule(UP).weight), used.get_submodule(UP).weight.float()
    )
