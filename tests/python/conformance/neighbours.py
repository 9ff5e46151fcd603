"""Builds and calls neighbours.cu. Imports no framework."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path


def build(folder):
    """For the real GPU, whatever THINMM_GPU_PATH makes of it, and with PTX for a forced JIT."""
    import torch

    major, minor = torch.cuda.get_device_capability()
    library, source = Path(folder, "neighbours.so"), Path(__file__).with_suffix(".cu")
    options = [f"-arch=sm_{major}{minor}", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *options, "-o", library, source], check=True)
    return library


def load(library):
    """Returns copy(to, source, bytes, is_late, stream), on addresses."""
    function = ctypes.CDLL(str(library)).copy
    address = ctypes.c_void_p
    function.argtypes = [address, address, ctypes.c_int64, ctypes.c_int, address]

    def copy(to, source, size, is_late, stream):
        assert to % 16 == source % 16 == size % 16 == 0
        status = function(to, source, size, is_late, stream)
        assert status == 0, f"CUDA error {status}"

    return copy


@functools.cache
def _copy_for_torch():
    with tempfile.TemporaryDirectory() as folder:
        copy = load(build(folder))
    copy(0, 0, 0, False, 0)  # Loading a kernel may wait for the device, which would hide a race.
    return copy


def copy(to, source, *, late):
    """Copies between dense tensors of one layout. With `late`, the next kernel starts first."""
    import torch

    assert (to.shape, to.stride(), to.dtype) == (source.shape, source.stride(), source.dtype)
    stream = torch.cuda.current_stream().cuda_stream
    _copy_for_torch()(to.data_ptr(), source.data_ptr(), to.nbytes, late, stream)
