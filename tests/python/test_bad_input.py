"""Every public function, with each argument replaced by each of many wrong values."""

import functools
import inspect
import itertools
import pathlib
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import thinmm
import torch
from public_names import public_objects
from thinmm.decoder import Decoder

PUBLIC = {name.removeprefix("thinmm."): value for name, value in public_objects().items()}

WRONG = {
    "none": lambda: None,
    "object": object,
    "class": lambda: dict,
    "word": lambda: "no/such%s",
    "zero byte": lambda: "a\0b",
    "surrogate": lambda: "no/\ud800",
    "long text": lambda: "é" * 10_000,
    "bytes": lambda: b"no/\xff",
    "negative": lambda: -1,
    "huge number": lambda: 2**80,
    "nan": lambda: float("nan"),
    "list": lambda: [[1.5, 2.5]],
    "dict": lambda: {1: 2},
    "object array": lambda: np.array([object(), object()]),
    "text array": lambda: np.array(["a", "b"]),
    "byte-swapped array": lambda: np.ones((3, 5, 7), ">f8"),
    "sparse tensor": lambda: torch.eye(3, dtype=torch.float64).to_sparse(),
    "misshapen tensor": lambda: torch.ones(3, 5, 7, dtype=torch.float64),
    "huge tensor": lambda: torch.ones(1, dtype=torch.float16).expand(2, 2**59),
}
ANYTHING = set(WRONG)
NUMBERS = {"negative", "huge number"}
SWITCH = {"none"} | NUMBERS
CONVERTIBLE = {"misshapen tensor", "huge tensor", "byte-swapped array"}


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def mlx_array():
    return thinmm.convert(ones(2), "mlx")


def gemm(first, second, weight):
    return {first: ones(2, 8), second: weight, "out": ones(2, 4)}


@functools.cache
def checkpoint_folder():
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tempfile.TemporaryDirectory()
    config = AutoConfig.for_model("gpt2", n_embd=64, n_head=1, n_layer=1, vocab_size=64)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder.name)
    return folder


def choices():
    plan = thinmm.plan_linear(ones(2, 8), ones(4, 8))
    return [(plan, plan.tactic)]


def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 4, dtype=torch.bfloat16))


# For each function, the arguments of a call that works.
VALID = {
    "linear": lambda: gemm("x", "weight", ones(4, 8)),
    "matmul": lambda: gemm("a", "b", ones(8, 4)),
    "plan_linear": lambda: gemm("x", "weight", ones(4, 8)),
    "plan_matmul": lambda: gemm("a", "b", ones(8, 4)),
    "pack": lambda: {"weight": ones(4, 8)},
    "route": lambda: {"logits": ones(2, 8), "top_k": 2},
    "experts": lambda: (
        gemm("x", "gate_up", ones(3, 8, 8))
        | {"down": ones(3, 8, 4), "out": ones(2, 8)}
        | {"ids": ones(2, 1).int(), "weights": ones(2, 1)}
    ),
    "repack": lambda: {"packed": thinmm.pack(ones(4, 8)), "weight": ones(4, 8)},
    "unpack": lambda: {"packed": thinmm.pack(ones(4, 8))},
    "convert": lambda: {"array": ones(2), "to": "numpy"},
    "call": lambda: {"operation": lambda a: a, "arrays": ones(2), "using": "numpy"},
    "accelerate": lambda: {"model": model()},
    "load": lambda: {
        "name_or_folder": checkpoint_folder().name,
        "device": "cpu",
        "local_files_only": True,
    },
    "restore": lambda: {"model": model()},
    "explain": lambda: {"what": 1},
    "set_threads": lambda: {"count": 0},
    "load_tuning": lambda: {"path": None},
    "save_tuning": lambda: {"path": "saved.tuning", "choices": choices()},
    "decoder.rescale": lambda: {"x": ones(2, 8), "out": ones(2, 8)},
    "decoder.embed": lambda: {"tokens": torch.tensor([1]), "table": ones(4, 8)},
    "decoder.attend": lambda: (
        {name: ones(1, 2, 8) for name in ("q", "k", "v", "out")}
        | {"keys": ones(1, 2, 4, 8), "values": ones(1, 2, 4, 8), "lengths": torch.tensor([1])}
    ),
    "decoder.Step": lambda: {
        "decoder": Decoder([]),
        "hidden": ones(1, 8),
        "lengths": torch.tensor([1]),
    },
    "tensor_bridge.torch_to_mlx": lambda: {"tensor": ones(2)},
    "tensor_bridge.mlx_to_torch": lambda: {"array": mlx_array()},
    "tensor_bridge.mlx_call": lambda: {"operation": lambda a: a, "tensors": ones(2)},
    "tensor_bridge.mlx_call_multi": lambda: {"operation": lambda a: [a], "tensors": ones(2)},
    "tgv.cutedsl_bf16_gemm": lambda: {"x": ones(2, 8), "weight": ones(4, 8)},
    "tgv.cutedsl_bf16_gemm_out": lambda: gemm("x", "weight", ones(4, 8)),
    "tgv.tinygemm_bf16": lambda: gemm("input", "weight", ones(4, 8)),
    "tgv.tgv_gemm_sm100": lambda: gemm("a", "b", ones(8, 4)) | {"bias": None},
    "tgv.mm_bf16": lambda: gemm("a", "b", ones(8, 4)),
    "tgv.bmm_bf16": lambda: {"A": ones(3, 2, 8), "B": ones(3, 8, 4)},
    "tgv.use_cutedsl_bf16_gemm": lambda: {"m": 1, "n": 8, "k": 8},
}
# No call of these works without a Mac; they are only given the wrong values.
NEED_MPS = {"tensor_bridge.MlxTensorView", "tensor_bridge.borrow_torch_tensors"}
# Users get these as results, and never construct them.
RESULT_TYPES = {"Device", "Error", "Explanation", "PackedWeight", "Plan", "Report"}
# These only hold values, which are checked by the call that reads them.
RESULT_TYPES |= {
    f"decoder.{name}" for name in ("Attention", "Decoder", "Experts", "Layer", "Linear", "Norm")
}

# The values of WRONG that are right for a parameter, besides None where that is its default.
ACCEPTED = {
    **dict.fromkeys(["static_weight", "batch_invariant", "pdl", "use_pdl"], SWITCH),
    **dict.fromkeys(["quantize", "fuse"], SWITCH),
    **dict.fromkeys(["m", "n", "k"], NUMBERS),
    **dict.fromkeys(["array", "arrays", "tensor", "tensors"], CONVERTIBLE),
    **dict.fromkeys(["renormalize", "weight_on_input"], SWITCH),
    ("route", "scale"): NUMBERS,
    **dict.fromkeys([("decoder.rescale", "scale"), ("decoder.embed", "scale")], NUMBERS),
    ("decoder.rescale", "cap"): {"huge number"},
    "static_cache": SWITCH,
    ("experts", "activation"): {"none"},
    "norm_eps": {"huge number"},
    "norm_offset": NUMBERS,
    "operation": {"class"},  # What an operation raises is its own affair.
    "backend": ANYTHING,
    "from_pretrained_arguments": ANYTHING,  # They are transformers' to check.
    ("convert", "array"): CONVERTIBLE | {"object array", "text array"},  # Already NumPy's.
    ("tgv.cutedsl_bf16_gemm", "tactic"): ANYTHING,
    ("tgv.mm_bf16", "out_dtype"): ANYTHING,  # `out` decides.
    ("tgv.tgv_gemm_sm100", "bias"): {"none"},
    ("load_tuning", "path"): {"none"},
}


def parameters_of(name):
    function = PUBLIC[name.replace("plan_", "")]  # A plan passes its options on.
    return inspect.signature(function).parameters


def call(name, arguments):
    positional, by_name = [], dict(arguments)
    kinds = {p.name: p.kind for p in parameters_of(name).values()}
    if {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL} & set(kinds.values()):
        ordered = (key for key, kind in kinds.items() if kind != inspect.Parameter.KEYWORD_ONLY)
        positional = [by_name.pop(key) for key in ordered]
    return PUBLIC[name](*positional, **by_name)


def fault_of(function, *arguments):
    try:
        function(*arguments)
    except thinmm.Error as error:
        return None if thinmm.explain(error).code == error.code and str(error) else repr(error)
    except Exception as error:
        return f"no code: {error!r:.200}"
    return "accepted"


def test_every_public_function_is_tried():
    takes_arguments = {
        name
        for name, value in PUBLIC.items()
        if callable(value) and name not in RESULT_TYPES and inspect.signature(value).parameters
    }
    assert takes_arguments == set(VALID) | NEED_MPS


@pytest.mark.parametrize("name", VALID)
def test_a_wrong_argument_gives_a_code_and_does_no_harm(name, tmp_path, monkeypatch):
    if "mlx" in name:
        pytest.importorskip("mlx.core")
    monkeypatch.chdir(tmp_path)
    faults = []
    for parameter, (kind, wrong) in itertools.product(parameters_of(name).values(), WRONG.items()):
        accepted = ACCEPTED.get((name, parameter.name)) or ACCEPTED.get(parameter.name, ())
        if kind in accepted or (kind == "none" and parameter.default is None):
            continue
        valid = VALID[name]()
        if fault := fault_of(call, name, valid | {parameter.name: wrong()}):
            faults.append(f"{parameter.name}={kind}: {fault}")
        elif "out" in valid:
            assert valid["out"].eq(1).all()
    assert not faults, "\n".join(faults)
    assert list(pathlib.Path().iterdir()) == []
    call(name, VALID[name]())


@pytest.mark.parametrize("name", sorted(NEED_MPS))
def test_only_a_metal_tensor_can_be_viewed(name):
    assert [kind for kind, wrong in WRONG.items() if fault_of(PUBLIC[name], wrong())] == []


def test_a_packed_weight_moves_only_to_a_device():
    to = thinmm.pack(ones(4, 8)).to
    assert [kind for kind, wrong in WRONG.items() if fault_of(to, wrong())] == ["none"]


@pytest.mark.parametrize("switch", [np.True_, np.int64(1), 1])
def test_a_switch_may_be_a_number_of_numpys(switch):
    assert thinmm.pack(ones(4, 8), "fp8", quantize=switch).format == "fp8"


NO_MEMORY = """
import resource, numpy as np, thinmm
small = np.ones((4, 8), np.float16)
wide = np.broadcast_to(np.float16(1), (2**15, 2**15))
tall, fp8 = np.broadcast_to(small[0], (2**20, 8)), thinmm.pack(wide[:4], "fp8", quantize=True)
rows = np.zeros(2**17, np.int32)
thinmm.linear(small, small)
pages = int(open("/proc/self/statm").read().split()[0])
limit = pages * resource.getpagesize() + 2**28
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for attempt in (
    lambda: thinmm.linear(tall, tall),
    lambda: thinmm.matmul(tall, tall.T),
    lambda: thinmm.pack(wide),
    lambda: thinmm.unpack(fp8, rows),
    lambda: thinmm.convert(wide, "numpy", copy=True),
):
    try:
        attempt()
    except MemoryError as error:
        print(error.code, thinmm.linear(small, small)[0, 0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
def test_running_out_of_memory_gives_a_code_and_leaves_the_process_usable():
    result = subprocess.run([sys.executable, "-c", NO_MEMORY], capture_output=True, text=True)
    assert result.stdout == "TMM0002 8.0\n" * 5, result.stderr


def test_a_result_larger_than_any_memory_gives_a_code(device):
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    with pytest.raises(MemoryError) as refusal:
        thinmm.linear(x.expand(2**25, 8), x.expand(2**30, 8), batch_invariant=True)
    assert refusal.value.code == "TMM0002"
    # Engines catch PyTorch's own class, and so does the copy that another process receives.
    expected = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    assert isinstance(pickle.loads(pickle.dumps(refusal.value)), expected)
    assert thinmm.linear(x, x).item() == 8


@pytest.mark.gpu
def test_a_failed_launch_gives_a_code_and_leaves_the_gpu_usable(in_own_process):
    script = f"""
try:
    exec({thinmm.explain("CUDA_FAILED").failing_example!r})
    code = None
except RuntimeError as error:
    code = error.code
assert code == "TMM0401" and thinmm.linear(x, x).item() == 64
"""
    assert in_own_process(exec, script, {}) is None
