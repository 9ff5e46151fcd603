"""`accelerate` on mixtures of experts."""

import contextlib
import copy
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import thinmm
import torch
import transformers
from packed_weights import assert_same_bits
from safetensors.torch import load_file
from small_models import (
    assert_alike,
    language_model,
    logits,
    relative_error,
    tokens,
    with_original,
)
from thinmm import _experts
from torch import nn

SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "intermediate_size": 128, "pad_token_id": 0}
LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
PLAIN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
GROUPS = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "n_shared_experts": 1}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 64, "num_key_value_heads": 4}
FAMILIES = {
    "mixtral": LOCAL,
    "qwen2_moe": PLAIN | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": PLAIN,
    "qwen3_next": PLAIN | {"layer_types": ["full_attention"]},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "head_dim": 32},
    "gpt_oss": LOCAL,
    "granitemoe": LOCAL | {"head_dim": 32},
    "phimoe": LOCAL,
    "minimax_m2": LOCAL,
    "glm4_moe": ROUTED | GROUPS,
    "deepseek_v2": ROUTED | GROUPS | LATENT,
    "deepseek_v3": ROUTED | GROUPS | LATENT,
    "nemotron_h": ROUTED | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2},
    "llama4_text": LOCAL | {"intermediate_size_mlp": 128, "num_experts_per_tok": 1},
}


def mixture(kind, device="cpu", seed=0):
    """Its experts are large enough to make most of the output, and to meet any clamp."""
    model = language_model(kind, device, seed=seed, **SIZES | FAMILIES[kind])
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3:
            nn.init.normal_(parameter, std=0.03 if "down" in name else 0.3)
        elif name.endswith(("gate.weight", "router.weight")):
            nn.init.normal_(parameter, std=0.1)
    return model


@contextlib.contextmanager
def expert_calls():
    with mock.patch.object(_experts, "experts", wraps=_experts.experts) as experts:
        yield experts


@torch.no_grad()
def token_errors(model, exact):
    given = tokens(exact.device, 4, 24)
    ours, theirs = (
        model(given, use_cache=False).logits.float(),
        exact(given, use_cache=False).logits,
    )
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).flatten()


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_tokens_logits_are_as_close_to_fp32s_as_pytorchs_are(device, kind):
    original = mixture(kind, device)
    exact = copy.deepcopy(original).float()
    pytorchs = token_errors(original, exact)
    for weights in ("plain", "lossless"):
        report = thinmm.accelerate(model := copy.deepcopy(original), weights)
        assert [f for name, f in report.changed.items() if name.endswith(".experts")] == [weights]
        with expert_calls() as experts:
            ours = token_errors(model, exact)
        assert experts.call_count == 1
        assert ours.median() <= 1.1 * pytorchs.median()
        # Rounding sends a token with two near-equal scores to another expert, in either model.
        far = 3 * pytorchs.median()
        assert (ours > far).sum() <= (pytorchs > far).sum() + 2


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_save_load_move_and_restore(device, kind, tmp_path):
    model, original = with_original(mixture(kind, device))
    model.save_pretrained(tmp_path / "ours"), original.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert list(ours) == list(theirs)
    for name, value in theirs.items():
        assert_same_bits(ours[name], value)

    other = mixture(kind, device, seed=1)
    model.load_state_dict(other.state_dict())
    model.half(), other.half()
    with expert_calls() as experts:
        assert_alike(logits(model), logits(other))
    assert experts.call_args.args[1].format == "tiled"
    thinmm.restore(model)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert type(ours) is nn.Parameter and ours.is_contiguous()
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_gradients_flow_through_experts(kind, is_frozen):
    pair = with_original(mixture(kind))
    for model in pair:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(
                not is_frozen or name.endswith(("gate.weight", "router.weight"))
            )
        model(tokens(), labels=tokens()).loss.backward()
    for ours, theirs in zip(*(model.parameters() for model in pair), strict=True):
        assert not theirs.requires_grad or relative_error(ours.grad, theirs.grad) < 0.08


@pytest.mark.parametrize("weights", ["fp8", "int8", "int4", "mxfp4", "nvfp4"])
def test_quantised_experts_multiply_as_their_values(device, weights):
    model, original = with_original(mixture("gpt_oss", device), weights)
    ours, theirs = (each.model.layers[0].mlp for each in (model, original))
    x = torch.randn(1, 9, 128).to(device, torch.bfloat16)
    for _ in range(2):
        original.load_state_dict(model.state_dict())
        with torch.no_grad(), expert_calls() as experts:
            assert_alike(ours(x)[0], theirs(x)[0])
            ours.experts.gate_up_proj[3].neg_()
        assert experts.call_args.args[1].format == weights


def test_the_report_counts_the_whole_model():
    model = mixture("mixtral")
    whole = sum(parameter.nbytes for parameter in model.parameters())
    report = thinmm.accelerate(model, skip=["experts"])
    assert report.skipped == {"model.layers.0.mlp.experts": "named in skip"}
    assert report.model_bytes == whole and report.left["skipped layers"] == 8 * 3 * 128 * 128 * 2
    assert f"{report.bytes_before / whole:.1%} of the model" in str(report)
    assert f"({report.bytes_saved / whole:.1%} saved)" in str(report)


def test_an_unknown_activation_is_left_with_the_reason():
    model = mixture("mixtral")
    model.model.layers[0].mlp.experts.act_fn = nn.Mish()
    wanted, report = logits(model), thinmm.accelerate(model)
    assert "activation" in report.skipped["model.layers.0.mlp.experts"]
    assert_alike(logits(model), wanted)


def halving(module, *args):
    from transformers.integrations.moe import batched_mm_experts_forward

    return batched_mm_experts_forward(module, *args) / 2


def use_own_implementation(model, experts):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("halving", halving)
    model.set_experts_implementation("halving")


@pytest.mark.parametrize(
    ("kind", "change", "calls"),
    [
        ("gpt_oss", lambda model, experts: setattr(experts, "limit", 0.5), 1),
        ("mixtral", lambda model, experts: setattr(experts, "act_fn", nn.ReLU()), 1),
        ("mixtral", lambda model, experts: setattr(experts, "act_fn", nn.Tanh()), 0),
        ("mixtral", use_own_implementation, 0),
        ("llama4_text", lambda _, experts: experts.register_forward_hook(lambda *a: -a[2]), 0),
    ],
)
def test_a_later_change_to_the_experts_takes_effect(kind, change, calls):
    model, original = with_original(mixture(kind))
    before = logits(model)
    for each in (model, original):
        change(each, next(m for name, m in each.named_modules() if name.endswith(".experts")))
    assert relative_error(logits(original), before) > 0.025
    with expert_calls() as experts:
        assert_alike(logits(model), logits(original))
    assert experts.call_count == calls


def test_a_mixture_compiles_as_one_graph():
    torch.compiler.reset()
    model, original = with_original(mixture("gpt_oss"))
    graphs = []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_alike(logits(model), logits(original))
    assert sum("thinmm.experts" in str(node.target) for node in graphs[0].graph.nodes) == 1


def families_with_the_interface():
    sources = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    pattern = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)
    return [
        pytest.param(f"transformers.models.{source.parent.name}.{source.stem}", name, id=name)
        for source in sources
        for name in pattern.findall(source.read_text("utf-8"))
    ]


class SmallConfig:
    """A family's defaults, with every size that its experts ask for made small."""

    def __init__(self, config):
        self.config = config

    def __getattr__(self, name):
        if name == "_experts_implementation":
            return "grouped_mm"
        if name.endswith(("hidden_size", "intermediate_size", "latent_size", "_dim")):
            return 64
        if name.endswith("_experts"):
            return 0 if "zero" in name else 4
        return getattr(self.config, name)


def small_experts(home, name):
    module = importlib.import_module(home)
    cls = getattr(module, name)
    index = [0] * ("layer_idx" in inspect.signature(cls.__init__).parameters)
    for each in vars(module).values():
        if isinstance(each, type) and issubclass(each, transformers.PreTrainedConfig):
            with contextlib.suppress(
                AttributeError, RuntimeError, TypeError
            ):  # Not the text model's config.
                return cls(SmallConfig(each()), *index)
    raise AssertionError(f"no config fits {name}")


@pytest.mark.parametrize(("home", "name"), families_with_the_interface())
@torch.no_grad()
def test_the_experts_of_every_family_are_taken_over(home, name):
    torch.manual_seed(0)
    experts = small_experts(home, name).bfloat16()
    for parameter in experts.parameters():
        parameter.normal_(std=0.5)
    exact = small_experts(home, name)
    exact.load_state_dict(experts.state_dict())
    assert thinmm.accelerate(experts).skipped == {}
    x, ids, weights = torch.randn(9, 64).bfloat16(), torch.rand(9, 4).topk(2)[1], torch.rand(9, 2)
    with expert_calls() as calls:
        ours, wanted = experts(x, ids, weights), exact(x.float(), ids, weights)
    assert calls.call_count == 1
    assert ((ours - wanted).norm(dim=-1) < 2**-7 * wanted.norm(dim=-1)).all()
