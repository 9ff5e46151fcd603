"""RMS norms and rotary embeddings, worked in fp32 and rounded once.

On the CPU MLX makes each from many small operations, which round to 16 bits on the way, and which
take longer to hand to its thread than the multiplications of a small model take to run.
"""

import functools
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers import normalization, positional_encoding
from numpy.typing import NDArray

from thinmm import _core
from thinmm._frameworks.mlx import refuse_gradient
from thinmm._mlx.layers import Accelerated, or_by_mlx
from thinmm._mlx.weights import HALF_DTYPES
from thinmm.decoder import Norm, rescale


def values_of(x: mx.array) -> NDArray[Any]:
    refuse_gradient(x, "x")
    values: NDArray[Any] = _core.convert(x, "numpy")
    return values


class RMSNorm(Accelerated, normalization.RMSNorm):
    def _normed(self, x: mx.array) -> Any:
        weight = self["weight"]
        fits = x.size and x.ndim and x.shape[-1:] == weight.shape
        if not (fits and x.dtype == weight.dtype and x.dtype in HALF_DTYPES):
            return None
        rows = np.ascontiguousarray(values_of(x)).reshape(-1, x.shape[-1])
        norm = Norm(np.ascontiguousarray(values_of(weight)), self.eps)
        return _core.convert(rescale(rows, norm).reshape(x.shape), "mlx")

    def __call__(self, x: mx.array) -> mx.array:
        return or_by_mlx(self._normed, super().__call__, x)


@functools.lru_cache(maxsize=4)  # All layers of a step ask for the same.
def _turns(
    dims: int, base: float, scale: float, is_interleaved: bool, first: int, count: int
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.intp]]:
    """What multiplies each value, and what its partner, both [count, dims]; and the partners."""
    places, half = np.arange(dims), dims // 2
    pairs = places // 2 if is_interleaved else places % half
    partners = places ^ 1 if is_interleaved else (places + half) % dims
    angles = np.outer(scale * np.arange(first, first + count), base ** (-pairs / half))
    sines = np.sign(places - partners) * np.sin(angles)
    return np.cos(angles).astype(np.float32), sines.astype(np.float32), partners


@np.errstate(all="ignore")
def _rotate(values: NDArray[Any], cosines: Any, sines: Any, partners: Any) -> NDArray[Any]:
    wide = values.astype(np.float32, order="C")
    turned, others = wide[..., : len(partners)], wide.take(partners, -1)
    turned *= cosines
    others *= sines
    turned += others
    return wide.astype(values.dtype)


class RoPE(Accelerated, positional_encoding.RoPE):
    def _rotated(self, x: mx.array, offset: Any) -> Any:
        dims, shape = self.dims, x.shape
        is_usual = type(offset) is int and "_freqs" not in self
        fits = x.size and len(shape) >= 3 and 0 < dims <= shape[-1] and dims % 2 == 0
        if not (is_usual and fits and x.dtype in HALF_DTYPES):
            return None
        turns = _turns(dims, self.base, self.scale, self.traditional, offset, shape[-2])
        return _core.convert(_rotate(values_of(x), *turns), "mlx")

    def __call__(self, x: mx.array, offset: Any = 0) -> mx.array:
        return or_by_mlx(self._rotated, super().__call__, x, offset)


CLASSES: list[type[Accelerated]] = [RMSNorm, RoPE]
