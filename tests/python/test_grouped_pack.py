"""Packing codes with groups, and stacks of experts in every format."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import thinmm
import torch
from packed_weights import (
    GROUPED,
    UNGROUPED,
    assert_holds,
    assert_same_bits,
    each_dtype,
    random_weight,
    refused,
    trained,
    with_outliers,
)
from reference import assert_close, expected, normal
from thinmm._formats import FORMATS

each_variant = pytest.mark.parametrize("variant", GROUPED)
every_variant = pytest.mark.parametrize("variant", GROUPED + UNGROUPED)
each_format = pytest.mark.parametrize("format", [n for n, f in FORMATS.items() if f.has_groups])


@each_variant
def test_what_was_packed_comes_back(device, variant):
    for n, k in [(1, 1), (7, 13), (16, 64), (33, 200), (130, 577), (5, 0), (0, 5)]:
        weight = random_weight(n=n, k=k, device=device, **variant)
        assert_holds(weight.packed, weight)


@each_variant
def test_rows_unpack_alone(device, variant):
    weight = random_weight(n=70, k=201, device=device, **variant)
    rows = torch.tensor([69, 0, 17, 17], device=device)
    assert_same_bits(thinmm.unpack(weight.packed, rows), weight.codes[rows])
    values = thinmm.unpack(weight.packed, rows.int(), dtype=torch.bfloat16)
    assert torch.equal(values, weight.values[rows].float().bfloat16())


@each_variant
def test_codes_and_parts_may_have_any_strides(device, variant):
    def scattered(array):
        if not torch.is_tensor(array):
            return array
        return array.t().contiguous().t() if array.dim() == 2 else array.repeat_interleave(2)[::2]

    weight = random_weight(n=33, k=328, device=device, **variant)
    parts = {name: scattered(part) for name, part in weight.parts.items()}
    assert_holds(thinmm.pack(scattered(weight.codes), weight.format, **parts), weight)


@each_variant
def test_it_is_at_most_3_percent_larger_than_what_was_given(device, variant):
    weight = random_weight(n=256, k=3840, device=device, **variant)
    given = [weight.codes, *(part for part in weight.parts.values() if torch.is_tensor(part))]
    assert weight.packed.nbytes <= 1.03 * sum(array.nbytes for array in given)


@every_variant
def test_a_stack_holds_each_expert(device, variant):
    weight = random_weight(n=36, k=201, device=device, experts=3, **variant)
    assert_holds(weight.packed, weight)
    rows = torch.tensor([35, 2], device=device)
    assert_same_bits(thinmm.unpack(weight.packed, rows), weight.codes[:, rows])
    x = normal(5, 201, device=device)
    for index in range(3):
        reference = expected(x, weight.values[index], magnitudes=weight.magnitudes[index])
        assert_close(thinmm.linear(x, weight.packed.expert(index)), reference)


@every_variant
@pytest.mark.parametrize("experts", [None, 2])
def test_repack_replaces_every_part_in_place(device, variant, experts):
    old, new = (
        random_weight(n=36, k=201, device=device, experts=experts, seed=seed, **variant)
        for seed in (0, 1)
    )
    address = old.packed._storage.data_ptr()
    arrays = {name: part for name, part in new.parts.items() if torch.is_tensor(part)}
    thinmm.repack(old.packed, new.codes, **arrays)
    assert old.packed._storage.data_ptr() == address
    assert_holds(old.packed, new)


@every_variant
@pytest.mark.parametrize("experts", [None, 2])
def test_copies_pickles_and_moves_keep_every_part(device, variant, experts):
    weight = random_weight(n=20, k=201, device=device, experts=experts, **variant)
    packed, file = weight.packed, io.BytesIO()
    torch.save(packed, file)
    for twin in (
        copy.deepcopy(packed),
        pickle.loads(pickle.dumps(packed)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        packed.to("cpu").to(device),
        thinmm.pack(thinmm.unpack(packed), packed.format, **packed.parts()),
    ):
        assert_holds(twin, weight)
        assert twin.group_size == packed.group_size


def test_each_expert_may_have_its_own_group_index(device):
    experts = [random_weight("int4", 8, 256, device, act_order=True, seed=s) for s in (0, 1)]
    parts = {n: torch.stack([e.parts[n] for e in experts]) for n in ("scale", "group_index")}
    packed = thinmm.pack(torch.stack([expert.codes for expert in experts]), "int4", **parts)
    for index, expert in enumerate(experts):
        assert_holds(packed.expert(index), expert)


def test_one_expert_that_does_not_compress_makes_the_stack_tiled(device):
    stack = trained(3 * 32, 512, device).view(3, 32, 512)
    assert thinmm.pack(stack).format == "lossless"
    stack[2] *= torch.logspace(-15, 15, 512, device=device).bfloat16()
    packed = thinmm.pack(stack)
    assert packed.format == "tiled"
    assert_same_bits(thinmm.unpack(packed), stack)


def test_a_stack_keeps_all_its_values_if_its_last_expert_does_not_fit(device):
    old, new = (trained(3 * 32, 512, device, seed).view(3, 32, 512) for seed in (0, 1))
    old[1] = with_outliers(old[1])
    packed = thinmm.pack(old)
    new[2] *= torch.logspace(-15, 15, 512, device=device).bfloat16()
    with refused("REPACK_NO_ROOM"):
        thinmm.repack(packed, new)
    assert_same_bits(thinmm.unpack(packed), old)


@pytest.mark.parametrize(
    ("k", "groups", "given", "found"),
    [(256, 2, None, 128), (256, 8, None, 32), (200, 1, None, 224), (200, 2, 128, 128),
     (200, 1, -1, 224), (200, 1, 200, 224), (64, 1, 128, 64)],
)  # fmt: skip
def test_the_group_size_follows_from_the_scale_unless_a_group_is_partial(k, groups, given, found):
    codes, scale = torch.zeros(4, k, dtype=torch.int8), torch.ones(4, groups)
    assert thinmm.pack(codes, "int8", scale=scale, group_size=given).group_size == found


def test_one_value_stands_for_a_whole_part(device):
    codes = torch.full((2, 4, 32), 0x21, dtype=torch.uint8, device=device)
    half = torch.tensor(0.5, device=device)
    e4m3_twos = torch.full((2, 4, 4), 0x40, dtype=torch.uint8, device=device)
    for format, parts, pair in [
        ("int4", {"scale": half, "zero": 3}, [-1, -0.5]),
        ("int4", {"scale": half.expand(2, 4), "offset": half}, [1, 1.5]),
        ("nvfp4", {"scale": e4m3_twos, "row_scale": 0.25}, [0.25, 0.5]),
        ("nvfp4", {"scale": e4m3_twos, "row_scale": half.expand(2)}, [0.5, 1]),
        ("nvfp4", {"scale": e4m3_twos}, [1, 2]),
    ]:
        values = thinmm.unpack(thinmm.pack(codes, format, **parts), dtype=torch.float32)
        assert values.tolist() == [[pair * 32] * 4] * 2


def test_zero_points_may_come_in_any_integer_dtype(device):
    weight = random_weight("int4", 8, 256, device, zero="integer")
    for dtype in (torch.int8, torch.int32, torch.int64):
        parts = weight.parts | {"zero": weight.parts["zero"].to(dtype)}
        assert_holds(thinmm.pack(weight.codes, "int4", **parts), weight)


def test_a_group_index_that_moves_no_column_is_not_kept(device):
    weight = random_weight("int4", 8, 256, device)
    in_order = torch.arange(256, device=device) // 128
    packed = thinmm.pack(weight.codes, "int4", group_index=in_order, **weight.parts)
    assert packed.group_index is None
    with refused("REPACK_MISMATCH", "group_index"):
        thinmm.repack(packed, weight.codes, group_index=in_order.flip(0), **weight.parts)


@pytest.mark.parametrize("framework", ["numpy", "jax", "mlx"])
@each_format
def test_other_frameworks_pack_the_same_values(framework, format):
    pytest.importorskip(framework)
    weight = random_weight(format, 8, 64, dtype=torch.float16, group_size=32)
    if FORMATS[format].group_size:
        weight.parts["scale"] = weight.parts["scale"].view(torch.uint8)
    parts = {n: thinmm.convert(p, framework) for n, p in weight.parts.items() if torch.is_tensor(p)}
    packed = copy.deepcopy(thinmm.pack(thinmm.convert(weight.codes, framework), format, **parts))
    values = thinmm.unpack(packed, dtype=np.float32)
    assert torch.equal(thinmm.convert(values, "torch"), weight.values.float())


# The root mean square error, over the weight's, of scaling each group by its largest value.
NAIVE_ERROR = {"int4": 0.118, "int8": 0.0066, "mxfp4": 0.116, "nvfp4": 0.095}


@each_dtype
@each_format
def test_rounding_errs_no_more_than_plain_scaling_would(device, format, dtype):
    weight = trained(64, 1024, device).to(dtype)
    packed = thinmm.pack(weight, format, quantize=True)
    assert packed.group_size == (FORMATS[format].group_size or 128)
    error = thinmm.unpack(packed, dtype=torch.float32) - weight
    assert error.norm() / weight.float().norm() < NAIVE_ERROR[format]
    thinmm.repack(packed, -weight)
    error = thinmm.unpack(packed, dtype=torch.float32) + weight
    assert error.norm() / weight.float().norm() < NAIVE_ERROR[format]


@each_format
def test_rounding_marks_only_the_groups_that_are_not_finite(device, format):
    weight = trained(4, 256, device)
    weight[0], weight[1, 0], weight[2, 255] = 0, math.inf, math.nan
    packed = thinmm.pack(weight, format, quantize=True)
    values, size = thinmm.unpack(packed, dtype=torch.float32), packed.group_size
    spoilt = (~weight.isfinite()).view(4, -1, size).any(-1).repeat_interleave(size, 1)
    assert torch.equal(values.isnan(), spoilt)
    assert not values[0].any()


@pytest.mark.gpu
@each_dtype
@each_format
def test_every_device_rounds_alike(format, dtype):
    weight = (trained(2 * 70, 585) * torch.logspace(-6, 3, 140)[:, None]).to(dtype).view(2, 70, 585)
    for group_size in [None] if FORMATS[format].group_size else [32, 128, -1]:
        on_cpu, on_gpu = (
            thinmm.pack(weight.to(device), format, quantize=True, group_size=group_size)
            for device in ("cpu", "cuda")
        )
        assert_same_bits(on_gpu.scale.cpu(), on_cpu.scale)
        assert_same_bits(thinmm.unpack(on_gpu).cpu(), thinmm.unpack(on_cpu))
        assert torch.equal(*(thinmm.unpack(p, dtype="float32").cpu() for p in (on_cpu, on_gpu)))


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


def bytes_of(*shape, value=1):
    return torch.full(shape, value, dtype=torch.uint8)


SHUFFLED = torch.arange(256) % 2
REFUSALS = [
    ("PACK_SCALE_MISSING", "int4 codes", {"scale": None}),
    ("PACK_DTYPE", "int32.*uint8, two to a byte", {"weight": ones(8, 32, dtype=torch.int32)}),
    ("PACK_DTYPE", "int8", {"weight": ones(8, 128, dtype=torch.int8)}),
    ("PACK_NEEDS_QUANTIZE", "as int4", {"weight": ones(8, 256)}),
    ("PACK_OPTION_UNUSED", "scale", {"weight": ones(8, 256), "quantize": True}),
    ("PACK_OPTION_UNUSED", "row_scale", {"row_scale": 2.0}),
    ("PACK_OPTION_UNUSED", "only one", {"zero": 8, "offset": ones(8, 2)}),
    ("PACK_OPTION_UNUSED", "zero", {"format": "mxfp4", "scale": bytes_of(8, 8), "zero": 8}),
    (
        "PACK_PART_SHAPE",
        r"\[2, 8\].*\[8, 256\].*\[8, 2\]",
        {"scale": ones(2, 8), "group_size": 128},
    ),
    ("PACK_PART_SHAPE", r"\[8, 16\].*\[8, 8\]", {"format": "mxfp4", "scale": bytes_of(8, 16)}),
    ("PACK_PART_SHAPE", r"zero has shape \[8, 1\].*\[8, 2\]", {"zero": bytes_of(8, 1)}),
    ("PACK_PART_SHAPE", r"\[8, 2\].*\[3, 8, 256\]", {"weight": bytes_of(3, 8, 128)}),
    ("PACK_PART_SHAPE", r"group_index.*\[128\].*\[256\]", {"group_index": SHUFFLED[:128]}),
    ("PACK_GROUPS", r"\[8, 3\].*\[8, 256\]", {"scale": ones(8, 3)}),
    ("PACK_GROUPS", "16 groups", {"scale": ones(8, 16)}),
    ("PACK_SCALE_DTYPE", "scale has dtype float64", {"scale": ones(8, 2, dtype=torch.float64)}),
    ("PACK_SCALE_DTYPE", "float8_e4m3fn", {"format": "nvfp4", "scale": ones(8, 16)}),
    ("PACK_SCALE_DTYPE", "offset.*pass float16", {"offset": ones(8, 2, dtype=torch.float32)}),
    ("PACK_SCALE_DTYPE", "zero has dtype float16", {"zero": ones(8, 2)}),
    ("PACK_ZERO_RANGE", "is 17", {"zero": bytes_of(8, 2, value=17)}),
    ("PACK_ZERO_RANGE", "is -1", {"zero": -ones(8, 2, dtype=torch.int8)}),
    ("PACK_GROUP_INDEX", "column 1 in group 2.*not exist", {"group_index": 2 * SHUFFLED}),
    ("PACK_GROUP_INDEX", "column 1 in group -1", {"group_index": -SHUFFLED}),
    ("PACK_GROUP_INDEX", "column 128 in group 0.*full", {"group_index": 0 * SHUFFLED}),
    ("OPTION_VALUE", "group_size cannot be 48", {"group_size": 48}),
    ("OPTION_VALUE", "group_size cannot be 0", {"group_size": 0}),
    (
        "OPTION_VALUE",
        "32 for mxfp4",
        {"format": "mxfp4", "scale": bytes_of(8, 8), "group_size": 128},
    ),
    ("OPTION_VALUE", "k cannot be 254", {"k": 254}),
    ("PACK_SHAPE", r"\[0, 8, 128\]", {"weight": bytes_of(0, 8, 128)}),
]


def arguments_with(changes, device):
    given = {"weight": bytes_of(8, 128), "format": "int4", "scale": ones(8, 2)} | changes
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in given.items()}


@pytest.mark.parametrize(("name", "words", "changes"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_parts_that_do_not_fit_are_refused_with_their_shapes(device, name, words, changes):
    with refused(name, words):
        thinmm.pack(**arguments_with(changes, device))


@pytest.mark.parametrize(
    ("name", "words", "changes"),
    [
        ("REPACK_MISMATCH", r"\[8, 64\].*\[8, 128\]", {"weight": bytes_of(8, 64)}),
        ("REPACK_MISMATCH", "float32.*float16", {"scale": ones(8, 2, dtype=torch.float32)}),
        ("REPACK_MISMATCH", "a fixed zero.*zero points", {"zero": None}),
        ("REPACK_MISMATCH", "64.*128", {"scale": ones(8, 4), "zero": 1, "group_size": 64}),
        ("REPACK_MISMATCH", "in order", {"group_index": None}),
        ("PACK_ZERO_RANGE", "is 200", {"zero": 200}),
        ("PACK_GROUP_INDEX", "full", {"group_index": 0 * SHUFFLED}),
    ],
)
def test_a_refused_repack_keeps_the_old_values(device, name, words, changes):
    old = random_weight("int4", 8, 256, device, dtype=torch.float16, zero="integer", act_order=True)
    new = arguments_with({"zero": 1, "group_index": SHUFFLED} | changes, device)
    del new["format"]
    with refused(name, words):
        thinmm.repack(old.packed, **new)
    assert_holds(old.packed, old)
