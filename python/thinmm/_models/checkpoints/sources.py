"""Which of a checkpoint's tensors make up each of the model's parameters. Reads no tensor."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from thinmm._models.checkpoints.files import Header
from thinmm._models.checkpoints.format import Format

# What quantises activations or the key-value cache. Both stay in 16 bits, so it is not read.
UNUSED_SCALE = re.compile(
    r"(^|\.|_proj_)((input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)|[kv]_bias)$"
)
# A stack's tensors are named after it, and not below it.
_STACK_TENSOR = re.compile(r"(.*_proj)_(blocks|scales|scale_inv)")
# The layers of experts that are stored apart: one by one, or, by MLX, stacked for each layer.
_EXPERT_LAYER = re.compile(
    r"(?P<block>.*)\.(experts|switch_mlp)(\.(?P<expert>\d+))?"
    r"\.(?P<layer>gate_proj|up_proj|down_proj|w1|w2|w3)\.(?P<kind>weight|bias)"
)
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclasses.dataclass
class Entry:
    """The tensors of one stored weight: just itself, or its codes and scales."""

    name: str  # The key that it would have if it were not quantised.
    keys: dict[str, str]  # By their last parts, which a format knows them by.
    is_quantized: bool = False

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def first_key(self) -> str:
        return self.keys.get("weight") or min(self.keys.values())

    def key_for(self, tensor: str) -> str:
        joint = "." if self.name.endswith(".weight") else "_"
        return self.keys.get(tensor, f"{self.layer}{joint}{tensor}")


@dataclasses.dataclass
class Source:
    """Where a parameter comes from."""

    name: str
    entries: list[Entry] = dataclasses.field(default_factory=list)
    # For experts that are stored apart: by expert (None for all) and by place along N.
    pieces: dict[tuple[int | None, int], Entry] = dataclasses.field(default_factory=dict)
    # How transformers makes it, if by more than renaming, and the pattern that each entry matched.
    converter: Any = None
    patterns: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_quantized(self) -> bool:
        return any(entry.is_quantized for entry in self.entries)

    def keys(self) -> Iterator[str]:
        return (key for entry in self.entries for key in entry.keys.values())


def find_sources(
    model: Any, headers: Mapping[str, Header], format: Format | None, transforms: Sequence[Any]
) -> tuple[dict[str, Source], list[Entry]]:
    """Also returns the entries that the model has no place for."""
    names = _Names(model, transforms)
    sources: dict[str, Source] = {}
    strays = []
    for entry in _entries(headers, format, names):
        name, converter, pattern = names.converted(entry.name)
        if place := names.expert_place(entry.name):
            converter = converter if name == place[0] else None
            name = place[0]
        if name not in names.state:
            strays.append(entry)
            continue
        source = sources.setdefault(name, Source(name, converter=converter))
        source.entries.append(entry)
        source.patterns.append(pattern or "")
        if place:
            source.pieces[place[1:]] = entry
    return sources, strays


def _entries(headers: Mapping[str, Header], format: Format | None, names: "_Names") -> list[Entry]:
    entries: dict[str, Entry] = {}
    for key in sorted(headers, key=_natural_order):
        layer, _, last = key.rpartition(".")
        stack = _STACK_TENSOR.fullmatch(key)
        name, tensor = key, "weight"
        if format and last != "weight" and names.converted(key)[0] not in names.state:
            if UNUSED_SCALE.search(key):
                continue
            if stack and stack[2] in format.tensors:
                name, tensor = stack[1], stack[2]
            elif last in format.tensors:
                name, tensor = f"{layer}.weight", last
        entry = entries.setdefault(name, Entry(name, {}))
        entry.keys[tensor] = key
        entry.is_quantized |= tensor != "weight"
    return list(entries.values())


def _natural_order(key: str) -> list[tuple[int, str]]:
    """Converters take numbered tensors in the order in which they are given."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]


class _Names:
    """transformers' own rules for turning a checkpoint's keys into the model's."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self.state: dict[str, Tensor] = model.state_dict()
        self._prefix = model.base_model_prefix
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {p: each for each in self._converters for p in each.source_patterns}

    def converted(self, key: str) -> tuple[str, Any, str | None]:
        """The model's name for a key, with any converter that applies and the pattern by which."""
        name, pattern = self._rename(key, self._renamings, self._converters)
        if name not in self.state and key in self.state:
            return key, None, None
        return name, pattern and self._by_pattern[pattern], pattern

    def expert_place(self, key: str) -> tuple[str, int | None, int] | None:
        """The stack that an expert's layer belongs in, the expert, and 1 for the second half."""
        if "experts" not in key and "switch_mlp" not in key:
            return None
        found = _EXPERT_LAYER.fullmatch(self._rename(key, self._renamings, [])[0])
        if found is None:
            return None
        role = _ROLES.get(found["layer"], found["layer"])
        expert = int(found["expert"]) if found["expert"] else None
        suffix = "_bias" if found["kind"] == "bias" else ""
        places = [(role, 0)]
        if role != "down_proj":
            places.append(("gate_up_proj", int(role == "up_proj")))
        for stack, half in places:
            name, _ = self._rename(f"{found['block']}.experts.{stack}{suffix}", [], [])
            if name in self.state:
                return name, expert, half
        return None

    def _rename(self, key: str, renamings: Any, converters: Any) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, self._prefix, self.state)
