"""thinmm.decoder's arithmetic in float64, written for reading."""

import torch
from reference import rms_norm


def normed(x, norm):
    return x.double() if norm is None else rms_norm(x, *norm).to(x.device)


def capped(x, cap):
    return x if cap is None else cap * torch.tanh(x / cap)


def rotated(x, attention, positions):
    """x is [batch, heads, head_dim]. The angle is a float32 product, as in transformers."""
    if attention.frequencies is None:
        return x
    angles = (positions[:, None, None].float() * attention.frequencies).double()
    count = angles.shape[-1]
    first, second = slice(count), slice(count, 2 * count)
    if attention.adjacent_pairs:
        first, second = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    turned *= attention.rotary_scale or 1
    result = x.clone()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def attended(q, keys, values, lengths, starts, attention):
    """Over caches that hold the new token. Returns the result, and that for the values' sizes."""
    results, group, capacity = [], q.shape[1] // keys.shape[1], keys.shape[2]
    for row, (length, start) in enumerate(zip(lengths.tolist(), starts.tolist(), strict=True)):
        first = max(start, length + 1 - min(attention.window or capacity, capacity))
        slots = torch.arange(first, length + 1, device=q.device) % capacity
        k, v = keys[row][:, slots].double(), values[row][:, slots].double()
        scores = q[row].double().unflatten(0, (-1, group)) @ k.mT
        scores = capped(scores * (attention.scale or q.shape[-1] ** -0.5), attention.cap)
        if attention.sinks is not None:
            scores = torch.cat([scores, attention.sinks.double().view(-1, group, 1)], -1)
        shares = scores.softmax(-1)[..., : len(slots)]
        results.append(torch.stack([shares @ v, shares @ v.abs()]).flatten(1, 2))
    return torch.stack(results, 1)


def assert_within(actual, wanted, bound):
    wrong = ~((actual.double() - wanted).abs() <= bound)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][:4].tolist()} for {wanted[wrong][:4].tolist()}"
    )


def assert_rounded(actual, wanted, size=None):
    """One rounding, after float32 arithmetic on terms of this size."""
    info = torch.finfo(actual.dtype)
    size = wanted.abs() if size is None else size
    assert_within(actual, wanted, info.eps / 2 * (wanted.abs() + info.tiny) + 2.0**-19 * size)
