"""Writes src/cuda/tactics.inc: few tactics, yet one near the predicted best for each problem."""

import argparse
import random

import numpy as np
from library import CUDA, FAMILIES, TACTIC, Floats, Integers, describe, every_pair, every_tactic
from trials import random_problems

HEADER = """\
/* The GPU's tactics (tactic.h), written by tools/cost_model/pick_tactics.py.
 * The first fits every problem on every GPU.
 *
 *         family, panels, most tokens, splits, slices, sharers, blocks a multiprocessor */
"""
FIRST = (0, 1, 16, 1, 8, 1, 1)
COLUMN_PANELS = 8  # TMM_WGMMA_COLUMN_PANELS.
SHAPES = 1500
WORST_REGRET = 1.0


def losses(tactics: Integers) -> Floats:
    """[problem, tactic]. A large regret counts for more than several small ones."""
    problems = random_problems(random.Random(0), SHAPES)
    predicted = np.stack([describe(every_pair(problem[None], tactics))[2] for problem in problems])
    # Some of the sample stands for other GPUs, and some for weights stored as [K, N].
    column = dict(zip(TACTIC, tactics.T, strict=True))
    is_mma = column["family"] == FAMILIES.index("mma")
    predicted[0::25, ~(is_mma & (column["splits"] == 1))] = np.inf
    predicted[1::25, ~(is_mma | (column["panels"] == COLUMN_PANELS))] = np.inf
    regret = np.minimum(predicted - predicted.min(1, keepdims=True), WORST_REGRET)
    return np.asarray(regret + 10 * regret**2, np.float32)


def best_addition(loss: Floats, chosen: list[int]) -> int:
    return int(np.minimum(loss, loss[:, chosen].min(1, keepdims=True)).sum(0).argmin())


def pick(loss: Floats, first: int, count: int) -> list[int]:
    """Greedily, and then each once more in the light of the others."""
    chosen = [first]
    while len(chosen) < count:
        chosen.append(best_addition(loss, chosen))
    for i in range(1, count):
        chosen[i] = best_addition(loss, chosen[:i] + chosen[i + 1 :])
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=112)
    count, tactics = parser.parse_args().count, every_tactic()
    loss = losses(tactics)
    chosen = pick(loss, tactics.tolist().index(list(FIRST)), count)
    first, *others = tactics[chosen].tolist()
    rows = ([FAMILIES[family], *map(str, rest)] for family, *rest in [first, *sorted(others)])
    (CUDA / "tactics.inc").write_text(
        HEADER + "".join(f"TMM_TACTIC({', '.join(r)})\n" for r in rows)
    )
    print(f"mean loss against the best of all {len(tactics)}: {loss[:, chosen].min(1).mean():.2%}")


if __name__ == "__main__":
    main()
