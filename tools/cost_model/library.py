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
CUDA = ROOT / "src/cuda/plan"
FEATURES = 64
CORRECTION_LIMIT = 0.7  # As in cost.c.
FAMILIES = ("mma", "wgmma", "tma", "async")
# A trial is a row of whole numbers, as in trial.h.
PROBLEM = ("n", "k", "kind", "m", "static", "path")
TACTIC = ("family", "panels", "most_tokens", "splits", "slices", "sharers", "per_core")
KINDS = ("plain", "tiled", "lossless", "fp8", "int4", "int8", "mxfp4", "nvfp4", "int4_by_32")
PATHS = ("hopper", "tma", "ampere")
HOPPER = 0

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]


@functools.cache
def _library() -> ctypes.CDLL:
    sources = [CUDA / f"{name}.c" for name in ("cost", "layout", "rates", "schedule", "tactic")]
    includes = [f"-I{ROOT / folder}" for folder in ("include", "src", "build/release/generated")]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/features.so"
        command = ["cc", "-O3", "-shared", "-fPIC", *includes, "-o", path]
        subprocess.run(
            [*command, Path(__file__).with_name("features.c"), *sources, "-lm"], check=True
        )
        return ctypes.CDLL(path)


@functools.cache
def _layers() -> list[Floats]:
    bodies = re.findall(r"\] = \{(.*?)\}", (CUDA / "cost_weights.inc").read_text(), re.S)
    return [np.array(body.replace("F", "").split(","), np.float32) for body in bodies]


def _network(values: Floats) -> Floats:
    """What cost.c works out, for many trials at once."""
    for index, layer in enumerate(_layers()):
        rows = layer.reshape(values.shape[1] + 1, -1)
        values = (np.maximum(values, 0) if index else values) @ rows[:-1] + rows[-1]
    return values[:, 0]


def describe(trials: Integers) -> tuple[Floats, Floats, Floats]:
    """Returns the features, the estimate that the network corrects, and today's prediction."""
    trials = np.ascontiguousarray(trials, np.int32)
    out = np.zeros((len(trials), FEATURES + 1), np.float32)
    _library().describe_trials(out.ctypes, trials.ctypes, ctypes.c_int64(len(trials)))
    features, estimate = out[:, :FEATURES], out[:, FEATURES]
    runs, predicted = np.isfinite(estimate), estimate.copy()
    predicted[runs] += CORRECTION_LIMIT * np.tanh(_network(features[runs]))
    return features, estimate, predicted


def tactic_table() -> Integers:
    rows = re.findall(r"^TMM_TACTIC\((\w+), (.*)\)", (CUDA / "tactics.inc").read_text(), re.M)
    return np.array([[FAMILIES.index(f), *map(int, rest.split(","))] for f, rest in rows], np.int32)


def every_pair(problems: Integers, tactics: Integers) -> Integers:
    return np.hstack([problems.repeat(len(tactics), 0), np.tile(tactics, (len(problems), 1))])


def every_tactic() -> Integers:
    """All that the kernels are built for. Not each has room for every kind of weight."""
    splits, per_core = range(1, 9), (1, 2, 3)
    mma = [
        (0, *tile, split, slices, 1, blocks)
        for tile in [(1, 8), (1, 16), (2, 8), (2, 16), (2, 32)]
        for split, slices, blocks in itertools.product(splits, (4, 8, 16), per_core)
        # With a warp for each fragment.
        if slices == 8 or (tile[1] < 32 and (slices == 4 or split == 1))
    ]
    tiles = list(itertools.product([2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16], (16, 32, 64, 128)))
    wgmma = [
        (1, panels, tokens, split, slices, sharers, blocks)
        for panels, tokens in tiles
        for split, slices, blocks in itertools.product(splits, (1, 2, 3, 4), per_core)
        for sharers in ((1, 2, 4) if tokens > 16 else (1,))
        if split * sharers <= 8 and slices * ((panels + 3) // 4) <= 4
    ]
    ring_mma = [
        (family, panels, tokens, split, slices, 1, blocks)
        for family, family_splits in [(2, splits), (3, [1])]
        for panels, tokens in tiles
        for split, slices, blocks in itertools.product(family_splits, (1, 2, 3, 4, 6, 8), per_core)
        if 4 <= slices * panels <= (24 if tokens == 16 else 16)
        if tokens == 16 or panels % 4 == 0
    ]
    return np.array(mma + wgmma + ring_mma, np.int32)
