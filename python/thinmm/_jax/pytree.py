"""A packed weight as a pytree, whose leaves are checked wherever JAX puts it together again.

The first leaf is the bytes, [..., bytes of one matrix]: so JAX can stack, slice, scan and shard
whole matrices. The second is an empty stamp, whose shape stands for the release, the kind of device
and the layout. It goes wherever the bytes go, into a checkpoint too, and needs no read of a GPU.
"""

import functools
import math
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from thinmm import _core
from thinmm._errors import error
from thinmm._formats import LayoutFields
from thinmm._packed import PackedWeight

_KEYS = (jax.tree_util.GetAttrKey("bytes"), jax.tree_util.GetAttrKey("stamp"))


class Origin(NamedTuple):
    """What the bytes of one matrix were packed as."""

    layout: LayoutFields
    nbytes: int
    platform: str
    framework: str
    quantized: bool


@functools.cache
def _stamp_width(origin: Origin) -> int:
    facts = _core.version, origin.platform, tuple(origin.layout), origin.nbytes
    return zlib.crc32(repr(facts).encode()) >> 1


def _platform_of(array: Any) -> str | None:
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return "cpu" if isinstance(array, np.ndarray) else None
    device: Any = next(iter(array.sharding.device_set))
    return str(device.platform)


def _make_leaves(packed: PackedWeight) -> None:
    layout = LayoutFields(*packed._layout)
    leading = (layout.experts,) if layout.experts else ()
    shape = (*leading, packed.nbytes // (layout.experts or 1))
    with jax.ensure_compile_time_eval():
        data = packed._storage.reshape(shape)
        if isinstance(data, jax.Array):
            packed._storage = data  # JAX reshapes by copying, and one copy is enough.
        else:
            data = _core.convert(data, "jax")
        # Traced bytes are one expert of a stack. Only on a GPU is a new stack's storage JAX's own.
        platform = _platform_of(data) or (packed._origin.platform if packed._origin else "gpu")
        origin = Origin(
            layout._replace(experts=0), shape[-1], platform, packed._framework, packed._quantized
        )
        stamp = jnp.asarray(np.empty((*leading, 0, _stamp_width(origin)), np.uint8))
    packed._origin, packed._leaves = origin, (data, stamp)


def _flatten(packed: PackedWeight) -> tuple[tuple[Any, Any], Origin]:
    if packed._leaves is None:
        _make_leaves(packed)
    return packed._leaves, packed._origin


def _flatten_with_keys(packed: PackedWeight) -> tuple[Any, Origin]:
    leaves, origin = _flatten(packed)
    return tuple(zip(_KEYS, leaves, strict=True)), origin


def _check(origin: Origin, data: Any, stamp: Any) -> None:
    if getattr(stamp, "shape", ())[-1:] != (_stamp_width(origin),):
        raise error("PACKED_FOREIGN")
    if data.shape[-1] != origin.nbytes:
        raise error("PACKED_SHARDED", found=data.shape[-1], whole=origin.nbytes)
    if (platform := _platform_of(data)) not in (None, origin.platform):
        raise error("PACKED_ELSEWHERE", packed_for=origin.platform, found_on=platform)


def _unflatten(origin: Origin, leaves: Any) -> PackedWeight:
    data, stamp = leaves
    experts = 0
    # A tree may also hold None, axes, shardings or gradients, which no operation takes as bytes.
    if getattr(data, "dtype", None) == np.uint8 and getattr(data, "ndim", 0):
        _check(origin, data, stamp)
        experts = math.prod(data.shape[:-1]) if data.ndim > 1 else 0
    packed = PackedWeight(data, tuple(origin.layout._replace(experts=experts)), origin.framework)
    packed._quantized, packed._origin, packed._leaves = origin.quantized, origin, (data, stamp)
    return packed


def storage_of(packed: PackedWeight) -> tuple[Any, str]:
    """The bytes as a JAX array, and the platform that they were packed for."""
    (data, _), origin = _flatten(packed)
    return data, origin.platform


jax.tree_util.register_pytree_with_keys(PackedWeight, _flatten_with_keys, _unflatten, _flatten)
