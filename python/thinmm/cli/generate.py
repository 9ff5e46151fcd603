"""`thinmm generate`: streams a Hugging Face model's greedy text, and says how fast it came."""

import argparse
import gc
import json
import sys
from typing import Any

from thinmm._bench import provenance
from thinmm._bench.machine import choose_device
from thinmm._choices import WEIGHTS
from thinmm.cli import _measuring
from thinmm.cli._terminal import console, print_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("--prompt", required=True, metavar="TEXT")
    add("--raw", action="store_true", help="do not wrap the prompt in the model's chat template")
    add("--weights", choices=WEIGHTS, default="lossless", help="default: lossless")
    add("--compare", action="store_true", help="run the unchanged model too")
    count = _measuring.count(2**20)
    add("--max-new-tokens", type=count, default=128, metavar="N", help="default: 128")
    add("--ignore-eos", action="store_true", help="go on past the end-of-text token")
    add("--batch", type=_measuring.count(4096), default=1, metavar="N", help="decode N copies")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    add("--dtype", choices=list(_measuring.DTYPES), default="bf16")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="use a static cache, torch.compile and a CUDA graph instead of thinmm's step",
    )
    add("--json", action="store_true", help="print the text and the figures as JSON, at the end")


class _Stream:
    """Prints text as its tokens arrive. A character may take several, and waits for the last."""

    def __init__(self, tokenizer: Any, enabled: bool) -> None:
        self._tokenizer, self._enabled, self._printed = tokenizer, enabled, 0

    def text(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def show(self, tokens: list[int], last: bool = False) -> None:
        if not self._enabled:
            return
        text = self.text(tokens) + "\n" if last else self.text(tokens).rstrip("\ufffd")
        safe = "".join(c if c in "\n\t" else printable(c) for c in text[self._printed :])
        encoding = sys.stdout.encoding
        print(safe.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        self._printed = max(self._printed, len(text))


def _request(args: argparse.Namespace, model: Any, tokenizer: Any) -> Any:
    from thinmm._bench import decode_text as generation
    from thinmm._bench.decode_loops import can_compile

    request = generation.Request(
        prompt=generation.encode(tokenizer, args.prompt, as_chat=not args.raw),
        max_new_tokens=args.max_new_tokens,
        stop_tokens=frozenset() if args.ignore_eos else generation.stop_tokens(model),
        batch=args.batch,
        compiled=bool(args.compile) and can_compile(model),
        keep_logits=args.compare,
    )
    generation.check_length(model, request)
    if request.compiled:
        console(stderr=True).print("Compiling first, which takes minutes for a large model.")
    elif args.compile:
        console(stderr=True).print("This model does not compile over a static cache.")
    return request


def run(args: argparse.Namespace) -> int:
    _measuring.require("torch", "generate")
    _measuring.require("transformers", "generate")
    from thinmm._bench import decode_text as generation

    device, log = choose_device(args.device), console(stderr=True)
    dtype, runs = _measuring.DTYPES[args.dtype], {}
    if args.compare:
        model, tokenizer = generation.load(args.model, device, dtype)
        request = _request(args, model, tokenizer)
        log.print("Running the unchanged model.")
        runs["unchanged"] = generation.generate(model, request, lambda tokens: None)
        del model
        gc.collect()
    model, tokenizer = generation.load(args.model, device, dtype, args.weights)
    request = _request(args, model, tokenizer)
    for line in str(model.thinmm_report).split("\n"):
        log.print(printable(line), soft_wrap=True)
    stream = _Stream(tokenizer, enabled=not args.json)
    ours = runs[args.weights] = generation.generate(model, request, stream.show)
    stream.show(ours.tokens, last=True)

    results: dict[str, Any] = {
        "provenance": provenance.describe(device, args.command_line),
        "batch": args.batch,
        "compiled": request.compiled,
        "runs": {
            name: {"text": stream.text(found.tokens)}
            | {key: value for key, value in vars(found).items() if key != "logits"}
            for name, found in runs.items()
        },
    }
    if args.compare:
        results["comparison"] = generation.compare(ours, runs["unchanged"])
    if args.json:
        print(json.dumps(results, indent=1))
    else:
        _show(results, stream)
    return 0


def _show(results: dict[str, Any], stream: _Stream) -> None:
    def figure(value: float | None, unit: float) -> str:
        return "" if value is None else f"{value / unit:,.1f}"

    columns = {
        "tokens/s": ("tokens_per_second", 1),
        "first token, ms": ("first_token_seconds", 1e-3),
        "weights, MB": ("weight_bytes", 1e6),
    }
    runs, output = results["runs"], console()
    if all(found["peak_gpu_bytes"] for found in runs.values()):
        columns["GPU peak, MB"] = ("peak_gpu_bytes", 1e6)
    rows = [
        [
            name,
            found["path"],
            str(len(found["tokens"])),
            *(figure(found[k], unit) for k, unit in columns.values()),
        ]
        for name, found in runs.items()
    ]
    output.print()
    title = f"{results['provenance']['hardware']}, batch {results['batch']}"
    print_table(title, ["weights", "path", "tokens", *columns], rows, 2)
    if comparison := results.get("comparison"):
        output.print(
            f"Logit error over {comparison['steps_compared']} steps: "
            f"{comparison['relative_logit_error']:.2%} in the 2-norm, "
            f"{comparison['largest_logit_error']:.3g} at most.",
            soft_wrap=True,
        )
        first = comparison["first_different_token"]
        if first is None:
            output.print("The texts are the same.")
            return
        output.print(f"The texts first differ at token {first + 1}:")
        for name, found in runs.items():
            nearby = stream.text(found["tokens"][max(0, first - 6) : first + 6])
            output.print(f"  {name:>9}: {printable(nearby)}", soft_wrap=True)
