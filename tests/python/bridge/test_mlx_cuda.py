"""MLX's CUDA build. Its Python module is the CPU build's too, so only the GPU has to be feigned."""

import pytest
import thinmm
from arrays import raises

mx = pytest.importorskip("mlx.core")


def test_mlx_still_cannot_export_gpu_memory():
    """Once this fails, such arrays can stay on the GPU and need no longer be refused."""
    with pytest.raises(BufferError, match="CUDA DLPack export is not supported"):
        mx.ones(3).__dlpack__(dl_device=(2, 0))


def use_arrays_beside_a_gpu():
    array = mx.ones((2, 64), mx.bfloat16)
    mx.cuda.is_available, mx.metal.is_available = lambda: True, lambda: False
    mx.default_device = lambda: mx.Device(mx.gpu)
    for use in (
        lambda: thinmm.convert(array, "numpy"),
        lambda: thinmm.linear(array, array),
        lambda: thinmm.pack(array),
    ):
        with raises("MLX_ON_CUDA", "mx.cpu"):
            use()
    mx.default_device = lambda: mx.Device(mx.cpu)
    assert thinmm.linear(array, array).tolist() == [[64, 64], [64, 64]]


def test_array_is_not_moved_to_the_host_unasked(in_own_process):
    assert in_own_process(use_arrays_beside_a_gpu) is None
