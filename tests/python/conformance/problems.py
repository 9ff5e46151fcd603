"""Operands in every weight format, and problems that between them reach every tactic."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import thinmm
import torch
from packed_weights import two_to_a_byte
from reference import Expected, assert_close, assert_exact, expected
from thinmm._capture import garbage_kept

# "transposed" is a plain weight that is stored as [k, n].
GROUP_SIZES = {"int4": 128, "int4_by_32": 32, "int8_by_96": 96, "mxfp4": 32, "nvfp4": 16}
FORMATS = ["plain", "transposed", "tiled", "lossless", "fp8", "fp8_blocks", *GROUP_SIZES]
DECODE_ROWS = (1, 4, 8, 16, 32, 64, 128)


class Values:
    """Seeded values, made on the device."""

    def __init__(self, device, seed=0, dtype=torch.bfloat16):
        self.device, self.dtype = device, dtype
        self._source = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def integers(self, *shape, dtype=None):
        """From -3 to 3, so that every sum is exact in any order."""
        return torch.randint(-3, 4, shape, dtype=torch.int8, **self._source).to(dtype or self.dtype)

    def normal(self, *shape, dtype=None):
        return torch.randn(shape, **self._source).to(dtype or self.dtype)

    def with_outliers(self, *shape):
        """Normal values, one in 500 of which lies outside the lossless format's window."""
        is_outlier = torch.rand(shape, **self._source) < 0.002
        exponents = torch.randint(-40, 5, shape, **self._source) * is_outlier
        return torch.ldexp(self.normal(*shape, dtype=torch.float32), exponents).to(self.dtype)

    def powers_of_two(self, *shape):
        return (1 << torch.randint(0, 3, shape, **self._source)) / 2


class Weight(NamedTuple):
    argument: Any
    values: torch.Tensor


def in_groups(name, values, source):
    format, size, (n, k) = name.partition("_")[0], GROUP_SIZES[name], values.shape
    numbers = values.float().nan_to_num().round().clamp(-4, 4)
    scale = source.powers_of_two(n, math.ceil(k / size))
    exact = numbers * scale.repeat_interleave(size, 1)[:, :k]
    if format == "int8":
        codes = numbers.to(torch.int8)
        return Weight(thinmm.pack(codes, format, scale=scale, group_size=size), exact)
    if format == "int4":
        zero = source.integers(*scale.shape, dtype=torch.int8) + 7
        codes = numbers + zero.repeat_interleave(size, 1)[:, :k]
        parts = {"scale": scale.to(source.dtype), "zero": zero.byte(), "group_size": size}
    else:
        codes = numbers.abs() + numbers.abs().clamp(max=2) + 8 * (numbers < 0)  # As e2m1.
        dtype = torch.float8_e8m0fnu if format == "mxfp4" else torch.float8_e4m3fn
        parts = {"scale": scale.to(dtype)}
    return Weight(thinmm.pack(two_to_a_byte(codes), format, k=k or None, **parts), exact)


def in_format(format, values, source):
    """Stores `values`. For a lossy format they are rounded to codes; its scales keep sums exact."""
    if format == "plain":
        return Weight(values, values)
    if format == "transposed":
        return Weight(values.t().contiguous().t(), values)
    if format in ("tiled", "lossless"):
        return Weight(thinmm.pack(values, format), values)
    if format in GROUP_SIZES:
        return in_groups(format, values, source)
    n, k = values.shape
    codes = values.to(torch.float8_e4m3fn)
    if format == "fp8":
        scale = spread = source.powers_of_two(n, 1)
    else:
        scale = source.powers_of_two(math.ceil(n / 128), math.ceil(k / 128))
        spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    return Weight(thinmm.pack(codes, "fp8", scale=scale), codes.float() * spread)


class Problem(NamedTuple):
    """A call with exact sums, and the tactics to try on it."""

    x: torch.Tensor
    weight: Weight
    bias: torch.Tensor
    residual: torch.Tensor
    gate: str | None
    tactics: tuple[str, ...]

    def run(self, tactic, **changes):
        call = {"x": self.x, "weight": self.weight.argument, "bias": self.bias}
        call |= {"residual": self.residual, "gate": self.gate, "tactic": tactic}
        with naming(f"{tactic} on x {tuple(self.x.shape)}"):
            return thinmm.linear(**(call | changes))

    def assert_right(self, results):
        """`results` holds one result for each tactic."""
        options = {"residual": self.residual, "gate": self.gate}
        reference = expected(self.x, self.weight.values, self.bias, **options)
        assert_all(results, self.tactics, reference, exact=not self.gate)


@functools.cache
def problems_for_every_tactic(format, device):
    """Each tactic that takes this format appears once, with the most rows that it fits."""
    source = Values(device)
    n, k = (384, 4160) if device == "cuda" else (80, 320)
    weight = in_format(format, source.integers(n, k), source)
    problems, seen = [], set()
    for gate in (None, "halves"):
        for m in reversed(DECODE_ROWS):
            x, residual = source.integers(m, k), source.integers(m, n // 2 if gate else n)
            fitting = thinmm.plan_linear(x, weight.argument, gate=gate).tactics
            if new := tuple(tactic for tactic in fitting if tactic not in seen):
                problems.append(Problem(x, weight, source.integers(n), residual, gate, new))
                seen.update(new)
    return problems


def run_every_tactic(x, weight, bias=None, **options):
    tactics = thinmm.plan_linear(x, weight, bias, **options).tactics
    assert tactics
    results = []
    for tactic in tactics:
        with naming(f"{tactic} on x {tuple(x.shape)} and weight {tuple(weight.shape)}"):
            results.append(thinmm.linear(x, weight, bias, tactic=tactic, **options))
    return torch.stack(results), tactics


@contextlib.contextmanager
def naming(what):
    try:
        yield
    except Exception as exception:
        exception.add_note(what)
        raise


def assert_all(results, names, reference, exact=True):
    """Checks all results at once, as waiting for a shared GPU is slow, and names the wrong ones."""
    results = torch.stack(results) if isinstance(results, list) else results
    check = assert_exact if exact else assert_close
    try:
        check(results, Expected(*(part.expand(len(names), *part.shape) for part in reference)))
    except AssertionError:
        faults = []
        for name, result in zip(names, results, strict=True):
            try:
                check(result, reference)
            except AssertionError as fault:
                faults.append(f"{name}: {fault}")
        heading = f"{len(faults)} of {len(names)} are wrong, of shape {tuple(results.shape[1:])}"
        raise AssertionError("\n".join([heading, *faults])) from None


def assert_none(flags, names, complaint):
    """`flags` holds one boolean tensor for each name."""
    flags = torch.stack(flags) if isinstance(flags, list) else flags
    raised = flags.reshape(len(names), -1).any(1).tolist()
    guilty = [name for name, flag in zip(names, raised, strict=True) if flag]
    assert not guilty, f"{complaint}: {guilty}"


def capture(work):
    """Returns a CUDA graph of `work`, and what it returned."""
    graph = torch.cuda.CUDAGraph()
    with garbage_kept(), torch.cuda.graph(graph):
        result = work()
    return graph, result
