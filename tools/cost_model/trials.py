"""Prints trials for time_trials: promising tactics, on random shapes."""

import argparse
import csv
import math
import random
import sys
from collections.abc import Sequence

import numpy as np
from library import (
    HOPPER,
    KINDS,
    PATHS,
    PROBLEM,
    ROOT,
    TACTIC,
    Integers,
    describe,
    every_pair,
    every_tactic,
    tactic_table,
)

# How often each kind of weight is drawn, with and without the static promise.
SHARES = {
    ("plain", 1): 3,
    ("plain", 0): 2,
    ("tiled", 1): 1,
    ("lossless", 1): 3,
    ("fp8", 1): 2,
    ("int4", 1): 5,
    ("int8", 1): 1,
    ("mxfp4", 1): 1.5,
    ("nvfp4", 1): 1,
    ("int4_by_32", 1): 1,
}
BATCH_SIZES = [1, 4, 16, 32, 64, 128] * 5 + [2, 8, 24, 48, 96, 256, 512]
TRIALS_A_PROBLEM = 20
MOST_WEIGHTS = 1.25e9  # The largest output heads. time_trials has room for no more.


def benchmark_shapes() -> set[tuple[int, int]]:
    files = (ROOT / f"python/thinmm/_bench/{name}.csv" for name in ("suite", "held_out"))
    rows = (row for file in files for row in csv.DictReader(file.read_text().splitlines()))
    return {(int(row["n"]), int(row["k"])) for row in rows}


def dimension(source: random.Random, least: int, most: int) -> int:
    """Models favour round sizes, and how evenly a size fills the GPU matters."""
    size = math.exp(source.uniform(math.log(least), math.log(most)))
    steps = [8, 64, 64, 128, 256, 256, 512, 512, 1024, 1024, 1024, 2048]
    step = source.choice([s for s in steps if s <= size / 1.5] or [1])
    return max(1, round(size / step)) * step


def random_problems(
    source: random.Random, shapes: int, kinds: Sequence[str] = KINDS, path: int = HOPPER
) -> Integers:
    """None has a shape on which the model is judged."""
    excluded, problems = benchmark_shapes(), dict[tuple[int, ...], None]()
    shares = {key: share for key, share in SHARES.items() if key[0] in kinds}
    while len(problems) < 4 * shapes:
        widths = source.choices(
            [(1, 64), (64, 600), (600, 13_000), (13_000, 270_000)], [5, 13, 62, 20]
        )[0]
        n = dimension(source, *widths) + (source.random() < 0.03)
        k = dimension(source, *source.choice([(256, 24_000), (1500, 9000)]))
        if (n, k) in excluded or n * k > MOST_WEIGHTS:
            continue
        for kind, static in sorted(source.choices(list(shares), list(shares.values()), k=4)):
            problems[n, k, KINDS.index(kind), source.choice(BATCH_SIZES), static, path] = None
    return np.array(list(problems), np.int32)


def worth_timing(source: random.Random, trials: Integers, doubt: float) -> Integers:
    """The best by today's model, once noise of deviation `doubt` has given the others a chance."""
    features, _, predicted = describe(trials)
    plausible = np.flatnonzero(predicted < predicted.min() + 0.5)
    distinct = {features[i].tobytes(): i for i in plausible}.values()
    ranked = sorted(distinct, key=lambda i: predicted[i] + source.gauss(0, doubt))
    return trials[ranked[:TRIALS_A_PROBLEM]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=500)
    parser.add_argument("--explore", action="store_true", help="try tactics outside the table too")
    parser.add_argument("--doubt", type=float, default=0.03, help="the model's relative error")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--path", choices=PATHS, default="hopper", help="as in THINMM_GPU_PATH")
    arguments = parser.parse_args()
    source = random.Random(arguments.seed)
    tactics = every_tactic() if arguments.explore else tactic_table()
    print(",".join(PROBLEM + TACTIC))
    path = PATHS.index(arguments.path)
    for problem in random_problems(source, arguments.shapes, arguments.kinds, path):
        trials = worth_timing(source, every_pair(problem[None], tactics), arguments.doubt)
        np.savetxt(sys.stdout, trials, "%d", ",")


if __name__ == "__main__":
    main()
