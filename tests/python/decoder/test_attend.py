"""thinmm.decoder.attend against float64."""

import math

import numpy as np
import pytest
import thinmm
import torch
from float64_decoder import assert_rounded, assert_within, attended, normed, rotated
from packed_weights import refused
from reference import normal
from thinmm.decoder import Attention, Norm, attend


class Case:
    """Every slot of the cache that must not be seen holds NaN."""

    def __init__(self, device, lengths, heads=4, kv_heads=2, head_dim=64, **options):
        dtype, batch = options.pop("dtype", torch.bfloat16), len(lengths)
        starts, capacity = options.pop("starts", [0] * batch), options.pop("capacity", None)
        capacity = capacity or max(lengths) + 3
        kind = {"dtype": dtype, "device": device}
        qkv = normal(batch, heads + 2 * kv_heads, head_dim, **kind)
        self.q, self.k, self.v = qkv.split([heads, kv_heads, kv_heads], 1)
        self.cache = normal(2, batch, kv_heads, capacity, head_dim, seed=1, **kind)
        self.attention = Attention(**options)
        for row, (length, start) in enumerate(zip(lengths, starts, strict=True)):
            first = max(start, length + 1 - min(self.attention.window or capacity, capacity))
            self.cache[:, row, :, torch.arange(length, first + capacity) % capacity] = math.nan
        self.lengths, self.starts = (
            torch.tensor(each, device=device) for each in (lengths, starts)
        )

    def run(self, **options):
        arrays = self.q, self.k, self.v, *self.cache, self.lengths
        return attend(*arrays, self.attention, starts=self.starts, **options)

    def check(self, positions=None, **options):
        before, attention = self.cache.clone(), self.attention
        out = self.run(positions=positions, **options)
        positions = self.lengths - self.starts if positions is None else positions
        q = rotated(normed(self.q, attention.q_norm), attention, positions)
        k = rotated(normed(self.k, attention.k_norm), attention, positions)
        new = slice(None), range(len(q)), slice(None), self.lengths % self.cache.shape[3]
        key, value = self.cache[new].unbind(1)
        assert_rounded(key, k, k.abs().amax(-1, keepdim=True))
        assert torch.equal(value, self.v)
        before[new] = self.cache[new]
        assert torch.equal(before.view(torch.int16), self.cache.view(torch.int16))
        wanted, size = attended(q.to(out.dtype), *self.cache, self.lengths, self.starts, attention)
        # A GPU rounds the shares too, and a query may round the other way than the reference's.
        assert_within(out, wanted, 2 * torch.finfo(out.dtype).eps * size)


def frequencies(count, device):
    return (1e4 ** -(torch.arange(count) / count)).to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [8, 64, 80, 128, 136, 256])
def test_every_head_size_and_short_length(device, dtype, head_dim):
    rotation = frequencies(head_dim // 2, device)
    lengths = [0, 1, 15, 16, 17, 127, 128, 129, 256, 300]
    Case(device, lengths, head_dim=head_dim, dtype=dtype, frequencies=rotation).check()


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (9, 3), (7, 1), (16, 2), (24, 2)])
@pytest.mark.parametrize("length", [40, 700])
def test_grouped_heads(device, heads, kv_heads, length):
    Case(device, [length], heads, kv_heads, sinks=normal(heads, device=device)).check()


OPTIONS = {
    "part of a head": lambda device: {"frequencies": frequencies(12, device), "rotary_scale": 1.3},
    "adjacent pairs": lambda device: {
        "frequencies": frequencies(16, device),
        "adjacent_pairs": True,
    },
    "norms": lambda device: {
        "q_norm": Norm(normal(64, device=device), 0.1),
        "k_norm": Norm(normal(64, dtype=torch.float32, device=device), 1e-6, 1.0),
        "frequencies": frequencies(32, device),
    },
    "scale and cap": lambda device: {"scale": 0.4, "cap": 3.0},
    "sinks": lambda device: {"sinks": 4 * normal(4, dtype=torch.float32, device=device)},
    "window": lambda device: {"window": 20},
    "window of one": lambda device: {"window": 1},
    "ring": lambda device: {"window": 33, "capacity": 33},
    "small ring": lambda device: {"capacity": 37},
    "long ring": lambda device: {"window": 590, "capacity": 600},
    "padding": lambda device: {"starts": [5, 3, 290, 17], "frequencies": frequencies(32, device)},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("static_cache", [False, True])
def test_each_option(device, name, static_cache):
    Case(device, [5, 32, 300, 1100], **OPTIONS[name](device)).check(static_cache=static_cache)


def test_far_positions_turn_by_the_float32_angle(device):
    positions = torch.tensor([0, 131071, 10_000_000], device=device)
    Case(device, [3, 3, 3], frequencies=frequencies(32, device)).check(positions)


@pytest.mark.parametrize("length", [255, 256, 257, 2049, 4100, 6000])
@pytest.mark.parametrize("batch", [1, 5])
def test_each_token_of_a_long_context_counts_once(device, length, batch):
    """With equal scores, and values that each mark one dimension, the result counts tokens."""
    case = Case(device, [length - 37 * row for row in range(batch)], 2, 1, 128, dtype=torch.float16)
    case.q.zero_()
    marks = torch.eye(128, device=device)[torch.arange(case.cache.shape[3]) % 128]
    case.cache[1] = case.cache[1] * 0 + marks
    case.check()


def test_scores_far_apart_do_not_overflow(device):
    Case(device, [700], scale=300.0).check()


def test_the_bits_repeat_and_do_not_depend_on_threads(device):
    case, results = Case(device, [3000, 900], 8, 2), []
    for threads in (1, 2, 0):
        thinmm.set_threads(threads)
        results.append(case.run())
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_no_length_leads_outside_the_cache(device):
    case = Case(device, [4, 4, 4], capacity=8)
    memory = torch.ones(3, *case.cache.shape, dtype=case.q.dtype, device=device)
    memory[0] = memory[2] = math.nan
    case.cache = memory[1]
    case.lengths = torch.tensor([-7, 2**62, 2**31 - 1], device=device)
    case.starts = torch.tensor([2**40, -(2**62), 5], device=device)
    assert case.run().isfinite().all() and memory[::2].isnan().all()


def test_numpy_arrays_and_an_empty_batch():
    q, cache = np.ones((1, 2, 8), np.float16), np.zeros((2, 1, 2, 4, 8), np.float16)
    assert (attend(q, q, 3 * q, *cache, np.zeros(1, np.int64)) == 3).all()
    assert attend(q[:0], q[:0], q[:0], *cache[:, :0], np.zeros(0, np.int64)).shape == (0, 2, 8)


WRONG = {
    "DECODER_DTYPE": lambda c: {"lengths": c.lengths.int()},
    "OPERAND_SHAPE": lambda c: {"values": c.cache[1, :, :, :5].contiguous()},
    "DECODER_LAYOUT": lambda c: {"keys": c.cache[0, :, :, :5]},
    "DECODER_TARGET": lambda c: {"values": c.cache[0]},
    "ATTENTION_HEADS": lambda c: {"q": c.q[:, :3]},
    "DIMENSION_COUNT": lambda c: {"attention": Attention(frequencies=frequencies(33, c.q.device))},
    "OPTION_VALUE": lambda c: {"attention": Attention(window=0)},
}


@pytest.mark.parametrize("name", WRONG)
def test_a_refused_call_writes_nothing(device, name):
    case = Case(device, [9, 4])
    before, (keys, values) = case.cache.clone(), case.cache
    arguments = {"q": case.q, "k": case.k, "v": case.v, "keys": keys, "values": values}
    with refused(name):
        attend(**arguments | {"lengths": case.lengths} | WRONG[name](case))
    assert torch.equal(before.view(torch.int16), case.cache.view(torch.int16))
