"""pack, repack and unpack."""

from typing import Any

from thinmm import _core, _frameworks
from thinmm._errors import error
from thinmm._packed import PackedWeight, check_source, packed_from, torch_of


def _beside(weight: Any, array: Any) -> Any:
    framework, device = _core.locate(weight, "weight")
    return _core.convert(array, framework, device=device)


def _dtype_name(array: object) -> str:
    return str(getattr(array, "dtype", "")).rpartition(".")[2]


def _narrowed_zero(zero: Any, codes: Any, format: str) -> Any:
    """Zero points are often unpacked into wider integers than the codes'."""
    wanted = "int8" if _dtype_name(codes) == "int8" else "uint8"
    if type(zero) is not int and (_dtype_name(zero) == wanted or "int" not in _dtype_name(zero)):
        return zero
    import numpy as np

    wide = np.array(zero) if type(zero) is int else _core.convert(zero, "numpy", device="cpu")
    limits = np.iinfo(wanted)
    outside = wide[(wide < limits.min) | (wide > limits.max)]
    if outside.size:
        raise error(
            "PACK_ZERO_RANGE",
            zero=int(outside[0]),
            format=format,
            lowest=limits.min,
            highest=limits.max,
        )
    return _beside(codes, wide.astype(wanted))


def _as_arrays(codes: Any, format: str, **parts: Any) -> dict[str, Any]:
    parts["zero"] = _narrowed_zero(parts["zero"], codes, format)
    if isinstance(parts["row_scale"], float) or type(parts["row_scale"]) is int:
        import numpy as np

        parts["row_scale"] = _beside(codes, np.array(parts["row_scale"], np.float32))
    return parts


def pack(
    weight: Any,
    format: str = "lossless",
    *,
    scale: Any = None,
    quantize: bool = False,
    zero: Any = None,
    offset: Any = None,
    row_scale: Any = None,
    group_index: Any = None,
    group_size: int | None = None,
    k: int | None = None,
) -> PackedWeight:
    """Return a copy of `weight` [N, K] that `linear` reads faster, on the same device.

    The copy is a constant: no gradient flows to `weight`. Any stream may use it at once. A leading
    dimension E, on the weight and on its parts, stacks experts for `thinmm.experts`.

    Args:
        weight: bfloat16 or float16 values, or the codes of a lossy format. 4-bit codes are uint8
            [N, K / 2], with the even column in the low nibble.
        format: "lossless" keeps every bit of bfloat16 in about 12, and becomes "tiled" for values
            that do not compress. "tiled" only reorders. "fp8" (float8_e4m3fn codes), "int4",
            "int8" (int8 or uint8), "mxfp4" and "nvfp4" hold codes and their scales.
        scale: What codes are multiplied by. For integers, [N, groups] of bfloat16, float16 or
            float32. For "mxfp4", e8m0 [N, K / 32], and for "nvfp4", e4m3 [N, K / 16], or their
            bytes as uint8. For "fp8": one value, one per row, or one per block of 128 x 128.
        quantize: Allow a lossy format to round a 16-bit weight, with scales of its own choice.
        zero: Integers in the scale's shape, to give `(code - zero) * scale`. By default 8 for
            "int4", 0 for int8 codes and 128 for uint8.
        offset: Instead of `zero`, in the scale's shape and dtype, to give `code * scale + offset`.
        row_scale: For "nvfp4", a second scale: one float32 value, or [N].
        group_index: For integers, the group of each column, [K], as in GPTQ's act-order.
        group_size: For integers, a multiple of 32, or -1 for a whole row. The scale's shape tells
            it unless the last group is partial. Rounding takes 128 by default.
        k: K, where it is odd and so 4-bit codes leave a nibble of each row unused.
    """
    quantize = _core.read_switch("quantize", quantize)
    parts = _as_arrays(
        weight, format, scale=scale, zero=zero, offset=offset, row_scale=row_scale,
        group_index=group_index, group_size=group_size, k=k,
    )  # fmt: skip
    return packed_from(weight, format, parts, quantize)


def repack(
    packed: PackedWeight,
    weight: Any,
    *,
    scale: Any = None,
    quantize: bool = False,
    zero: Any = None,
    offset: Any = None,
    row_scale: Any = None,
    group_index: Any = None,
    group_size: int | None = None,
    k: int | None = None,
) -> None:
    """Replace the values of `packed` at the same address, so that captured graphs see them.

    It takes the kinds of parts that `pack` was given, and remembers `quantize` and the sizes. It
    first waits for the device, and for calls on other threads. Values that do not fit raise an
    error and leave the old ones.
    """
    quantize = _core.read_switch("quantize", quantize) or getattr(packed, "_quantized", False)
    parts = _as_arrays(
        weight, getattr(packed, "format", ""), scale=scale, zero=zero, offset=offset,
        row_scale=row_scale, group_index=group_index, group_size=group_size, k=k,
    )  # fmt: skip
    check_source(weight, parts, "repack")
    _core.repack(packed, weight, parts, quantize)
    if torch := torch_of(packed._storage):
        torch.autograd.graph.increment_version(packed._storage)


def _is_traced(torch: Any, storage: Any) -> bool:
    is_real = type(storage) in (torch.Tensor, torch.nn.Parameter)
    return bool(torch.compiler.is_dynamo_compiling()) or not is_real


def unpack(packed: PackedWeight, rows: Any = None, *, dtype: Any = None) -> Any:
    """Return the weight, or its codes, as an array of its framework with the bits that were packed.

    Args:
        packed: The result of `pack`.
        rows: A vector of int32 or int64 indices on the same device, to get only those rows (of
            every matrix of a stack).
        dtype: For a lossy format: bfloat16, float16 or float32, to get values instead of codes.
    """
    storage = packed._storage if isinstance(packed, PackedWeight) else None
    if storage is not None and _frameworks.has_jax_tracer(storage, rows):
        from thinmm._jax import hooks

        return hooks.unpack(packed, rows, dtype)
    torch = torch_of(storage)
    if torch and _is_traced(torch, packed._storage):
        from thinmm._torch import library  # noqa: F401

        return torch.ops.thinmm.unpack_weight(packed._storage, packed._layout, rows, dtype)
    return _core.unpack(packed, rows, dtype)
