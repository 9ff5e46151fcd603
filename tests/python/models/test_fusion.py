"""The Llama family's decoder layer as four multiplications, and when it must not be."""

from unittest import mock

import pytest
import thinmm
import torch
from small_models import (
    FAMILY,
    assert_alike,
    language_model,
    logits,
    multiplications,
    relative_error,
    tokens,
    with_original,
)
from torch import nn


@pytest.mark.parametrize("weights", ["plain", "lossless"])
@pytest.mark.parametrize("kind", FAMILY)
def test_a_decoder_layer_is_four_multiplications(device, kind, weights):
    model, original = with_original(language_model(kind, device), weights)
    with multiplications() as linear:
        assert_alike(logits(model), logits(original))
    epilogues = [
        {name for name in ("gate", "residual") if name in call.kwargs}
        for call in linear.call_args_list
    ]
    assert epilogues == 2 * [set(), {"residual"}, {"gate"}, {"residual"}] + [set()]


@pytest.mark.parametrize(
    ("activation", "ours"),
    [
        ("gelu", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("relu", "relu"),
        ("relu2", "relu2"),
        ("relu6", None),
        ("mish", None),
    ],
)
def test_biases_and_other_activations(device, activation, ours):
    options = {"hidden_act": activation, "attention_bias": True, "mlp_bias": True}
    model, original = with_original(language_model("llama", device, **options))
    with multiplications() as linear:
        assert_alike(logits(model), logits(original))
    assert linear.call_count == 9 and linear.call_args_list[2].kwargs.get("activation") == ours


def test_without_fusion_each_layer_is_one_call():
    model, original = with_original(language_model(), fuse=False)
    with multiplications() as linear:
        assert_alike(logits(model), logits(original))
    assert linear.call_count == 15


def negate_output(layer, name):
    layer.get_submodule(name).register_forward_hook(
        lambda module, args, y: (-y[0], *y[1:]) if isinstance(y, tuple) else -y
    )


def negate_input(layer, name):
    layer.get_submodule(name).register_forward_pre_hook(lambda module, args: (-args[0],))


def patch_forward(layer, name):
    module = layer.get_submodule(name)
    forward = module.forward
    module.forward = lambda x: -forward(x)


def wrap(layer, name):
    layer.set_submodule(name, nn.Sequential(layer.get_submodule(name), nn.ReLU()))


PARTS = [
    "input_layernorm",
    "post_attention_layernorm",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.up_proj",
    "mlp.act_fn",
    "mlp.down_proj",
    "mlp",
]


@pytest.mark.parametrize(
    ("change", "name"),
    [(change, name) for change in (negate_output, patch_forward, wrap) for name in PARTS]
    + [(negate_output, "self_attn"), (negate_input, "mlp.gate_proj")],
)
def test_what_is_added_later_is_not_bypassed(change, name):
    model, original = with_original(language_model(num_hidden_layers=1))
    before = logits(original)
    for each in (model, original):
        change(each.model.layers[0], name)
    assert relative_error(logits(original), before) > 0.03
    assert_alike(logits(model), logits(original))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", FAMILY)
def test_the_norms_are_one_call_and_part_of_a_multiplication(kind, dtype):
    model, original = with_original(language_model(kind, dtype=dtype, rms_norm_eps=1e-3), "plain")
    with mock.patch.object(torch, "rms_norm", wraps=torch.rms_norm) as rms_norm:
        with multiplications() as linear:
            assert_alike(logits(model), logits(original))
        assert sum(call.args[0].ndim == 3 for call in rms_norm.call_args_list) == 2
    assert [call.kwargs.get("norm_eps") for call in linear.call_args_list].count(1e-3) == 2


def test_a_norm_whose_class_is_patched_later_is_not_bypassed(monkeypatch):
    model, original = with_original(language_model())
    before = logits(model)
    norm_class = type(model.model.norm)
    forward = norm_class.forward
    monkeypatch.setattr(norm_class, "forward", lambda self, x: forward(self, x).abs())
    assert relative_error(logits(original), before) > 0.1
    assert_alike(logits(model), logits(original))


def test_a_global_hook_sees_every_module():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen[-1].append(m)):
        for model in with_original(language_model()):
            seen.append([])
            logits(model)
    ours, theirs = ([type(module).__name__ for module in modules] for modules in seen)
    assert ours == theirs


@pytest.mark.parametrize("adapter_first", [False, True])
def test_lora_adapters_work_and_merge(adapter_first):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        targets = ["q_proj", "v_proj", "down_proj"]
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    if adapter_first:
        model, original = with_original(adapted(language_model()))
    else:
        model, original = map(adapted, with_original(language_model()))
    assert relative_error(logits(original), logits(language_model())) > 0.1
    assert_alike(logits(model), logits(original))
    assert_alike(logits(model.merge_and_unload()), logits(original.merge_and_unload()))


def test_hidden_states_and_attentions_are_still_recorded():
    pair = with_original(language_model())
    for model in pair:
        model.set_attn_implementation("eager")
    with torch.no_grad():
        ours, theirs = (
            m(tokens(), output_hidden_states=True, output_attentions=True) for m in pair
        )
    for name in ("hidden_states", "attentions"):
        for actual, wanted in zip(ours[name], theirs[name], strict=True):
            assert_alike(actual, wanted)


def test_it_still_fuses_after_hidden_states_were_asked_for():
    model = language_model()
    thinmm.accelerate(model)
    logits(model, output_hidden_states=True)
    with multiplications() as linear:
        logits(model)
    assert linear.call_count == 9
