"""The planner's C code, compiled on the spot, so that the fit sees the features that it does."""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
CUDA = ROOT / "src/cuda"
FEATURES = 43
FAMILIES = ("mma", "wgmma")
# A trial is a row of whole numbers, as in trial.h.
PROBLEM = ("n", "k", "format", "m", "static")
TACTIC = ("family", "panels", "most_tokens", "splits", "slices", "sharers", "per_core")
PLAIN, TILED, LOSSLESS, FP8 = range(4)  # Of tmm_format.

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]


@functools.cache
def _library() -> ctypes.CDLL:
    sources = [CUDA / f"{name}.c" for name in ("cost", "layout", "schedule", "tactic")]
    includes = [f"-I{ROOT / folder}" for folder in ("include", "src", "build/release/generated")]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/features.so"
        command = ["cc", "-O3", "-shared", "-fPIC", *includes, "-o", path]
        subprocess.run(
            [*command, Path(__file__).with_name("features.c"), *sources, "-lm"], check=True
        )
        return ctypes.CDLL(path)


def describe(trials: Integers) -> tuple[Floats, Floats, Floats]:
    """Returns the features, the estimate that the network corrects, and today's prediction."""
    trials = np.ascontiguousarray(trials, np.int32)
    out = np.zeros((len(trials), FEATURES + 2), np.float32)
    _library().describe_trials(out.ctypes, trials.ctypes, ctypes.c_int64(len(trials)))
    return out[:, :FEATURES], out[:, FEATURES], out[:, FEATURES + 1]


def tactic_table() -> Integers:
    rows = re.findall(r"^TMM_TACTIC\((\w+), (.*)\)", (CUDA / "tactics.inc").read_text(), re.M)
    return np.array([[FAMILIES.index(f), *map(int, rest.split(","))] for f, rest in rows], np.int32)


def every_pair(problems: Integers, tactics: Integers) -> Integers:
    return np.hstack([problems.repeat(len(tactics), 0), np.tile(tactics, (len(problems), 1))])


def every_tactic() -> Integers:
    """All that the kernels are built for, and that an H100 has room for at any size."""
    splits, per_core = range(1, 9), (1, 2, 3)
    mma = [
        (0, *tile, split, slices, 1, blocks)
        for tile in [(1, 8), (1, 16), (2, 8), (2, 16), (2, 32)]
        for split, slices, blocks in itertools.product(splits, (4, 8, 16), per_core)
        # Within 99 KB, and with a warp for each fragment.
        if slices == 8 or (tile[1] < 32 and (slices == 4 or split == 1))
    ]
    tiles = itertools.product([2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16], (16, 32, 64, 128))
    wgmma = [
        (1, panels, tokens, split, slices, sharers, blocks)
        for panels, tokens in tiles
        for split, slices, blocks in itertools.product(splits, (1, 2, 3, 4), per_core)
        for sharers in ((1, 2, 4) if tokens > 16 else (1,))
        if split * sharers <= 8 and slices * ((panels + 3) // 4) <= 4
    ]
    tactics = np.array(mma + wgmma, np.int32)
    largest = np.array([[1 << 16, 1 << 16, PLAIN, 128, 1]], np.int32)
    return tactics[np.isfinite(describe(every_pair(largest, tactics))[1])]
