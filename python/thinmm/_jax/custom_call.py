"""An operation as an XLA custom call, with its rules for `vmap` and for differentiation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from thinmm import _core, _frameworks
from thinmm._errors import error
from thinmm._jax.pytree import storage_of
from thinmm._packed import PackedWeight

_TARGET = "thinmm"

for _platform, _handler in _core.xla_handlers().items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


class Operation(NamedTuple):
    """A `call` below is the named tuple of all of the function's arguments."""

    name: str
    operands: tuple[str, ...]
    """The fields of a call that hold arrays, in the order of src/xla/call.h."""
    required: tuple[str, ...]
    """Those that may not be None."""
    weights: tuple[str, ...]
    """Those that may be packed."""
    formula: Callable[[Any, Any], Any] | None
    """From a call and its result, the result again in JAX's own operations, for derivatives."""
    merge: Callable[[Any, set[str], int], Any] | None = None
    """From a call, its fields that lead with a mapped axis and that axis's size, a call that does
    it all at once, or None to loop."""
    result_count: int = 1


def _like_operands(shape: tuple[int, ...], dtype: str, arrays: Sequence[Any]) -> Any:
    """The type of a result. Inside shard_map, it varies over the axes that any operand does."""

    def stand_in(*operands: Any) -> Any:
        return jnp.broadcast_to(sum(jnp.any(each) for each in operands), shape).astype(dtype)

    return jax.make_jaxpr(stand_in)(*arrays).out_avals[0]


def _gathered(array: Any) -> Any:
    """XLA gathers a custom call's operands. Where types show sharding, a derivative must too."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    whole = jax.sharding.NamedSharding(sharding.mesh, jax.P())  # type: ignore[no-untyped-call]
    return jax.sharding.reshard(array, whole)  # type: ignore[no-untyped-call]


def _emit(operation: Operation, call: Any) -> Any:
    arrays, entries, platforms = [], [], []
    for name in operation.operands:
        array = packed = getattr(call, name)
        if isinstance(packed, PackedWeight):
            array, platform = storage_of(packed)
            platforms.append(platform)
        else:
            packed = None
        entries.append(None if array is None else (name, array.shape, array.dtype, packed))
        arrays += [] if array is None else [array]
    if len(set(platforms)) > 1:
        raise error("PACKED_ELSEWHERE", packed_for=platforms[1], found_on=platforms[0])
    # Tracing does not know where the call will run, and a GPU's workspace does no harm on a CPU.
    on_gpu = "gpu" in platforms if platforms else _has_gpu()
    settings, results = _core.describe_for_xla(operation.name, tuple(entries), call, on_gpu)
    types = [_like_operands(shape, dtype, arrays) for shape, dtype in results]
    outputs = jax.ffi.ffi_call(_TARGET, types)(*arrays, settings=np.frombuffer(settings, np.uint8))
    return outputs[0] if operation.result_count == 1 else tuple(outputs)


def _has_gpu() -> bool:
    return len(_frameworks.load("jax").devices()) > 1 and len(_core.devices()) > 1


def _as_operand(value: Any, name: str, may_be_packed: bool) -> Any:
    if isinstance(value, jax.Array) or (may_be_packed and isinstance(value, PackedWeight)):
        return value
    _core.locate(value, name)  # Refuses what is no array.
    with jax.ensure_compile_time_eval():
        return _core.convert(value, "jax")


def apply(operation: Operation, call: Any) -> Any:
    given = {name: getattr(call, name) for name in operation.operands}
    operands = {
        name: _as_operand(value, name, name in operation.weights)
        for name, value in given.items()
        if value is not None or name in operation.required
    }
    leaves, tree = jax.tree.flatten(operands)
    options = call._replace(**dict.fromkeys(operands))

    def call_with(leaves: Sequence[Any]) -> Any:
        return options._replace(**jax.tree.unflatten(tree, leaves))

    def run(*leaves: Any) -> Any:
        return apply(operation, call_with(leaves))

    @jax.custom_batching.custom_vmap
    def kernel(*leaves: Any) -> Any:
        return _emit(operation, call_with(leaves))

    @kernel.def_vmap
    def mapped(size: int, is_mapped: Sequence[bool], *leaves: Any) -> Any:
        marks = jax.tree.unflatten(tree, is_mapped)
        fields = {name for name, mark in marks.items() if any(jax.tree.leaves(mark))}
        merged = operation.merge and operation.merge(call_with(leaves), fields, size)
        if merged:
            result = apply(operation, merged)
        else:
            result = jax.lax.map(*_restricted(run, leaves, is_mapped))
        return result, jax.tree.map(lambda _: True, result)

    formula = operation.formula
    if not formula:
        return kernel(*leaves)
    differentiable = jax.custom_jvp(lambda *leaves: kernel(*leaves))

    def with_tangent(leaves: Sequence[Any], tangents: Sequence[Any]) -> Any:
        result = run(*leaves)
        moves = [not isinstance(tangent, SymbolicZero) for tangent in tangents]

        def again(*leaves: Any) -> Any:
            return formula(call_with([_gathered(leaf) for leaf in leaves]), result)

        function, moving = _restricted(again, leaves, moves)
        changes = [tangent for tangent, it_moves in zip(tangents, moves, strict=True) if it_moves]
        return result, jax.jvp(function, (moving,), (changes,))[1]

    differentiable.defjvp(with_tangent, symbolic_zeros=True)
    return differentiable(*leaves)


def _restricted(
    function: Callable[..., Any], leaves: Sequence[Any], is_free: Sequence[bool]
) -> tuple[Callable[[Sequence[Any]], Any], list[Any]]:
    """`function` of a list of the free leaves alone, and that list."""
    pairs = list(zip(leaves, is_free, strict=True))

    def of_free(free: Sequence[Any]) -> Any:
        rest = iter(free)
        return function(*(next(rest) if it_is else leaf for leaf, it_is in pairs))

    return of_free, [leaf for leaf, it_is in pairs if it_is]
