"""What lies between the multiplications of a one-token decode step, and the whole step.

These are for inference: they record no gradient, and no compiler traces them.
"""

import threading
from collections.abc import Sequence
from typing import Any, TypeVar

from thinmm import _core
from thinmm._decoder_records import Attention, Decoder, Experts, Layer, Linear, Norm

__all__ = [
    "Attention",
    "Decoder",
    "Experts",
    "Layer",
    "Linear",
    "Norm",
    "Step",
    "attend",
    "embed",
    "rescale",
]

Array = TypeVar("Array")


def rescale(
    x: Array,
    norm: Norm | None = None,
    *,
    scale: float | None = None,
    cap: float | None = None,
    factors: Any = None,
    residual: Any = None,
    out: Any = None,
) -> Array:
    """Return `residual + factors * capped(scale * norm(x))`, rounded once.

    Args:
        x: [rows, width], bfloat16, float16 or float32.
        norm: An RMS norm of each row.
        scale: A number.
        cap: A value v becomes `cap * tanh(v / cap)`.
        factors: Of x's shape and dtype.
        residual: Likewise.
        out: Receives the result and is returned. It may be x, `factors` or `residual`.
    """
    result: Array = _core.rescale(x, norm, scale, cap, factors, residual, out)
    return result


def embed(tokens: Array, table: Any, *, scale: float | None = None, dtype: Any = None) -> Array:
    """Return `scale * table[tokens]`.

    Args:
        tokens: int64 [count]. One outside the table is refused on the CPU, and gives NaN on a GPU.
        table: [vocabulary, H], bfloat16 or float16, or the result of `pack`.
        scale: A number.
        dtype: Of the result; needed for a quantised table.
    """
    result: Array = _core.embed(tokens, table, scale, dtype)
    return result


def attend(
    q: Array,
    k: Any,
    v: Any,
    keys: Any,
    values: Any,
    lengths: Any,
    attention: Attention | None = None,
    *,
    starts: Any = None,
    positions: Any = None,
    out: Any = None,
    static_cache: bool = False,
) -> Array:
    """Store each sequence's new key and value in its cache, and attend to that.

    Args:
        q: [batch, heads, head_dim], bfloat16 or float16. head_dim is a multiple of 8, up to 256.
        k: [batch, kv_heads, head_dim].
        v: Likewise.
        keys: [batch, kv_heads, capacity, head_dim], contiguous. Token t lies at `t % capacity`, so
            at most `capacity` tokens are seen.
        values: Likewise.
        lengths: int64 [batch], the tokens before the new one, padding included.
        attention: Norms, rotation, and what is done to the scores.
        starts: int64 [batch], the tokens of left padding.
        positions: int64 [batch], for rotation; `lengths - starts` by default.
        out: Receives the result, which is shaped as q, and is returned.
        static_cache: A promise that work in flight writes none of these but q, k and v.
    """
    is_static = _core.read_switch("static_cache", static_cache)
    result: Array = _core.attend(
        q, k, v, keys, values, lengths, attention, starts, positions, out, is_static
    )
    return result


class Step:
    """A whole decoder on one new token of each sequence: one CUDA graph, or one call on the CPU.

    The step keeps the arrays that it is given, and reads or writes them at each `run`. It sees new
    values in a weight, and leaves it to the caller to advance `lengths` and `positions`.

    Args:
        decoder: The weights, and how they are used.
        hidden: [batch, H], bfloat16 or float16. It is the input of a decoder that has no
            embedding, and ends as the last layer's output.
        lengths: As in `attend`, as are `starts` and `positions`.
        tokens: int64 [batch], for a decoder with an embedding.
        logits: [batch, vocabulary], float32 or of hidden's dtype, for one with a head.
    """

    def __init__(
        self,
        decoder: Decoder,
        hidden: Any,
        lengths: Any,
        *,
        starts: Any = None,
        positions: Any = None,
        tokens: Any = None,
        logits: Any = None,
    ) -> None:
        self._step = _core.step_create(decoder, hidden, lengths, starts, positions, tokens, logits)
        self._turn = threading.Lock()

    def attach(self, caches: Sequence[tuple[Any, Any]] | None) -> None:
        """Give each layer its keys and values, as `attend` takes them; None lets go of them.

        They may be replaced between any two runs, by larger ones for instance.
        """
        with self._turn:
            _core.step_attach(self._step, caches)

    def run(self) -> None:
        """Run the step, or on a GPU queue it on the current stream."""
        with self._turn:
            _core.step_run(self._step)
