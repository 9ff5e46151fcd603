"""Tuning files, which hold the tactics measured to be fastest on one model of device."""

import os
import warnings
from collections.abc import Iterable

from thinmm import _core
from thinmm._errors import Error, error, refusal
from thinmm._plan import Plan

_IGNORED = ("TUNING_DAMAGED", "TUNING_FOREIGN", "TUNING_FULL")


def save_tuning(path: str | os.PathLike[str], choices: Iterable[tuple[Plan, str]]) -> None:
    """Replace the file, atomically, with the tactic chosen for each plan of one device."""
    pairs = list(choices) if isinstance(choices, Iterable) else [choices]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Plan)):
            raise refusal("a choice", pair, "pairs of a Plan and a tactic's name")
    devices = sorted({plan.device for plan, _ in pairs})
    if len(devices) != 1:
        raise error("TUNING_DEVICES", devices=" and ".join(devices) or "none")
    _core.save_tuning(path, devices[0], [(plan.key, tactic) for plan, tactic in pairs])


def load_tuning(path: str | os.PathLike[str] | None) -> bool:
    """Use this file's choices from now on, in place of any others; None goes back to none.

    A file that is damaged or is for another device is ignored with a warning, and False is
    returned. Lines whose tactics this release lacks are skipped, with one warning.
    """
    try:
        _warn_of_skipping(path, _core.load_tuning(path))
    except Error as problem:
        from thinmm._catalog.search import explain  # Slow to load.

        if explain(problem).name not in _IGNORED:
            raise
        _warn_of_ignoring(path, problem)
        return False
    return True


def load_from_environment() -> None:
    """The extension calls this before the first multiplication, unless `load_tuning` came first."""
    path = os.environ.get("THINMM_TUNING") or None
    try:
        _warn_of_skipping(path, _core.load_tuning(path))
    except Error as problem:
        _warn_of_ignoring(path, problem)


def _warn_of_skipping(path: object, count: int) -> None:
    if count:
        lines = f"{count} of the choices in {path}, whose tactics this release lacks"
        advice = "run `thinmm tune` again to replace them"
        warnings.warn(f"thinmm skips {lines}; {advice}", RuntimeWarning, stacklevel=3)


def _warn_of_ignoring(path: object, problem: Error) -> None:
    warnings.warn(f"thinmm ignores {path}: {problem}", RuntimeWarning, stacklevel=3)
