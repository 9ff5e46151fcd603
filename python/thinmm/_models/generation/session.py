"""The step and the cache of one call to `generate`. Nothing is shared with another call."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from thinmm import decoder
from thinmm._models.generation.families import Unfit

_SMALLEST_CAPACITY = 256


def check_cache_class(cache: Any) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unfit("its cache is not a DynamicCache on the device")
    for layer in cache.layers:
        is_known = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        if not is_known or getattr(layer, "record_past", False):
            raise Unfit(f"its cache has a {type(layer).__name__} that the step cannot fill")


def _runs(first: int, end: int, capacity: int) -> list[slice]:
    """The slots of tokens [first, end) in a ring that holds them all."""
    start = first % capacity
    stop = start + end - first
    return (
        [slice(start, stop)] if stop <= capacity else [slice(start, None), slice(stop - capacity)]
    )


class Session:
    """Takes over from a transformers cache.

    `starts` and `positions` are as in thinmm.decoder.attend. `most_tokens` bounds the cache.
    """

    def __init__(
        self,
        described: decoder.Decoder,
        cache: Any,
        starts: Tensor | None,
        positions: Tensor,
        most_tokens: int,
    ) -> None:
        self._cache, self._most_tokens = cache, most_tokens
        self._first = self.length = int(cache.get_seq_length())
        # A layer is a ring of its window's width only if the cache keeps no more than that itself.
        self._widths = [getattr(layer, "sliding_window", None) for layer in cache.layers]
        self._check_fit(described, len(positions))
        like, (vocabulary, width) = cache.layers[0].keys, described.head.weight.shape  # type: ignore[union-attr]
        self._counts = torch.stack([torch.full_like(positions, self.length), positions])
        self.tokens = torch.zeros_like(positions)
        self.logits: Tensor = like.new_empty(len(positions), vocabulary, dtype=torch.float32)
        self.step = decoder.Step(
            described,
            like.new_empty(len(positions), width),
            self._counts[0],
            starts=starts,
            positions=self._counts[1],
            tokens=self.tokens,
            logits=self.logits,
        )
        self._rings: list[Tensor] = []  # [2, batch, kv_heads, capacity, head_dim]
        self._room = 0  # The length at which they are full.

    def _check_fit(self, described: decoder.Decoder, batch: int) -> None:
        if len(self._cache.layers) != len(described.layers):
            raise Unfit("its cache has another number of layers")
        for held, layer, width in zip(
            self._cache.layers, described.layers, self._widths, strict=True
        ):
            window = layer.attention and layer.attention.window
            tokens = min(self.length, width - 1) if width else self.length
            shape = batch, layer.kv_heads, tokens, layer.head_dim
            if width not in (None, window) or not held.keys.shape == held.values.shape == shape:
                raise Unfit("its cache has another form than its attention")

    def _new_ring(self, like: Tensor, width: int | None) -> Tensor:
        batch, heads, _, head_dim = like.shape[-4:]
        return like.new_empty(2, batch, heads, min(self._room, width or self._room), head_dim)

    def _widen(self) -> None:
        doubled = max(_SMALLEST_CAPACITY, 1 << self.length.bit_length())
        self._room = min(doubled, self._most_tokens) if self.length < self._most_tokens else doubled

    def copy_in(self, keeps_cache: bool) -> None:
        """A cache that no one will see again is emptied layer by layer, to save its memory."""
        self._widen()
        for layer, width in zip(self._cache.layers, self._widths, strict=True):
            ring, done = self._new_ring(layer.keys, width), 0
            for run in _runs(self.length - layer.keys.shape[2], self.length, ring.shape[3]):
                keys, values = ring[:, :, :, run]
                keys.copy_(layer.keys.narrow(2, done, keys.shape[2]))
                values.copy_(layer.values.narrow(2, done, keys.shape[2]))
                done += keys.shape[2]
            self._rings.append(ring)
            if not keeps_cache:
                layer.keys = layer.values = None
        self._attach()

    def _attach(self) -> None:
        self.step.attach([ring.unbind() for ring in self._rings])  # type: ignore[misc]

    def _grow(self) -> None:
        self._widen()
        self.step.attach(None)
        for index, (old, width) in enumerate(zip(self._rings, self._widths, strict=True)):
            if old.shape[3] != width:  # So it has not wrapped around yet.
                ring = self._new_ring(old, width)
                ring[:, :, :, : old.shape[3]] = old
                self._rings[index] = ring
        self._attach()

    def advance(self, tokens: Tensor) -> Tensor:
        """Returns the logits after these tokens, which the next call overwrites."""
        if self.length == self._room:
            self._grow()
        self.tokens.copy_(tokens)
        self.step.run()
        self._counts.add_(1)
        self.length += 1
        return self.logits

    def write_back(self) -> None:
        """Appends the new tokens to the cache that was copied in."""
        self.step.attach(None)
        for layer, width in zip(self._cache.layers, self._widths, strict=False):
            if not self._rings or self.length == self._first:
                return
            ring = self._rings.pop(0)
            first = max(self._first, self.length - ring.shape[3])
            if width:
                layer.cumulative_length += first - self._first  # These have left the window.
            for run in _runs(first, self.length, ring.shape[3]):
                layer.update(*ring[:, :, :, run])
