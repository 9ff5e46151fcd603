"""The packed formats, as the C library's table describes them."""

from typing import NamedTuple

from thinmm import _core


class Format(NamedTuple):
    name: str
    number: int
    """Its tmm_format."""
    code_bits: int
    is_lossy: bool
    """It holds codes and scales, and `quantize=True` rounds a 16-bit weight to it."""
    has_groups: bool
    group_size: int
    """Where the format fixes it, and else 0."""
    parts: tuple[str, ...]
    """The arrays that `pack` takes with its codes."""


FORMATS = {fields[0]: Format(*fields) for fields in _core.formats()}


class LayoutFields(NamedTuple):
    """All of a tmm_weight but its memory, in the order of ext/packed.c."""

    format: int
    dtype: int
    scaling: int
    n: int
    k: int
    experts: int
    group_size: int
    scale_dtype: int
    zero: int
    flags: int
