"""Llama-3-8B's multiplications under jax.jit, beside XLA's own and a CUDA graph of PyTorch's."""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import figures
import jax
import jax.numpy as jnp
import numpy as np
import thinmm
from thinmm._bench.machine import choose_device
from thinmm._bench.tables import Table

HIDDEN, INNER, QKV = 4096, 14336, 6144
SHAPES = [(QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
ROUNDS = 7
Run = Callable[[], Any]


def chain(linear: Callable[..., Any], x: Any, layers: list[list[Any]]) -> Any:
    """One elementwise kernel stands for attention. Adding x keeps the values in a steady range."""
    hidden = x
    for qkv, output, gate_up, down in layers:
        hidden = linear(linear(hidden, qkv)[:, :HIDDEN] * 0.125, output, residual=x)
        hidden = linear(linear(hidden, gate_up, activation="silu", gate="halves"), down, residual=x)
    return hidden


def xla_linear(x: Any, weight: Any, *, spec: str, residual: Any = None, **gated: str) -> Any:
    y = jnp.einsum(spec, x, weight)
    if gated:
        return jax.nn.silu(y[:, :INNER]) * y[:, INNER:]
    return y if residual is None else y + residual


def normal(device: str, deviation: float, *shape: int) -> Any:
    """On the CPU without PyTorch, whose threads thinmm would otherwise use in place of its own."""
    if device == "cpu":
        values = deviation * np.random.default_rng(shape).standard_normal(shape, np.float32)
        return values.astype(jnp.bfloat16)
    import torch

    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, deviation)


def in_cuda_graph(x: Any, layers: list[list[Any]]) -> Run:
    import torch

    chain(thinmm.linear, x, layers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(thinmm.linear, x, layers)

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def seconds_a_run(run: Run, repeats: int) -> float:
    """Runs follow each other without a wait, as the steps of a decoding loop do."""
    start = time.perf_counter()
    for _ in range(repeats):
        result = run()
    if isinstance(result, jax.Array):
        result.block_until_ready()
    else:
        sys.modules["torch"].cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(runs: dict[str, Run], repeats: int) -> dict[str, float]:
    turns = [[seconds_a_run(run, repeats) for run in runs.values()] for _ in range(ROUNDS)]
    return dict(zip(runs, map(statistics.median, zip(*turns, strict=True)), strict=True))


def check(runs: dict[str, Run]) -> None:
    """The contenders round at different points, so they agree only to a few steps of bf16."""
    results = {
        name: thinmm.convert(run(), "numpy", device="cpu").astype(np.float32)
        for name, run in runs.items()
    }
    expected = next(iter(results.values()))
    for name, result in results.items():
        if not abs(result - expected).max() <= 2**-5 * abs(expected).max():
            raise SystemExit(f"{name} disagrees with XLA")


def chain_table(device: str, layer_count: int) -> Table:
    tensors = [[normal(device, 0.02, *shape) for shape in SHAPES] for _ in range(layer_count)]
    plain = jax.tree.map(lambda tensor: thinmm.convert(tensor, "jax"), tensors)
    packed = jax.tree.map(thinmm.pack, plain)
    contenders: dict[str, tuple[Callable[..., Any], Any]] = {
        "XLA, [N, K]": (functools.partial(xla_linear, spec="mk,nk->mn"), plain),
        "XLA, [K, N]": (
            functools.partial(xla_linear, spec="mk,kn->mn"),
            jax.tree.map(jnp.transpose, plain),
        ),
        "plain": (thinmm.linear, plain),
        "lossless": (thinmm.linear, packed),
    }
    for_torch = jax.tree.map(thinmm.pack, tensors) if device == "cuda" else []
    rows = []
    for m in (1, 16):
        x = normal(device, 0.5, m, HIDDEN)
        runs: dict[str, Run] = {
            name: functools.partial(
                jax.jit(functools.partial(chain, linear)), thinmm.convert(x, "jax"), weights
            )
            for name, (linear, weights) in contenders.items()
        }
        if device == "cuda":
            runs["lossless, PyTorch graph"] = in_cuda_graph(x, for_torch)
        check(runs)
        times = race(runs, 10 if device == "cuda" else 1)
        peer = min(seconds for name, seconds in times.items() if name.startswith("XLA"))
        rows += [
            [str(m), name, f"{1e6 * seconds / layer_count:.1f}", f"{peer / seconds:.2f}"]
            for name, seconds in times.items()
        ]
    title = f"Llama-3-8B's multiplications ({layer_count} of its layers), JAX {jax.__version__}"
    return Table(title, ["M", "contender", "us a layer", "speed against XLA's best"], rows, 2)


def overhead_table(device: str) -> Table:
    """The matrices are tiny, so nearly all of the time is the call's."""
    x = jax.device_put(jnp.ones((1, 64), jnp.bfloat16), jax.devices(device)[0])
    weight = jax.device_put(jnp.eye(64, dtype=jnp.bfloat16), x.device)

    def repeated(count: int, x: Any, weight: Any) -> Any:
        return functools.reduce(thinmm.linear, [weight] * count, x)

    rows = []
    for name, operand in (("plain", weight), ("lossless", thinmm.pack(weight))):
        functions = {"none": lambda x, weight: -x}
        functions |= {str(count): functools.partial(repeated, count) for count in (1, 101)}
        runs: dict[str, Run] = {
            key: functools.partial(jax.jit(each), x, operand) for key, each in functions.items()
        }
        if not (runs["101"]() == x).all():
            raise SystemExit(f"the {name} chain is wrong")
        none, one, many = (1e6 * seconds for seconds in race(runs, 300).values())
        rows.append([name, f"{none:.1f}", f"{one:.1f}", f"{(many - one) / 100:.2f}"])
    header = ["weight", "a program of -x", "a program of one call", "each further call"]
    return Table(f"Time at 1 x 64 x 64, us, JAX {jax.__version__}", header, rows, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["chain", "overhead"])
    parser.add_argument("--layers", type=int, help="default: 32 on a GPU, and 1 on the CPU")
    figures.add_arguments(parser)
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = choose_device(args.device)
    layers = args.layers or (32 if device == "cuda" else 1)
    table = chain_table(device, layers) if args.figure == "chain" else overhead_table(device)
    figures.publish(table, device, args.json)


if __name__ == "__main__":
    main()
