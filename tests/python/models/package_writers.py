"""Quantising a model with the two format packages that need no environment of their own."""

import pytest
import torch
from small_models import tokens
from stored_formats import write_gpt_oss


@torch.no_grad()
def write_compressed_tensors(model, folder, preset, ids=None, group_size=None):
    """Scales come from each group's extremes. Returns what `assert_as_package` takes."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    if group_size:
        config.config_groups[preset].weights.group_size = group_size
    quantization.apply_quantization_config(model, config)
    layers = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        weight, how, overall = layer.weight, layer.quantization_scheme.weights, None
        if how.strategy == "tensor_group":
            overall = generate_gparam(weight.min(), weight.max())
            layer.weight_global_scale.copy_(overall)
        down, across = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        groups = weight.view(down, len(weight) // down, across, -1)
        scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), how, overall)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(1)
        if not how.symmetric:
            layer.weight_zero_point.copy_(zero)
        layers[name] = {}
        if how.type == "int":
            middle = 2 ** (how.num_bits - 1)
            codes = quantization.quantize(weight, layer.weight_scale, zero, how)
            layers[name] = {"codes": codes.int() + middle, "zero": zero.int() + middle}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for name, parts in layers.items():
        parts["scale"] = model.get_submodule(name).weight_scale.clone()
        if "BLOCK" in preset:
            del parts["scale"]  # Fused blocks have no rows of their own; the values cover them.
    compressor.decompress_model(model)
    model.apply(quantization.disable_quantization)  # Of the activations.
    for name, parts in layers.items():
        parts["values"] = model.get_submodule(name).weight.detach()
    ids = tokens() if ids is None else ids
    return {"layers": layers, "tokens": ids, "logits": model(ids).logits}


def mlx_tensor(array):
    import thinmm

    return thinmm.convert(array, "torch", copy=True)


def write_mlx(model, folder, group_size, bits, mode):
    """Returns mlx-lm's quantised model, and its logits."""
    utils = pytest.importorskip("mlx_lm.utils")
    import mlx.core as mx

    older_keys = {"rope_theta": model.config.rope_parameters["rope_theta"]}  # mlx-lm reads these.
    older_keys["num_experts"] = getattr(model.config, "num_local_experts", None)
    if model.config.model_type == "gpt_oss":
        older_keys["rope_scaling"] = model.config.rope_parameters
        write_gpt_oss(folder / "original", model)
    else:
        model.save_pretrained(folder / "original")
    theirs, config = utils.load_model(folder / "original", model_config=older_keys)
    theirs, config = utils.quantize_model(theirs, config, group_size, bits, mode=mode)
    del config["num_experts"]
    utils.save_model(folder, theirs)
    utils.save_config(config, folder / "config.json")
    mx.disable_compile()  # It would run a C++ compiler.
    try:
        return theirs, mlx_tensor(theirs(mx.array(tokens().numpy())))
    finally:
        mx.enable_compile()
