"""A packed weight's life: its memory, copies, moves, graphs and repacking."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import thinmm
import torch
from packed_weights import (
    assert_same_bits,
    fp8_checkpoint,
    random_bits,
    refused,
    trained,
    with_outliers,
)
from reference import assert_close, expected, normal
from thinmm._capture import garbage_kept

KINDS = ["lossless", "tiled", "quantized", "tensor", "channel", "block"]


def values_of(kind, device, seed=0):
    """What `pack` and `repack` are given."""
    if kind in ("lossless", "tiled", "quantized"):
        return trained(200, 520, device, seed), None
    return fp8_checkpoint(200, 520, kind, device, seed=seed)[:2]


def make(kind, device, seed=0):
    weight, scale = values_of(kind, device, seed)
    format = kind if kind in ("lossless", "tiled") else "fp8"
    return thinmm.pack(weight, format, scale=scale, quantize=kind == "quantized")


def assert_same_weight(a, b):
    assert (a.format, a.shape, a.dtype) == (b.format, b.shape, b.dtype)
    assert_same_bits(thinmm.unpack(a).cpu(), thinmm.unpack(b).cpu())
    if a.format == "fp8":
        assert_same_bits(a.scale.cpu(), b.scale.cpu())


def through_torch_save(packed):
    file = io.BytesIO()
    torch.save(packed, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(packed):
    return pickle.loads(pickle.dumps(packed))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, through_pickle, through_torch_save]
)
def test_a_copy_is_exact_and_independent(device, kind, duplicate):
    packed = make(kind, device)
    twin = duplicate(packed)
    assert twin.device == packed.device
    assert_same_weight(twin, packed)
    weight, scale = values_of(kind, device, seed=5)
    thinmm.repack(twin, weight, scale=scale)
    assert_same_weight(twin, make(kind, device, seed=5))
    assert_same_weight(packed, make(kind, device))


def test_a_pickle_holds_the_ordinary_values(device):
    weight = trained(64, 256, device)
    assert weight.cpu().view(torch.uint8).numpy().tobytes() in pickle.dumps(thinmm.pack(weight))


@pytest.mark.parametrize("kind", KINDS)
def test_it_moves_between_devices(device, kind):
    packed = make(kind, "cpu")
    moved = packed.to(device)
    assert moved.device.type == device
    assert_same_weight(moved, packed)
    assert_same_weight(moved.to("cpu"), packed)


@pytest.mark.parametrize(
    ("framework", "place"),
    [
        ("numpy", "cpu"),
        ("mlx", "cpu"),
        ("jax", "cpu"),
        pytest.param("jax", "cuda", marks=pytest.mark.gpu),
        pytest.param("cupy", "cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("format", ["lossless", "fp8"])
def test_other_frameworks_get_their_own_arrays_back(framework, place, format):
    pytest.importorskip(framework)
    tensors = [trained(40, 200, place, seed) for seed in range(2)]
    first, second = (thinmm.convert(tensor, framework, copy=True) for tensor in tensors)
    packed = through_pickle(thinmm.pack(first, format, quantize=format == "fp8"))
    thinmm.repack(packed, second)
    assert type(thinmm.unpack(packed)) is type(first)
    assert thinmm.unpack(packed).dtype == packed.dtype
    rows = torch.tensor([39, 2], dtype=torch.int32, device=place)
    found = thinmm.unpack(packed, thinmm.convert(rows, framework), dtype="bfloat16")
    reference = thinmm.pack(tensors[1], format, quantize=format == "fp8")
    assert_same_bits(
        thinmm.convert(found, "torch"), thinmm.unpack(reference, rows, dtype="bfloat16")
    )


def test_it_keeps_no_hold_on_its_source(device):
    weight = trained(64, 256, device)
    packed, source = thinmm.pack(weight), weakref.ref(weight)
    weight.zero_()
    del weight
    assert source() is None
    assert_same_bits(thinmm.unpack(packed), trained(64, 256, device))


@pytest.mark.gpu
def test_its_memory_is_the_frameworks_and_packing_needs_no_more():
    weight = trained(1024, 2048, "cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()

    def requested(when):  # `memory_allocated` also counts the rest of a reused block.
        return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]

    before = requested("current")
    packed = thinmm.pack(weight)
    assert requested("current") - before == packed.nbytes
    assert requested("peak") - before <= packed.nbytes + 512
    del packed
    assert requested("current") == before


@pytest.mark.gpu
def test_any_stream_may_use_it_once_pack_has_returned():
    source, x = trained(1024, 1024, "cuda"), normal(2, 1024, device="cuda")
    weight = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        packed = thinmm.pack(weight.copy_(source), "tiled")
    assert_close(thinmm.linear(x, packed), expected(x, source))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_captured_graph_sees_repacked_values(kind):
    packed, x = make(kind, "cuda"), normal(4, 520, device="cuda")
    rows = torch.tensor([0, 199], device="cuda")

    def step(weight):
        return thinmm.linear(x, weight), thinmm.unpack(weight, rows, dtype=torch.bfloat16)

    step(packed)
    graph = torch.cuda.CUDAGraph()
    with garbage_kept(), torch.cuda.graph(graph):
        results = step(packed)
        with refused("PACK_IN_GRAPH"):
            thinmm.pack(x)
    weight, scale = values_of(kind, "cuda", seed=5)
    if kind == "lossless":  # Other exponents, and exceptions in other places.
        weight = with_outliers(weight * 2.0**12)
    thinmm.repack(packed, weight, scale=scale)
    graph.replay()
    fresh = thinmm.pack(weight, packed.format, scale=scale, quantize=kind == "quantized")
    for result, wanted in zip(results, step(fresh), strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("kind", ["lossless", "block"])
def test_compiled_code_sees_repacked_values(device, kind):
    packed, x = make(kind, device), normal(4, 520, device=device)
    rows = torch.tensor([0, 199], device=device)

    def step(x, weight):
        return thinmm.linear(x, weight), thinmm.unpack(weight, rows, dtype=torch.bfloat16)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    compiled(x, packed)
    weight, scale = values_of(kind, device, seed=5)
    thinmm.repack(packed, weight, scale=scale)
    for result, wanted in zip(compiled(x, packed), step(x, make(kind, device, 5)), strict=True):
        assert_same_bits(result, wanted)


def test_spare_room_takes_values_with_more_exceptions(device):
    packed = thinmm.pack(torch.zeros(512, 1024, dtype=torch.bfloat16, device=device))
    size, weight = packed.nbytes, with_outliers(trained(512, 1024, device))
    thinmm.repack(packed, weight)
    assert (packed.format, packed.nbytes) == ("lossless", size)
    assert_same_bits(thinmm.unpack(packed), weight)


def test_values_that_do_not_fit_leave_the_old_ones(device):
    weight, x = with_outliers(trained(256, 512, device)), normal(3, 512, device=device)
    packed = thinmm.pack(weight)
    before = thinmm.linear(x, packed)
    with refused("REPACK_NO_ROOM", f"has {packed.nbytes}"):
        thinmm.repack(packed, random_bits(256, 512, device))
    assert_same_bits(thinmm.unpack(packed), weight)
    assert_same_bits(thinmm.linear(x, packed), before)


def test_repacking_refuses_values_of_another_form(device):
    lossless, blocks = make("lossless", device), make("block", device)
    weight, (codes, row_scales) = trained(200, 520, device), values_of("channel", device)
    for name, match, packed, values, options in [
        ("REPACK_MISMATCH", r"shape \[520, 200\]", lossless, weight.t(), {}),
        ("REPACK_MISMATCH", "dtype float16", lossless, weight.half(), {}),
        ("REPACK_MISMATCH", "per channel.*per block", blocks, codes, {"scale": row_scales}),
        ("REPACK_MISMATCH", "per channel.*per block", blocks, weight, {"quantize": True}),
        ("PACK_NEEDS_QUANTIZE", None, blocks, weight, {}),
        ("PACK_SCALE_MISSING", None, blocks, codes, {}),
    ]:
        with refused(name, match):
            thinmm.repack(packed, values, **options)
    assert_same_weight(lossless, make("lossless", device))
    assert_same_weight(blocks, make("block", device))


@pytest.mark.gpu
def test_operands_on_another_device_are_refused():
    packed, (codes, scale) = make("lossless", "cuda"), values_of("block", "cuda")
    for call in (
        lambda: thinmm.repack(packed, trained(200, 520)),
        lambda: thinmm.unpack(packed, torch.tensor([0])),
        lambda: thinmm.pack(codes, "fp8", scale=scale.cpu()),
    ):
        with refused("DEVICE_MISMATCH"):
            call()
