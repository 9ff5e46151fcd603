"""The `thinmm` command.

Each subcommand is the module of its name here, with `add_arguments(parser)` and `run(args) -> int`.
Only the one that was asked for is imported.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from thinmm import _core
from thinmm._errors import Error
from thinmm.cli._terminal import print_error

COMMANDS: dict[str, str] = {
    "info": "show the devices, instruction sets and kernels of this build",
    "bench": "check and time real layer shapes against PyTorch and the memory floor",
    "check": "test and time this machine's kernels, and write one file for a report",
    "tune": "measure every tactic on your layers and save the best",
    "generate": "generate text with a Hugging Face model, and show the speed",
    "explain": "say what an error means and how to fix it",
}


def parser(chosen: str | None) -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="thinmm", description="Fast matrix multiplication for LLM decoding."
    )
    root.add_argument("--version", action="version", version=f"thinmm {_core.version}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return root


def run(words: Sequence[str]) -> int:
    """Runs a command line. Unlike `main`, it lets a thinmm.Error through."""
    args = parser(words[0] if words else None).parse_args(words)
    args.command_line = ["thinmm", *words]
    status: int = args.run(args)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell.
    try:
        status = run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except Error as failure:
        print_error(failure)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
