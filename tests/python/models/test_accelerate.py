"""What `accelerate` changes, leaves and reports, and that `restore` undoes it."""

import copy
import gc
import itertools
import weakref

import pytest
import thinmm
import torch
from packed_weights import assert_same_bits, refused
from reference import assert_close, expected, normal
from small_models import (
    assert_alike,
    falling_back,
    language_model,
    logits,
    multiplications,
    perceptron,
    relative_error,
    with_original,
)
from thinmm import _packing
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.pytorch_utils import Conv1D

EXACT = ["plain", "tiled", "lossless"]


@pytest.mark.parametrize("weights", EXACT)
@pytest.mark.parametrize("make", [nn.Linear, lambda k, n: Conv1D(n, k)], ids=["Linear", "Conv1D"])
def test_a_layer_runs_on_thinmm_with_its_own_values(device, make, weights):
    layer = make(200, 130).to(device, torch.bfloat16)
    nn.init.normal_(layer.bias)
    x = normal(2, 3, 200, device=device)
    wanted = expected(x, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)
    thinmm.accelerate(layer, weights)
    with torch.no_grad(), multiplications() as linear:
        assert_close(layer(x), wanted)
    assert linear.call_count == 1


@pytest.mark.parametrize("weights", EXACT)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_restore_brings_back_classes_bits_and_ties(device, kind, weights):
    model, original = with_original(language_model(kind, device, tie_word_embeddings=True), weights)
    assert_alike(logits(model), logits(original))
    thinmm.restore(model)
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert type(ours) is type(theirs)
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert type(ours) is nn.Parameter and ours.requires_grad
        assert ours.stride() == theirs.stride()
        assert_same_bits(ours, theirs)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_bits(logits(model), logits(original))


def test_fp8_halves_the_weights_and_stays_near(device):
    model = language_model("llama", device)
    wanted = logits(model)
    report = thinmm.accelerate(model, "fp8")
    assert set(report.changed.values()) == {"fp8"}
    assert report.bytes_after < 0.53 * report.bytes_before
    assert 0.01 < relative_error(logits(model), wanted) < 0.15


def test_the_report_counts_a_tied_embedding_once(device):
    model = language_model("llama", device, tie_word_embeddings=True)
    linears = {n: m.weight.nbytes for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    embedding = weakref.ref(model.lm_head.weight.untyped_storage())
    report = thinmm.accelerate(model)
    assert report.changed == dict.fromkeys(linears, "lossless")
    assert report.bytes_before == sum(linears.values())
    assert 0.2 < report.bytes_saved / report.bytes_before < 0.25
    assert model.lm_head.weight is model.model.embed_tokens.weight and embedding() is None
    assert "accelerated 15 layers (15 lossless)" in str(report)


def test_each_original_is_freed_before_the_next_is_packed(monkeypatch):
    model = language_model()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    originals = [weakref.ref(layer.weight.untyped_storage()) for layer in layers]
    alive, pack = [], thinmm.pack

    def counting(*args, **options):
        alive.append(sum(original() is not None for original in originals))
        return pack(*args, **options)

    monkeypatch.setattr(_packing, "pack", counting)
    thinmm.accelerate(model)
    assert alive == [15, 12, 11, 9, 8, 5, 4, 2, 1]


@pytest.mark.gpu
def test_gpu_memory_falls_by_what_the_report_says():
    model = language_model("llama", "cuda", hidden_size=1024, intermediate_size=2048)
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    report = thinmm.accelerate(model)
    assert before - torch.cuda.memory_stats()["requested_bytes.all.current"] == report.bytes_saved
    assert report.bytes_saved > 0.23 * report.bytes_before


@pytest.mark.parametrize("failing", [0, 1, 4, 8])
def test_a_failure_midway_leaves_a_working_model(monkeypatch, failing):
    model = language_model(tie_word_embeddings=True)
    wanted, calls, pack = logits(model), itertools.count(), thinmm.pack

    def running_out(*args, **options):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return pack(*args, **options)

    monkeypatch.setattr(_packing, "pack", running_out)
    with pytest.raises(torch.OutOfMemoryError):
        thinmm.accelerate(model)
    assert_alike(logits(model), wanted)
    assert len(thinmm.accelerate(model).fused) == 4
    assert_alike(logits(model), wanted)


def test_accelerating_again_changes_the_format():
    model, original = with_original(language_model("qwen2"))
    for weights in ["plain", "tiled", "lossless"]:
        for fuse in (False, True):
            report = thinmm.accelerate(model, weights, fuse=fuse)
            assert set(report.changed.values()) == {weights} and bool(report.fused) == fuse
            assert_alike(logits(model), logits(original))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def subclassed(layer):
    layer.__class__ = Doubled


def patched(layer):
    layer.forward = lambda x: 2 * nn.Linear.forward(layer, x)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (subclassed, "subclass"),
        (patched, "forward was replaced"),
        (lambda layer: layer.register_forward_hook(lambda m, x, y: 2 * y), "hooks"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "not a parameter"),
        (lambda layer: parametrize.register_parametrization(layer, "weight", nn.ReLU()), "subcl"),
    ],
)
def test_a_layer_that_is_not_understood_is_left_alone(change, reason):
    model, x = perceptron(), normal(3, 256)
    change(model[0])
    wanted, cls = model(x), type(model[0])
    report = thinmm.accelerate(model)
    assert list(report.changed) == ["2"] and reason in report.skipped["0"]
    assert type(model[0]) is cls and "skipped 0: " in str(report)
    assert_alike(model(x), wanted)


@pytest.mark.parametrize(
    ("target", "reason"), [(torch.float32, "its weight is float32"), ("meta", "offloaded")]
)
def test_weights_without_a_kernel_are_left_alone(target, reason):
    model = perceptron().to(target)
    weight = model[0].weight
    report = thinmm.accelerate(model)
    assert not report.changed and reason in report.skipped["0"] and model[0].weight is weight
    assert str(report).startswith("accelerated no layer")


def test_a_weight_that_something_else_holds_stays_shared():
    model = perceptron()
    model.register_parameter("table", model[0].weight)
    report = thinmm.accelerate(model)
    assert report.changed == {"0": "plain", "2": "lossless"} and "shared" in report.unpacked["0"]
    assert model.table is model[0].weight


@pytest.mark.parametrize(
    ("skip", "count"),
    [("lm_head", 1), (["k_proj"], 2), (["model.layers.*.mlp"], 6), (["layers.0", "lm_head"], 8)],
)
def test_skip_takes_names_and_patterns(skip, count):
    model = language_model(tie_word_embeddings=True)
    wanted = logits(model)
    report = thinmm.accelerate(model, skip=skip)
    assert len(report.skipped) == count == 15 - len(report.changed)
    assert all(type(model.get_submodule(name)) is nn.Linear for name in report.skipped)
    assert_alike(logits(model), wanted)


def test_wrong_arguments_change_nothing():
    model = perceptron()
    with refused("SKIP_MATCHES_NOTHING", "'head'"):
        thinmm.accelerate(model, skip=["0", "head"])
    with refused("OPTION_VALUE", "'int3'"):
        thinmm.accelerate(model, "int3")
    with refused("OPTION_VALUE", "head"):
        thinmm.accelerate(model, head=True)
    for function in (thinmm.accelerate, thinmm.restore):
        with refused("NOT_A_MODEL", "dict"):
            function({})
    assert type(model[2]) is nn.Linear


@pytest.mark.parametrize("weights", ["plain", "lossless"])
def test_gradients_are_pytorchs(device, weights):
    model, original = with_original(language_model("qwen2", device), weights)
    batch = torch.arange(8, device=device)[None]
    for each in (model, original):
        each(batch, labels=batch).loss.backward()
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32])
def test_autocast_behaves_as_before(device, dtype, given):
    model, original = with_original(perceptron(device))
    x = normal(3, 256, dtype=given, device=device)
    with torch.no_grad(), torch.autocast(device, dtype):
        assert_alike(model(x), original(x))


def test_an_input_of_another_dtype_raises_as_before():
    for model in with_original(perceptron()):
        with pytest.raises(RuntimeError, match="dtype"), torch.no_grad():
            model(normal(3, 256, dtype=torch.float32))


def test_casting_gives_the_values_that_it_gave_before(device):
    model, original = with_original(language_model("qwen2", device, tie_word_embeddings=True))
    for dtype, calls in ((torch.float16, 9), (torch.float32, 0), (torch.bfloat16, 15)):
        with falling_back(dtype == torch.float32):
            model.to(dtype), original.to(dtype)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        for name, value in original.state_dict().items():
            assert_same_bits(model.state_dict()[name], value)
        with multiplications() as linear:
            assert_alike(logits(model), logits(original))
        assert linear.call_count == calls


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["plain", "lossless", "fp8"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_moving_keeps_values_formats_ties_and_fusion(kind, weights):
    model = language_model(kind, tie_word_embeddings=True)
    thinmm.accelerate(model, weights)
    wanted, description = logits(model), repr(model)
    for device in ("cuda", "cpu"):
        model.to(device)
        assert repr(model) == description
        assert model.lm_head.weight is model.get_input_embeddings().weight
        with multiplications() as linear:
            assert_alike(logits(model), wanted)
        assert linear.call_count == 9


def test_a_deep_copy_is_accelerated_and_independent(device):
    model, original = with_original(language_model("qwen2", device, tie_word_embeddings=True))
    twin = copy.deepcopy(model)
    model.load_state_dict(language_model("qwen2", seed=1, tie_word_embeddings=True).state_dict())
    with multiplications() as linear:
        assert_alike(logits(twin), logits(original))
    assert linear.call_count == 9


def test_inference_mode_may_surround_either_step(device):
    model = language_model("qwen2", device, tie_word_embeddings=True)
    wanted = logits(model)
    with torch.inference_mode():
        thinmm.accelerate(model)
        assert_alike(logits(model), wanted)
        assert_same_bits(model.lm_head.weight[3:5], model.state_dict()["lm_head.weight"][3:5])
    assert_alike(logits(model), wanted)


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_own_transformer_reads_the_weights_directly(device, training):
    layer = nn.TransformerEncoderLayer(256, 4, 512, dropout=0, batch_first=True)
    model, original = with_original(layer.to(device, torch.bfloat16).train(training))
    x = normal(2, 5, 256, device=device)
    with torch.no_grad():
        assert_alike(model(x), original(x))
