"""`thinmm explain`: an error's record, by code or from a pasted message."""

import argparse
import json
import re
import sys

from thinmm._catalog.err_lookup import export
from thinmm._catalog.record import catalog
from thinmm._catalog.search import SEARCHED_CHARACTERS, explain


def owner_and_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OWNER/NAME")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "error",
        nargs="*",
        default=[],
        help="a code such as TMM0001, or a message; without one, standard input is read",
    )
    which.add_argument("--all", action="store_true", help="print every record")
    parser.add_argument("--json", action="store_true", help="print err-lookup's schema version 2")
    parser.add_argument(
        "--repo",
        type=owner_and_name,
        default="thinmm/thinmm",
        metavar="OWNER/NAME",
        help="the repository in the ids and links of --json (default: %(default)s)",
    )


def _end_of_input() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Paste the message or traceback, then press Ctrl-D.", file=sys.stderr)
    tail = b""
    while chunk := sys.stdin.buffer.read(SEARCHED_CHARACTERS):
        tail = (tail + chunk)[-SEARCHED_CHARACTERS:]
        if len(chunk) < SEARCHED_CHARACTERS:  # A terminal would want a second Ctrl-D.
            break
    return tail.decode("utf-8-sig", errors="replace")


def run(args: argparse.Namespace) -> int:
    if args.all:
        records = list(catalog().values())
    else:
        records = [explain(_end_of_input() if args.error in ([], ["-"]) else " ".join(args.error))]
    if args.json:
        exported = export(records, args.repo)
        print(json.dumps(exported if args.all else exported[0], indent=2))
    else:
        print("\n\n".join(map(str, records)))
    return 0
