"""Random weights in the formats with groups, and their values, which owe thinmm nothing."""

from typing import Any, NamedTuple

from thinmm._bench.arrays import Array, Arrays
from thinmm._formats import FORMATS

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Coding(NamedTuple):
    format: str
    group_size: int = 128  # Unless the format fixes it.
    has_zeros: bool = False


class CodedWeight:
    """Uniform codes, with scales that make the values about as large as a trained weight's."""

    def __init__(self, arrays: Arrays, coding: Coding, n: int, k: int, dtype: str):
        format = FORMATS[coding.format]
        self.shape, self._arrays, self._bits = (n, k), arrays, format.code_bits
        self._size = format.group_size or coding.group_size
        groups = n, -(-k // self._size)
        self._whole_groups = arrays.bytes((n, groups[1] * self._size * self._bits // 8), 0, 255)
        self.codes = self._whole_groups[:, : -(-k * self._bits // 8)]
        self.parts: dict[str, Any] = {"k": k}
        self._factor: Array = None
        self._zero: Array = None
        if format.name == "mxfp4":
            self.parts["scale"] = arrays.bytes(groups, 119, 121)
            self._factor = 2.0 ** (arrays.cast(self.parts["scale"], "float64") - 127)
        elif format.name == "nvfp4":
            scale = arrays.cast(self._spread(groups) * 32, "float8_e4m3fn")
            self.parts |= {"scale": scale, "row_scale": self._spread((n,)) / 8192}
            self._factor = arrays.cast(scale, "float64") * self.parts["row_scale"][:, None]
        else:
            middle = 2 ** (self._bits - 1)
            scale = arrays.cast(self._spread(groups) * 0.025 / middle, dtype)
            self.parts |= {"scale": scale, "group_size": self._size}
            self._factor, self._zero = arrays.cast(scale, "float64"), middle
            if coding.has_zeros:
                self.parts["zero"] = self._zero = arrays.bytes(groups, middle - 2, middle + 1)

    def _spread(self, shape: tuple[int, ...]) -> Array:
        return abs(self._arrays.normal(shape, 1, "float32")) + 0.5

    @property
    def nbytes(self) -> int:
        """Of the codes and their parts, which is what a kernel cannot avoid reading."""
        return sum(getattr(array, "nbytes", 0) for array in (self.codes, *self.parts.values()))

    def __getitem__(self, rows: slice) -> Array:
        """These rows' values, in float64."""
        arrays, codes = self._arrays, self._whole_groups[rows]
        if self._bits == 4:
            nibbles = arrays.empty((len(codes), 2 * codes.shape[1]), "uint8")
            nibbles[:, 0::2], nibbles[:, 1::2] = codes & 15, codes >> 4
            codes = nibbles
        codes = codes.reshape(len(codes), -1, self._size)
        if self._zero is None:
            levels = arrays.vector([*_E2M1, *(-level for level in _E2M1)], "float64")
            values = levels[arrays.cast(codes, "int32")]
        else:
            values = arrays.cast(codes, "float64")
            values -= self._zero if isinstance(self._zero, int) else self._zero[rows, :, None]
        values *= self._factor[rows, :, None]
        return values.reshape(len(values), -1)[:, : self.shape[1]]
