"""What is done to an accelerated parameter takes effect, as it would have before."""

import copy
import gc
import io
import weakref

import pytest
import thinmm
import torch
from packed_weights import assert_same_bits, random_bits, refused, trained
from reference import normal
from safetensors.torch import load, save
from small_models import (
    assert_alike,
    falling_back,
    language_model,
    logits,
    multiplications,
    perceptron,
    with_original,
)
from thinmm._models.weight import PackedTensor, format_of
from torch import nn

pytestmark = pytest.mark.filterwarnings("error:.*needs ordinary weights")


def layers(device="cpu", weights="lossless"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).to(device, torch.bfloat16)
    return with_original(model, weights)


@torch.no_grad()
def assert_same(model, original):
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert_same_bits(ours, theirs)
    x = normal(3, theirs.shape[-1], device=theirs.device).to(theirs.dtype)
    assert_alike(model(x), original(x))


def test_data_that_was_put_aside_can_be_put_back(device):
    model, original = layers(device)
    weight, new = model[0].weight, trained(128, 128, device)
    kept = weight.data
    with falling_back():
        weight.data = new
        new.neg_()
        assert_same_bits(model[0].weight, new)
        weight.data = kept
    assert_same(model, original)


@pytest.mark.parametrize("weights", ["lossless", "int4"])
def test_two_packed_weights_swap_their_data_and_stay_packed(device, weights):
    model, original = layers(device, weights)
    original.load_state_dict(model.state_dict())
    for a, b in ([layer.weight for layer in each] for each in (model, original)):
        a.data, b.data = b.data, a.data
    assert_same(model, original)
    assert [format_of(layer.weight) for layer in model] == [weights] * 2


def test_an_ordinary_parameter_that_takes_packed_data_shares_it(device):
    model, original = layers(device)
    other = nn.Parameter(trained(128, 128, device))
    with falling_back():
        other.data = model[0].weight.data
    other.data.neg_(), original[0].weight.data.neg_()
    assert_same(model, original)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_state_dict_shares_the_weights_both_ways(device, mode):
    pair = layers(device)
    states = [each.state_dict() for each in pair]
    for model, state in zip(pair, states, strict=True):
        with mode():
            state["0.weight"].copy_(trained(128, 128, device))
            model[1].weight.neg_()
    assert_same(*pair)
    assert_same_bits(states[0]["1.weight"], states[1]["1.weight"])
    assert format_of(pair[0][0].weight) == "lossless"


def test_what_is_saved_from_a_state_dict_is_ordinary_and_current(device):
    model, original = layers(device)
    state = model.state_dict()
    for _ in range(2):
        torch.save(state, file := io.BytesIO())
        file.seek(0)
        for saved in (torch.load(file), load(save(state)), copy.deepcopy(state)):
            assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
            assert_same_bits(saved["0.weight"].to(device), original[0].weight)
        model[0].weight.data.neg_(), original[0].weight.data.neg_()
    assert format_of(model[0].weight) == "lossless"


CHANGES = {
    "accelerate": (lambda model: None, thinmm.accelerate),
    "restore": (thinmm.accelerate, thinmm.restore),
    "another format": (thinmm.accelerate, lambda model: thinmm.accelerate(model, "tiled")),
    "a cast and back": (thinmm.accelerate, lambda model: model.half().bfloat16()),
}


@pytest.mark.parametrize("is_midway", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_an_earlier_optimizer_still_steps(device, change, is_midway):
    model, plain, x = perceptron(device), perceptron(device), normal(3, 256, device=device)
    before, after = CHANGES[change]
    before(model)
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        loss = each(x).square().sum() if is_midway else None
        if each is model:
            after(model)
        (loss or each(x).square().sum()).backward()
        optimizer.step()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_alike(ours, theirs)
    assert not torch.allclose(plain[0].weight, perceptron(device)[0].weight, atol=0.01)


def test_gradients_and_their_hooks_survive_restore():
    (model, _), seen = layers(), []
    weight = model[0].weight
    weight.grad = grad = torch.zeros_like(weight)
    weight.register_hook(seen.append)
    weight.register_post_accumulate_grad_hook(seen.append)
    thinmm.restore(model)
    model(normal(3, 128)).sum().backward()
    assert weight.grad is grad and seen[1] is weight and torch.equal(seen[0], grad) and grad.any()


def wide(n, k, device):
    return (
        trained(n, k, device) * 2.0 ** torch.arange(k, device=device).remainder(40).neg().bfloat16()
    )


@pytest.mark.parametrize("make", [wide, random_bits])
def test_values_that_do_not_compress_load_with_every_bit(device, make):
    model, original = with_original(language_model(device=device, num_hidden_layers=1))
    name = "model.layers.0.self_attn.k_proj.weight"
    state = original.state_dict() | {name: make(128, 256, device)}
    model.load_state_dict(state)
    for key, value in model.state_dict().items():
        assert_same_bits(value, state[key])
    with multiplications() as linear:
        logits(model)
    assert linear.call_count == 5


NEED_MEMORY = {
    "data_ptr": lambda w: w.data_ptr(),
    "a view's data_ptr": lambda w: w.data[1:].data_ptr(),
    "storage": lambda w: w.untyped_storage().fill_(60),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).neg_(),
    "t_": lambda w: w.t_(),
    "set_": lambda w: w.set_(w.flip(0)),
    "as a source of set_": lambda w: w.new_empty(0).set_(w.data).neg_(),
    "a new dtype": lambda w: [setattr(w, "data", w.data.to(t)) for t in (torch.float32, w.dtype)],
}


@pytest.mark.parametrize("name", NEED_MEMORY)
def test_what_needs_memory_makes_the_weight_ordinary(device, name):
    model, original = layers(device)
    weight = model[0].weight
    with falling_back(), torch.no_grad():
        NEED_MEMORY[name](weight), NEED_MEMORY[name](original[0].weight)
    assert_same(model, original)
    assert model[0].weight is weight and type(weight) is nn.Parameter and weight.requires_grad
    assert type(model[1].weight) is PackedTensor
    assert set(thinmm.accelerate(model).changed.values()) == {"lossless"}


@pytest.mark.parametrize("name", NEED_MEMORY)
def test_a_quantised_weight_refuses_to_become_ordinary(device, name):
    model, original = layers(device, "int4")
    original.load_state_dict(model.state_dict())
    with pytest.raises(thinmm.Error, match="it is quantised"), torch.no_grad():
        NEED_MEMORY[name](model[0].weight)
    assert_same(model, original)


def test_a_model_warns_once_for_a_cause():
    model, original = with_original(language_model("qwen2"))
    with falling_back():
        addresses = {parameter.data_ptr() for parameter in model.parameters()}
    assert len(addresses) == len(list(original.parameters()))
    assert_alike(logits(model), logits(original))


@pytest.mark.parametrize("kind", ["buffer", "attribute", "shadow"])
def test_a_bias_that_is_no_parameter_is_added(device, kind):
    model = language_model("qwen2", device, num_hidden_layers=1)
    for layer in (model.model.layers[0].self_attn.v_proj, model.lm_head):
        bias = normal(layer.out_features, device=device)
        if kind == "shadow":
            vars(layer)["bias"] = bias
        else:
            del layer.bias
            layer.register_buffer("bias", bias) if kind == "buffer" else setattr(
                layer, "bias", bias
            )
    model, original = with_original(model)
    assert_alike(logits(model), logits(original))


def test_a_kept_parameter_follows_casts_and_keeps_no_old_version():
    model, _ = layers()
    weight, versions = model[0].weight, []
    for _ in range(5):
        versions.append(weakref.ref(weight._values))
        model.half().bfloat16()
    gc.collect()
    assert model[0].weight is weight and not any(version() is not None for version in versions)


def test_the_old_parameters_keep_their_values_when_a_model_moves_to_meta():
    model, original = layers()
    weight = model[0].weight
    model.to("meta")
    assert model[0].weight.is_meta
    assert_same_bits(weight, original[0].weight)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["lossless", "fp8"])
def test_a_non_blocking_move_waits_for_the_stream(weights):
    model, original = layers("cuda", weights)
    original.load_state_dict(model.state_dict())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        model.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert_same(model, original.cpu())


@pytest.mark.gpu
def test_a_non_blocking_copy_from_the_gpu_waits_for_the_stream():
    (model, _), new = layers(), trained(128, 128, "cuda")
    torch.cuda._sleep(200_000_000)
    model[0].weight.data.copy_(new, non_blocking=True)
    torch.cuda.synchronize()
    assert_same_bits(model[0].weight, new.cpu())


@pytest.mark.gpu
@torch.no_grad()
def test_a_weight_stays_at_its_address_while_a_graph_holds_that():
    (model, original), x = layers("cuda"), normal(3, 128, device="cuda")
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    weight = model[0].weight
    with refused("WEIGHT_MEMORY", "CUDA graph"):
        weight.data_ptr()
    with refused("REPACK_NO_ROOM"):
        weight.copy_(random_bits(128, 128, "cuda"))
    kept = weight.data
    weight.data = original[0].weight.data = trained(128, 128, "cuda")
    graph.replay()
    assert_alike(y, original(x))
    assert_same_bits(kept, layers("cuda")[1][0].weight)
    del graph
    gc.collect()
    if not any(type(each) is torch.cuda.CUDAGraph for each in gc.get_objects()):
        with falling_back():
            weight.data_ptr()
