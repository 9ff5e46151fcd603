"""What only a GPU has: tactics, captured graphs and dependent launch."""

import itertools
import math
from pathlib import Path

import pytest
import thinmm
import torch
from expert_layers import FORMATS, Layer
from packed_weights import assert_same_bits
from reference import assert_close, assert_exact

pytestmark = pytest.mark.gpu

# Warps in a team, slices and crews.
ARRANGEMENTS = [(1, 1, 8), (1, 2, 3), (1, 3, 1), (2, 2, 2), (4, 1, 2), (8, 1, 1), (2, 2, 4)]


@pytest.mark.parametrize("format", ["plain", "lossless", "fp8 blocks", "int4", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 6, 50])
def test_every_kind_of_tactic_gives_the_exact_sum(format, tokens):
    layer = Layer("cuda", format, 6, 328, 264, None, "relu", biased=True, exact=True)
    inputs = layer.inputs(tokens)
    reference, ran = layer.expected(*inputs), 0
    for (panels, tile), (team, slices, crews), adds_slots in itertools.product(
        [(1, 3), (1, 8), (1, 16), (1, 24), (2, 8), (2, 24)], ARRANGEMENTS, (0, 1)
    ):
        name = f"u{panels}_p{team}_k{slices}_c{crews}_t{tile}_b1_m1_s4_a"
        try:
            result = layer.run(*inputs, tactic=f"{name}0+{name}{adds_slots}", out_dtype="float32")
        except thinmm.Error as refusal:
            assert thinmm.explain(refusal).name == "EXPERTS_TACTIC"  # Too little shared memory.
            continue
        assert_exact(result, reference)
        ran += 1
    assert ran >= 20
    assert_exact(layer.run(*inputs, tactic="sorted", out_dtype="float32"), reference)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_groups_in_every_format(format, dtype):
    """Hopper multiplies these by warpgroups, of which some reach past the weight's last panel."""
    if format == "lossless" and dtype == torch.float16:
        pytest.skip("lossless weights are bfloat16")
    layer = Layer("cuda", format, 4, 416, 288, dtype=dtype, biased=True)
    x, ids, weights = layer.inputs(70)
    reference = layer.expected(x, ids, weights)
    is_lean = format in ("int4 g64 offsets", "int8 g32") or (format, dtype) == ("mxfp4", torch.half)
    two_panels = [] if is_lean else ["u2_p4_k1_c2_t32"]
    most = 32 if thinmm.devices()[1].capability == 90 else 16  # For one panel, without wgmma.
    for shape in (f"u1_p8_k1_c1_t{most}", f"u1_p4_k2_c1_t{most}", *two_panels):
        name = f"{shape}_b1_m1_s4_a0"
        assert_close(layer.run(x, ids, weights, tactic=f"{name}+{name}"), reference)


@pytest.mark.parametrize("format", ["plain", "int4"])
def test_crews_that_take_many_items(format):
    layer = Layer("cuda", format, 300, 1024, 128)
    for tokens, crowded in itertools.product((16, 128), (False, True)):
        x, ids, weights = layer.inputs(tokens, top_k=8)
        ids = ids[:1].expand(tokens, -1) if crowded else ids
        assert_close(layer.run(x, ids, weights), layer.expected(x, ids, weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [32, 1056])  # Only the first reads x in place.
def test_sorted_rows_give_the_same_bits_in_pieces_and_by_elements(dtype, width):
    layer = Layer("cuda", hidden=2056, width=width, dtype=dtype)
    x, ids, weights = layer.inputs(300, top_k=5)
    result = layer.run(x, ids, weights, residual=x)
    assert_close(result, layer.expected(x, ids, weights, residual=x))
    strided = x.T.contiguous().T
    assert_same_bits(layer.run(strided, ids, weights, residual=strided), result)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("experts", "tokens"), [(40, 90), (6, 70), (5, 500)])
def test_narrow_experts_read_their_tokens_from_x(format, experts, tokens):
    """Groups of each size, a k that wraps the ring and ends within a line, and NaN around x."""
    hidden = 2088 if format in ("plain", "tiled", "lossless", "fp8") else 2080
    layer = Layer("cuda", format, experts, hidden, 64)
    x, ids, weights = layer.inputs(tokens, top_k=3)
    ids[::7, 1] = -1
    padded = x.new_full((tokens, hidden + 64), math.nan)
    padded[:, 8 : 8 + hidden] = x
    tactic = None if format == "int4 act-order" else "sorted"
    result = layer.run(padded[:, 8 : 8 + hidden], ids, weights, tactic=tactic)
    assert_close(result, layer.expected(x, ids, weights))


@pytest.mark.parametrize("tokens", [1, 16, 400])
def test_one_captured_graph_serves_every_routing(tokens):
    layer = Layer("cuda", "lossless", experts=32)
    x = layer.inputs(tokens)[0]
    logits = layer.draw(tokens, 32)

    def step():
        ids, weights = thinmm.route(logits, 3)
        return ids, weights, layer.run(x, ids, weights)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids, weights, result = step()
    for new in (layer.draw(tokens, 32, seed=1), torch.zeros_like(logits)):
        logits.copy_(new)
        graph.replay()
        assert_close(result, layer.expected(x, ids, weights))


@pytest.mark.parametrize("tokens", [1, 16, 400])
def test_a_chain_of_dependent_launches_gives_the_bits_of_ordinary_ones(tokens):
    """Each layer's logits, x and residual come from the kernels just before, still running."""
    layer = Layer("cuda", "plain", 16, 1024, 256)
    router, first = layer.draw(16, 1024) / 32, layer.draw(tokens, 1024)

    def chain(pdl):
        x = first
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(6):
                ids, weights = thinmm.route(thinmm.linear(x, router, pdl=pdl), 4, pdl=pdl)
                x = layer.run(x, ids, weights / 4, residual=x, pdl=pdl)
                x = layer.run(x, ids, weights, pdl=pdl)
        graph.replay()
        return x.clone()

    layer.run(*layer.inputs(tokens))
    ordinary = chain(False)
    assert ordinary.isfinite().all()
    assert_same_bits(chain(True), ordinary)


@pytest.mark.parametrize("tokens", [4, 16, 400])
def test_every_operand_is_read_after_a_writer_that_lets_the_call_start_first(tokens, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "conformance")
    import neighbours

    layer = Layer("cuda", biased=True)
    fresh = dict(zip(("x", "ids", "weights"), layer.inputs(tokens, top_k=4), strict=True))
    fresh |= {"gate_up": layer.gate_up, "down": layer.down, "residual": fresh["x"], **layer.biases}
    right = thinmm.experts(**fresh)
    for name, values in fresh.items():
        late = torch.full_like(values, -1 if name == "ids" else math.nan)
        neighbours.copy(late, values, late=True)
        assert_same_bits(thinmm.experts(**fresh | {name: late}), right)

    logits = layer.draw(tokens, 16)
    right, late = thinmm.route(logits, 4)[1], torch.full_like(logits, math.nan)
    neighbours.copy(late, logits, late=True)
    assert_same_bits(thinmm.route(late, 4)[1], right)
