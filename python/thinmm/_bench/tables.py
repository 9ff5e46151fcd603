"""Results as rows of text, for the terminal and for Markdown."""

import itertools
from statistics import geometric_mean
from typing import NamedTuple

from thinmm._bench.layers import SIZES
from thinmm._bench.results import Results
from thinmm._bench.summary import Group, protocols_of, summarise, time_ratio

TABLE_FORMAT = "thinmm-table-1"  # Of a file that holds one Table.


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # The others hold numbers.


def case_table(results: Results) -> Table:
    several_protocols = len(protocols_of(results.cases)) > 1
    rows, previous = [], None
    for case in results.cases:
        for mode in case.modes:
            layer, rate = case.layer, case.gb_per_s(mode)
            rows.append(
                [
                    f"{layer.name} {layer.n}x{layer.k}" if layer != previous else "",
                    f"{mode}, {case.protocol}" if several_protocols else mode,
                    str(case.m),
                    f"{case.us[mode]:.1f}",
                    f"{rate:.0f}" if rate >= 10 else f"{rate:.1f}",
                    f"{case.floor_share(mode):.0%}",
                    f"{case.peer_us / case.us[mode]:.2f}" if case.peer_us else "-",
                ]
            )
            previous = layer
    header = ["layer, N x K", "mode", "M", "us", "GB/s", "floor", "speed-up"]
    return Table("Each case", header, rows, text_columns=2)


def summary_tables(results: Results) -> list[Table]:
    """One for each protocol."""
    groups = summarise(results)
    sizes = [size for size in ("all", *SIZES) if any(group.size == size for group in groups)]
    figure = (
        f"Speed-up over {results.peer}: geometric mean (worst case)"
        if results.peer
        else "Share of the floor: geometric mean"
    )
    tables = []
    for protocol, its_groups in itertools.groupby(groups, lambda group: group.protocol):
        rows = []
        for (ms, mode), row in itertools.groupby(its_groups, lambda group: (group.m, group.mode)):
            by_size = {group.size: group for group in row}
            cells = [_cell(by_size[size]) if size in by_size else "-" for size in sizes]
            floor = [f"{by_size['all'].floor_share:.0%}"] if results.peer else []
            rows.append([",".join(map(str, ms)), mode, *cells, *floor])
        header = ["M", "mode", *sizes, *(["floor"] if results.peer else [])]
        tables.append(Table(f"{figure}, {protocol}", header, rows, text_columns=2))
    return tables


def rival_table(results: Results) -> Table:
    ratios: dict[tuple[str, str, int], list[float]] = {}
    for case in results.cases:
        for mode in case.modes:
            if rival_us := case.rival_us(mode):
                ratios.setdefault((mode, case.protocol, case.m), []).append(
                    rival_us / case.us[mode]
                )
    rows = [
        [
            mode,
            protocol,
            str(m),
            str(len(found)),
            f"{geometric_mean(found):.2f}",
            f"{min(found):.2f}",
        ]
        for (mode, protocol, m), found in sorted(ratios.items())
    ]
    header = ["mode", "protocol", "M", "cases", "geometric mean", "worst"]
    return Table("Speed-up over the fastest rival of each case", header, rows, text_columns=2)


def _cell(group: Group) -> str:
    if group.speedup is None:
        return f"{group.floor_share:.0%}"
    return f"{group.speedup:.2f} ({group.worst:.2f})"


def notes(results: Results) -> list[str]:
    layers = len({case.layer for case in results.cases})
    rates = sorted({round(case.read_gb_per_s) for case in results.cases}) or [0]
    read_rates = f"{rates[0]} to {rates[-1]}" if len(rates) > 1 else rates[0]
    lines = [
        f"{results.run['hardware']}; {results.dtype}; {layers} layer{'s' * (layers != 1)}; "
        f"the floor is a read at {read_rates} GB/s."
    ]
    for protocol in protocols_of(results.cases):
        cases = [case for case in results.cases if case.protocol == protocol]
        if ratio := time_ratio(cases, "invariant", "static"):
            lines.append(f"Batch-invariant mode takes {ratio:.3f} of static's time ({protocol}).")
    if failed := sum(len(case.failures) for case in results.cases):
        lines.append(f"{failed} results failed their check and are in no figure.")
    if not results.complete:
        lines.append("The run was cut off: these are the cases that it finished.")
    return lines
