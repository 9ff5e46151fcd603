"""An accelerated layer's weight: reads see the values, and writes take effect."""

import io
import pickle

import pytest
import thinmm
import torch
from packed_weights import assert_same_bits, trained
from safetensors.torch import load_file
from small_models import assert_alike, language_model, logits, perceptron, with_original
from torch import nn
from torch.nn import functional

# Alone in its store, in the middle of a fused one, and stored transposed.
PLACES = {
    "alone": ("llama", "lossless", "model.layers.0.self_attn.o_proj"),
    "fused": ("llama", "lossless", "model.layers.0.self_attn.v_proj"),
    "fused-plain": ("llama", "plain", "model.layers.0.self_attn.v_proj"),
    "conv1d": ("gpt2", "lossless", "transformer.h.0.attn.c_proj"),
}


@pytest.fixture(params=PLACES)
def pair(request, device):
    """(model, layer), accelerated and unchanged."""
    kind, weights, name = PLACES[request.param]
    models = with_original(language_model(kind, device, num_hidden_layers=1), weights)
    return [(model, model.get_submodule(name)) for model in models]


READS = [
    lambda w: w.clone(),
    lambda w: w.data.float(),
    lambda w: w.detach().cpu(),
    lambda w: w.T.contiguous(),
    lambda w: w[3],
    lambda w: w[5:40:3, 7:],
    lambda w: w[[9, 2]],
    lambda w: w.view(-1)[250:700],
    lambda w: w.reshape(4, -1).abs().amax(1),
    lambda w: w.view(torch.int16)[2:4],
    lambda w: w.chunk(2)[1] * 2,
    lambda w: torch.cat([w, w]),
    lambda w: torch.tensor([*w[1, :4].tolist(), w[2, 3].item()]),
    lambda w: torch.from_numpy(w.detach().float().cpu().numpy()),
    lambda w: torch.tensor(w.detach().cpu().view(torch.int16).numpy()),
    lambda w: torch.from_dlpack(w.detach().__dlpack__(copy=True)),
    lambda w: torch.empty_like(w).copy_(w),
    lambda w: pickle.loads(pickle.dumps(w)),
    lambda w: functional.embedding(torch.tensor([[4, 1]], device=w.device), w),
]


def test_reads_see_the_values(pair):
    ours, theirs = (layer.weight for _, layer in pair)
    assert isinstance(ours, nn.Parameter) and ours.requires_grad and ours.is_leaf
    assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
    with torch.no_grad():
        for read in READS:
            assert_same_bits(read(ours), read(theirs))
        x = trained(3, 256, ours.device)
        assert_alike(functional.linear(x, ours), functional.linear(x, theirs))
        assert_alike(thinmm.linear(x, ours), functional.linear(x, theirs))


def assign_data(layer, new):
    layer.weight.data = new.clone()


def add_to_data(layer, new):
    layer.weight.data += new


def assign_parameter(layer, new):
    layer.weight = nn.Parameter(new.clone())


WRITES = [
    lambda layer, new: layer.weight.copy_(new),
    lambda layer, new: layer.weight.data.mul_(-2),
    lambda layer, new: layer.weight.__setitem__(slice(3, 90), new[:87]),
    lambda layer, new: layer.weight.T[::2].zero_(),
    lambda layer, new: layer.weight.view(-1).add_(new.view(-1)),
    lambda layer, new: torch.neg(new, out=layer.weight),
    lambda layer, new: torch._foreach_mul_([layer.weight], -1),
    lambda layer, new: layer.weight.masked_fill_(new > 0, 0),
    add_to_data,
    assign_data,
    assign_parameter,
]


def test_writes_take_effect(pair):
    (model, layer), (original, original_layer) = pair
    for seed, write in enumerate(WRITES):
        new = trained(*layer.weight.shape, model.device, seed)
        with torch.no_grad():
            write(layer, new), write(original_layer, new)
        for name, value in original.state_dict().items():
            assert_same_bits(model.get_parameter(name), value)
        assert_alike(logits(model), logits(original))


def test_attributes_stay_on_the_weight():
    model = perceptron()
    model[0].weight.output_dim = 0
    model[0].weight.requires_grad_(False)
    for step in (thinmm.accelerate, nn.Module.half, thinmm.restore):
        step(model)
        assert model[0].weight.output_dim == 0
        assert [layer.weight.requires_grad for layer in model[::2]] == [False, True]


@pytest.mark.parametrize("weights", ["plain", "lossless"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_saving_gives_the_original_names_and_bits(device, kind, weights, tmp_path):
    model, original = with_original(language_model(kind, device, tie_word_embeddings=True), weights)
    model.save_pretrained(tmp_path / "ours"), original.save_pretrained(tmp_path / "theirs")
    files = [load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs")]
    for ours, theirs in (files, (model.state_dict(), original.state_dict())):
        assert list(ours) == list(theirs)
        for name, value in theirs.items():
            assert_same_bits(ours[name], value)
    torch.save(model.state_dict(), saved := io.BytesIO())
    assert b"thinmm" not in saved.getvalue()


def test_a_pickled_model_is_the_ordinary_one():
    model, original = with_original(language_model("qwen2", tie_word_embeddings=True))
    saved = pickle.dumps(model)
    assert b"thinmm" not in saved
    loaded = pickle.loads(saved)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_bits(logits(loaded), logits(original))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("weights", ["plain", "lossless"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_load_state_dict_takes_effect(device, kind, weights, assign):
    model, other = (language_model(kind, device, seed=seed) for seed in (0, 1))
    thinmm.accelerate(model, weights)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_alike(logits(model), logits(other))


def test_an_optimizer_step_takes_effect():
    models = with_original(perceptron())
    before = models[1][0].weight.detach().clone()
    for model in models:
        model[0].weight.grad = trained(512, 256)
        torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert not torch.equal(models[1][0].weight, before)
    assert_same_bits(models[0][0].weight, models[1][0].weight)
