"""Changing a module's behaviour in place, by giving it a subclass of its own class.

The module keeps its identity, its hooks, its class's name and every `isinstance`.
Others may keep a variant's bound `forward` past `revert`, so each begins by checking the class.
"""

import copy
import functools
from typing import Any, ClassVar

from torch import nn
from torch.nn.modules import module as module_globals


class Variant(nn.Module):
    _original: ClassVar[Any]
    _added_attributes: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _connect(cls, module: Any) -> None:
        """Sets `_added_attributes`, just before the module gets this class."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the ordinary module, which loads without thinmm."""
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        kept = {name: value for name, value in state.items() if name not in self._added_attributes}
        return object.__new__, (self._original,), kept

    def __copy__(self) -> "Variant":
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())  # type: ignore[no-untyped-call]
        return twin

    def __prepare_scriptable__(self) -> Any:
        """TorchScript compiles the ordinary module."""
        prepare = getattr(self._original, "__prepare_scriptable__", None)
        revert(self)
        return prepare(self) if prepare else self


@functools.cache
def _variant_class(kind: type[Variant], original: type) -> type:
    members = {"_original": original, "__module__": kind.__module__}
    cls = type(original.__name__, (kind, original), members)
    # Not a `__deepcopy__`: wrappers such as peft's would pass it off as their own, and be dropped.
    if not hasattr(original, "__deepcopy__"):
        copy._deepcopy_dispatch[cls] = _deep_copy  # type: ignore[attr-defined]
    return cls


def _deep_copy(module: Variant, memo: dict[int, Any]) -> Variant:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))  # type: ignore[no-untyped-call]
    return twin


def original_class(module: nn.Module) -> type:
    cls: type = vars(type(module)).get("_original", type(module))
    return cls


def become(module: Any, kind: Any) -> None:
    kind._connect(module)
    module.__class__ = _variant_class(kind, original_class(module))


def revert(module: nn.Module) -> None:
    if isinstance(module, Variant) and original_class(module) is not type(module):
        added = module._added_attributes
        module.__class__ = module._original
        for name in added:
            vars(module).pop(name, None)


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling the module would run its class's `forward` and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or "forward" in module.__dict__
    )
