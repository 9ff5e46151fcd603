"""What the arguments of `accelerate` and `load` mean, for any framework."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from thinmm._errors import error, refusal
from thinmm._formats import FORMATS

WEIGHTS = ("plain", *FORMATS)


def check_choices(weights: Any, head: Any, skip: Any) -> list[str]:
    """Returns the names in `skip`."""
    choices = f"{', '.join(map(repr, WEIGHTS[:-1]))} or {WEIGHTS[-1]!r}"
    for option, format in (("weights", weights), ("head", "plain" if head is None else head)):
        if not isinstance(format, str) or format not in WEIGHTS:
            raise refusal(option, format, choices)
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise refusal("skip", skip, "the names of modules, as strings")
    return names


def format_for(weights: str, head: str | None, is_head: bool) -> str:
    """4 bits harm the output head more than any other layer, so it gets them only on request."""
    if not is_head:
        return weights
    return head or (
        "lossless" if weights in FORMATS and FORMATS[weights].code_bits < 8 else weights
    )


def skipped_names(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """Those of a model's dotted names that the patterns match, with all inside them."""
    matched: set[str] = set()
    for pattern in patterns:
        hits = {*fnmatch.filter(names, pattern), *fnmatch.filter(names, f"*.{pattern}")}
        if not hits:
            raise error("SKIP_MATCHES_NOTHING", pattern=repr(pattern))
        matched |= hits

    def is_inside(name: str) -> bool:
        return name in matched or (bool(name) and is_inside(name.rpartition(".")[0]))

    return set(filter(is_inside, names))
