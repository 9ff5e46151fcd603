"""Accelerated nn.Linear, Conv1D and nn.Embedding.

Each has a short way straight to thinmm, and otherwise runs its original `forward`, in which a
PackedTensor serves as any tensor does. So gradients, autocast and errors stay PyTorch's. Nothing
derived from a parameter is kept on a layer, so nothing there can go stale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._device import DeviceContext

from thinmm import _gemm
from thinmm._errors import Error
from thinmm._models import parameters, sharded
from thinmm._models.shortcuts import is_capturing, look_up
from thinmm._models.store import HALF_DTYPES, ORDINARY, share_a_store
from thinmm._models.trial import Attempt, Blind, Trial, Tried, agrees, earned
from thinmm._models.variants import original_class
from thinmm._models.weight import fall_back, format_of, settle, yield_to_tracing
from thinmm._models.window import Window

Operands = tuple[Any, Tensor | None]  # A weight and a bias, as `thinmm.linear` takes them.
_LINEAR_OPERATIONS = {"linear", "matmul", "__matmul__", "addmm", "add", "T", "t", "view"}


class Layer(Tried):
    """A module that may hold PackedTensors, and moves and saves them as ordinary ones."""

    def _windows(self) -> dict[str, Any]:
        return {name: each for name, each in self._parameters.items() if isinstance(each, Window)}

    def extra_repr(self) -> str:
        weights = [sharded.local(each) for each in self._parameters.values() if each is not None]
        formats = dict.fromkeys(format_of(weight) for weight in weights if weight.ndim > 1)
        own = f"thinmm={max(formats, key=lambda format: format != 'plain', default='plain')}"
        return ", ".join(filter(None, [super().extra_repr(), own]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        windows = self._windows()
        for name, window in windows.items():
            self._parameters[name] = parameters.convert(window, fn)  # type: ignore[assignment]
        # PyTorch converts the rest on a twin, so that other threads never miss a weight here.
        twin: Any = object.__new__(self._original)
        others = {name: each for name, each in self._parameters.items() if name not in windows}
        vars(twin).update(vars(self), _parameters=others)
        shards = {name: parameters.cell_of(sharded.local(each)) for name, each in others.items()}
        twin._apply(fn, recurse)
        self._parameters.update(others)
        for name, cell in shards.items():
            if cell and cell.store.format != ORDINARY and parameters.is_multipliable(others[name]):
                parameters.pack([others[name]], cell.store.format, cell.transposed)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._parameters:
            if isinstance(saved := sharded.local(destination.get(prefix + name)), Window):
                saved._is_saved = True

    def __prepare_scriptable__(self) -> Any:
        for window in self._windows().values():
            fall_back(window, "TorchScript")
            settle(window, even_if_held=True)
        return super().__prepare_scriptable__()

    def _settle(self) -> None:
        """Before the original `forward`: parameters that have fallen back become ordinary ones."""
        if not torch.compiler.is_compiling():
            for window in self._windows().values():
                if window._cell.store.format == ORDINARY:
                    settle(window)
                else:
                    yield_to_tracing(window)


def _multiplies(trial: Trial, transposed: bool) -> bool:
    x, weight, bias = trial.random(2, 3, 8), trial.random(5, 8), trial.random(5)
    for given in (bias,) if transposed else (bias, None):
        layer = trial.stand_in(
            {"weight": weight.T if transposed else weight, "bias": given, "nf": 5}
        )
        with Blind(*("size",) * transposed) as blind:
            actual = layer(x)
        if not agrees(actual, x @ weight.T + (0 if given is None else given)):
            return False
        if not _LINEAR_OPERATIONS.issuperset(blind.operations):
            return False
    return trial.has_stock_call(original_class(trial.module))


def is_linear(trial: Trial) -> bool:
    return _multiplies(trial, transposed=False)


def is_conv1d(trial: Trial) -> bool:
    return _multiplies(trial, transposed=True)


def is_embedding(trial: Trial) -> bool:
    weight, rows = trial.random(5, 8), torch.tensor([[4, 0, 2]], device="cpu")
    embedding = trial.stand_in({"weight": weight, "padding_idx": None})
    with Blind() as blind:
        actual = embedding(rows)
    return (
        blind.operations == ["embedding"]
        and torch.equal(actual, functional.embedding(rows, weight))
        and trial.setting("max_norm") is None
    )


class Linear(Layer):
    _attempts: tuple[Attempt, ...] = (is_linear,)
    _transposed = False

    def forward(self, input: Tensor) -> Tensor:
        if operands := serve(self, input):
            try:
                return _gemm.linear(input, *operands)
            except Error:
                pass  # PyTorch may accept the call, or has its own error for it.
        self._settle()
        return super().forward(input)  # type: ignore[no-any-return]


class Conv1D(Linear):
    """GPT-2's linear layer, whose weight is [K, N]."""

    _attempts = (is_conv1d,)
    _transposed = True

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)


class Embedding(Layer):
    """An embedding whose weight is packed: it is tied to the head, or came quantised."""

    _attempts = (is_embedding,)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            type(input) is Tensor
            and isinstance(weight, Window)
            and not (torch.is_grad_enabled() and weight.requires_grad)
            and is_left_to_thinmm(input)
            and earned(self, is_embedding)
        ):
            rows = look_up(operand_of(weight), input, weight.dtype)
            if rows is not None:
                note_capture(input, weight)
                return rows
        self._settle()
        return super().forward(input)  # type: ignore[no-any-return]


def operand_of(parameter: Any, transposed: bool = False) -> Any:
    """The parameter as thinmm takes it, or None. Compiled code then meets no tensor subclass."""
    cell = getattr(parameter, "_cell", None)
    if cell is not None:
        return cell.seat.operand if parameter._is_whole and cell.transposed == transposed else None
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        return None
    return parameter.mT if transposed else parameter


def _own(layer: nn.Module, name: str) -> Any:
    """`getattr`, at a tenth of the cost where the attribute is the usual parameter."""
    if name in layer._parameters and name not in layer.__dict__:
        return layer._parameters[name]
    return getattr(layer, name)


def is_left_to_thinmm(x: Tensor) -> bool:
    """Whether no tracer or mode waits to see PyTorch's own operations."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        if not all(isinstance(mode, DeviceContext) for mode in modes):
            return False
    return not torch._C._is_tracing()


def accepts(x: Any) -> bool:
    """Whether thinmm can multiply `x`, with nothing for PyTorch to do about it."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested:
        return False
    dtype, kind = x.dtype, "cuda" if x.is_cuda else "cpu"
    if dtype not in HALF_DTYPES or not (kind == "cuda" or x.is_cpu):
        return False
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != dtype:
        return False
    return not (x.requires_grad and torch.is_grad_enabled()) and is_left_to_thinmm(x)


def suits(parameter: Tensor, x: Tensor) -> bool:
    if parameter.requires_grad and torch.is_grad_enabled():
        return False
    return parameter.dtype == x.dtype and parameter.device == x.device


def note_capture(x: Tensor, *used: Any) -> None:
    if is_capturing(x):
        for parameter in used:
            if isinstance(parameter, Window):
                parameter._cell.store.mark_captured()


def serve(layer: Linear, x: Any) -> Operands | None:
    """What to multiply `x` by, if that is all that the layer's own code would do."""
    if not accepts(x) or not earned(layer, layer._attempts[0]):
        return None
    weight, bias = _own(layer, "weight"), _own(layer, "bias")
    operand = operand_of(weight, layer._transposed)
    if operand is None or not suits(weight, x):
        return None
    note_capture(x, weight, bias)
    if bias is None:
        return operand, None
    added = bias if type(bias) is Tensor else operand_of(bias)
    return (operand, added) if added is not None and suits(bias, x) else None


def is_bare(layer: Any) -> bool:
    """Whether the module is a linear layer that nothing has been added to, hooks aside."""
    cls: Any = type(layer)
    return (
        isinstance(layer, Linear)
        and cls.forward is Linear.forward
        and bool(earned(layer, is_linear))
    )


def _joint(tensors: Sequence[Any]) -> Any:
    cells = [getattr(tensor, "_cell", None) for tensor in tensors]
    for tensor, cell in zip(tensors, cells, strict=True):
        if cell is None or not tensor._is_whole or cell.transposed:
            return None
    return cells[0].seat.store.values if share_a_store(cells) else None  # type: ignore[arg-type,union-attr]


def operands_of(*layers: Any) -> Operands | None:
    """The weight and bias that these layers make up, in this order. Hooks are not looked at."""
    weights = [_own(layer, "weight") for layer in layers]
    biases = [_own(layer, "bias") if hasattr(layer, "bias") else None for layer in layers]
    if len(layers) == 1:
        weight = operand_of(weights[0], isinstance(layers[0], Conv1D))
        bias = biases[0] if type(biases[0]) is Tensor else operand_of(biases[0])
    else:
        weight, bias = _joint(weights), _joint(biases)
    is_bias_missed = bias is None and any(each is not None for each in biases)
    return None if weight is None or is_bias_missed else (weight, bias)


def serve_together(layers: Sequence[Any], x: Tensor) -> Operands | None:
    """As `serve`, for bare layers that share a store."""
    weights, biases = [], []
    for layer in layers:
        weights.append(_own(layer, "weight"))
        if (bias := _own(layer, "bias")) is not None:
            biases.append(bias)
    weight, bias = _joint(weights), _joint(biases) if len(biases) == len(layers) else None
    if weight is None or (biases and bias is None) or not accepts(x):
        return None
    for parameter in weights + biases:
        if not suits(parameter, x):
            return None
    note_capture(x, weights[0], *biases[:1])
    return weight, bias
