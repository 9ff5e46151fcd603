"""Has a format's own package quantise a model, and say what it holds the result to be.

    python write.py ORIGINAL_FOLDER PARENT_FOLDER [CASE...]

Beside the checkpoint goes `reference.pt`, in the form that `checkpoint_reference.py` checks. This
runs in an environment of its own, so that the tests of `load` run without these packages.
"""

import functools
import os
import sys
from pathlib import Path

os.environ.update(
    GPTQMODEL_CPU_WORKERS="2", GPTQMODEL_DISABLE_PACK_EXT="1", TORCHDYNAMO_DISABLE="1"
)

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(3, 300, 17).view(2, 9)


def stored_layers(folder, marker):
    """The tensors of each layer that has one called `marker`."""
    (file,) = Path(folder).glob("model*.safetensors")
    layers = {}
    for key, tensor in load_file(file).items():
        layer, _, leaf = key.rpartition(".")
        layers.setdefault(layer, {})[leaf] = tensor
    return {name: tensors for name, tensors in layers.items() if marker in tensors}


def integer_reference(model, folder, awq=False):
    """Loaders bring the zero points to the second convention, so theirs are the true ones."""
    from gptqmodel.quantization.awq.utils.packing_utils import reverse_awq_order, unpack_awq
    from gptqmodel.utils.model_dequant import unpack_cols, unpack_rows

    layers = {}
    for name, stored in stored_layers(folder, "qweight").items():
        layer = model.get_submodule(name)
        if awq:
            codes, zero = reverse_awq_order(*unpack_awq(stored["qweight"], stored["qzeros"], 4), 4)
            codes, zero = codes & 15, zero & 15
        else:
            codes, zero = (
                unpack_rows(layer.qweight, layer.bits),
                unpack_cols(layer.qzeros, layer.bits),
            )
        values = layer(torch.eye(len(codes), dtype=model.dtype))
        parts = {"codes": codes, "zero": zero, "scale": stored["scales"], "values": values}
        layers[name] = {part: tensor.t() for part, tensor in parts.items()}
    return {"layers": layers, "tokens": TOKENS, "logits": model(TOKENS).logits}


def gptqmodel_reference(folder, awq=False):
    from gptqmodel import BACKEND, GPTQModel

    backend = BACKEND.TORCH_AWQ if awq else BACKEND.TORCH
    model = GPTQModel.load(folder, backend=backend, device="cpu", dtype=torch.float16).model
    with torch.no_grad():
        return integer_reference(model, folder, awq)


def gptqmodel(original, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(original, config, dtype=torch.float16)
    torch.manual_seed(0)
    samples = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for ids in torch.randint(3, 300, (4, 1, 128))
    ]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(folder)
    return gptqmodel_reference(folder)


def auto_round(original, folder, format, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(original, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize()
    rounder.save_quantized(folder, format=format)
    if format != "auto_round":
        return gptqmodel_reference(folder, awq=format == "auto_awq")
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    layers = {}
    with torch.no_grad():
        for name, stored in stored_layers(folder, "qweight").items():
            width = model.get_submodule(name).infeatures
            values = model.get_submodule(name)(torch.eye(width, dtype=model.dtype))
            layers[name] = {"scale": stored["scales"].t(), "values": values.t()}
        return {"layers": layers, "tokens": TOKENS, "logits": model(TOKENS).logits}


def modelopt(original, folder, recipe):
    if not hasattr(torch.jit, "script"):  # ModelOpt decorates with it on import.
        torch.jit.script = lambda function: function
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(original)
    plain = AutoModelForCausalLM.from_pretrained(original)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    layers = {}
    for name, stored in stored_layers(folder, "weight_scale").items():
        weight, codes = plain.get_submodule(name).weight, stored["weight"]
        layers[name] = {"scale": stored["weight_scale"], "codes": codes}
        if "weight_scale_2" in stored:
            layers[name]["codes"] = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
            weight.data = NVFP4QTensor(weight.shape, weight.dtype, codes).dequantize(
                scale=stored["weight_scale"],
                double_scale=stored["weight_scale_2"],
                block_sizes={-1: 16},
            )
        else:
            from modelopt.torch.export.quant_utils import from_quantized_weight

            weight.data = from_quantized_weight(codes, stored["weight_scale"], "fp8", weight.dtype)
        layers[name]["values"] = weight.data
    with torch.no_grad():
        return {"layers": layers, "tokens": TOKENS, "logits": plain(TOKENS).logits}


case = functools.partial
CASES = {
    "gptq-symmetric": case(gptqmodel, bits=4, group_size=128),
    "gptq-v1": case(gptqmodel, bits=4, group_size=64, sym=False),
    "gptq-v2": case(gptqmodel, bits=4, group_size=64, sym=False, format="gptq_v2"),
    "gptq-act-order": case(gptqmodel, bits=4, group_size=32, desc_act=True, act_group_aware=False),
    "gptq-8-bit": case(gptqmodel, bits=8, group_size=-1, sym=False, act_group_aware=False),
    "gptq-mixed": case(
        gptqmodel, bits=4, dynamic={r"-:.*o_proj": {}, r"+:.*k_proj": {"bits": 8, "group_size": 64}}
    ),
    "auto-round": case(auto_round, format="auto_round", scheme="W4A16"),
    "auto-round-gptq": case(auto_round, format="auto_gptq", scheme="W8A16"),
    "auto-round-awq": case(auto_round, format="auto_awq", scheme="W4A16", sym=False),
    "modelopt-nvfp4": case(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": case(modelopt, recipe="FP8_DEFAULT_CFG"),
}

if __name__ == "__main__":
    original, parent, *names = sys.argv[1:]
    for name in names or CASES:
        folder = str(Path(parent, name))
        torch.save(CASES[name](original, folder), Path(folder, "reference.pt"))
