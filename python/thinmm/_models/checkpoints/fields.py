"""Integers of 4 or 8 bits inside wider words, lowest bits first, along the last dimension."""

import torch
from torch import Tensor


def as_bytes(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def split_fields(words: Tensor, bits: int) -> Tensor:
    """One uint8 for each field."""
    pairs = as_bytes(words)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pair_up(nibbles: Tensor) -> Tensor:
    """The bytes that `pack` takes for 4-bit codes."""
    nibbles = torch.nn.functional.pad(nibbles, (0, 1)) if nibbles.shape[-1] % 2 else nibbles
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def as_words(codes: Tensor) -> Tensor:
    """Bytes as int32, the last word of each row filled up with zeros."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 4))
    return padded.flatten().clone().view(torch.int32).view(*codes.shape[:-1], -1)


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)
