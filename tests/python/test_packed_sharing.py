"""Weights between threads, processes and streams, and tensors whose memory has gone."""

import multiprocessing
import os
import threading

import pytest
import thinmm
import torch
from packed_weights import random_weight, refused, trained
from reference import normal


def two_versions(device):
    """Their outliers lie in different rows, so the lossless format's list of them moves."""
    versions = [trained(128, 4096, device, seed) for seed in (0, 1)]
    for rows, version in zip((slice(0, 8), slice(120, 128)), versions, strict=True):
        version[rows, ::64] *= torch.logspace(5, 20, 64, device=device).bfloat16()
    return versions


@pytest.fixture
def being_repacked(device):
    """A weight that another thread keeps switching between two versions, and those versions."""
    versions, done = two_versions(device), threading.Event()
    packed = thinmm.pack(versions[0])
    assert packed.format == "lossless"

    def switch():
        while not done.is_set():
            for version in versions:
                thinmm.repack(packed, version)

    thread = threading.Thread(target=switch)
    thread.start()
    yield packed, versions
    done.set()
    thread.join()


def test_a_call_during_a_repack_sees_the_old_weight_or_the_new(being_repacked, device):
    packed, versions = being_repacked
    x = normal(2, 4096, device=device)
    products = [thinmm.linear(x, thinmm.pack(version)) for version in versions]
    for _ in range(100):
        product, values = thinmm.linear(x, packed), thinmm.unpack(packed)
        assert any(torch.equal(product, each) for each in products)
        assert any(torch.equal(values, each) for each in versions)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("device", ["cpu"])
def test_a_child_forked_during_a_repack_has_a_whole_weight_and_can_repack_it(being_repacked):
    packed, versions = being_repacked

    def bits(tensor):
        return tensor.view(torch.int16).numpy().tobytes()

    def child():
        is_whole = bits(thinmm.unpack(packed)) in map(bits, versions)
        thinmm.repack(packed, versions[1])
        os._exit(not (is_whole and bits(thinmm.unpack(packed)) == bits(versions[1])))

    for _ in range(5):
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0


def send_products(weights, connection):
    x = torch.ones(1, 256, dtype=torch.bfloat16)
    connection.send([thinmm.linear(x.to(each.device), each).tolist() for each in weights])


def test_a_spawned_process_gets_the_weights_in_its_arguments(device):
    weights = [random_weight(name, 8, 256, device).packed for name in ("lossless", "fp8", "nvfp4")]
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=send_products, args=(weights, theirs))
    process.start()
    process.join()
    assert process.exitcode == 0
    send_products(weights, theirs)
    assert ours.recv() == ours.recv()


@pytest.mark.gpu
@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_another_stream_reads_is_not_reused_once_that_is_recorded(is_recorded):
    values, side = trained(4096, 4096, "cuda"), torch.cuda.Stream()
    torch.cuda.empty_cache()
    packed = thinmm.pack(values, "tiled")
    address, size = packed._storage.data_ptr(), packed.nbytes
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
    if is_recorded:
        packed.record_stream(side)
    del packed
    is_reused = torch.empty(size, dtype=torch.uint8, device="cuda").data_ptr() == address
    side.synchronize()
    assert is_reused != is_recorded


def test_only_pytorchs_streams_can_be_recorded():
    with refused("WRONG_FRAMEWORK"):
        thinmm.pack(thinmm.convert(normal(4, 8), "numpy")).record_stream(None)


def without_storage(*shape, device, bytes_left=0):
    whole = normal(8 + shape[0], *shape[1:], device=device).clone()
    view = whole[8:]
    whole.untyped_storage().resize_(bytes_left)
    return view


@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual", "norm", "out"])
def test_a_view_whose_storage_was_freed_is_refused(name, device):
    shapes = {"x": (2, 64), "weight": (16, 64), "bias": (16,), "norm": (64,)}
    shapes |= {"residual": (2, 16), "out": (2, 16)}
    arguments = {key: normal(*shape, device=device) for key, shape in shapes.items()}
    with refused("NO_PLAIN_MEMORY", f"^{name} is a tensor without storage"):
        thinmm.linear(**arguments | {name: without_storage(*shapes[name], device=device)})


@pytest.mark.parametrize("bytes_left", [0, 16])
def test_a_view_past_the_end_of_its_storage_is_not_packed(bytes_left, device):
    weight = without_storage(16, 64, device=device, bytes_left=bytes_left)
    scale = without_storage(16, 1, device=device, bytes_left=bytes_left)
    codes = torch.zeros(16, 64, dtype=torch.int8, device=device)
    packed = thinmm.pack(normal(16, 64, device=device))
    for attempt in (
        lambda: thinmm.pack(weight),
        lambda: thinmm.repack(packed, weight),
        lambda: thinmm.pack(codes, "int8", scale=scale),
    ):
        with refused("NO_PLAIN_MEMORY"):
            attempt()
