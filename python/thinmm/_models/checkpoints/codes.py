"""A weight as `pack` takes it: the form into which every checkpoint format is read."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import thinmm
from thinmm._models.codes import BLOCK_SPAN, as_bytes


@dataclasses.dataclass(frozen=True)
class Codes:
    """A matrix [N, K], or a stack [E, N, K]. Every part has as many dimensions as the codes."""

    format: str  # Of `pack`; "plain" for a weight that is not quantised.
    codes: Tensor
    parts: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # By `pack`'s keywords.
    group_size: int | None = None
    group_index: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def has_blocks(self) -> bool:
        """Whether it is fp8 with a scale for each 128 x 128."""
        if self.format != "fp8":
            return False
        return self.parts["scale"].shape[-2:] not in ((1, 1), (self.rows, 1))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        parts = {name: change(part) for name, part in self.parts.items()}
        return dataclasses.replace(self, codes=change(self.codes), parts=parts)

    def with_all_rows(self) -> "Codes":
        """The same weight, with any part that holds one value repeated for each row."""
        if self.has_blocks:
            return self
        return self.map(lambda part: part.expand(*part.shape[:-2], self.rows, part.shape[-1]))

    def select_rows(self, rows: slice) -> "Codes":
        """With blocks, the rows must be consecutive and start a block."""
        if not self.has_blocks:
            return self.with_all_rows().map(lambda part: part[..., rows, :])
        blocks = slice(rows.start // BLOCK_SPAN, -(-rows.stop // BLOCK_SPAN))
        return Codes(
            "fp8", self.codes[..., rows, :], {"scale": self.parts["scale"][..., blocks, :]}
        )

    def pack(self) -> thinmm.PackedWeight:
        options: dict[str, Any] = dict(self.parts)
        if "zero" in options and bool((options["zero"] == usual_zero(self)).all()):
            del options["zero"]  # It would only take room.
        if self.group_size is not None:
            options["group_size"] = self.group_size
        if self.group_index is not None:
            options["group_index"] = self.group_index
        return thinmm.pack(self.codes, self.format, **options)


def codes_of(packed: thinmm.PackedWeight) -> Codes:
    """On the CPU."""
    parts = {name: part for name, part in packed.parts().items() if isinstance(part, Tensor)}
    group_index = parts.pop("group_index", None)
    if "row_scale" in parts:
        parts["row_scale"] = parts["row_scale"][..., None]
    group_size = packed.group_size if packed.format in ("int4", "int8") else None
    codes = Codes(packed.format, thinmm.unpack(packed), parts, group_size, group_index)
    return codes.map(Tensor.cpu)


def usual_zero(weight: Codes) -> int:
    if weight.format == "int4":
        return 8
    return 128 if weight.codes.dtype == torch.uint8 else 0


def are_alike(first: Codes, second: Codes) -> bool:
    """Whether they are quantised in the same way."""

    def form(weight: Codes) -> tuple[Any, ...]:
        dtypes = {name: part.dtype for name, part in weight.parts.items()}
        return weight.format, weight.codes.dtype, weight.group_size, weight.has_blocks, dtypes

    return form(first) == form(second)


def why_not_joined(weights: Sequence[Codes], interleaved: bool = False) -> str | None:
    first, order = weights[0], weights[0].group_index
    for other in weights[1:]:
        if not are_alike(first, other):
            return "are quantised in different ways"
        theirs = other.group_index
        if theirs is not order and (theirs is None or order is None or not theirs.equal(order)):
            return "differ in their activation order"
    if first.has_blocks and any(interleaved or w.rows % BLOCK_SPAN for w in weights[:-1]):
        return f"do not fill blocks of {BLOCK_SPAN} rows"
    return None


def join(weights: Sequence[Codes], interleaved: bool = False) -> Codes:
    """One weight with the rows of all, each of which keeps its own scales."""
    if len(weights) == 1:
        return weights[0]

    def together(tensors: list[Tensor]) -> Tensor:
        parts = [as_bytes(tensor) for tensor in tensors]
        rows = torch.stack(parts, -2).flatten(-3, -2) if interleaved else torch.cat(parts, -2)
        return rows.view(tensors[0].dtype)

    whole = [weight.with_all_rows() for weight in weights]
    parts = {name: together([weight.parts[name] for weight in whole]) for name in whole[0].parts}
    return dataclasses.replace(whole[0], codes=together([w.codes for w in whole]), parts=parts)


def stack(experts: Iterator[Codes], count: int) -> Codes:
    """Takes the experts one at a time, so that they never exist twice. They must be alike."""
    first = next(experts).with_all_rows()
    stacked, orders = first.map(lambda part: part.new_empty(count, *part.shape)), []
    for index, expert in enumerate(itertools.chain([first], experts)):
        stacked.codes[index] = expert.codes
        for name, part in stacked.parts.items():
            part[index] = expert.parts[name]
        orders.append(expert.group_index)
    shuffled = next((order for order in orders if order is not None), None)
    if shuffled is None:
        return stacked
    group_index = torch.stack([shuffled.sort().values if o is None else o for o in orders])
    return dataclasses.replace(stacked, group_index=group_index)
