"""mlx-lm on the CPU, before and after `accelerate`: tokens a second, and the logits' error."""

import argparse
import copy
import importlib.metadata
import tempfile
import time
from pathlib import Path
from typing import Any

import figures
import mlx.core as mx
import mlx_lm
import numpy as np
import thinmm
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import dequantize_model
from thinmm._bench.tables import Table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The ferry left the harbour at six in the morning, an hour late because of the fog."
PROMPT = "Once upon a time"


def load(name: str, bits: int, folder: Path) -> Any:
    """The model and its tokenizer: in bf16, or quantised by mlx-lm's own converter."""
    if bits == 16:
        return mlx_lm.load(name)
    mlx_lm.convert(name, str(folder / "quantised"), quantize=True, q_bits=bits)
    return mlx_lm.load(str(folder / "quantised"))


def in_fp32(model: Any) -> Any:
    """A copy with the same values in its weights, and no rounding to 16 bits."""
    exact = copy.deepcopy(model)
    exact.set_dtype(mx.float32)
    return dequantize_model(exact)


def logits_of(model: Any, tokens: list[int]) -> Any:
    """Of half the tokens in one pass, and the rest one at a time. Softmax ignores the mean."""
    cache, half = make_prompt_cache(model), len(tokens) // 2
    parts = [tokens[:half], *([token] for token in tokens[half:])]
    logits = mx.concatenate([model(mx.array([part]), cache)[0] for part in parts])
    wide = np.array(logits.astype(mx.float32))
    return wide - wide.mean(-1, keepdims=True)


def token_errors(model: Any, tokens: list[int], exact: Any) -> Any:
    """Relative, in the 2-norm."""
    return np.linalg.norm(logits_of(model, tokens) - exact, axis=-1) / np.linalg.norm(
        exact, axis=-1
    )


def tokens_a_second(model: Any, tokenizer: Any, count: int) -> float:
    """From the median time between two tokens, which leaves the prompt out."""
    stream = mlx_lm.stream_generate(model, tokenizer, PROMPT, max_tokens=count)
    return 1 / float(np.median(np.diff([time.perf_counter() for _ in stream])))


def measure(name: str, bits: int, figure: str, count: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = load(name, bits, Path(folder))
    label = "bf16" if bits == 16 else f"{bits} bits"
    if figure == "speed":
        before = tokens_a_second(model, tokenizer, count)
        thinmm.accelerate(model)
        after = tokens_a_second(model, tokenizer, count)
        return [label, f"{before:.2f}", f"{after:.1f}", f"{after / before:.1f}"]
    tokens = tokenizer.encode(TEXT)[:count]
    exact = logits_of(in_fp32(model), tokens)
    own = token_errors(model, tokens, exact)
    thinmm.accelerate(model)
    ours = token_errors(model, tokens, exact)
    return [label, *(f"{each:.4f}" for each in (own.mean(), ours.mean(), own.max(), ours.max()))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["speed", "accuracy"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the table too")
    args = parser.parse_args()
    mx.set_default_device(mx.Device(mx.cpu))
    rows = [measure(args.model, bits, args.figure, args.tokens) for bits in (16, 4)]
    what, header = {
        "speed": ("Tokens a second", ["MLX", "thinmm", "ratio"]),
        "accuracy": (
            "A token's error against fp32",
            ["MLX, mean", "thinmm, mean", "MLX, worst", "thinmm, worst"],
        ),
    }[args.figure]
    versions = ", ".join(f"{each} {importlib.metadata.version(each)}" for each in ("mlx", "mlx-lm"))
    title = f"{what}, over {args.tokens} tokens of {Path(args.model).name} ({versions})"
    figures.publish(Table(title, ["weights", *header], rows, 1), "cpu", args.json)


if __name__ == "__main__":
    main()
