"""Code that differs from the stock code runs, whether it changed before `accelerate` or after."""

import copy
import functools

import pytest
import thinmm
import torch
from small_models import (
    assert_alike,
    language_model,
    logits,
    multiplications,
    relative_error,
    tokens,
    with_original,
)
from torch import nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

SETTINGS = {"is_on": False}


def halved(owner, name="forward"):
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def changed(*args, **kwargs):
        result = stock(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return owner, name, changed


def edited(owner, function):
    """As if the source had been edited: only running it tells it from the stock code."""
    function.__module__, function.__qualname__ = owner.__module__, f"{owner.__name__}.forward"
    return owner, "forward", function


def weak_residuals(self, hidden_states, **kwargs):
    x = self.input_layernorm(hidden_states)
    hidden_states = hidden_states + 0.25 * self.self_attn(hidden_states=x, **kwargs)[0]
    return hidden_states + 0.25 * self.mlp(self.post_attention_layernorm(hidden_states))


def offset_norm(self, x):
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
    return (1 + self.weight) * wide.to(x.dtype)


def swapped_mlp(self, x):
    return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)) * 4)


def mlp_of_two_inputs(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(-x))


def mlp_for_five_tokens(self, x):
    inner = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
    return self.down_proj(-inner if inner.shape[-2] == 5 else inner)


PATCHES = {
    "MLP": lambda: halved(llama.LlamaMLP),
    "attention": lambda: halved(llama.LlamaAttention),
    "layer": lambda: edited(llama.LlamaDecoderLayer, weak_residuals),
    "wrapped layer": lambda: (llama.LlamaDecoderLayer, "forward", negated_layer()),
    "norm": lambda: edited(llama.LlamaRMSNorm, offset_norm),
    "Linear": lambda: halved(nn.Linear),
    "Linear's call": lambda: halved(nn.Linear, "__call__"),
    "MLP's call": lambda: halved(llama.LlamaMLP, "__call__"),
    "F.linear": lambda: halved(functional, "linear"),
    "F.silu": lambda: halved(functional, "silu"),
    "activation": lambda: halved(SiLUActivation),
    "Embedding": lambda: halved(nn.Embedding),
    "swapped MLP": lambda: edited(llama.LlamaMLP, swapped_mlp),
    "two inputs": lambda: edited(llama.LlamaMLP, mlp_of_two_inputs),
    "by shape": lambda: edited(llama.LlamaMLP, mlp_for_five_tokens),
}


def negated_layer():
    stock = llama.LlamaDecoderLayer.forward
    return functools.wraps(stock)(lambda *args, **kwargs: -stock(*args, **kwargs))


def small():
    return language_model(num_hidden_layers=1, tie_word_embeddings=True)


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patched_class_gives_the_patched_logits(monkeypatch, name, is_first):
    model, original = small(), small()
    stock = logits(original)
    if not is_first:
        thinmm.accelerate(model)
        logits(model)
    with monkeypatch.context() as patch:
        patch.setattr(*PATCHES[name]())
        if is_first:
            thinmm.accelerate(model)
        assert relative_error(logits(original), stock) > 0.05
        assert_alike(logits(model), logits(original))
    with multiplications() as linear:
        assert_alike(logits(model), stock)
    assert is_first or linear.call_count == 5


def switched_by_a_global(self, x):
    inner = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
    return self.down_proj(-inner if SETTINGS["is_on"] else inner)


def switched_by_an_attribute(self, x):
    inner = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
    return self.down_proj(-inner if getattr(self, "is_on", False) else inner)


def scaled_by_an_attribute(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * self.factor)


@pytest.mark.parametrize(
    "forward", [switched_by_a_global, switched_by_an_attribute, scaled_by_an_attribute]
)
def test_code_that_only_later_differs_is_not_bypassed(monkeypatch, forward):
    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    monkeypatch.setattr(llama.LlamaMLP, "factor", 1, raising=False)
    model, original = with_original(small())
    before = logits(model)
    monkeypatch.setitem(SETTINGS, "is_on", True)
    for each in (model, original):
        vars(each.model.layers[0].mlp).update(is_on=True, factor=-1)
    assert relative_error(logits(original), before) > 0.05
    assert_alike(logits(model), logits(original))


def test_a_wrapper_that_only_watches_sees_each_call_and_no_other(monkeypatch):
    stock, seen = llama.LlamaMLP.forward, []
    watching = functools.wraps(stock)(lambda self, x: seen.append(x) or stock(self, x))
    monkeypatch.setattr(llama.LlamaMLP, "forward", watching)
    thinmm.accelerate(model := small())
    seen.clear()  # Choosing the path of `generate` runs the model.
    logits(model)
    assert len(seen) == 1


def test_a_users_own_mlp_earns_fusion():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(128, 128) for _ in range(3))

        def forward(self, x):
            gate = self.gate_proj(x)
            return self.down_proj(self.up_proj(x) * gate * torch.sigmoid(gate))

    model, original = with_original(Own().bfloat16())
    x = torch.randn(3, 128).bfloat16()
    with torch.no_grad(), multiplications() as linear:
        assert_alike(model(x), original(x))
    assert [call.kwargs.get("activation") for call in linear.call_args_list] == ["silu", None]


def test_a_function_mode_sees_every_linear_layer():
    class Counting(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func is functional.linear
            return func(*args, **kwargs or {})

    model, _ = with_original(small())
    with Counting() as mode:
        logits(model)
    assert mode.count == 8


def test_accelerate_leaves_the_random_state_alone():
    model = language_model(attention_dropout=0.5)
    state = torch.get_rng_state()
    assert len(thinmm.accelerate(model).fused) == 4
    assert torch.equal(torch.get_rng_state(), state)


def test_falcons_own_linear_layers_are_packed():
    model = language_model("falcon", bias=True)
    wanted = logits(model)
    report = thinmm.accelerate(model)
    assert not report.skipped and list(report.changed.values()) == ["lossless"] * 9
    with multiplications() as linear:
        assert_alike(logits(model), wanted)
    assert linear.call_count == 9


@pytest.mark.parametrize(
    "kind", ["gemma2", "gemma3_text", "granite", "olmo2", "smollm3", "stablelm"]
)
def test_other_families_join_their_layers(kind):
    model = language_model(kind, pad_token_id=0, num_hidden_layers=1)
    wanted = logits(model)
    assert len(thinmm.accelerate(model).fused) == 2
    with multiplications() as linear:
        assert_alike(logits(model), wanted)
    assert linear.call_count == 5


def bytes_read(model):
    with multiplications() as linear:
        logits(model)
    return sum(call.args[1].nbytes for call in linear.call_args_list)


@pytest.mark.parametrize("weights", ["lossless", "int4"])
def test_a_hooked_layer_is_read_once_and_fuses_again_later(device, weights):
    model = language_model("qwen2", device)
    thinmm.accelerate(model, weights)
    wanted, fused = logits(model), bytes_read(model)
    layer = model.model.layers[0]
    hooks = [
        part.register_forward_pre_hook(lambda module, args: (args[0].clone(),))
        for part in (layer.self_attn.q_proj, layer.mlp.up_proj)
    ]
    assert bytes_read(model) < 1.02 * fused
    assert_alike(logits(model), wanted)
    for hook in hooks:
        hook.remove()
    assert bytes_read(model) == fused and torch.equal(logits(model), wanted)


def test_an_adapted_layer_is_read_once():
    import peft

    model, _ = with_original(language_model())
    fused = bytes_read(model)
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj", "up_proj"])
    assert bytes_read(peft.get_peft_model(model, config)) < 1.02 * fused


@pytest.mark.filterwarnings("ignore:.*needs ordinary weights", "ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("weights", ["lossless", "int8"])
def test_lora_merges_into_a_model_with_a_tied_head(weights):
    import peft

    model, _ = with_original(language_model(tie_word_embeddings=True), weights)
    before = logits(model)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    wanted = logits(adapted)
    merged = adapted.merge_and_unload()
    assert relative_error(logits(merged), wanted) < 0.03 < 0.1 < relative_error(before, wanted)
    assert merged.config.tie_word_embeddings
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.filterwarnings("ignore")
def test_torchscript_saves_and_loads(tmp_path, how):
    from torch.jit import _script, _serialization, _trace

    encoder = nn.TransformerEncoderLayer(128, 2, 128, dropout=0)  # It reads a weight directly.
    parts = [nn.Linear(128, 128), encoder] if how == "trace" else [nn.Linear(128, 128)]
    model, original = with_original(nn.Sequential(*parts).bfloat16())
    x = torch.randn(3, 128).bfloat16()
    compiled = (
        _script.script(model) if how == "script" else _trace.trace(model, x, check_trace=False)
    )
    _serialization.save(compiled, tmp_path / "model.pt")
    for each in (_serialization.load(tmp_path / "model.pt"), model):
        assert_alike(each(-x), original(-x))


def test_fx_and_export_see_the_weights():
    model, original = with_original(nn.Sequential(nn.Linear(128, 128)).bfloat16())
    x = torch.randn(3, 128).bfloat16()
    for traced in (torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
        assert_alike(traced(-x), original(-x))
    assert "lossless" in repr(model)


def test_compiled_code_notices_a_patched_class(monkeypatch):
    torch.compiler.reset()
    model, original = with_original(small())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        compiled(tokens())
        monkeypatch.setattr(*PATCHES["swapped MLP"]())
        assert_alike(compiled(tokens()).logits, logits(original))
    thinmm.restore(model)
    assert torch.equal(logits(model), logits(original))


def test_a_deep_copy_of_an_adapted_model_is_adapted():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(with_original(small())[0], config)
    twin = copy.deepcopy(adapted)
    assert type(twin) is type(adapted) and "lossless" in repr(twin)
    assert_alike(logits(twin), logits(adapted))


def test_a_forward_that_was_kept_works_after_restore():
    model, original = with_original(small())
    for module in model.modules():
        module.forward = module.forward  # As accelerate's hooks leave it.
    thinmm.restore(model)
    assert torch.equal(logits(model), logits(original))
