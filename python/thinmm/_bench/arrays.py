"""The few array operations that a benchmark needs, on PyTorch if it is there and else on NumPy."""

from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np

Array = Any


class Arrays(Protocol):
    """Dtypes go by the names that both libraries use, such as "bfloat16"."""

    def normal(self, shape: tuple[int, ...], std: float, dtype: str) -> Array: ...
    def bytes(self, shape: tuple[int, ...], lowest: int, highest: int) -> Array: ...
    def vector(self, values: Sequence[float], dtype: str) -> Array: ...
    def cast(self, array: Array, dtype: str) -> Array: ...
    def copy(self, array: Array) -> Array: ...
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...


class TorchArrays:
    def __init__(self, device: str):
        import torch

        self._torch, self._device = torch, device
        self._random = torch.Generator(device).manual_seed(0)

    def normal(self, shape: tuple[int, ...], std: float, dtype: str) -> Array:
        return self.empty(shape, dtype).normal_(0, std, generator=self._random)

    def bytes(self, shape: tuple[int, ...], lowest: int, highest: int) -> Array:
        return self.empty(shape, "uint8").random_(lowest, highest + 1, generator=self._random)

    def vector(self, values: Sequence[float], dtype: str) -> Array:
        return self._torch.tensor(values, dtype=getattr(self._torch, dtype), device=self._device)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(self._torch, dtype))

    def copy(self, array: Array) -> Array:
        return array.clone()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)


class NumpyArrays:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def normal(self, shape: tuple[int, ...], std: float, dtype: str) -> Array:
        values = self._random.standard_normal(shape, np.float32)
        values *= std
        return self.cast(values, dtype)

    def bytes(self, shape: tuple[int, ...], lowest: int, highest: int) -> Array:
        return self._random.integers(lowest, highest, shape, np.uint8, endpoint=True)

    def vector(self, values: Sequence[float], dtype: str) -> Array:
        return self.cast(np.array(values), dtype)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(getattr(ml_dtypes, dtype, dtype))

    def copy(self, array: Array) -> Array:
        return array.copy()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, getattr(ml_dtypes, dtype, dtype))
