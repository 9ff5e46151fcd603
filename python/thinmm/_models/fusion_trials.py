"""The trials by which attention, an MLP and a decoder layer earn their fused paths."""

import inspect
import types
from typing import Any

import torch
from torch import Tensor

from thinmm._models.activations import recognise
from thinmm._models.attention import Proxy
from thinmm._models.store import HALF_DTYPES
from thinmm._models.trial import Blind, Trial, agrees
from thinmm._models.variants import original_class

ATTENTION_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")
NORMS = ("input_layernorm", "post_attention_layernorm")


class _Recorder:
    """Stands for a layer: gives a set result, and keeps its arguments."""

    def __init__(self, result: Any) -> None:
        self.result = result
        self.calls: list[tuple[Any, dict[str, Any]]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((args, kwargs))
        return self.result

    def only_input(self) -> Any:
        (((x,), kwargs),) = self.calls
        return None if kwargs else x


def _routes(trial: Trial, names: tuple[str, ...], training: bool, **arguments: Any) -> bool:
    """Whether the first layers all get the input as it is, and the last one's result is returned.

    The code between them goes on running, so the trial need not know what it does.
    """
    module = trial.module
    widths = [getattr(module._modules[name], "out_features", 1) for name in names]
    x = trial.random(1, 2, widths[-1])
    layers = {name: _Recorder(trial.random(1, 2, n)) for name, n in zip(names, widths, strict=True)}
    *first, last = layers.values()
    given: dict[str, Any] = {name: lambda x, *_: x for name in module._modules}
    for name, tensor in (
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ):
        given[name] = trial.random(*tensor.shape)
    given["_kernel_funcs"] = vars(module).get("_kernel_funcs")
    if config := vars(module).get("config"):
        given["config"] = Proxy(config, _attn_implementation="eager")
    real = trial.stand_in(given | {"training": training})
    versions = x._version, last.result._version
    result = real.forward.__func__(Proxy(real, **layers), x, **arguments)
    return (
        (result[0] if arguments else result) is last.result
        and all(layer.only_input() is x for layer in first)
        and last.only_input() is not None
        and versions == (x._version, last.result._version)
    )


def routes_attention(trial: Trial) -> bool:
    names = list(inspect.signature(original_class(trial.module).forward).parameters)  # type: ignore[attr-defined]
    if names[1] != "hidden_states" or "position_embeddings" not in names:
        return False
    width = trial.setting("head_dim")
    for rotated in (width, width // 2, width // 4):  # Families rotate all of a head, or a part.
        angles = trial.random(1, 2, rotated)
        arguments = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None}
        try:
            return all(
                _routes(trial, ATTENTION_LAYERS, mode, **arguments) for mode in (False, True)
            )
        except RuntimeError:
            continue
    return False


def routes_mlp(trial: Trial) -> bool:
    return all(_routes(trial, MLP_LAYERS, training) for training in (False, True))


def mlp_activation(trial: Trial) -> dict[str, Any] | None:
    """The options with which one multiplication by gate and up gives the input of `down_proj`."""
    x, y = trial.random(1, 1), trial.random(1, 1)

    def between(sums: Tensor) -> Any:
        gate, up, down = map(_Recorder, (*sums.chunk(2, -1), y))
        mlp = trial.stand_in(dict(zip(MLP_LAYERS, (gate, up, down), strict=True)))
        is_routed = mlp(x) is y and gate.only_input() is x and up.only_input() is x
        return down.only_input() if is_routed else None

    options = recognise(between, ("halves",))
    return options if x._version == y._version == 0 else None


def adds_residuals(trial: Trial) -> bool:
    """Whether the layer is x += attention(norm(x)); x += mlp(norm(x)), and passes options on."""
    forward = original_class(trial.module).forward  # type: ignore[attr-defined]
    _, first, *others = inspect.signature(forward).parameters.values()
    options = {
        each.name: types.SimpleNamespace() for each in others if each.kind != each.VAR_KEYWORD
    }
    options["any_other"] = types.SimpleNamespace()
    x, normed, attended, normed_again, transformed = trial.random(5, 2, 3, 8).clone().unbind()
    norms = _Recorder(normed), _Recorder(normed_again)
    attention, mlp = _Recorder((attended, None)), _Recorder(transformed)
    parts = {"self_attn": attention, "mlp": mlp, **dict(zip(NORMS, norms, strict=True))}
    middle, end = x + attended, x + attended + transformed
    layer = trial.stand_in(parts)
    with Blind() as blind:
        result = layer(x, **options)
    ((args, kwargs),) = attention.calls
    passed = {"hidden_states": normed, **options}
    return (
        first.name == "hidden_states"
        and blind.operations == ["add", "add"]
        and not args
        and kwargs.keys() == passed.keys()
        and all(kwargs[name] is value for name, value in passed.items())
        and norms[0].only_input() is x
        and agrees(norms[1].only_input(), middle)
        and mlp.only_input() is normed_again
        and agrees(result, end)
    )


def has_rms_norms(trial: Trial) -> bool:
    """Whether both norms are `weight * torch.rms_norm(x)`, bit for bit."""
    sizes = torch.logspace(-4, 4, 9, dtype=torch.float32, device="cpu")[:, None]
    for name in NORMS:
        for dtype in HALF_DTYPES:
            x, weight = (trial.random(9, 64) * sizes).to(dtype), trial.random(64).to(dtype)
            given = {f"{name}.weight": weight, f"{name}.variance_epsilon": 1e-3}
            wanted = weight * torch.rms_norm(x, [64], None, 1e-3)
            norm = getattr(trial.stand_in(given), name)
            with Blind("dtype"):
                actual = norm(x)
            if actual.dtype != dtype or not torch.equal(actual, wanted):
                return False
    return True
