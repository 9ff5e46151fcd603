"""The float64 result that every contender must match before it is timed."""

import copy
import math
from typing import Protocol

from thinmm._bench.arrays import Array, Arrays

_UNIT_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_CHUNK_VALUES = 2**25


class Check(Protocol):
    def wrong_values(self, result: Array, *, rounds_once: bool) -> int: ...


class Reference:
    def __init__(
        self, arrays: Arrays, dtype: str, x: Array, weight: Array, scale: Array, bias: Array
    ):
        """`weight` need only give slices of rows. Its `scale`, [n, 1], and `bias` may be None."""
        self._arrays, self._roundoff = arrays, _UNIT_ROUNDOFF[dtype]
        n, self._k = weight.shape
        x = arrays.cast(x, "float64")
        self._expected = arrays.empty((x.shape[0], n), "float64")
        weight_norms = arrays.empty((n,), "float64")
        step = max(1, _CHUNK_VALUES // self._k)
        for start in range(0, n, step):
            rows = slice(start, start + step)
            part = arrays.cast(weight[rows], "float64")
            if scale is not None:
                part *= scale[rows]
            self._expected[:, rows] = x @ part.T
            part *= part
            weight_norms[rows] = part.sum(1) ** 0.5
        # By Cauchy-Schwarz, no less than the sum of the terms' magnitudes.
        self._magnitude = (x * x).sum(1)[:, None] ** 0.5 * weight_norms
        if bias is not None:
            self._expected += arrays.cast(bias, "float64")
            self._magnitude += abs(arrays.cast(bias, "float64"))

    def first_rows(self, m: int) -> "Reference":
        """The reference for `x[:m]`."""
        part = copy.copy(self)
        part._expected, part._magnitude = self._expected[:m], self._magnitude[:m]
        return part

    def wrong_values(self, result: Array, *, rounds_once: bool) -> int:
        """Counts values beyond fp32 summation and one rounding; NaN is always wrong.

        PyTorch may round partial sums to 16 bits, so it is allowed some roundings of a typical sum.
        """
        total = math.prod(self._expected.shape)
        if tuple(result.shape) != tuple(self._expected.shape):
            return int(total)
        share = 4 * math.sqrt(self._k) * 2.0**-24
        if not rounds_once:
            share += 16 * self._roundoff / math.sqrt(self._k)
        bound = abs(self._expected) * self._roundoff
        bound += self._magnitude * share + 2.0**-24  # The spacing of fp16's subnormals.
        difference = self._arrays.cast(result, "float64")
        difference -= self._expected
        return int(total - (abs(difference) <= bound).sum())
