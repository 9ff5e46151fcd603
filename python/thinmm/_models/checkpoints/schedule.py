"""Which parameters thinmm reads and packs, in what order, and which it leaves to transformers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from thinmm._errors import error
from thinmm._formats import FORMATS
from thinmm._models.checkpoints.assembly import Assembler
from thinmm._models.checkpoints.files import Files
from thinmm._models.checkpoints.sources import Entry, Source
from thinmm._models.experts import is_transposed
from thinmm._models.survey import survey

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Choices:
    """The arguments of `load` that it shares with `accelerate`."""

    weights: str
    head: str | None
    skip: Sequence[str]

    @property
    def is_lossy(self) -> bool:
        return self.weights in FORMATS and FORMATS[self.weights].is_lossy


@dataclasses.dataclass
class Job:
    """Parameters that are read together, to share one packed weight."""

    sources: list[Source]
    format: str  # For those that are not quantised.
    transposed: bool
    device: torch.device
    nbytes: int  # As stored.

    def keys(self) -> Iterator[str]:
        return (key for source in self.sources for key in source.keys())  # noqa: SIM118


def schedule(
    model: Any,
    sources: dict[str, Source],
    files: Files,
    choices: Choices,
    device_of: Callable[[str], torch.device | None],
) -> list[Job]:
    """`device_of` gives None for a parameter that is offloaded.

    The largest come first: their temporary copies then take memory that later weights will fill.
    """
    waiting = {id(model.get_parameter_or_buffer(name)): found for name, found in sources.items()}
    jobs = []

    def add(members: list[Source], format: str, transposed: bool) -> None:
        device = device_of(members[0].name)
        if device is None and members[0].is_quantized:
            raise error("QUANTISED_OFFLOAD", tensor=members[0].name)
        if device is not None:
            keys = (key for source in members for key in source.keys())  # noqa: SIM118
            nbytes = sum(files.headers[key].nbytes for key in keys)
            jobs.append(Job(members, format, transposed, device, nbytes))

    for group in survey(model, choices.skip, unloaded=True).groups:
        format = group.format_for(choices.weights, choices.head)
        places = [id(getattr(module, name)) for module, name in group.places]
        members = [waiting.pop(place) for place in places if place in waiting]
        members = [source for source in members if _is_ours(source, format)]
        kinds = {(source.is_quantized, device_of(source.name)) for source in members}
        together = len(members) == len(places) and len(kinds) == 1
        for part in [members] if together else [[source] for source in members]:
            add(part, format, group.transposed)
    for source in waiting.values():  # Embeddings, routers, and skipped or unknown layers.
        owner, device = model.get_submodule(source.name.rpartition(".")[0]), device_of(source.name)
        # An embedding is large, and thinmm's copy to a GPU is the faster one.
        is_upload = isinstance(owner, torch.nn.Embedding) and device not in (None, _CPU)
        if _is_ours(source, "plain") or (is_upload and _is_whole_weight(source)):
            is_stack = model.get_parameter(source.name).ndim == 3
            add([source], "plain", is_transposed(owner) if is_stack else isinstance(owner, Conv1D))
    return sorted(jobs, key=lambda job: -job.nbytes)


def settle_ties(model: Any, sources: dict[str, Source], files: Files) -> None:
    """Ties the empty model's weights. As in transformers, two that are stored unequal stay two."""
    for target, original in list(model.all_tied_weights_keys.items()):
        if target in sources and original in sources:
            if _are_equal(sources[target], sources[original], files):
                del sources[target]
            else:
                del model.all_tied_weights_keys[target]
    model.tie_weights(recompute_mapping=False)


def harmless_strays(
    strays: list[Entry], sources: dict[str, Source], files: Files, assembler: Assembler
) -> list[str]:
    """The keys that transformers should warn of. One inside a quantised layer is refused."""
    layers = {e.layer for source in sources.values() for e in source.entries if e.is_quantized}
    keys = []
    for key in (key for entry in strays for key in entry.keys.values()):
        layer, _, last = key.rpartition(".")
        if layer not in layers:
            keys.append(key)
        elif last != "bias" or files.read([key], _CPU)[key].any():  # AutoGPTQ stores zeros.
            raise assembler.contradiction(key, "its layer has no such tensor")
    return keys


def _is_ours(source: Source, format: str) -> bool:
    converter = source.converter
    if source.is_quantized or (source.pieces and not converter):
        return True
    return format != "plain" and not (converter and len(converter.target_patterns) > 1)


def _is_whole_weight(source: Source) -> bool:
    return source.name.endswith(".weight") and source.converter is None


def _are_equal(first: Source, second: Source, files: Files) -> bool:
    pairs = list(zip(first.keys(), second.keys(), strict=False))
    for pair in pairs:
        mine, theirs = (files.read([key], _CPU)[key] for key in pair)
        if mine.dtype != theirs.dtype or not torch.equal(mine, theirs):
            return False
    return first.entries[0].keys.keys() == second.entries[0].keys.keys()
