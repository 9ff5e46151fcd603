"""Subclasses of MLX's layers that multiply on thinmm, and leave to MLX what thinmm cannot do."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.layers import embedding, quantized
from mlx.nn.layers import linear as dense

from thinmm._errors import Error
from thinmm._gemm import linear
from thinmm._mlx.weights import Cache, Prepared

_TRACED_ARRAY = "TMM0105"


class Accelerated:
    """The first base of each subclass. MLX's own class is the second."""

    _thinmm: Cache

    def _multiply(
        self, ours: Callable[..., mx.array], theirs: Callable[..., mx.array], x: Any, *more: Any
    ) -> mx.array:
        if mx.default_device() == mx.cpu:
            try:
                prepared = self._thinmm.current(self)
                if prepared and x.dtype in prepared.dtypes:
                    return ours(prepared, x, *more)
            except Error as refusal:
                if refusal.code != _TRACED_ARRAY:
                    raise
        return theirs(x, *more)


def _dense(prepared: Prepared, x: mx.array) -> mx.array:
    return linear(x, prepared.matrices[0], prepared.biases[0])


class _Linear(Accelerated):
    def __call__(self, x: mx.array) -> mx.array:
        return self._multiply(_dense, super().__call__, x)  # type: ignore[misc]


class _Embedding(Accelerated):
    def as_linear(self, x: mx.array) -> mx.array:
        return self._multiply(_dense, super().as_linear, x)  # type: ignore[misc]


class Linear(_Linear, dense.Linear):
    pass


class QuantizedLinear(_Linear, quantized.QuantizedLinear):
    pass


class Embedding(_Embedding, embedding.Embedding):
    pass


class QuantizedEmbedding(_Embedding, quantized.QuantizedEmbedding):
    pass


CLASSES: list[type[Accelerated]] = [Linear, QuantizedLinear, Embedding, QuantizedEmbedding]
