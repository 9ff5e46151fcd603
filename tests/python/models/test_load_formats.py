"""`load` keeps the values of every quantised format."""

import json

import pytest
import thinmm
import torch
from checkpoint_reference import QUANTIZED, assert_logits, assert_same_weights, exact_values
from stored_formats import (
    FORMATS,
    GPT_OSS,
    GPTQ,
    edit_config,
    edit_tensors,
    gptq,
    is_projection,
    mlx_affine,
    nibble_pairs,
    small_model,
    write_checkpoint,
    write_gpt_oss,
)
from thinmm._models.checkpoints.format import Stored
from thinmm._models.checkpoints.formats import format_of
from transformers import AutoModelForCausalLM

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers_keep_their_values_and_fuse(name, device, tmp_path):
    exact = write_checkpoint(tmp_path, *FORMATS[name], small_model("qwen2"))
    model = thinmm.load(tmp_path, device=device)
    assert_same_weights(model, exact)
    assert_logits(model, exact)
    report = model.thinmm_report
    assert sum(format in QUANTIZED for format in report.changed.values()) == 7
    assert report.changed["lm_head"] == "lossless"
    assert len(report.fused) == (0 if name == "gptq-act-order" else 2)
    assert ("activations stay in 16 bits" in str(report)) == ("fp8" in name or "nvfp4" in name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("qwen3_moe", name) for name in ("gptq-v1", "fp8-block", "modelopt-nvfp4")),
        *(("mixtral", name) for name in ("awq", "fp8-tensor", "compressed-mxfp4")),
    ],
)
def test_experts_keep_their_values(kind, name, device, tmp_path):
    exact = write_checkpoint(tmp_path, *FORMATS[name], small_model(kind))
    model = thinmm.load(tmp_path, device=device)
    assert_same_weights(model, exact)
    assert_logits(model, exact)
    changed = model.thinmm_report.changed
    assert {changed[layer] for layer in changed if "experts" in layer} < set(QUANTIZED)
    assert any("experts" in layer for layer in changed)


def test_expert_10_comes_after_expert_9(tmp_path):
    original = small_model("qwen3_moe", num_local_experts=11, hidden_size=128)
    exact = write_checkpoint(tmp_path, *FORMATS["fp8-tensor"], original)
    assert_same_weights(thinmm.load(tmp_path, device="cpu"), exact)


def test_layers_with_one_activation_order_fuse_and_each_expert_has_its_own(device, tmp_path):
    def share_orders(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            for first, other in (("w1", "w3"), ("q_proj", "k_proj"), ("q_proj", "v_proj")):
                if other in key:
                    tensors[key] = tensors[key.replace(other, first)].clone()

    exact = write_checkpoint(tmp_path, *FORMATS["gptq-act-order"], small_model("mixtral"))
    with pytest.raises(thinmm.Error, match="gate and up differ in their activation order"):
        thinmm.load(tmp_path, device=device)
    edit_tensors(tmp_path, share_orders)
    model = thinmm.load(tmp_path, device=device)
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(exact_values(model.get_parameter(name)), exact.get_parameter(name))
    assert len(model.thinmm_report.fused) == 1


def test_gpt_oss_as_it_ships(device, tmp_path):
    """Its square down_proj would hide a missing transposition from any check of shapes."""
    values, settings = write_gpt_oss(tmp_path, small_model("gpt_oss")), GPT_OSS
    edit_config(tmp_path, quantization_config=settings | {"dequantize": True})
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=settings, dtype=None)
    model = thinmm.load(tmp_path, device=device)
    assert len(values) == 2
    for name, wanted in values.items():
        assert torch.equal(exact_values(model.get_parameter(name)), wanted)
        assert torch.equal(model.get_parameter(name).cpu(), theirs.get_parameter(name))
    assert_logits(model, theirs)


def test_skipped_experts_that_are_stored_transposed(tmp_path):
    values = write_gpt_oss(tmp_path, small_model("gpt_oss"))
    model = thinmm.load(tmp_path, device="cpu", skip=["experts"])
    for name, wanted in values.items():
        assert torch.equal(model.get_parameter(name).float(), wanted.mT)


def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path):
    encode, settings = FORMATS["fp8-block"]
    write_checkpoint(tmp_path, encode, settings | {"dequantize": True})
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).get_submodule(UP).weight
    mine = thinmm.load(tmp_path, device="cpu").get_submodule(UP).weight
    assert torch.equal(exact_values(mine).bfloat16(), theirs)


@pytest.mark.parametrize("tied", [False, True])
def test_quantised_embeddings(tied, device, tmp_path):
    def chosen(key):
        return is_projection(key) or key.endswith(("embed_tokens.weight", "lm_head.weight"))

    original = small_model(tie_word_embeddings=tied)
    exact = write_checkpoint(tmp_path, mlx_affine, FORMATS["mlx"][1], original, chosen)
    model = thinmm.load(tmp_path, device=device)
    assert_same_weights(model, exact)
    assert_logits(model, exact)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_mixed_precisions_and_unquantised_layers(tmp_path):
    def encode(n, k):
        return gptq(n, k, bits=8, group=128) if n == 128 else gptq(n, k)

    def chosen(key):
        return is_projection(key) and "up_proj" not in key

    dynamic = {"-:.*up_proj": {}, r"+:.*\.[kv]_proj": {"bits": 8, "group_size": 128}}
    exact = write_checkpoint(tmp_path, encode, GPTQ | {"dynamic": dynamic}, chosen=chosen)
    model = thinmm.load(tmp_path, device="cpu")
    assert_same_weights(model, exact)
    assert_logits(model, exact)
    formats = {name.rpartition(".")[2]: f for name, f in model.thinmm_report.changed.items()}
    assert [formats[f"{name}_proj"] for name in ("q", "k", "up")] == ["int4", "int8", "lossless"]


def test_a_skipped_layer_keeps_its_codes(tmp_path):
    exact = write_checkpoint(tmp_path, *FORMATS["awq"])
    model = thinmm.load(tmp_path, "int8", device="cpu", skip=["up_proj", "lm_head"])
    assert model.thinmm_report.skipped.keys() == {UP, "lm_head"}
    assert_same_weights(model, exact)
    assert_logits(model, exact)


def test_modelopt_settings_in_a_file_of_their_own(tmp_path):
    exact = write_checkpoint(tmp_path, FORMATS["modelopt-nvfp4"][0], None)
    settings = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings), "utf-8-sig")
    assert_same_weights(thinmm.load(tmp_path, device="cpu"), exact)


def first_values(settings, tensors, n, k):
    format = format_of(settings)
    codes = format.read_all(Stored(tensors, (n, k)), format.scheme("layer", False))
    return thinmm.unpack(codes.pack(), dtype=torch.float32)


def full(shape, word):
    return torch.full(shape, word - 2**32 * (word >= 2**31), dtype=torch.int32)


@pytest.mark.parametrize(
    ("settings", "zeros", "first"),
    [
        ({}, 0x77777777, -4),
        ({"checkpoint_format": "gptq_v2"}, 0x77777777, -3.5),
        ({}, 0x88888888, -4.5),
        ({"sym": True}, 0x88888888, -4),
    ],
)
def test_gptq_words_by_hand(settings, zeros, first):
    tensors = {"qweight": full((8, 8), 0x76543210), "qzeros": full((1, 1), zeros)}
    tensors["scales"] = torch.full((1, 8), 0.5).half()
    values = first_values(GPTQ | settings, tensors, 8, 64)
    assert values[0, :8].tolist() == [first + 0.5 * step for step in range(8)]


def test_awq_words_by_hand():
    tensors = {"qweight": full((128, 1), 0x76543210), "qzeros": full((1, 1), 0x11111131)}
    tensors["scales"] = torch.full((1, 8), 0.5).half()
    values = first_values(FORMATS["awq"][1], tensors, 8, 128)
    assert values[:, 0].tolist() == [-0.5, 1.5, -1, 2, 0.5, 2.5, 1, 3]


def test_fp4_experts_beside_fp8_layers_by_hand():
    format = format_of(
        {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    )
    assert format.scheme("layers.0.ffn.shared_experts.w1", False).format == "fp8"
    codes = nibble_pairs(torch.tensor([[1, 2, 7, 15] * 8])).view(torch.int8)
    scale = torch.tensor([[128]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    stored = Stored({"weight": codes, "scale": scale}, (1, 32))
    packed = format.read_all(stored, format.scheme("layers.0.ffn.experts.3.w1", False)).pack()
    assert thinmm.unpack(packed, dtype=torch.float32)[0, :4].tolist() == [1, 2, 12, -12]
