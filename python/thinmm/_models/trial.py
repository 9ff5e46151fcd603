"""Earning a fused path by running a module's own code.

A *trial* runs the code on a stand-in, with small real tensors for its layers and weights, and notes
all that it uses: methods, settings and inner modules. Its *verdict* holds for as long as none of
those changes, which is checked on every call. After a change the trial runs again.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinmm._models.reach import PLAIN_DATA, Unbounded, is_library_code, reach
from thinmm._models.variants import Variant, is_unobserved, original_class


class Part(NamedTuple):
    """A module that the code used, as it then was."""

    path: tuple[str, ...]
    cls: type
    was_unobserved: bool
    settings: list[tuple[str, Any]]


class Verdict:
    def __init__(self) -> None:
        self.result: Any = None  # What the trial found; None if it failed.
        self.code: list[tuple[Any, str, Any]] = []  # Attributes of classes and Python modules.
        self.settings: list[tuple[str, Any]] = []
        self.parts: list[Part] = []

    def holds(self, module: nn.Module) -> bool:
        for owner, name, value in self.code:
            if getattr(owner, name, None) is not value:
                return False
        if self.settings and not _still_has(module, self.settings):
            return False
        for path, cls, was_unobserved, settings in self.parts:
            part: Any = module
            for name in path:
                part = part._modules.get(name)
            has_its_class = type(part) is cls
            if not has_its_class or is_unobserved(part) != was_unobserved:
                return False
            if settings and not _still_has(part, settings):
                return False
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Verdict":
        return self


def _still_has(module: nn.Module, settings: list[tuple[str, Any]]) -> bool:
    for name, value in settings:
        now = getattr(module, name, None)
        if now is not value and not _is_equal(now, value):
            return False
    return True


def _is_equal(now: Any, value: Any) -> bool:
    if isinstance(now, functools.partial) and isinstance(value, functools.partial):
        return (now.func, now.args, now.keywords) == (value.func, value.args, value.keywords)
    return isinstance(now, PLAIN_DATA) and bool(now == value)


class Trial:
    def __init__(self, module: Any) -> None:
        self.module, self.verdict = module, Verdict()
        self._generator = torch.Generator().manual_seed(0)
        self._seen: set[int] = set()
        self._settings: dict[tuple[str, ...], list[tuple[str, Any]]] = {(): self.verdict.settings}

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def stand_in(self, given: dict[str, Any]) -> Any:
        """The module with its original class, and with `given` in the place of those attributes.

        Names may be dotted. Its code may use no other tensor, and change nothing.
        """
        return self._copy_of(self.module, (), given)

    def setting(self, name: str) -> Any:
        """One of the module's attributes, on which the verdict then depends."""
        return self._look_up(self.module, (), name, {})

    def _copy_of(self, module: nn.Module, path: tuple[str, ...], given: dict[str, Any]) -> Any:
        cls = original_class(module)
        if path and path not in self._settings:
            part = Part(path, type(module), is_unobserved(module), [])
            self.verdict.parts.append(part)
            self._settings[path] = part.settings
        if path and not (is_unobserved(module) and self.has_stock_call(cls)):
            raise Unbounded
        copy: Any = object.__new__(_stand_in_class(cls))
        look_up = functools.partial(self._look_up, module, path, given=given, copy=copy)
        object.__setattr__(copy, "look_up", look_up)
        return copy

    def _look_up(
        self, module: Any, path: tuple[str, ...], name: str, given: dict[str, Any], copy: Any = None
    ) -> Any:
        if (dotted := ".".join((*path, name))) in given:
            return given[dotted]
        if (inner := module._modules.get(name)) is not None:
            return self._copy_of(inner, (*path, name), given)
        cls = original_class(module)
        if name == "forward" or (name not in vars(module) and hasattr(cls, name)):
            member = inspect.getattr_static(cls, name)
            if not isinstance(member, PLAIN_DATA):
                self._watch_code(cls, name, getattr(cls, name))
                self._watch_reach(member)
                return types.MethodType(member, copy)
        value = getattr(module, name, None)
        if not isinstance(value, PLAIN_DATA):
            self._watch_reach(value)  # It refuses all but functions.
        if (name, value) not in self._settings[path]:
            self._settings[path].append((name, value))
        return getattr(module, name)

    def has_stock_call(self, cls: type) -> bool:
        """Whether a fused path may pass over the call of such a module, hooks aside."""
        self._watch_code(cls, "__call__", cls.__call__)
        return is_library_code(cls.__call__)

    def _watch_reach(self, function: Any) -> None:
        for entry in reach(function, self._seen):
            self._watch_code(*entry)

    def _watch_code(self, owner: Any, name: str, value: Any) -> None:
        if not any(entry[0] is owner and entry[1] == name for entry in self.verdict.code):
            self.verdict.code.append((owner, name, value))


@functools.cache
def _stand_in_class(cls: type) -> type:
    def get(self: Any, name: str) -> Any:
        return cls if name == "__class__" else object.__getattribute__(self, "look_up")(name)

    def refuse(self: Any, name: str, *value: Any) -> None:
        raise AttributeError(name) if not value else Unbounded

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    members = {"__getattribute__": get, "__getattr__": refuse, "__setattr__": refuse}
    return type(cls.__name__, (cls,), members | {"__call__": call})


class Blind(TorchFunctionMode):
    """Fails code that asks about a tensor's shape or values, and so may act on other inputs."""

    def __init__(self, *allowed: str) -> None:
        super().__init__()
        self.allowed = allowed
        self.operations: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = result if isinstance(result, tuple | list) and result else [result]
        if name not in self.allowed:
            if not all(isinstance(tensor, Tensor) for tensor in tensors):
                raise Unbounded
            self.operations.append(name)
        return result


def agrees(actual: Any, wanted: Tensor) -> bool:
    """To the rounding of float32."""
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (
        wanted.shape,
        wanted.dtype,
    ):
        return False
    return bool((actual - wanted).abs().max() <= 1e-5 * wanted.abs().max())


Attempt = Callable[[Trial], Any]
_latest: dict[tuple[type, Attempt], Verdict] = {}  # A model's layers are mostly alike.


def judge(module: nn.Module, attempt: Attempt) -> Verdict:
    key = original_class(module), attempt
    if (verdict := _latest.get(key)) and verdict.result and verdict.holds(module):
        return verdict
    trial = Trial(module)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            trial.verdict.result = attempt(trial) or None
    except Exception:  # Code that fails on a stand-in is simply run as it is.
        trial.verdict.result = None
    _latest[key] = trial.verdict
    return trial.verdict


class Tried(Variant):
    """A variant with paths that it takes only once they are earned."""

    _added_attributes: ClassVar[tuple[str, ...]] = ("_verdicts",)
    _attempts: tuple[Attempt, ...] = ()  # Made at once, since compiled code cannot make them.
    _verdicts: dict[str, Verdict]

    @classmethod
    def _connect(cls, module: Any) -> None:
        module._verdicts = {each.__name__: judge(module, each) for each in cls._attempts}


def earned(module: Tried, attempt: Attempt) -> Any:
    """What the attempt finds for the module as it is now, or None."""
    verdict = module._verdicts.get(attempt.__name__)
    if verdict is None or not verdict.holds(module):
        if torch.compiler.is_compiling():
            return None
        verdict = module._verdicts[attempt.__name__] = judge(module, attempt)
    return verdict.result
