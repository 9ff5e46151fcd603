"""Peak memory and time of `thinmm.load`, on checkpoints with random weights. Linux only."""

import argparse
import ctypes
import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import figures
import thinmm
import torch
from packing import resident_bytes
from thinmm._bench.machine import choose_device
from thinmm._bench.tables import Table
from thinmm._models.checkpoints.files import Files
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import logging

# Vocabulary, hidden size, MLP width, layers, heads, key-value heads, and whether the head is tied.
GEOMETRIES = {
    "warm-up": (256, 256, 256, 1, 4, 2, True),
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, True),
    "SmolLM2-1.7B": (49152, 2048, 8192, 24, 32, 32, True),
    "Qwen2.5-0.5B": (151936, 896, 4864, 24, 14, 2, True),
    "Llama-3-8B": (128256, 4096, 14336, 32, 32, 8, False),
}
MODELS = {"cpu": ["SmolLM2-135M", "SmolLM2-1.7B"], "cuda": ["Qwen2.5-0.5B", "Llama-3-8B"]}
# How the checkpoint is stored, and `weights`.
CASES = {
    "lossless": ("bf16", "lossless"),
    "rounded": ("bf16", "int4"),
    "codes": ("int4", "lossless"),
}


def checkpoint(parent: Path, geometry: str, stored: str, device: str) -> Path:
    """Writes it, unless an earlier run did."""
    folder = parent / f"{geometry}-{stored}"
    if not (folder / "complete").exists():
        if stored == "bf16":
            model = random_model(geometry, device)
        else:
            model = thinmm.load(checkpoint(parent, geometry, "bf16", device), stored, device=device)
        model.save_pretrained(folder, max_shard_size="5GB")
        (folder / "complete").touch()
    return folder


@torch.no_grad()
def random_model(geometry: str, device: str) -> Any:
    keys = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    keys += ["num_attention_heads", "num_key_value_heads", "tie_word_embeddings"]
    sizes: dict[str, Any] = dict(zip(keys, GEOMETRIES[geometry], strict=True))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.to_empty(device=device).tie_weights()
    noise = 0.02 * torch.randn(2**22 + 1, device=device)  # Drawing every weight would take long.
    for parameter in model.parameters():
        for piece in parameter.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)] + (parameter.ndim == 1))
    return model


def memory_when_idle(device: str) -> int:
    """Also resets the peak."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_reserved()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


def stock_seconds(folder: Path, device: str) -> float:
    memory_when_idle(device)
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    del model
    return seconds


def load_once(
    folder: Path, weights: str, device: str, limit: float | None
) -> tuple[float, int, int]:
    """Seconds, peak bytes and the model's bytes. Under a `limit` it must also generate."""
    idle = memory_when_idle(device)
    if limit:
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    start = time.perf_counter()
    model = thinmm.load(folder, weights, device=device)
    if device == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_reserved() if device == "cuda" else resident_bytes("VmHWM")
    if limit:
        prompt = torch.arange(3, 19, device=device)[None]
        made = model.generate(prompt, do_sample=False, min_new_tokens=16, max_new_tokens=16)
        if made.shape != (1, 32):
            raise SystemExit(f"{folder} did not generate 16 tokens")
        torch.cuda.set_per_process_memory_fraction(1.0)
    report = model.thinmm_report
    return seconds, peak - idle, report.model_bytes - report.bytes_saved


def measure(folder: Path, case: str, device: str, args: argparse.Namespace) -> list[str]:
    stored, weights = CASES[case]
    headers = Files(sorted(map(str, folder.glob("*.safetensors"))), {}).headers.values()
    # On the CPU, from_pretrained only maps the files; and it needs another package for int4.
    is_compared = device == "cuda" and case == "lossless"
    stock, ours = [], []
    for _ in range(args.rounds):
        stock += [stock_seconds(folder, device)] if is_compared else []
        ours.append(load_once(folder, weights, device, args.limit and args.limit * 1e9))
    times, peaks, (packed, *_) = zip(*ours, strict=True)
    bound = 1.05 * (packed + max(header.nbytes for header in headers))
    sizes = sum(header.nbytes for header in headers), packed, max(peaks), bound
    seconds = statistics.median(times)
    return [
        folder.name.removesuffix(f"-{stored}"),
        stored,
        weights,
        *(f"{size / 1e6:,.0f}" for size in sizes),
        f"{seconds:.2f}",
        f"{seconds / statistics.median(stock):.2f}" if stock else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures.add_arguments(parser)
    add = parser.add_argument
    add("--folder", type=Path, help="keep the checkpoints here, for later runs")
    add("--write-only", action="store_true", help="only write the checkpoints")
    add("--models", nargs="+", choices=GEOMETRIES, help="default: a small and a large one")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--rounds", type=int, default=3, help="the median time and the highest peak count")
    add("--limit", type=float, metavar="GB", help="load and generate within this much GPU memory")
    args = parser.parse_args()
    device, rows = choose_device(args.device), []
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as scratch:
        for geometry in ["warm-up", *(args.models or MODELS[device])]:
            for case in args.cases:
                folder = checkpoint(args.folder or Path(scratch), geometry, CASES[case][0], device)
                if not args.write_only:
                    row = measure(folder, case, device, args)
                    rows += [] if geometry == "warm-up" else [row]
                    print(*row, flush=True)
    header = ["geometry", "stored", "weights", "on disk", "loaded", "peak", "bound", "seconds"]
    title = "Loading from the page cache; sizes in MB"
    table = Table(title, [*header, "over from_pretrained"], rows, 3)
    if rows:
        figures.publish(table, device, args.json)


if __name__ == "__main__":
    main()
