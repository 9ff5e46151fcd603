"""The custom ops: opcheck, torch.compile, and what else PyTorch does with an operator."""

import inspect
import subprocess
import sys

import pytest
import thinmm
import torch
from packed_weights import MOST_PACKED_ROWS, random_weight
from reference import assert_close, assert_exact, expected, normal, small_integers
from thinmm._options import Call
from thinmm._torch import hooks
from thinmm._torch.call import op_arguments
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

N, K = 24, 64
EPILOGUE = {"activation": "silu", "gate": "halves"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments with which the ops reach the extension, by name."""
    calls, real = [], thinmm._core.linear_routed

    def record(*arguments):
        calls.append(Call(*arguments)._asdict())
        return real(*arguments)

    monkeypatch.setattr(thinmm._core, "linear_routed", record)
    return calls


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("form", ["", "_inference", "_out"])
@pytest.mark.parametrize("kind", ["linear", "packed", "matmul"])
def test_opcheck_passes(kind, form, device):
    def operand(*shape):
        return small_integers(*shape, device=device).requires_grad_(not form)

    weight = operand(*((2, K, N) if kind == "matmul" else (N, K)))
    call = Call(
        operand(2, 3, K),
        thinmm.pack(weight.detach()) if kind == "packed" else weight,
        bias=operand(N),
        residual=operand(2, 3, N // 2),
        out_dtype=torch.float32,
        **EPILOGUE,
    )
    arguments = list(op_arguments(call))
    if form == "_out":
        arguments.append(torch.zeros(2, 3, N // 2, device=device))
    op = getattr(torch.ops.thinmm, ("matmul" if kind == "matmul" else "linear") + form)
    assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("rows", [None, [3, 0, 3]])
@pytest.mark.parametrize(
    ("format", "dtype"), [("lossless", None), ("int4", None), ("int4", torch.float32)]
)
def test_opcheck_passes_for_unpacking(format, dtype, rows, device):
    packed = random_weight(format, N, K - 1, device, experts=2 if dtype else None).packed
    rows = rows and torch.tensor(rows, device=device)
    arguments = (packed._storage, list(packed._layout), rows, dtype)
    results = torch.library.opcheck(torch.ops.thinmm.unpack_weight.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("weights", ["plain", "lossless"])
def test_one_graph_serves_every_m_and_chooses_at_run_time(weights, device, monkeypatch):
    values = small_integers(N, K, device=device)
    weight = values if weights == "plain" else thinmm.pack(values)
    most = 128 if weights == "plain" else MOST_PACKED_ROWS
    sent_to_torch, real = [], hooks.many_rows

    def record(name, call):
        sent_to_torch.append(len(call.x))
        return real(name, call)

    monkeypatch.setattr(hooks, "many_rows", record)
    counter = CompileCounterWithBackend("aot_eager")
    layer = compiled(lambda x: thinmm.linear(x, weight), counter)
    for m in (1024, 2, 3, 4, 16, most, most + 1):
        x = small_integers(m, K, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        assert_exact(layer(x), expected(x, values))
    assert counter.frame_count == 1
    assert sent_to_torch == [1024, most + 1]

    x = small_integers(1, K, device=device)
    assert_exact(layer(x), expected(x, values))
    assert counter.frame_count <= 2  # PyTorch specialises on a size of 1.


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_option_reaches_the_kernel_from_compiled_code(dynamic, device, kernel_calls):
    x, bias = normal(3, K, device=device), normal(N, device=device, dtype=torch.float32)
    weight = torch.nn.Parameter(normal(N, K, device=device), requires_grad=False)
    options = {
        "activation": "situ",
        "activation_constants": (None, 3),
        "gate": "interleaved",
        "norm": normal(K, device=device),
        "norm_eps": 0.5,
        "norm_offset": 1,
        "residual": normal(3, N // 2, device=device),
        "out_dtype": "float32",
        "static_weight": True,
        "batch_invariant": True,
        "pdl": False,
    }
    options["tactic"] = thinmm.plan_linear(x, weight, bias, **options).tactic
    result = compiled(lambda x: thinmm.linear(x, weight, bias, **options), dynamic=dynamic)(x)

    assert torch.equal(result, thinmm.linear(x, weight, bias, **options))
    (call,) = kernel_calls
    for name in ("static_weight", "batch_invariant", "pdl", "tactic"):
        assert call[name] == options[name]


def test_every_argument_is_declared_once_in_the_call():
    for function in (thinmm.linear, thinmm.matmul):
        _, _, *parameters = inspect.signature(function).parameters.values()
        assert {each.name: each.default for each in parameters} == Call._field_defaults


def test_compiled_code_multiplies_by_a_weight_with_groups(device):
    weight = random_weight("int4", N, 2 * K, device, zero="integer", group_size=32, act_order=True)
    x, packed = normal(3, 2 * K, device=device), weight.packed
    result, codes = compiled(lambda x: (thinmm.linear(x, packed), thinmm.unpack(packed)))(x)
    assert_close(result, expected(x, weight.values))
    assert torch.equal(codes, weight.codes)


def test_compiled_matmul_broadcasts(device):
    a, b = small_integers(2, 1, 3, K, device=device), small_integers(4, K, N, device=device)
    assert_exact(compiled(thinmm.matmul, dynamic=True)(a, b), expected(a, b.mT))


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.parameter = torch.nn.Parameter(small_integers(K, K, device=device))
        self.register_buffer("buffer", small_integers(K, K, device=device, seed=1))
        self.packed = thinmm.pack(small_integers(K, K, device=device, seed=2))

    def forward(self, x, argument, hidden):
        for weight in (self.parameter, self.buffer, argument, -self.parameter):
            thinmm.linear(x, weight, residual=hidden, out=hidden, static_weight=True)
        return thinmm.linear(x + 1, self.packed, residual=hidden)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch.no_grad()
def test_compiled_code_keeps_the_static_promise_only_for_parameters_and_buffers(
    backend, device, kernel_calls
):
    block, argument = Block(device), small_integers(K, K, device=device, seed=3)
    x = small_integers(2, K, device=device)
    hidden, eager_hidden = torch.zeros(2, 2, K, device=device).unbind()
    hidden = hidden.clone()
    result = compiled(block, backend)(x, argument, hidden)

    assert [call["static_weight"] for call in kernel_calls[:4]] == [True, True, False, False]
    assert torch.equal(result, block(x, argument, eager_hidden))
    assert torch.equal(hidden, eager_hidden)
    assert hidden.any()


@pytest.mark.parametrize("run", [thinmm.linear, compiled(thinmm.linear)])
def test_writing_out_invalidates_what_autograd_saved(run, device):
    x, weight = normal(3, K, device=device), normal(N, K, device=device)
    out = torch.ones(3, N, device=device)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    run(x, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"weight": normal(N, K + 1)}, "TMM0208"),
        ({"weight": normal(K)}, "TMM0207"),
        ({"weight": normal(N, K).float()}, "TMM0204"),
        ({"bias": normal(N + 1)}, "TMM0210"),
        ({"activation": "swish"}, "TMM0219"),
        ({"out_dtype": torch.float64}, "TMM0206"),
    ],
)
def test_bad_calls_get_the_same_error_when_compiled_or_differentiated(change, code):
    call = {"weight": normal(N, K), **change}
    x = normal(3, K)
    for run, given in (
        (thinmm.linear, x),
        (thinmm.linear, x.clone().requires_grad_()),
        (compiled(thinmm.linear), x),
    ):
        with pytest.raises(thinmm.Error) as raised:
            run(given, **call)
        assert raised.value.code == code


@pytest.mark.parametrize(
    "change", [{"activation": 3}, {"tactic": 1}, {"out_dtype": "wide"}, {"weight": None}]
)
def test_arguments_of_the_wrong_type_get_the_same_error_when_differentiated(change):
    errors = []
    for requires_grad in (False, True):
        with pytest.raises(thinmm.Error) as raised:
            x = normal(3, K).requires_grad_(requires_grad)
            thinmm.linear(x, **{"weight": normal(N, K), **change})
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


def test_meta_and_fake_tensors_get_the_result_s_description():
    x, weight = normal(5, 3, K), normal(N, K)
    meta = thinmm.linear(x.to("meta"), weight.to("meta"), out_dtype=torch.float32, **EPILOGUE)
    assert (meta.shape, meta.dtype, meta.is_meta) == ((5, 3, N // 2), torch.float32, True)
    assert thinmm.linear(x[:0].to("meta"), weight.to("meta")).shape == (0, 3, N)
    with FakeTensorMode() as mode:
        fake = thinmm.matmul(mode.from_tensor(x), mode.from_tensor(weight).t())
    assert (fake.shape, fake.dtype) == ((5, 3, N), torch.bfloat16)


def test_a_tensor_subclass_sees_the_call():
    first, second, weight = (small_integers(N, K, seed=seed) for seed in range(3))
    result = thinmm.linear(TwoTensor(first, second), weight)
    assert_exact(result.a, expected(first, weight))
    assert_exact(result.b, expected(second, weight))


def test_an_exported_module_takes_any_m():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return thinmm.linear(x, self.weight, self.bias, activation="gelu")

    layer = Layer(K, N, dtype=torch.bfloat16)
    shapes = [{0: torch.export.Dim("m")}]
    exported = torch.export.export(layer, (normal(4, K),), dynamic_shapes=shapes).module()
    x = normal(9, K)
    assert_close(exported(x), expected(x, layer.weight, layer.bias, activation="gelu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_float32_operands(dtype, device):
    x, weight = (normal(rows, K, dtype=torch.float32, device=device) for rows in (3, N))
    with torch.autocast(device, dtype):
        result = thinmm.linear(x, weight)
    assert result.dtype == dtype
    assert_close(result, expected(x.to(dtype), weight.to(dtype)))


def test_autocast_excuses_no_other_mistake(device):
    x, weight = (normal(rows, K, dtype=torch.float32, device=device) for rows in (3, N))
    with torch.autocast(device, torch.bfloat16):
        for wrong, name in [(x[:, 1:], "INNER_DIMENSION"), (x.double(), "INPUT_DTYPE")]:
            with pytest.raises(thinmm.Error) as raised:
                thinmm.linear(wrong, weight.bfloat16())
            assert thinmm.explain(raised.value).name == name


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    program = """
import torch, thinmm
ones = torch.ones(2, 8, dtype=torch.bfloat16)
print(torch.compile(lambda x: thinmm.linear(x, x), fullgraph=True, backend="eager")(ones).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == "[[8.0, 8.0], [8.0, 8.0]]"
