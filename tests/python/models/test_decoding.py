"""Accelerated models under `generate`, torch.compile and CUDA graphs."""

from unittest import mock

import pytest
import thinmm
import torch
from small_models import FAMILY, assert_alike, language_model, logits, tokens, with_original
from thinmm._bench.decode_loops import Decoder


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", [*FAMILY, "gpt2"])
def test_generate_with_a_padded_batch(device, kind, cache):
    window = {"sliding_window": 4} if kind == "mistral" else {}
    prompt = tokens(device)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    ours, theirs = (
        model.generate(
            prompt,
            attention_mask=mask,
            max_new_tokens=3,
            prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far)],  # The same for both.
            cache_implementation=cache,
            disable_compile=True,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        for model in with_original(language_model(kind, device, **window))
    )
    assert_alike(torch.stack(ours), torch.stack(theirs))


@torch.no_grad()
def next_logits(decoder):
    given = tokens(decoder.tokens.device, len(decoder.tokens), 7)
    decoder.prefill(given[:, :4])
    steps = []
    for position in range(4, 7):
        decoder.tokens.copy_(given[:, position, None])
        steps.append(decoder.step().clone())
    return torch.stack(steps)


@pytest.mark.parametrize("shared_heads", [1, 2, 4])
def test_a_step_without_a_mask_reads_each_shared_head_once(shared_heads):
    model, original = with_original(language_model(num_key_value_heads=shared_heads))
    functional, name = torch.nn.functional, "scaled_dot_product_attention"
    with mock.patch.object(functional, name, wraps=getattr(functional, name)) as sdpa:
        ours = next_logits(Decoder(model, 2))
    q, k, _, mask = sdpa.call_args.args
    assert (q.shape[1], k.shape[1], mask) == (shared_heads, shared_heads, None)
    assert_alike(ours, next_logits(Decoder(original, 2)))


def qwen(device, seed=0):
    return language_model("qwen2", device, seed=seed, tie_word_embeddings=True)


@pytest.mark.gpu
def test_a_compiled_and_captured_step_sees_loaded_weights():
    model, original = with_original(qwen("cuda"))
    decoder = Decoder(model, 1, 64)
    with torch.no_grad():
        decoder.compile()
    assert_alike(next_logits(decoder), next_logits(Decoder(original, 1)))
    model.load_state_dict(qwen("cuda", seed=1).state_dict())
    assert_alike(next_logits(decoder), next_logits(Decoder(qwen("cuda", seed=1), 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["plain", "lossless"])
@pytest.mark.parametrize("batch", [1, 16, 64])
def test_a_captured_step_sees_loaded_weights(weights, batch, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    model, other = qwen("cuda"), qwen("cuda", seed=1)
    thinmm.accelerate(model, weights)
    decoder = Decoder(model, batch, 64)
    with torch.no_grad():
        decoder.compile()
    model.load_state_dict(other.state_dict())
    assert_alike(next_logits(decoder), next_logits(Decoder(other, batch)))


class Recorder:
    """A torch.compile backend that runs the graphs as they were traced, and keeps them."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def multiplications(self):
        return [sum("thinmm.linear" in str(n.target) for n in g.graph.nodes) for g in self.graphs]


@pytest.mark.parametrize(("kind", "weights"), [("qwen2", "plain"), ("gpt2", "lossless")])
def test_a_model_compiles_as_one_graph_that_sees_loaded_weights(kind, weights):
    model, other = (language_model(kind, seed=seed, num_hidden_layers=1) for seed in (0, 1))
    thinmm.accelerate(model, weights)
    model.compile(backend=(recorder := Recorder()), fullgraph=True)
    logits(model)
    model.load_state_dict(other.state_dict())
    assert_alike(logits(model), logits(other))
    assert recorder.multiplications() == [5]


def test_compiling_with_gradients_enabled():
    model = language_model("qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    model, original = with_original(model)
    compiled = torch.compile(model, backend=Recorder(), fullgraph=True)
    assert_alike(compiled(tokens()).logits, original(tokens()).logits)
