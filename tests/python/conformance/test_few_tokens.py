"""With very few tokens, the TMA fetches part of a tile, and some tactics fuse the norm."""

import math

import neighbours
import pytest
import thinmm
import torch
from problems import FORMATS, Values, assert_all, capture, in_format, run_every_tactic
from reference import expected

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("m", "k"), [(1, 8), (1, 16384), (2, 1096), (3, 5000), (4, 4160), (5, 256)]
)
def test_every_tactic_is_right_with_and_without_a_norm(m, k, format):
    source = Values("cuda", dtype=torch.float16 if m == 2 else torch.bfloat16)
    x, weight = source.integers(m, k + 8)[:, :k], in_format(format, source.integers(88, k), source)
    assert_all(*run_every_tactic(x, weight.argument), expected(x, weight.values))
    norm = {"norm": source.normal(k), "norm_eps": 0.25, "norm_offset": 1.0}
    x = x * torch.arange(1, m + 1, device="cuda")[:, None]
    results = run_every_tactic(x, weight.argument, out_dtype=torch.float32, **norm)
    assert_all(*results, expected(x, weight.values, **norm), exact=False)


@pytest.mark.parametrize("operand", ["x", "norm"])
def test_a_norm_s_operands_are_read_after_a_late_writer(operand):
    source = Values("cuda")
    weight = in_format("int4", source.integers(256, 2048), source)
    call = {"x": source.normal(1, 2048), "norm": source.normal(2048)}
    tactics, late = (
        thinmm.plan_linear(weight=weight.argument, **call).tactics,
        call[operand].clone(),
    )

    def run(tactic):
        late.fill_(math.nan)
        neighbours.copy(late, call[operand], late=True)
        return thinmm.linear(weight=weight.argument, tactic=tactic, **(call | {operand: late}))

    for tactic in tactics:
        run(tactic)  # Loads its kernel, which may wait for the device.
    graph, results = capture(lambda: [run(tactic) for tactic in tactics])
    graph.replay()
    assert_all(results, tactics, expected(weight=weight.values, **call), exact=False)
