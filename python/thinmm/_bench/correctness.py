"""Runs every tactic that fits, in every format, against float64."""

import dataclasses
from collections.abc import Iterator

import thinmm
from thinmm._bench.layers import Layer
from thinmm._bench.machine import Machine
from thinmm._bench.workload import MODES, Batch, Workload

# A long K that ends in part of a chunk, many panels, and sizes that fit no tile.
LAYERS = (Layer("long", 203, 2888, True), Layer("wide", 1040, 512), Layer("odd", 33, 201, True))
ROWS = (1, 9, 40, 128)


@dataclasses.dataclass
class Check:
    """The calls with one dtype of x, in one mode."""

    dtype: str
    mode: str
    calls: int = 0
    tactics: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)


def planned_checks() -> Iterator[Check]:
    for dtype in ("bfloat16", "float16"):
        yield from (
            Check(dtype, mode) for mode in MODES if (dtype, mode) != ("float16", "lossless")
        )


def run_check(check: Check, machine: Machine) -> None:
    """Counts as it goes, so that the check says how far it came if a call raises."""
    machine = dataclasses.replace(machine, dtype=check.dtype)
    format, options = MODES[check.mode]
    tried: set[str] = set()
    for layer in LAYERS:
        workload = Workload(machine, layer)
        weight, largest = workload.stored(format), Batch(workload, max(ROWS))
        for batch in map(largest.first_rows, ROWS):
            reference = batch.reference(format)
            out = machine.arrays.empty((len(batch.x), layer.n), check.dtype)
            arguments = batch.x, weight, workload.bias
            for tactic in thinmm.plan_linear(*arguments, **options).tactics:
                where = f"{tactic} at M, N, K = {len(batch.x)}, {layer.n}, {layer.k}"
                out[...] = float("nan")
                try:
                    thinmm.linear(*arguments, out=out, tactic=tactic, **options)
                    wrong = reference.wrong_values(out, rounds_once=True)
                except Exception as failure:
                    failure.add_note(f"while checking {where}")
                    raise
                if wrong:
                    check.failures.append(f"{where}: {wrong} values differ from float64")
                tried.add(tactic)
                check.calls, check.tactics = check.calls + 1, len(tried)
