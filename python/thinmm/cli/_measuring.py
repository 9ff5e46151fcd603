"""What the commands that measure share: layers and conditions, progress and output."""

import argparse
import contextlib
import importlib.util
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import thinmm
from thinmm._bench import files
from thinmm._bench.experts_layers import ExpertLayer
from thinmm._bench.layers import SIZES, Layer
from thinmm._bench.machine import Machine, choose_device, open_machine
from thinmm._bench.model_shapes import model_layers
from thinmm._bench.shapes_file import BUILT_IN, read_shapes
from thinmm._errors import error
from thinmm.cli._terminal import console, printable

AnyLayer = TypeVar("AnyLayer", Layer, ExpertLayer)
ALL_M = (1, 4, 16, 32, 64, 128)
QUICK_M = {"cpu": (1, 4, 16), "cuda": (1, 16, 64)}
_MAX_M = 65536
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def count(limit: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= limit):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {limit}")
        return int(text)

    return parse


def _counts(text: str) -> list[int]:
    return sorted({count(_MAX_M)(word.strip()) for word in text.split(",")})


def _names(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(word.strip() for word in text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def add_arguments(parser: argparse.ArgumentParser, modes: Sequence[str]) -> None:
    layers = parser.add_argument_group("layers")
    source = layers.add_mutually_exclusive_group()
    source.add_argument(
        "--shapes",
        metavar="FILE",
        help=f"a CSV file with columns n and k, or one of {', '.join(BUILT_IN)}",
    )
    source.add_argument(
        "--model", metavar="NAME_OR_CONFIG", help="a Hugging Face name, folder or config.json"
    )
    layers.add_argument("--tp", type=count(1024), metavar="N", help="split --model over N ranks")
    layers.add_argument(
        "--match", metavar="LIST", help="only layers with one of these in their name"
    )
    layers.add_argument(
        "--sizes",
        type=_names(SIZES),
        metavar="LIST",
        help="only small (under 8 MB), medium or large (from 64 MB) weights",
    )

    conditions = parser.add_argument_group("conditions (a LIST has commas)")
    conditions.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    conditions.add_argument("--dtype", choices=list(DTYPES), default="bf16")
    conditions.add_argument("--m", type=_counts, metavar="LIST", help="numbers of rows in x")
    conditions.add_argument("--modes", type=_names(modes), metavar="LIST", help=", ".join(modes))
    conditions.add_argument(
        "--protocols",
        type=_names(["chain", "mixed", "eager"]),
        metavar="LIST",
        help="chain or mixed on a GPU; eager on the CPU",
    )
    conditions.add_argument(
        "--threads", type=count(1024), metavar="N", help="CPU threads, for every contender"
    )
    conditions.add_argument(
        "--rounds",
        type=count(1000),
        default=7,
        metavar="N",
        help="turns to take the median of (default: 7)",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="save the results as the run goes; with no FILE, print them in place of the tables",
    )


def require(package: str, option: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise error(
            "BENCH_OPTIONS",
            problem=f"{option} needs {package}, which is not installed",
            remedy=f"run: pip install {package}",
        )


def check_outputs(args: argparse.Namespace, *, reads: Path | None, writes: Path | None) -> None:
    """Refuses, before a long run, a file that cannot be written or that the command also needs."""
    taken = [Path(name).resolve() for name in (args.shapes, args.model, reads) if name]
    for path in map(Path, filter(None, [None if args.json == "-" else args.json, writes])):
        files.check_writable(path)
        if path.resolve() in taken:
            raise error(
                "BENCH_OPTIONS",
                problem=f"the output would replace {path}",
                remedy="name another file",
            )
        taken.append(path.resolve())


def choose_layers(args: argparse.Namespace, default: str) -> list[Layer]:
    if args.model is not None:
        require("torch", "--model")
        require("transformers", "--model")
        layers = model_layers(args.model, args.tp or 1)
    elif args.tp:
        raise error("BENCH_OPTIONS", problem="--tp splits a model's layers", remedy="add --model")
    else:
        name = default if args.shapes is None else args.shapes
        layers = read_shapes(BUILT_IN.get(name) or Path(name))
    chosen = [layer for layer in layers if is_wanted(args, layer)]
    if not chosen:
        raise error(
            "BENCH_OPTIONS",
            problem=f"none of the {len(layers)} layers is left",
            remedy="widen --match or --sizes",
        )
    return chosen


def matches(args: argparse.Namespace, name: str) -> bool:
    wanted = unicodedata.normalize("NFC", args.match or "").lower()
    words = [word.strip() for word in wanted.split(",") if word.strip()] or [""]
    return any(word in name.lower() for word in words)


def is_wanted(args: argparse.Namespace, layer: Layer) -> bool:
    return matches(args, layer.name) and layer.size in (args.sizes or SIZES)


@contextlib.contextmanager
def chosen_machine(args: argparse.Namespace) -> Iterator[Machine]:
    if args.dtype == "fp16" and "lossless" in (args.modes or ()):
        raise error(
            "BENCH_OPTIONS",
            problem="only bf16 has a lossless format",
            remedy="use --modes tiled with fp16",
        )
    if args.threads:
        thinmm.set_threads(args.threads)
    with open_machine(choose_device(args.device), DTYPES[args.dtype]) as machine:
        for protocol in args.protocols or ():
            if protocol not in machine.timer.protocols:
                raise error(
                    "BENCH_OPTIONS",
                    problem=f"there is no {protocol} protocol on {machine.device}",
                    remedy=f"use {' or '.join(machine.timer.protocols)}",
                )
        yield machine


def with_progress(machine: Machine, layers: Sequence[AnyLayer]) -> Iterator[AnyLayer]:
    output = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # It is redrawn only between layers: a thread to do it would disturb the timings.
    with Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=output,
        auto_refresh=False,
        transient=True,
        disable=not output.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(layers))
        for done, layer in enumerate(layers):
            progress.update(task, completed=done, description=printable(layer.name), refresh=True)
            machine.timer.release_memory()
            yield layer


def emit_json(args: argparse.Namespace, document: Callable[[], str], *, final: bool) -> None:
    """A file is rewritten after every layer, so that a run that is cut off loses only the last."""
    if args.json == "-" and final:
        sys.stdout.write(document())
    elif args.json not in (None, "-"):
        files.write_bytes(Path(args.json), document().encode())


def raise_failures(failures: Sequence[str]) -> None:
    for failure in failures[1:20]:
        console(stderr=True).print(f"failed: {printable(failure)}", soft_wrap=True)
    if failures:
        raise error("BENCH_CHECK", count=len(failures), first=failures[0])
