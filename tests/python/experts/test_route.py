"""thinmm.route against float64, and against the routers of transformers."""

import importlib
import math

import pytest
import thinmm
import torch
from packed_weights import refused
from reference import normal

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def best(values, count):
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def expected(logits, top_k, score="softmax", renormalize=True, scale=1, groups=1, **rest):
    scores = SCORES[score](logits.double())
    merits = scores + rest.get("correction", 0)
    if groups > 1:
        grouped = merits.unflatten(-1, (groups, -1))
        ranked = grouped.topk(1 if rest.get("group_score") == "max" else 2).values.sum(-1)
        out = torch.ones_like(ranked).scatter(-1, best(ranked, rest["top_groups"]), 0).bool()
        merits = grouped.masked_fill(out[..., None], -math.inf).flatten(-2)
    ids = best(merits, top_k)
    weights = scores.gather(-1, ids)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    return ids, weights * scale * (rest["expert_scale"][ids] if "expert_scale" in rest else 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("experts", "top_k", "options"),
    [
        (8, 2, {}),
        (1, 1, {}),
        (128, 8, {"renormalize": False}),
        (128, 8, {"expert_scale": True}),
        (16, 1, {"score": "sigmoid", "renormalize": False}),
        (160, 6, {"groups": 8, "top_groups": 3, "group_score": "max", "renormalize": False}),
        (256, 8, {"score": "sigmoid", "correction": True, "groups": 8, "top_groups": 4}),
        (896, 16, {"score": "sigmoid", "correction": True, "scale": 2.5}),
        (256, 6, {"score": "sqrt_softplus", "correction": True, "scale": 1.5}),
        (4096, 256, {}),
    ],
)
def test_each_routing_chooses_and_weighs_as_float64_does(device, dtype, experts, top_k, options):
    vector = normal(experts, dtype=torch.float32, device=device) / 4
    options = {name: vector if value is True else value for name, value in options.items()}
    logits = normal(5, 3, experts, dtype=dtype, device=device).transpose(0, 1)
    ids, weights = thinmm.route(logits, top_k, **options)
    right_ids, right_weights = expected(logits, top_k, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert torch.equal(ids.long(), right_ids)
    torch.testing.assert_close(weights.double(), right_weights, rtol=2e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid"}, {"groups": 4, "top_groups": 2}])
def test_ties_go_to_the_lowest_index(device, options):
    logits = torch.zeros(2, 128, device=device)
    logits[0, 0], logits[1, [70, 37]] = -0.0, 1
    assert thinmm.route(logits, 3, **options)[0].tolist() == [
        [0, 1, 2],
        [37, 70, 32 if "groups" in options else 0],
    ]


def test_logits_decide_where_their_sigmoids_are_equal(device):
    logits = torch.tensor([30.0, 50, 40], device=device)
    assert thinmm.route(logits, 1, score="sigmoid")[0].tolist() == [1]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("groups", [1, 4])
def test_ids_are_valid_and_distinct_whatever_the_logits(device, score, groups):
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0])
    logits = torch.cat([odd[:, None].expand(4, 64), odd[normal(20, 64).abs().long().clamp(max=3)]])
    for correction in (None, torch.zeros(64, device=device)):
        options = {"score": score, "groups": groups, "correction": correction}
        for row in thinmm.route(logits.to(device), 16, **options)[0].tolist():
            assert len(set(row)) == 16
            assert set(row) <= set(range(64))


def test_nan_ranks_last(device):
    logits = torch.tensor([math.nan, -math.inf, 2], device=device)
    assert thinmm.route(logits, 3, score="sigmoid")[0].tolist() == [2, 1, 0]


def test_chosen_ids_only_get_their_weights(device):
    logits = normal(2, 8, dtype=torch.float32, device=device)
    chosen = torch.tensor([[5, 5, 1], [8, 2, -3]], device=device)
    ids, weights = thinmm.route(logits, 3, score="sqrt_softplus", chosen=chosen, scale=1.5)
    assert ids.tolist() == [[5, 5, 1], [-1, 2, -1]]
    scores = SCORES["sqrt_softplus"](logits[0])[chosen[0]]
    torch.testing.assert_close(weights[0], 1.5 * scores / scores.sum())
    assert weights[1].tolist() == [0, 1.5, 0]


CORRECTED = {"score": "sigmoid", "scale": 2.5}


@pytest.mark.parametrize(
    ("family", "router", "settings", "options"),
    [
        ("mixtral", "MixtralTopKRouter", {}, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": False}, {"renormalize": False}),
        ("gpt_oss", "GptOssTopKRouter", {}, {}),
        ("deepseek_v3", "DeepseekV3TopkRouter", {}, CORRECTED | {"groups": 8, "top_groups": 4}),
        ("deepseek_v4", "DeepseekV4TopKRouter", {}, {"score": "sqrt_softplus", "scale": 1.5}),
    ],
)
def test_it_agrees_with_a_familys_own_router(family, router, settings, options):
    transformers = pytest.importorskip("transformers")
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = transformers.AutoConfig.for_model(family, **settings)
    config.hidden_size = 32
    module = getattr(code, router)(config).requires_grad_(False)
    for seed, tensor in enumerate(module.state_dict().values()):
        tensor.copy_(normal(*tensor.shape, dtype=torch.float32, seed=seed) / 4)
    logits, own_weights, own_ids = module(normal(9, 32, dtype=torch.float32))
    correction = getattr(module, "e_score_correction_bias", None)
    ids, weights = thinmm.route(logits, own_ids.shape[-1], correction=correction, **options)
    torch.testing.assert_close(
        torch.zeros_like(logits).scatter(-1, ids.long(), weights),
        torch.zeros_like(logits).scatter(-1, own_ids, own_weights),
    )


def test_no_tokens(device):
    ids, weights = thinmm.route(torch.empty(0, 8, device=device), 2)
    assert ids.shape == weights.shape == (0, 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EXPERTS_SIZE", {"top_k": 9}),
        ("EXPERTS_SIZE", {"groups": 2, "top_groups": 3}),
        ("EXPERTS_SIZE", {"logits": torch.zeros(1).expand(4097)}),
        ("ROUTE_GROUPS", {"groups": 3}),
        ("ROUTE_GROUPS", {"groups": 8}),
        ("ROUTING_DTYPE", {"logits": torch.zeros(8).double()}),
        ("OPERAND_SHAPE", {"correction": torch.zeros(7)}),
        ("OPERAND_SHAPE", {"chosen": torch.zeros(3).int()}),
        ("OPTION_VALUE", {"top_k": 0}),
        ("OPTION_VALUE", {"scale": 0}),
        ("OPTION_VALUE", {"score": "tanh"}),
    ],
)
def test_refusals(name, options):
    with refused(name):
        thinmm.route(**{"logits": torch.zeros(8), "top_k": 2} | options)
