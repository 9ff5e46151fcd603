"""Random weights laid out as each format stores them, with no help from the formats' packages.

Each encoder takes N and K, and returns a layer's tensors and the exact values that they stand for.
"""

import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from small_models import language_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Each token takes every expert, so that no near tie in a router decides a test.
EXPERTS = {"num_experts_per_tok": 3, "num_local_experts": 3}
SIZES = {
    "mixtral": EXPERTS | {"intermediate_size": 128},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 128},
    "gpt_oss": EXPERTS | {"intermediate_size": 256},
}


def words(fields, bits, dim=-1):
    """int32 words along `dim`, the first field in the lowest bits."""
    grouped = fields.long().movedim(dim, -1).unflatten(-1, (-1, 32 // bits))
    return (grouped << torch.arange(0, 32, bits)).sum(-1).int().movedim(-1, dim)


def nibble_pairs(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def integers(n, k, bits, group, dtype=torch.float16):
    """Scales of both signs, and every zero point."""
    codes, zero = torch.randint(2**bits, (n, k)), torch.randint(2**bits, (n, k // group))
    scale = (torch.rand(n, k // group) + 0.5) * torch.randn(n, 1).sign() / 2**bits / 16
    return codes, zero, scale.to(dtype)


def gptq(n, k, bits=4, group=64, less=1, borrows=False, shuffled=False):
    codes, zero, scale = integers(n, k, bits, group)
    index = (torch.randperm(k) if shuffled else torch.arange(k)) // group
    zeros = words((zero - less) % 2**bits, bits, 0)
    if borrows:
        zeros = words(zero, bits, 0) - words(torch.ones_like(zero), bits, 0)
    tensors = {"qweight": words(codes, bits).t(), "qzeros": zeros.t(), "scales": scale.t()}
    return tensors | {"g_idx": index.int()}, (codes - zero[:, index]) * scale[:, index].float()


def awq(n, k, group=128):
    codes, zero, scale = integers(n, k, 4, group)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    tensors = {"qweight": words(codes[order].t(), 4), "qzeros": words(zero[order].t(), 4)}
    index = torch.arange(k) // group
    return tensors | {"scales": scale.t()}, (codes - zero[:, index]) * scale[:, index].float()


def compressed_int4(n, k, group=32):
    codes, zero, scale = integers(n, k, 4, group, torch.bfloat16)
    tensors = {"weight_packed": words(codes, 4), "weight_zero_point": words(zero, 4, 0)}
    tensors |= {"weight_scale": scale, "weight_shape": torch.tensor([n, k])}
    index = torch.arange(k) // group
    return tensors, (codes - zero[:, index]) * scale[:, index].float()


def mlx_affine(n, k, group=64):
    codes, _, scale = integers(n, k, 4, group, torch.bfloat16)
    offset, index = (-7.3 * scale).bfloat16(), torch.arange(k) // group
    tensors = {"weight": words(codes, 4).view(torch.uint32), "scales": scale, "biases": offset}
    return tensors, codes * scale[:, index].float() + offset[:, index].float()


def fp8(n, k, name="weight_scale", per="tensor"):
    codes = (torch.randn(n, k) * 20).to(torch.float8_e4m3fn)
    shape = {"tensor": (), "channel": (n,), "block": (-(-n // 128), -(-k // 128))}[per]
    scale = (torch.rand(shape) + 0.5) / 1000
    factor = (
        scale[torch.arange(n) // 128][:, torch.arange(k) // 128]
        if per == "block"
        else scale.view(-1, 1)
    )
    return {"weight": codes, name: scale, "input_scale": torch.tensor(3.0)}, codes.float() * factor


def modelopt_nvfp4(n, k):
    """Each layer has a global scale of its own, and they differ up to fourfold."""
    codes, scale = torch.randint(16, (n, k)), (torch.rand(n, k // 16) * 400).to(torch.float8_e4m3fn)
    overall = (1 + 3 * torch.rand(())) / 100_000
    tensors = {"weight": nibble_pairs(codes), "weight_scale": scale, "weight_scale_2": overall}
    return tensors, E2M1[codes] * scale.float().repeat_interleave(16, 1) * overall


def mxfp4(*shape):
    codes = torch.randint(16, shape)
    scale = torch.randint(118, 121, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    values = E2M1[codes] * torch.exp2(scale - 127.0).repeat_interleave(32, -1)
    return {"weight_packed": nibble_pairs(codes), "weight_scale": scale}, values


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
FORMATS = {
    "gptq-v1": (gptq, GPTQ),
    "gptq-v1-borrows": (
        partial(gptq, borrows=True),
        GPTQ | {"meta": {"quantizer": ["gptqmodel:7"]}},
    ),
    "gptq-v2": (partial(gptq, less=0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq-8-bit": (partial(gptq, bits=8), GPTQ | {"bits": 8}),
    "gptq-act-order": (partial(gptq, shuffled=True), GPTQ | {"desc_act": True}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}),
    "fp8-tensor": (fp8, FP8),
    "fp8-block": (
        partial(fp8, name="weight_scale_inv", per="block"),
        FP8 | {"weight_block_size": [128, 128]},
    ),
    "modelopt-fp8-channel": (
        partial(fp8, per="channel"),
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "modelopt-nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "compressed-int4": (compressed_int4, compressed(num_bits=4, group_size=32, symmetric=False)),
    "compressed-mxfp4": (mxfp4, compressed(num_bits=4, type="float", group_size=32)),
    "mlx": (mlx_affine, {"bits": 4, "group_size": 64}),
}


def small_model(kind="llama", **changes):
    return language_model(kind, **{"num_hidden_layers": 1} | SIZES.get(kind, {}) | changes)


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(tensors)
    file.unlink()  # A model may still have it mapped.
    save_file({key: t.contiguous() for key, t in tensors.items()}, file, {"format": "pt"})


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def is_projection(key):
    return key.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def write_checkpoint(folder, encode, settings, model=None, chosen=is_projection):
    """Returns a float32 model that transformers has loaded from the exact values."""
    model, exact = model or small_model(), {}

    def quantize(tensors):
        for key in [key for key in tensors if chosen(key)]:
            stored, exact[key] = encode(*tensors.pop(key).shape)
            tensors.update({key.removesuffix("weight") + name: t for name, t in stored.items()})

    model.save_pretrained(folder)
    model.save_pretrained(folder / "exact")
    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config=settings)
    edit_tensors(folder / "exact", lambda tensors: tensors.update(exact))
    return type(model).from_pretrained(folder / "exact", dtype=torch.float32)


def write_gpt_oss(folder, model):
    """Returns the exact values of each stack of experts, as [E, N, K]."""
    values = {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            stored, values[key] = mxfp4(*tensors.pop(key).mT.shape)
            tensors[f"{key}_blocks"] = stored["weight_packed"].unflatten(-1, (-1, 16))
            tensors[f"{key}_scales"] = stored["weight_scale"]

    model.save_pretrained(folder)
    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config=GPT_OSS)
    return values
