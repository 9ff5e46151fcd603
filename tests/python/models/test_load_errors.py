"""What `load` refuses. Each message names the file, the tensor and the cause."""

import os

import pytest
import thinmm
import torch
from checkpoint_reference import assert_same_weights
from stored_formats import (
    FORMATS,
    GPTQ,
    compressed,
    edit_config,
    edit_tensors,
    small_model,
    write_checkpoint,
)

UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts"


def refusal(folder, name, **options):
    with pytest.raises(thinmm.Error) as caught:
        thinmm.load(folder, **{"device": "cpu"} | options)
    assert thinmm.explain(caught.value).name == name, caught.value
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        (GPTQ | {"bits": 3}, "3-bit"),
        ({"bits": 2, "group_size": 64}, "2-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 0}, "group size of 0"),
        (GPTQ | {"dynamic": {"(": {}}}, "malformed"),
        ({"quant_method": "gptq"}, "lack 'bits'"),
        (GPTQ | {"dynamic": ["mlp"]}, "malformed"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "1 x 32"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(num_bits=8, type="float", strategy="group", group_size=32), "'group'"),
    ],
)
def test_an_unsupported_format_is_refused_before_any_weight_is_fetched(settings, cause, tmp_path):
    small_model().config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    message = refusal(tmp_path, "CHECKPOINT_FORMAT")
    assert cause in message and str(tmp_path) in message


def test_gguf_is_refused(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "GGUF" in refusal(tmp_path, "CHECKPOINT_FORMAT")
    assert "GGUF" in refusal(tmp_path / "model.gguf", "CHECKPOINT_FORMAT")
    assert "GGUF" in refusal(tmp_path, "CHECKPOINT_FORMAT", gguf_file="model.gguf")


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda f: os.truncate(f, 5000), lambda f: os.truncate(f, 0)]
)
def test_a_missing_or_truncated_shard(damage, tmp_path):
    small_model().save_pretrained(tmp_path, max_shard_size="400KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    message = refusal(tmp_path, "CHECKPOINT_FILE")
    assert str(shard) in message and ".weight" in message


def without(*keys):
    return lambda tensors: [tensors.pop(key) for key in keys]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors.get(key))})


@pytest.mark.parametrize(
    ("name", "kind", "key"),
    [
        ("gptq-v1", "llama", f"{UP}.qzeros"),
        ("gptq-v1", "llama", f"{UP}.qweight"),
        ("gptq-v1", "llama", "lm_head.weight"),
        ("gptq-v1", "llama", "model.norm.weight"),
        ("compressed-int4", "llama", f"{UP}.weight_zero_point"),
        ("mlx", "llama", f"{UP}.biases"),
        ("modelopt-nvfp4", "mixtral", f"{EXPERT}.1.w3.weight_scale_2"),
    ],
)
def test_a_missing_tensor(name, kind, key, tmp_path):
    write_checkpoint(tmp_path, *FORMATS[name], small_model(kind))
    edit_tensors(tmp_path, without(key))
    message = refusal(tmp_path, "CHECKPOINT_INCOMPLETE")
    assert key in message and "model.safetensors" in message


def test_an_activation_order_that_the_config_promises_must_be_there(tmp_path):
    write_checkpoint(tmp_path, *FORMATS["gptq-act-order"])
    edit_tensors(tmp_path, without(f"{UP}.g_idx"))
    assert f"{UP}.g_idx" in refusal(tmp_path, "CHECKPOINT_INCOMPLETE")


def test_a_missing_or_surplus_expert(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path)
    assert "only 2 experts" in refusal(tmp_path, "CHECKPOINT_TENSOR", num_local_experts=2)
    edit_tensors(tmp_path, without(f"{EXPERT}.1.w3.weight"))
    assert f"{EXPERT}.1.w3.weight" in refusal(tmp_path, "CHECKPOINT_INCOMPLETE")


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("gptq-v1", f"{UP}.qweight", lambda t: t.t(), "its shape is [384, 32], not [32, 384]"),
        ("gptq-v1", f"{UP}.qweight", lambda t: t.float(), "it is float32, not int32"),
        ("gptq-v1", f"{UP}.g_idx", lambda t: t + 1, "64 columns in each group"),
        ("gptq-v1", f"{UP}.bias", lambda _: torch.ones(384), "no such tensor"),
        ("gptq-v1", f"{UP}.lora_A", lambda _: torch.ones(8, 256), "no such tensor"),
        ("gptq-v1", "model.norm.weight", lambda t: t[:8], "its shape is [8], not [256]"),
        ("gptq-v1", "lm_head.weight", lambda t: t.to(torch.float8_e4m3fn), "no scale"),
        ("awq", f"{UP}.scales", lambda t: t[:1], "its shape is [1, 384], not [2, 384]"),
        ("compressed-int4", f"{UP}.weight_shape", lambda t: t - 1, "it says [383, 255]"),
        ("compressed-int4", f"{UP}.weight_global_scale", lambda _: torch.ones(1), "no such"),
        ("compressed-mxfp4", f"{UP}.weight_scale", lambda t: t | 255, "the byte 255"),
        ("fp8-block", f"{UP}.weight_scale_inv", lambda t: t.t(), "its shape is [2, 3], not [3, 2]"),
        ("fp8-tensor", f"{UP}.weight", lambda t: t.bfloat16(), "it is bfloat16"),
    ],
)
def test_a_tensor_that_contradicts_the_config(name, key, change, cause, tmp_path):
    write_checkpoint(tmp_path, *FORMATS[name])
    edit_tensors(tmp_path, changed(key, change))
    message = refusal(tmp_path, "CHECKPOINT_TENSOR")
    assert key in message and "model.safetensors" in message and cause in message


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq-v1", {"bits": 8}),
        ("gptq-v1", {"group_size": 128}),
        ("gptq-v1", {"dynamic": {"-:.*up_proj": {}}}),
        ("gptq-v1", {"quant_method": "awq"}),
        ("awq", {"modules_to_not_convert": ["mlp"]}),
        ("compressed-int4", compressed(num_bits=4, group_size=32, symmetric=True)),
        ("fp8-block", {"weight_block_size": None}),
        ("fp8-tensor", None),
    ],
)
def test_settings_that_contradict_the_tensors(name, changes, tmp_path):
    encode, settings = FORMATS[name]
    write_checkpoint(tmp_path, encode, changes and settings | changes)
    assert "model.safetensors" in refusal(tmp_path, "CHECKPOINT_TENSOR")


def test_a_bias_of_zeros_and_a_missing_plain_group_index_are_harmless(tmp_path):
    exact = write_checkpoint(tmp_path, *FORMATS["gptq-v1"])
    edit_tensors(tmp_path, changed(f"{UP}.bias", lambda _: torch.zeros(384)))
    edit_tensors(tmp_path, without(f"{UP}.g_idx"))
    assert_same_weights(thinmm.load(tmp_path, device="cpu"), exact)


def test_a_scale_for_the_activations_that_changes_the_result_is_not_dropped(tmp_path):
    write_checkpoint(tmp_path, *FORMATS["modelopt-nvfp4"])
    edit_tensors(tmp_path, changed(f"{UP}.pre_quant_scale", lambda _: torch.rand(256)))
    message = refusal(tmp_path, "CHECKPOINT_FORMAT")
    assert UP in message and "pre_quant_scale" in message


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int3"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"device_map": "auto"},
        {"dtype": torch.float32},
        {"quantization_config": GPTQ},
        {"tp_plan": "auto"},
        {"skip": [3]},
    ],
    ids=str,
)
def test_bad_arguments(options, tmp_path):
    small_model().config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=GPTQ)
    refusal(tmp_path, "OPTION_VALUE", **options)


def test_no_model_no_weights_and_no_such_layer(tmp_path):
    refusal(tmp_path, "MODEL_LOAD")
    refusal(None, "OPTION_VALUE")
    small_model().config.save_pretrained(tmp_path)
    assert "model.safetensors" in refusal(tmp_path, "MODEL_LOAD")
    refusal(tmp_path, "SKIP_MATCHES_NOTHING", skip=["nothing"])
