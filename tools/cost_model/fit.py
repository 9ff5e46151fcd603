"""Fits the GPU cost model's network to timings, and writes src/cuda/plan/cost_weights.inc."""

import argparse
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from library import CORRECTION_LIMIT, CUDA, FEATURES, PROBLEM, TACTIC, describe

LAYERS = {"first": 128, "second": 64, "last": 1}
STEPS = 60_000
MOST_TRIALS = 32  # Of a problem, at a time: more would pad all the others.
PROBLEMS_A_STEP = 96


class Timings(NamedTuple):
    """[problem, tactic], padded where a problem has fewer tactics."""

    features: torch.Tensor
    estimate: torch.Tensor
    log_time: torch.Tensor
    present: torch.Tensor
    share: torch.Tensor  # [problem]: how often to draw it.

    def of(self, problems: torch.Tensor) -> "Timings":
        return Timings(*(part[problems] for part in self))

    def regret(self) -> torch.Tensor:
        return self.log_time - self.log_time.masked_fill(~self.present, np.inf).amin(1, True)


def load(path: Path) -> tuple[Timings, torch.Tensor]:
    """Also returns which problems have a shape that is kept out of a trial fit."""
    rows = np.loadtxt(path, delimiter=",", skiprows=1)
    trials = rows[:, : len(PROBLEM) + len(TACTIC)].astype(np.int32)
    features, estimate, _ = describe(trials)
    runs = np.isfinite(estimate)  # A tactic may have outgrown the device since it was timed.
    rows, trials, features, estimate = rows[runs], trials[runs], features[runs], estimate[runs]
    log_time = np.log(rows[:, -2:]).mean(1)  # Of the chain and the mixed protocol.
    problems, which = np.unique(trials[:, : len(PROBLEM)], axis=0, return_inverse=True)
    by_problem = torch.tensor(np.argsort(which, kind="stable")).split(np.bincount(which).tolist())
    members = [part for each in by_problem for part in each.split(MOST_TRIALS)]
    problems = problems[which[[int(part[0]) for part in members]]]
    # Kinds of weight and paths with few timings count for more.
    kinds = problems[:, [PROBLEM.index("kind"), PROBLEM.index("path")]]
    _, sort, count = np.unique(kinds, axis=0, return_inverse=True, return_counts=True)
    share = torch.tensor(count[sort] ** -0.6)
    index = torch.nn.utils.rnn.pad_sequence(members, batch_first=True, padding_value=-1)
    columns = (torch.tensor(c, dtype=torch.float32)[index] for c in (features, estimate, log_time))
    shape = np.unique(problems[:, :2], axis=0, return_inverse=True)[1]
    return Timings(*columns, index >= 0, share), torch.tensor(shape % 5 == 0)  # type: ignore[call-arg]


def predict(network: torch.nn.Module, timings: Timings) -> torch.Tensor:
    return timings.estimate + CORRECTION_LIMIT * torch.tanh(network(timings.features)[..., 0])


def loss(network: torch.nn.Module, timings: Timings) -> torch.Tensor:
    """Mostly the error in the differences between good tactics, which is what decides."""
    predicted, regret = predict(network, timings), timings.regret()
    weight = timings.present * (0.03 + torch.exp(-regret.clamp(min=0) / 0.1))
    weight = weight / weight.sum(1, True)
    error = predicted - timings.log_time
    offset = (weight * error).sum(1, True)
    spread = (weight * torch.sqrt((error - offset) ** 2 + 1e-4)).sum(1)
    chosen = torch.softmax(-predicted.masked_fill(~timings.present, np.inf) / 0.015, 1)
    return (spread + 0.1 * offset[:, 0].abs() + 0.3 * (chosen * regret).sum(1)).mean()


def train(timings: Timings) -> torch.nn.Sequential:
    torch.manual_seed(0)
    widths = [FEATURES, *LAYERS.values()]
    network = torch.nn.Sequential()
    for inputs, outputs in pairwise(widths):
        network.extend(torch.nn.Sequential(torch.nn.Linear(inputs, outputs), torch.nn.ReLU()))
    del network[-1]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.004, total_steps=STEPS)
    for drawn in timings.share.multinomial(STEPS * PROBLEMS_A_STEP, True).view(STEPS, -1):
        optimiser.zero_grad()
        batch = timings.of(drawn)
        torch.autograd.backward(loss(network, batch))
        optimiser.step()
        rate.step()
    return network


def report(name: str, predicted: torch.Tensor, timings: Timings) -> None:
    choice = predicted.masked_fill(~timings.present, np.inf).argmin(1, True)
    regret = timings.regret().gather(1, choice)
    print(f"{name}: {regret.mean().expm1():.1%} over the best, at worst {regret.max().expm1():.0%}")


def as_c(network: torch.nn.Sequential) -> str:
    layers = [list(layer.parameters()) for layer in list(network)[::2]]
    text = "/* Written by tools/cost_model/fit.py. */\n"
    text += f"enum {{ FIRST_LAYER = {len(layers[0][1])}, SECOND_LAYER = {len(layers[1][1])} }};\n"
    for name, (weights, biases) in zip(LAYERS, layers, strict=True):
        values = torch.cat([weights.T.flatten(), biases]).tolist()
        body = textwrap.fill(", ".join(f"{v:.4f}F" for v in values), 96)
        text += f"static const float {name}_weights[] = {{\n{textwrap.indent(body, '    ')}}};\n"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="from time_trials, perhaps compressed")
    parser.add_argument("--check", action="store_true", help="only judge a fit on unseen shapes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    timings, unseen = load(arguments.timings)
    network = train(timings.of(~unseen) if arguments.check else timings)
    judged = timings.of(unseen) if arguments.check else timings
    report("the estimate alone", judged.estimate, judged)
    report("with the network", predict(network, judged), judged)
    if not arguments.check:
        (CUDA / "cost_weights.inc").write_text(as_c(network))


if __name__ == "__main__":
    main()
