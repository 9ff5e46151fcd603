"""`thinmm tune`: measures every tactic on a set of layers, and saves the best."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import thinmm
from thinmm import _core
from thinmm._bench import provenance
from thinmm._bench.results import json_lines
from thinmm._bench.tactics import Trial, measure_tactics
from thinmm._bench.workload import MODES, Workload, check_memory
from thinmm.cli import _measuring
from thinmm.cli._terminal import console, print_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the tuning file to write; without it, only report",
    )
    _measuring.add_arguments(parser, [mode for mode in MODES if mode != "invariant"])


def run(args: argparse.Namespace) -> int:
    layers = _measuring.choose_layers(args, "quick")
    _measuring.check_outputs(args, reads=None, writes=args.output)
    thinmm.load_tuning(None)  # "Default" must mean the cost model's choice.
    trials: list[Trial] = []
    with _measuring.chosen_machine(args) as machine:
        ms, modes = args.m or _measuring.ALL_M, args.modes or ["default"]
        protocols = args.protocols or machine.timer.protocols[:1]
        check_memory(machine, layers, modes, max(ms))
        head: dict[str, Any] = {
            "format": "thinmm-tune-1",
            "run": provenance.describe(machine.device, args.command_line) | {"tuning": None},
            "dtype": machine.dtype,
            "complete": False,
        }
        with contextlib.suppress(KeyboardInterrupt):
            for layer in _measuring.with_progress(machine, layers):
                trials.extend(
                    measure_tactics(Workload(machine, layer), ms, modes, protocols, args.rounds)
                )
                _measuring.emit_json(args, lambda: _to_json(head, trials), final=False)
            head["complete"] = True
    _measuring.emit_json(args, lambda: _to_json(head, trials), final=True)
    if args.json != "-":
        _show(trials)
        console().print(printable(f"{head['run']['hardware']}; {head['dtype']}."), soft_wrap=True)
    _measuring.raise_failures(
        [
            f"{trial.layer.name}, M = {trial.m}, {trial.mode}, {name}: {reason}"
            for trial in trials
            for name, reason in trial.failures.items()
        ]
    )
    if not head["complete"]:
        return 130
    if args.output:
        _save(args.output, trials)
    return 0


def _save(path: Path, trials: Sequence[Trial]) -> None:
    # Trials that differ only in protocol or in static_weight share an entry; the first decides.
    firsts = {trial.plan.key: trial for trial in reversed(trials)}
    choices = [(key, str(trial.best)) for key, trial in firsts.items() if trial.beats_default]
    _core.save_tuning(path, trials[0].plan.device, choices)  # Which takes an empty table too.
    advice = (
        f"Saved the {len(choices)} of {len(firsts)} choices that beat the default by more than the "
        f"noise. To use them, set THINMM_TUNING={path}"
    )
    console(stderr=True).print(printable(advice), soft_wrap=True)


def _summary(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    ratios: dict[tuple[str, str], list[float]] = {}
    for trial in trials:
        if trial.default_over_best:
            ratios.setdefault((trial.mode, trial.protocol), []).append(trial.default_over_best)
    return [
        {
            "mode": mode,
            "protocol": protocol,
            "cases": len(values),
            "default_over_best": round(geometric_mean(values), 4),
            "worst": round(max(values), 4),
        }
        for (mode, protocol), values in ratios.items()
    ]


def _to_json(head: dict[str, Any], trials: Sequence[Trial]) -> str:
    cases = [
        vars(t.layer)
        | {"m": t.m, "mode": t.mode, "protocol": t.protocol, "default": t.plan.tactic}
        | {"best": t.best, "beats_default": t.beats_default, "us": t.us, "peer_us": t.peer_us}
        | ({"failures": t.failures} if t.failures else {})
        for t in trials
    ]
    return json_lines(head | {"summary": _summary(trials), "cases": cases})


def _show(trials: Sequence[Trial]) -> None:
    misses = [
        (ratio, t) for t in trials if (ratio := t.default_over_best or 1) > 1 and t.beats_default
    ]
    rows = [
        [t.layer.name, t.mode, str(t.plan.tactic), str(t.best), str(t.m), f"{ratio:.2f}"]
        for ratio, t in sorted(misses, key=lambda miss: -miss[0])[:20]
    ]
    if rows:
        header = ["layer", "mode", "default", "best", "M", "gain"]
        print_table("The largest gains over the default choice", header, rows, text_columns=4)
    for group in _summary(trials):
        console().print(
            "{mode}, {protocol}: the default choice takes {default_over_best:.3f} of the best "
            "tactic's time (geometric mean of {cases} cases; worst {worst:.2f}).".format(**group),
            soft_wrap=True,
        )
