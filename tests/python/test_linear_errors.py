import gc
import re
import sys
import weakref

import pytest
import thinmm
import torch
from reference import normal


def ones(*shape, dtype=torch.bfloat16):
    return lambda device: torch.ones(shape, dtype=dtype, device=device)


# What replaces arguments of a valid call with x [2, 8] and weight [4, 8], and what it then raises.
REFUSALS = [
    *(
        (
            {"x": ones(2, 8, dtype=getattr(torch, name))},
            TypeError,
            "TMM0203",
            f"x has dtype {name},",
        )
        for name in ("float32", "float64", "int16", "bool", "float8_e4m3fn")
    ),
    (
        {"weight": ones(4, 8, dtype=torch.float16)},
        TypeError,
        "TMM0204",
        "float16, but x has bfloat16",
    ),
    (
        {"weight": ones(4, 8, dtype=torch.float8_e4m3fn)},
        TypeError,
        "TMM0205",
        'pack(weight, "fp8", scale=',
    ),
    ({"bias": ones(4, dtype=torch.float16)}, TypeError, "TMM0206", "bias cannot be float16"),
    ({"residual": ones(2, 4, dtype=torch.int32)}, TypeError, "TMM0206", "residual cannot be int32"),
    ({"out": ones(2, 4, dtype=torch.float16)}, TypeError, "TMM0206", "out cannot be float16"),
    (
        {"out": None, "out_dtype": torch.float64},
        TypeError,
        "TMM0206",
        "out_dtype cannot be float64",
    ),
    ({"out_dtype": torch.float32}, TypeError, "TMM0222", "bfloat16, but out_dtype is float32"),
    ({"x": ones()}, ValueError, "TMM0207", "x has shape []"),
    ({"weight": ones(1, 4, 8)}, ValueError, "TMM0207", "weight has shape [1, 4, 8]"),
    ({"weight": ones(8, 4)}, ValueError, "TMM0208", "[2, 8] and weight has [8, 4]"),
    ({"bias": ones(1, 4)}, ValueError, "TMM0210", "[1, 4], but this call needs [4]"),
    ({"residual": ones(4)}, ValueError, "TMM0210", "[4], but this call needs [2, 4]"),
    ({"gate": "halves"}, ValueError, "TMM0210", "out has shape [2, 4], but this call needs [2, 2]"),
    ({"weight": ones(5, 8), "gate": "halves"}, ValueError, "TMM0211", "n is 5"),
    ({"activation": "swish"}, ValueError, "TMM0219", "activation cannot be 'swish'"),
    ({"activation": "relu\0"}, ValueError, "TMM0219", r"'relu\x00'"),
    ({"activation": "\ud800"}, ValueError, "TMM0219", r"'\ud800'"),
    ({"activation": "x" * 10_000}, ValueError, "TMM0219", "or 'situ'"),
    ({"gate": True}, ValueError, "TMM0219", "gate cannot be True"),
    ({"tactic": 3}, ValueError, "TMM0219", "tactic cannot be 3"),
    ({"tactic": "{0}%n"}, ValueError, "TMM0220", '"{0}%n"'),
    ({"tactic": "x" * 10_000}, ValueError, "TMM0220", 'named "xxx'),
    ({"x": [[1.0] * 8]}, TypeError, "TMM0104", "x is of type list"),
    ({"weight": None}, TypeError, "TMM0104", "weight is of type NoneType"),
]


@pytest.mark.parametrize(
    ("changes", "builtin", "code", "words"), REFUSALS, ids=[row[3] for row in REFUSALS]
)
def test_a_refusal_names_the_value_and_leaves_out_alone(device, changes, builtin, code, words):
    makers = {"x": ones(2, 8), "weight": ones(4, 8), "out": ones(2, 4)} | changes
    arguments = {name: make(device) if callable(make) else make for name, make in makers.items()}
    for function in (thinmm.linear, thinmm.plan_linear):
        with pytest.raises(builtin, match=re.escape(words)) as raised:
            function(**arguments)
        assert raised.value.code == code
    assert arguments["out"] is None or (arguments["out"] == 1).all()


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual"])
def test_out_may_not_overlap_an_input_at_any_size(device, name, rows):
    shapes = {"x": (rows, 8), "weight": (8, 8), "bias": (8,), "residual": (rows, 8)}
    inputs = {each: normal(*shape, device=device) for each, shape in shapes.items()}
    buffer = normal(4000, device=device)
    size = inputs[name].numel()
    inputs[name] = buffer[:size].view(shapes[name])
    with pytest.raises(ValueError, match=f"out shares memory with .*{name},"):
        thinmm.linear(**inputs, out=buffer[size - 1 :][: rows * 8].view(rows, 8))
    assert torch.equal(buffer, normal(4000, device=device))


def test_matmul_names_its_own_arguments():
    with pytest.raises(ValueError, match=re.escape("a has shape [8], but must be [..., m, k]")):
        thinmm.matmul(normal(8), normal(8, 4))
    with pytest.raises(ValueError, match=re.escape("a has shape [2, 8] and b has [4, 8]")):
        thinmm.matmul(normal(2, 8), normal(4, 8))
    with pytest.raises(ValueError, match="batch sizes 2 and 3 do not broadcast"):
        thinmm.matmul(normal(2, 1, 8), normal(3, 8, 4))


def test_a_result_too_large_to_describe_is_refused_at_once():
    a, b = normal(1).expand(2**30, 1, 2**30, 1), normal(1).expand(2**30, 1, 2**30)
    with pytest.raises(thinmm.Error, match="no memory can hold"):
        thinmm.matmul(a, b, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["weight", "bias", "residual", "out"])
def test_an_array_left_on_the_cpu_is_named(name):
    shapes = {
        "x": (2, 8),
        "weight": (4, 8),
        "bias": (4,),
        "residual": (2, 4),
        "out": (2, 4),
    }
    arrays = {each: normal(*shape, device="cuda") for each, shape in shapes.items()}
    with pytest.raises(ValueError, match=f"{name} is on cpu, but x is on cuda:0"):
        thinmm.linear(**arrays | {name: arrays[name].cpu()})


def test_calls_keep_no_reference_whether_they_succeed_or_fail():
    x, weight, bias, out = normal(2, 8), normal(4, 8), normal(4), normal(2, 4)
    packed = thinmm.pack(weight)

    def use_every_path():
        thinmm.linear(x, weight, bias, residual=out, out=out)
        thinmm.plan_linear(x, packed, bias, out=out)
        for wrong in ({"residual": x}, {"out": x[:, :4]}, {"out_dtype": "int8"}):
            with pytest.raises(thinmm.Error):
                thinmm.linear(x, weight, bias, **wrong)

    def counts():
        gc.collect()
        return [sys.getrefcount(each) for each in (x, weight, bias, out, packed)]

    use_every_path()
    before = counts()
    use_every_path()
    assert counts() == before
    result = weakref.ref(thinmm.linear(x, weight))
    assert result() is None
