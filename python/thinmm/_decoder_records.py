"""Descriptions of a decoder's parts, which the extension reads. thinmm.decoder exports them."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Norm(NamedTuple):
    """An RMS norm: `x / sqrt(mean(x**2) + eps) * (weight + offset)`."""

    weight: Any
    eps: float = 1e-6
    offset: float = 0.0


class Linear(NamedTuple):
    """A weight [N, K], plain or packed, and its bias."""

    weight: Any
    bias: Any = None


class Attention(NamedTuple):
    """How a layer attends. Queries and the new key are normed first, and then rotated."""

    q_norm: Norm | None = None  # Over one head; in a Step, also over all heads at once.
    k_norm: Norm | None = None
    frequencies: Any = None  # float32 [R / 2], to rotate the first R values of each head.
    rotary_scale: float | None = None  # Multiplies cos and sin.
    adjacent_pairs: bool = False  # 2i turns with 2i + 1, instead of i with i + R / 2.
    scale: float | None = None  # Of the scores; 1 / sqrt(head_dim) by default.
    cap: float | None = None  # A scaled score s becomes cap * tanh(s / cap).
    window: int | None = None  # Tokens seen, the new one included.
    sinks: Any = None  # [heads]: one more score for each head, with no value.


class Experts(NamedTuple):
    """A router and its stacked experts. The options are those of `route` and `experts`."""

    router: Linear
    gate_up: Linear
    down: Linear
    top_k: int
    score: str = "softmax"
    renormalize: bool = True
    correction: Any = None
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2_sum"
    scale: float = 1.0
    activation: str | None = "silu"
    activation_constants: Any = None
    gate: str | None = "halves"


class Layer(NamedTuple):
    """Two sublayers, without the parts that are None.

    x += residual_scale * attention_out_norm(output(attend(qkv(attention_norm(x)))))
    x += residual_scale * mlp_out_norm(mlp(mlp_norm(x)) + experts(mlp_norm(x)))
    """

    heads: int
    kv_heads: int
    head_dim: int
    qkv: Linear | tuple[Linear, ...]  # All their rows in one, or a tuple of the three.
    output: Linear
    attention: Attention | None = None
    gate_up: Linear | tuple[Linear, ...] | None = None  # Likewise; the gate comes first.
    down: Linear | None = None
    activation: str | None = "silu"
    experts: Experts | None = None
    attention_norm: Norm | None = None
    attention_out_norm: Norm | None = None
    mlp_norm: Norm | None = None
    mlp_out_norm: Norm | None = None
    residual_scale: float | None = None


class Decoder(NamedTuple):
    """`capped(logit_scale * head(norm(layers(embedding_scale * embedding[token]))))`."""

    layers: Sequence[Layer]
    embedding: Any = None  # [vocabulary, H], plain or packed.
    embedding_scale: float | None = None
    norm: Norm | None = None
    head: Linear | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None
