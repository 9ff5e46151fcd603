"""The Llama family's decoder layer in four multiplications.

Whether to fuse is decided on every call, so a hook or an adapter added later is never bypassed:
the layers that it touches are then called one by one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinmm._models import attention
from thinmm._models.layers import (
    Linear,
    is_multipliable,
    multiply,
    serve,
    serves_alone,
    share_a_store,
    store_together,
)
from thinmm._models.variants import Variant, is_unobserved, original_class
from thinmm._models.weight import HALF_DTYPES

_FAMILY = ("Llama", "Mistral", "Qwen2", "Qwen3")
_NORM_NAMES = (
    "dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"
)  # fmt: skip
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def can_share_a_store(layers: list[Any]) -> bool:
    forms = {
        (layer.weight.shape[1], layer.weight.dtype, layer.weight.device)
        + (() if layer.bias is None else (layer.bias.dtype,))
        for layer in layers
    }
    return len(forms) == 1 and is_multipliable(layers[0].weight)


def _serve_together(layers: list[Any], x: Tensor) -> bool:
    return share_a_store(layers) and all(map(is_unobserved, layers)) and serve(layers, x)


@functools.lru_cache(maxsize=64)
def _is_stock_norm(forward: Any) -> bool:
    homes = [f"transformers.models.{name}.modeling_{name}" for name in map(str.lower, _FAMILY)]
    is_stock = inspect.isfunction(forward) and forward.__module__ in homes
    return is_stock and forward.__code__.co_names == _NORM_NAMES


def _normalize(norm: Any, x: Tensor) -> Tensor:
    """`norm(x)`, bit for bit. On a CPU, the original's seven calls cost more than their work."""
    if (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in HALF_DTYPES
        and not x.requires_grad
        and not torch.is_autocast_enabled("cpu")
        and is_unobserved(norm)
        and _is_stock_norm(type(norm).forward)
    ):
        scaled: Tensor = norm.weight * torch.rms_norm(x, x.shape[-1:], None, norm.variance_epsilon)
        return scaled
    return norm(x)  # type: ignore[no-any-return]


def _project(layer: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    """`residual + layer(x)`."""
    if residual is None:
        return layer(x)  # type: ignore[no-any-return]
    if (
        isinstance(layer, Linear)
        and is_unobserved(layer)
        and serves_alone(layer, x)
        and (residual.dtype, residual.requires_grad) == (x.dtype, False)
    ):
        return multiply(layer, x, residual=residual, static_weight=True)
    return residual + layer(x)  # type: ignore[no-any-return]


class Block(Variant):
    """Attention or an MLP: several layers on one input, and then one more.

    With a residual, the call comes from a decoder layer, just after its norm. That kernel starts
    only when all earlier work has ended, so no write to a weight can be in flight.
    """

    input_names: ClassVar[tuple[str, ...]]
    output_name: ClassVar[str]

    def input_layers(self) -> list[Any]:
        return [self._modules[name] for name in self.input_names]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Layers move one by one, and are joined again here."""
        layers = self.input_layers()
        format = layers[0].weight._history.format if share_a_store(layers) else None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if format and not share_a_store(layers) and can_share_a_store(layers):
            store_together(layers, format)
        return self


class MLP(Block):
    input_names = ("gate_proj", "up_proj")
    output_name = "down_proj"

    def forward(self, x: Tensor) -> Tensor:
        return self.added_to(None, x)

    def added_to(self, residual: Tensor | None, x: Tensor) -> Tensor:
        gate, up = self.input_layers()
        function: Any = self.act_fn
        activation = _ACTIVATIONS.get(type(function).__name__)
        if not _serve_together([gate, up], x):
            inner = function(gate(x)) * up(x)
        elif activation and is_unobserved(function):
            static = residual is not None
            inner = multiply(gate, x, activation=activation, gate="halves", static_weight=static)
        else:
            gated, scaled = multiply(gate, x).chunk(2, -1)
            inner = function(gated) * scaled
        return _project(self.down_proj, inner, residual)


class Attention(Block):
    input_names = ("q_proj", "k_proj", "v_proj")
    output_name = "o_proj"

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.added_to(None, hidden_states, *args, **kwargs)

    def added_to(self, residual: Tensor | None, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the original `forward`, which differs between models and releases, on a stand-in."""
        layers = self.input_layers()
        is_step = attention.is_compiled_for_gpu(x) and x.shape[-2] == 1
        if _serve_together(layers, x):
            sums = multiply(layers[0], x, static_weight=residual is not None)
            widths = [layer._operands.end_row - layer._operands.first_row for layer in layers]
            q, k, v = sums.split_with_sizes(widths, -1)
            if is_step and k.shape == v.shape:
                k, v = attention.written_together(k, v)
            layers = [lambda _: q, lambda _: k, lambda _: v]
        stand_in = attention.StandIn(self, x, *layers, lambda y: _project(self.o_proj, y, residual))
        result = self._original.forward(stand_in, x, *args, **kwargs)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if is_step and self.layer_idx == len(getattr(cache, "layers", ())) - 1:
            attention.advance_together(cache)
        return result


class DecoderLayer(Variant):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        modules: Any = self._modules
        self_attn, mlp = modules["self_attn"], modules["mlp"]
        if args or "attention_mask" not in kwargs:  # The original knows their order and defaults.
            return super().forward(hidden_states, *args, **kwargs)

        x = _normalize(modules["input_layernorm"], hidden_states)
        if isinstance(self_attn, Attention) and is_unobserved(self_attn) and not x.requires_grad:
            hidden_states = self_attn.added_to(hidden_states, x, **kwargs)[0]
        else:
            hidden_states = hidden_states + self_attn(hidden_states=x, **kwargs)[0]

        x = _normalize(modules["post_attention_layernorm"], hidden_states)
        if isinstance(mlp, MLP) and is_unobserved(mlp) and not x.requires_grad:
            return mlp.added_to(hidden_states, x)
        return hidden_states + mlp(x)


# A `forward` that is written out again above must use just these names in the original.
_KINDS: dict[str, tuple[type[Variant], tuple[str, ...] | None]] = {
    "Attention": (Attention, None),
    "MLP": (MLP, ("down_proj", "act_fn", "gate_proj", "up_proj")),
    "DecoderLayer": (
        DecoderLayer,
        ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp"),
    ),
}


def fused_kind(module: nn.Module) -> type[Variant] | None:
    cls: Any = original_class(module)
    family = next((name for name in _FAMILY if cls.__name__.startswith(name)), "")
    kind, names = _KINDS.get(cls.__name__.removeprefix(family), (None, None))
    if not family or kind is None or "forward" in vars(module):
        return None
    forward = inspect.unwrap(cls.forward)
    is_stock = forward.__module__ == cls.__module__ and cls.__module__.startswith("transformers.")
    return kind if is_stock and names in (None, forward.__code__.co_names) else None
