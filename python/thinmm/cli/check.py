"""`thinmm check`: a correctness run and the quick benchmark, as one file to attach to a report."""

import argparse
import os
import traceback
from pathlib import Path

import thinmm
from thinmm._bench import correctness, files, provenance, tables
from thinmm._bench.machine import Machine, choose_device, open_machine
from thinmm._bench.race import measure_modes
from thinmm._bench.results import Results
from thinmm._bench.shapes_file import BUILT_IN, read_shapes
from thinmm._bench.summary import summarise
from thinmm._bench.workload import Workload, check_memory
from thinmm.cli import _measuring
from thinmm.cli._terminal import console, print_table, printable

_MODES = ("default", "lossless", "int4")
_ROUNDS = 7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("thinmm-check.json"),
        metavar="FILE",
        help="the file to write (default: %(default)s)",
    )


class _Report:
    """A file of benchmark results with more keys, rewritten at each step in case one crashes."""

    def __init__(self, path: Path, results: Results):
        self._path, self.results = path, results
        self.checks: list[correctness.Check] = []
        self.stopped_by: str | None = None

    def save(self) -> None:
        document = self.results.to_json(
            [vars(group) for group in summarise(self.results)],
            devices=[device._asdict() for device in thinmm.devices()],
            settings={
                name: text for name, text in os.environ.items() if name.startswith("THINMM_")
            },
            checks=[vars(check) for check in self.checks],
            stopped_by=self.stopped_by,
        )
        files.write_bytes(self._path, document.encode())


def _fill(report: _Report, machine: Machine) -> None:
    for check in correctness.planned_checks():
        report.checks.append(check)
        report.save()
        correctness.run_check(check, machine)
    layers, ms = read_shapes(BUILT_IN["quick"]), _measuring.QUICK_M[machine.device]
    check_memory(machine, layers, _MODES, max(ms))
    for layer in _measuring.with_progress(machine, layers):
        report.save()
        workload = Workload(machine, layer)
        report.results.cases += measure_modes(
            workload, ms, _MODES, machine.timer.protocols, _ROUNDS
        )
    report.results.complete = True


def run(args: argparse.Namespace) -> int:
    files.check_writable(args.output)
    thinmm.load_tuning(None)
    device = choose_device(args.device)
    with open_machine(device) as machine:
        results = Results(provenance.describe(device, args.command_line), machine.dtype)
        results.run["tuning"] = None
        report = _Report(args.output, results)
        try:
            _fill(report, machine)
        except Exception as failure:
            report.stopped_by = "".join(traceback.format_exception_only(failure))
            raise
        finally:
            report.save()
            advice = f"To report a fault or a slow case, attach {args.output}."
            console(stderr=True).print(printable(advice), soft_wrap=True)
    wrong = [f"{c.dtype}, {c.mode}, {failure}" for c in report.checks for failure in c.failures]
    calls = sum(check.calls for check in report.checks)
    console().print(f"{calls - len(wrong):,} of {calls:,} calls gave the float64 result.")
    for table in tables.summary_tables(results):
        print_table(*table)
    for line in tables.notes(results):
        console().print(printable(line), soft_wrap=True)
    _measuring.raise_failures([*wrong, *results.failures])
    return 0
