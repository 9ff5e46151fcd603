"""Finding the layers of an MLX model that thinmm can run, and changing their classes."""

import sys
from collections.abc import Container, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.quantized import QuantizedEmbedding
from mlx.utils import tree_flatten

from thinmm._choices import format_for, skipped_names
from thinmm._frameworks import mlx as adapter
from thinmm._mlx import layers, small_layers
from thinmm._mlx.weights import Cache, obstacle
from thinmm._report import Report

_EMBEDDINGS = (Embedding, QuantizedEmbedding)


def _subclasses() -> dict[type, type]:
    """Each class that thinmm takes over, and the one that takes its place."""
    classes = layers.CLASSES
    if "mlx_lm.models.switch_layers" in sys.modules:
        from thinmm._mlx import switch

        classes = classes + switch.CLASSES
    return {cls.__bases__[-1]: cls for cls in classes}


def _why_not_here() -> str | None:
    if mx.default_device() == mx.cpu:
        return None
    if adapter.HAS_METAL:
        return "MLX runs on Metal, where its own kernels are faster than any on the CPU"
    return "MLX runs on CUDA, and cannot lend its GPU memory"


def _bytes_of(module: Any) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(module.parameters())).values())


def _candidates(modules: dict[str, Any], bases: tuple[type, ...]) -> dict[str, tuple[Any, bool]]:
    """The layers that multiply, each with whether it is the output head."""
    found: dict[str, Any] = {
        name: module for name, module in modules.items() if isinstance(module, bases)
    }
    rows = {name: module["weight"].shape[-2] for name, module in found.items()}
    vocabularies = {rows[name] for name in found if isinstance(found[name], _EMBEDDINGS)}
    widths = {rows[name] for name in found if not isinstance(found[name], _EMBEDDINGS)}
    # MLX ties weights by calling as_linear, so the only sign of it is that no layer is as wide.
    return {
        name: (module, rows[name] in vocabularies)
        for name, module in found.items()
        if not (isinstance(module, _EMBEDDINGS) and rows[name] in widths)
    }


def _take(classes: Sequence[type], modules: dict[str, Any], unwanted: Container[str]) -> int:
    """Returns how many modules then have one of the classes."""
    subclasses = {cls.__bases__[-1]: cls for cls in classes}
    for name, module in modules.items():
        if name not in unwanted and type(module) in subclasses:
            module.__class__ = subclasses[type(module)]
    return sum(type(module) in classes for module in modules.values())


def _take_other_modules(modules: dict[str, Any], unwanted: Container[str], fuse: bool) -> list[str]:
    """Returns what the report says of them."""
    notes = []
    if count := _take(small_layers.CLASSES, modules, unwanted):
        notes.append(f"{count} RMSNorm and RoPE layers are taken over too")
    if "mlx_lm" in sys.modules:
        from thinmm._mlx import blocks

        for module in modules.values():
            if type(module) in blocks.CLASSES:
                _restore_layer(module)
        if fuse and (count := _take(blocks.CLASSES, modules, unwanted)):
            notes.append(f"{count} blocks take a new token in one call, where their layers allow")
    return notes


def accelerate(
    model: Any, weights: str, fuse: bool, skip: Sequence[str], head: str | None
) -> Report:
    modules = dict(reversed(model.named_modules()))
    unwanted = skipped_names(modules, skip)
    subclasses = _subclasses()
    changed, skipped, sizes, added = {}, {}, {}, 0
    for name, (module, is_head) in _candidates(modules, tuple(subclasses)).items():
        if name in unwanted:
            skipped[name] = "it is named in `skip`"
            continue
        _restore_layer(module)
        if type(module) not in subclasses:
            skipped[name] = f"it is a subclass, {type(module).__name__}"
        elif reason := _why_not_here() or obstacle(module):
            skipped[name] = reason
        else:
            cache = Cache(format_for(weights, head, is_head))
            prepared = cache.current(module)
            assert prepared
            module._thinmm, module.__class__ = cache, subclasses[type(module)]
            changed[name], sizes[name] = prepared.format, _bytes_of(module)
            added += prepared.nbytes
    notes = _take_other_modules(modules, unwanted, fuse) if changed else []
    if added:
        notes.append("MLX's own arrays stay beside the packed ones, for saving and mx.compile")
    before = sum(sizes.values())
    rest = _bytes_of(model) - before
    left = {"other parameters": rest} if rest else {}
    return Report(changed, [], {}, skipped, before, before + added, left, notes=tuple(notes))


def _restore_layer(module: Any) -> None:
    if isinstance(module, layers.Multiplying):
        del module._thinmm
    if isinstance(module, layers.Accelerated):
        module.__class__ = type(module).__bases__[-1]


def restore(model: Any) -> None:
    for module in model.modules():
        _restore_layer(module)
