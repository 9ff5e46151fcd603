"""The decoder's kernels start while their predecessor is still at work."""

import math

import neighbours
import pytest
import thinmm
import torch
from problems import capture
from reference import normal
from thinmm import decoder

pytestmark = pytest.mark.gpu

BATCH = 160  # So many that no context is split, and no workspace is cleared between the kernels.


def after_late_writer(work, arrays, name, spoiled=math.nan):
    """Runs `work` on an array that is spoiled until after the kernel has started."""
    work(**arrays)  # Loads the kernel, which may wait for the device.
    late = torch.empty_like(arrays[name])

    def race():
        late.fill_(spoiled)
        neighbours.copy(late, arrays[name], late=True)
        return work(**arrays | {name: late})

    race()
    graph, result = capture(race)  # Launched from Python, the kernel could come too late itself.
    graph.replay()
    torch.cuda.synchronize()
    return result


@pytest.fixture
def heads():
    names = {"q": (8,), "k": (2,), "v": (2,), "keys": (2, 64), "values": (2, 64)}
    arrays = {
        name: normal(BATCH, *shape, 64, device="cuda", seed=seed)
        for seed, (name, shape) in enumerate(names.items())
    }
    return arrays | {"lengths": torch.full((BATCH,), 50, device="cuda")}


@pytest.mark.parametrize("name", ["q", "k", "v", "keys", "values", "lengths"])
def test_attention_reads_after_a_late_writer(heads, name):
    heads["static_cache"] = name in ("q", "k", "v")
    result = after_late_writer(decoder.attend, heads, name, 3 if name == "lengths" else math.nan)
    assert torch.equal(result, decoder.attend(**heads))


def test_a_false_promise_about_the_cache_shows_that_attention_starts_early(heads):
    if thinmm.devices()[1].capability < 90:
        pytest.skip("needs dependent launch")
    assert after_late_writer(decoder.attend, heads | {"static_cache": True}, "keys").isnan().any()


@pytest.mark.parametrize("name", ["x", "weight", "factors", "residual"])
def test_rescaling_reads_after_a_late_writer(name):
    def work(weight, **arrays):
        return decoder.rescale(norm=decoder.Norm(weight), **arrays)

    arrays = dict(zip(("x", "factors", "residual"), normal(3, 4, 512, device="cuda"), strict=True))
    arrays["weight"] = normal(512, device="cuda")
    assert torch.equal(after_late_writer(work, arrays, name), work(**arrays))


def test_a_step_starts_after_a_late_write_to_a_plain_weight():
    hidden, lengths = normal(1, 256, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")
    fresh, logits = normal(512, 256, device="cuda"), torch.empty(1, 512, device="cuda")
    weight, tokens = fresh.clone(), torch.ones_like(lengths)
    model = decoder.Decoder([], normal(4, 256, device="cuda"), head=decoder.Linear(weight))
    step = decoder.Step(model, hidden, lengths, tokens=tokens, logits=logits)
    step.run()
    wanted = logits.clone()
    weight.fill_(math.nan)
    neighbours.copy(weight, fresh, late=True)
    step.run()
    assert torch.equal(logits, wanted)
