"""Short tables that pages make from saved results. A page names the function after its files."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from thinmm._bench.layers import SIZES
from thinmm._bench.results import Case, load_results, rival_mode
from thinmm._bench.summary import modes_of, protocols_of
from thinmm._bench.tables import Table

_FEW_ROWS = 16
_WORST_CASES = 5
_README_M = (1, 16, 64)


def saved_table(path: Path) -> Table:
    document = json.loads(path.read_bytes())
    return Table(*(document[key] for key in Table._fields))


def _records(table: Table) -> list[dict[str, str]]:
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def _spread(ratios: Sequence[float]) -> str:
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else "-"


def _over_peer(cases: Iterable[Case], mode: str) -> str:
    return _spread([c.peer_us / c.us[mode] for c in cases if c.peer_us and mode in c.us])


def _over_rivals(cases: Iterable[Case], mode: str) -> str:
    return _spread([us / c.us[mode] for c in cases if mode in c.us and (us := c.rival_us(mode))])


def _rival_names(cases: Iterable[Case], mode: str) -> str:
    """A comma or an underscore starts the settings of one library."""
    names = {name for case in cases for name in case.us if rival_mode(name) == mode}
    libraries = {re.split("[,_]", name.partition(":")[2])[0] for name in names}
    return ", ".join(sorted(name[0].upper() + name[1:] for name in libraries))


def _few_rows_and_more(cases: list[Case]) -> dict[str, list[Case]]:
    spans = [[case for case in cases if (case.m <= _FEW_ROWS) == few] for few in (True, False)]
    return {_range_of_m(span): span for span in spans if span}


def _range_of_m(cases: list[Case]) -> str:
    low, high = min(case.m for case in cases), max(case.m for case in cases)
    return f"M = {low}" if low == high else f"M = {low} to {high}"


def _by_mode(path: Path, note: str, columns: dict[str, list[Case]]) -> Table:
    columns = {name: cases for name, cases in columns.items() if cases}
    rows = [
        [mode, *(_over_peer(cases, mode) for cases in columns.values())]
        for mode in modes_of(case for cases in columns.values() for case in cases)
    ]
    title = f"Speed-up over {load_results(path).peer}{note}: geometric mean (worst case)"
    return Table(title, ["mode", *columns], rows, 1)


def _closest_to_a_model(path: Path) -> tuple[str, list[Case]]:
    """The cases of the file's last protocol."""
    cases = load_results(path).cases
    protocol = protocols_of(cases)[-1]
    return protocol, [case for case in cases if case.protocol == protocol]


def brief(path: Path) -> Table:
    cases = load_results(path).cases
    columns = {
        f"{protocol}, {name}": span
        for protocol in reversed(protocols_of(cases))
        for name, span in _few_rows_and_more([c for c in cases if c.protocol == protocol]).items()
    }
    return _by_mode(path, "", columns)


def by_m(path: Path) -> Table:
    protocol, cases = _closest_to_a_model(path)
    columns = {f"M = {m}": [c for c in cases if c.m == m] for m in sorted({c.m for c in cases})}
    return _by_mode(path, f", {protocol}", columns)


def by_size(path: Path) -> Table:
    protocol, cases = _closest_to_a_model(path)
    cases = [case for case in cases if case.m <= _FEW_ROWS]
    columns = {size: [c for c in cases if c.layer.size == size] for size in SIZES}
    table = _by_mode(path, f", {protocol}, {_range_of_m(cases)}", columns)
    for row in table.rows:
        shares = [case.floor_share(row[0]) for case in columns["large"] if row[0] in case.us]
        row.append(f"{geometric_mean(shares):.0%}")
    return table._replace(header=[*table.header, "large, share of the floor"])


def worst(path: Path) -> Table:
    results = load_results(path)
    found = [
        (case.peer_us / case.us[mode], mode, case)
        for case in results.cases
        if case.peer_us
        for mode in case.modes
    ]
    rows = [
        [c.layer.name, f"{c.layer.n} x {c.layer.k}", mode, c.protocol, str(c.m), f"{ratio:.2f}"]
        for ratio, mode, c in sorted(found, key=lambda each: each[0])[:_WORST_CASES]
    ]
    behind = sum(ratio < 1 for ratio, _, _ in found)
    title = f"{behind:,} of {len(found):,} timings are behind {results.peer}. The worst"
    return Table(title, ["layer", "N x K", "mode", "protocol", "M", "speed-up"], rows, 4)


def rivals(path: Path) -> Table:
    protocol, cases = _closest_to_a_model(path)
    ms = sorted({case.m for case in cases})
    rows = [
        [
            mode,
            _rival_names(cases, mode),
            str(len({case.layer for case in cases if case.rival_us(mode)})),
            *(_over_rivals((case for case in cases if case.m == m), mode) for m in ms),
        ]
        for mode in modes_of(cases)
        if _rival_names(cases, mode)
    ]
    title = f"Speed-up over the fastest rival of each case, {protocol}: geometric mean (worst case)"
    return Table(title, ["mode", "rivals", "layers", *(f"M = {m}" for m in ms)], rows, 2)


def _experts_speed_ups(table: Table) -> dict[tuple[str, str], str]:
    """By mode and number of tokens."""
    return {(row["mode"], row["tokens"]): row["speed-up over rivals"] for row in _records(table)}


def best_peers(suite: Path, peers: Path, experts: Path) -> Table:
    """Means alone, for the README."""
    plain, quantised = _closest_to_a_model(suite)[1], _closest_to_a_model(peers)[1]

    def means(figure: Callable[[list[Case], str], str], cases: list[Case], mode: str) -> list[str]:
        return [figure([c for c in cases if c.m == m], mode).split()[0] for m in _README_M]

    rows = [
        ["Dense", name, "cuBLAS on bf16", *means(_over_peer, plain, mode)]
        for mode, name in [("default", "bf16"), ("lossless", "lossless")]
    ]
    rows += [
        ["Dense", mode, names, *means(_over_rivals, quantised, mode)]
        for mode in modes_of(quantised)
        if (names := _rival_names(quantised, mode))
    ]
    cells = _experts_speed_ups(saved_table(experts))
    rows += [
        ["Experts", name, peer, *(cells[mode, str(m)].split()[0] for m in _README_M)]
        for mode, name, peer in [
            ("default", "bf16", "SGLang's Triton"),
            ("lossless", "lossless", "SGLang's Triton on bf16"),
            ("fp8", "fp8", "SGLang's Triton"),
            ("int4", "int4", "Marlin"),
            ("mxfp4", "mxfp4", "Marlin"),
        ]
    ]
    header = ["layer", "weights", "against", *(f"{m} token{'s' * (m > 1)}" for m in _README_M)]
    return Table("Mean speed-up over the fastest of these kernels", header, rows, 3)


def tokens_a_second(path: Path) -> Table:
    rows = [
        [row["model"], row["weights"], f"{1000 / float(row['greedy']):,.0f}"]
        for row in _records(saved_table(path))
    ]
    header = ["model", "weights", "tokens a second"]
    return Table("Greedy decoding of one sequence", header, rows, 2)


def middle_shape(path: Path) -> Table:
    """Of a table whose rows start with a shape."""
    table = saved_table(path)
    shapes = list(dict.fromkeys(row[0] for row in table.rows))
    shape = shapes[len(shapes) // 2]
    rows = [row[1:] for row in table.rows if row[0] == shape]
    title = f"{table.title}; {table.header[0]} = {shape}"
    return Table(title, table.header[1:], rows, table.text_columns - 1)


def largest_array(path: Path) -> Table:
    """Of a table whose second column is the array's size."""
    table = saved_table(path)
    size = table.rows[-1][1]
    rows = [[row[0], *row[2:]] for row in table.rows if row[1] == size]
    return Table(f"{table.title}; {size}", [table.header[0], *table.header[2:]], rows, 1)


def formats(suite: Path, quantised: Path) -> Table:
    """Plain and lossless weights from one run, and the lossy formats from another."""
    rows = []
    for path, wanted in [(suite, ["default", "lossless"]), (quantised, None)]:
        cases = [case for case in load_results(path).cases if case.protocol == "chain"]
        spans = _few_rows_and_more(cases)
        for mode in wanted or modes_of(cases):
            stored = sum(c.packed_bytes.get(mode, c.layer.weight_bytes) for c in cases)
            bits = 16 * stored / sum(case.layer.weight_bytes for case in cases)
            name = "plain" if mode == "default" else mode
            rows.append([name, f"{bits:.2f}", *(_over_peer(span, mode) for span in spans.values())])
    title = "Size, and speed-up over cuBLAS on bf16, chain: geometric mean (worst case)"
    return Table(title, ["weights", "bits a weight", *spans], rows, 1)


def experts_by_tokens(path: Path) -> Table:
    """The speed-ups alone, of a run of `thinmm bench --experts`."""
    table = saved_table(path)
    cells = _experts_speed_ups(table)
    modes, counts = (dict.fromkeys(keys) for keys in zip(*cells, strict=True))
    rows = [[mode, *(cells[mode, count] for count in counts)] for mode in modes]
    header = ["mode", *(f"{count} tokens" for count in counts)]
    return Table(f"Speed-up over rivals, {table.title}", header, rows, 1)


def cpu_formats(*paths: Path) -> Table:
    """Runs of `cpu_figures.py formats`, with the geometric mean over their shapes."""
    tables = [saved_table(path) for path in paths]
    modes, rows = tables[0].header[3:], []
    for path, table in zip(paths, tables, strict=True):
        hardware = json.loads(path.read_bytes())["run"]["hardware"]
        maker = hardware.split()[0].removesuffix("(R)")
        level = hardware.rpartition("(")[2].partition(",")[0]
        records = _records(table)
        for m in dict.fromkeys(record["M"] for record in records):
            same = [record for record in records if record["M"] == m]
            means = [geometric_mean(float(record[mode]) for record in same) for mode in modes]
            rows.append([f"{maker}, {level}", m, *(f"{mean:.2f}" for mean in means)])
    return Table(tables[0].title, ["processor", "M", *modes], rows, 2)


def compiled_baseline(*paths: Path) -> Table:
    """Of runs of `thinmm bench --decode` at the same batch sizes."""
    rows = []
    for path in paths:
        steps = [row for row in _records(saved_table(path)) if row["weights"] == "baseline"]
        model = Path(json.loads(path.read_bytes())["run"]["model"]).stem
        rows.append([model, *(row["step, us"] for row in steps)])
    header = ["model", *(f"batch {row['batch']}" for row in steps)]
    return Table("One compiled step without thinmm, us", header, rows, 1)
