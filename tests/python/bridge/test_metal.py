"""Crossings to and from the MPS device: on a stand-in everywhere, and on a Mac's GPU as well."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import thinmm
import torch
from arrays import raises
from thinmm import tensor_bridge as bridge

mx = pytest.importorskip("mlx.core")
metal = importlib.import_module("metal")  # It needs MLX.

HAS_METAL = torch.backends.mps.is_available() and mx.metal.is_available()
GRID = torch.arange(12.0).reshape(3, 4)


@pytest.fixture(autouse=True, params=["stand-in", "mac"])
def machine(request):
    if (request.param == "mac") != HAS_METAL:
        pytest.skip("the real device is here" if HAS_METAL else "needs a Mac with Metal")
    if HAS_METAL:
        yield
    else:
        with metal.stand_in():
            yield


@pytest.fixture
def steps(machine):
    with metal.recording() as recorded:
        yield recorded


def assert_on_mps(tensor, expected):
    assert (tensor.device.type, tensor.dtype) == ("mps", expected.dtype)
    assert torch.equal(tensor.cpu(), expected)


def overwrite(tensor):
    tensor.fill_(-1)
    torch.mps.synchronize()


@pytest.mark.parametrize(
    "call",
    [bridge.mlx_call_multi, lambda f, *tensors: thinmm.call(f, *tensors, using="mlx")],
    ids=["mlx_call_multi", "call"],
)
def test_order_is_fence_operation_evaluation_export(call, steps):
    def operation(a, b, on_cpu):
        steps.append("operation")
        return a + b, a * on_cpu, a[::-1], mx.broadcast_to(b[0], (3, 4))

    results = call(operation, GRID.to("mps"), GRID.to("mps"), GRID)
    assert steps == [
        *("fence", "borrow", "borrow", "operation", "evaluate 4"),
        "evaluate 2",  # The reversed and the broadcast result, together.
        *["export"] * 4,
    ]
    expected = [GRID * 2, GRID * GRID, GRID.flip(0), GRID[0].expand(3, 4)]
    for result, values in zip(results, expected, strict=True):
        assert_on_mps(result, values)
    assert results[3].stride() == (4, 1)


def test_mlx_caller_gets_mps_results_behind_one_fence(steps):
    def operation(x):
        return x.to("mps") + 1, x.to("mps") * 2

    results = thinmm.call(operation, mx.arange(3.0), using="torch")
    assert steps == ["evaluate 1", "fence", "borrow", "borrow", "evaluate 2"]
    assert [result.tolist() for result in results] == [[1, 2, 3], [0, 2, 4]]


def test_cpu_inputs_need_no_fence_and_results_default_to_mps(steps):
    result = bridge.mlx_call(mx.negative, GRID)
    assert steps == ["evaluate 1", "export"]
    assert_on_mps(result, -GRID)


def test_failed_fence_stops_the_call_and_frees_the_lock():
    operation, tensor = mock.Mock(), GRID.to("mps")
    with (
        mock.patch.object(torch.mps, "synchronize", side_effect=OSError("lost")),
        pytest.raises(OSError, match="lost"),
    ):
        bridge.mlx_call(operation, tensor)
    operation.assert_not_called()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(bridge.torch_to_mlx, GRID).result(60).shape == (3, 4)


@pytest.mark.parametrize(
    "to_mlx", [bridge.torch_to_mlx, lambda t: thinmm.convert(t, "mlx")], ids=["bridge", "convert"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.bool], ids=str)
def test_copy_into_mlx_is_made_before_the_call_returns(to_mlx, dtype, steps):
    values = GRID.to(dtype).T
    tensor = values.to("mps")
    array = to_mlx(tensor)
    assert steps == ["fence", "borrow", "evaluate 1"]
    overwrite(tensor)
    assert_on_mps(bridge.mlx_to_torch(array), values)


def test_convert_lends_to_mlx_only_on_request(steps):
    tensor = GRID.to("mps")
    array = thinmm.convert(tensor, "mlx", copy=False)
    assert steps == ["fence", "borrow"]
    overwrite(tensor)
    assert array.min().item() == array.max().item() == -1


@pytest.mark.parametrize(("copy", "shares"), [(None, True), (False, True), (True, False)])
def test_convert_shares_an_mlx_array_with_mps(copy, shares):
    array = mx.arange(12.0).reshape(3, 4)[:, 1::2]
    tensor = thinmm.convert(array, "torch", device="mps", copy=copy)
    assert_on_mps(tensor, GRID[:, 1::2])
    overwrite(tensor)
    assert (array[0, 0].item() == -1) == shares


@pytest.mark.parametrize("target", ["mps", "cpu"])
@pytest.mark.parametrize(
    ("arrange", "expected", "shares"),
    [
        (lambda a: a.T[1:], GRID.T[1:], True),
        (lambda a: a[1:2, 2:3].reshape(()), GRID[1, 2], True),
        (lambda a: a[::-1][:1], GRID[2:], True),
        (lambda a: a[:, ::-1], GRID.flip(1), False),
        (lambda a: mx.broadcast_to(a[1:2], (3, 4)), GRID[1].expand(3, 4), False),
        (lambda a: a[:0, ::-1], GRID[:0], False),
    ],
    ids=["sliced", "0-d", "one reversed row", "reversed", "broadcast", "empty"],
)
def test_export_shares_unless_reversed_or_broadcast(arrange, expected, shares, target):
    base = mx.arange(12.0).reshape(3, 4)
    tensor = bridge.mlx_to_torch(arrange(base), target)
    assert tensor.device.type == target
    assert torch.equal(tensor.cpu(), expected)
    overwrite(tensor)
    assert (base.min().item() == -1) == shares


def test_other_frameworks_are_copied_to_and_from_mps():
    values = GRID.numpy()[::-1]
    tensor = thinmm.convert(values, "torch", device="mps")
    assert_on_mps(tensor, GRID.flip(0))
    assert thinmm.convert(tensor, "torch") is tensor
    for to in ("numpy", "jax"):
        assert np.array_equal(thinmm.convert(tensor, to, device="cpu"), values)
        with raises("DEVICE_NOT_OFFERED", "'cpu'"):
            thinmm.convert(tensor, to)
        with raises("COPY_NEEDED", "another device"):
            thinmm.convert(tensor, to, device="cpu", copy=False)


def test_float64_never_reaches_mps(steps):
    wide = GRID.double()
    message = (
        "^MLX float64 arrays cannot be exported to a Torch MPS tensor; "
        "use float32/bfloat16 or request device='cpu'\n"
    )
    with raises("MLX_FLOAT64_TO_MPS", message):
        bridge.mlx_to_torch(bridge.torch_to_mlx(wide))
    with raises("MLX_FLOAT64_TO_MPS", message):
        bridge.mlx_call(lambda x: x, wide)
    with raises("DTYPE_NOT_HELD", "float64"):
        thinmm.convert(wide, "torch", device="mps")
    assert steps == []


def test_lazy_signs_are_resolved_or_refused():
    values = torch.tensor([1 + 2j, 3 - 4j])
    tensor = values.to("mps")
    assert bridge.torch_to_mlx(tensor.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert_on_mps(bridge.mlx_call(mx.negative, tensor.conj().imag), values.imag)
    assert not bridge.MlxTensorView(tensor).matches(tensor.conj())
    for borrow in (bridge.MlxTensorView, lambda t: thinmm.convert(t, "mlx", copy=False)):
        with raises("COPY_NEEDED", "conjugated"):
            borrow(tensor.conj())


def test_view_shows_later_writes_and_keeps_its_tensor(steps):
    tensor = torch.zeros(4, device="mps")
    view = bridge.MlxTensorView(tensor, synchronize=False)
    tensor.fill_(5)
    del tensor
    result = bridge.mlx_call(mx.negative, view)
    assert steps == ["borrow", "fence", "evaluate 1", "export"]
    assert_on_mps(result, torch.full((4,), -5.0))


def test_view_matches_only_the_same_memory_in_the_same_layout():
    tensor = torch.ones(4, 4, device="mps")
    view = bridge.MlxTensorView(tensor)
    assert view.matches(tensor.detach())
    others = [tensor.clone(), tensor.T, tensor[:2], tensor.view(torch.int32), tensor.cpu()]
    assert not any(map(view.matches, others))
    view.refresh(tensor[:2])
    assert view.matches(tensor[:2]) and view.array.shape == (2, 4)


def test_batch_is_checked_first_and_fenced_at_most_once(steps):
    tensor = GRID.to("mps")
    with raises("BORROW_NEEDS_MPS", "^borrow_torch_tensors requires MPS tensors, got mps:0, cpu\n"):
        bridge.borrow_torch_tensors(tensor, GRID)
    assert bridge.borrow_torch_tensors() == ()
    assert steps == []
    views = bridge.borrow_torch_tensors(tensor, tensor.T)
    bridge.borrow_torch_tensors(tensor, synchronize=False)
    assert steps == ["fence", "borrow", "borrow", "borrow"]
    assert [view.array.tolist() for view in views] == [GRID.tolist(), GRID.T.tolist()]


@pytest.mark.timeout(120)
def test_one_crossing_runs_at_a_time_and_may_cross_again():
    tensor, start, inside = GRID.to("mps"), threading.Barrier(8), threading.Lock()

    def operation(x):
        assert inside.acquire(blocking=False)
        nested = bridge.torch_to_mlx(tensor)  # Evaluating lets the other threads run.
        inside.release()
        return x + nested

    def work(worker):
        start.wait()
        for _ in range(10):
            if worker % 2:
                result = thinmm.call(operation, tensor, using="mlx")
            else:
                result = bridge.mlx_call(operation, tensor)
        return result

    with ThreadPoolExecutor(8) as pool:
        for result in list(pool.map(work, range(8))):
            assert_on_mps(result, GRID * 2)


@pytest.mark.parametrize("version", ["2.8.0", "2.9.1"])
def test_pytorch_that_drops_the_offset_of_a_slice_is_refused(version):
    tensor, array = GRID.to("mps")[1:], mx.array(GRID.numpy())[1:]
    with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
        for cross in (
            lambda: thinmm.convert(array, "torch", device="mps"),
            lambda: thinmm.convert(tensor, "mlx"),
            lambda: bridge.mlx_to_torch(array, "mps"),
            lambda: bridge.mlx_call(mx.negative, tensor),
            lambda: bridge.MlxTensorView(tensor),
        ):
            with raises("TORCH_TOO_OLD_FOR_MPS", version):
                cross()
        assert torch.equal(bridge.mlx_to_torch(array, "cpu"), GRID[1:])
