"""Renders saved results as Markdown, and keeps the tables of a page in step with them.

In a page, the text between `<!-- results: NAME.json -->` and `<!-- end -->` is made from the file
of that name under bench/results.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from thinmm._bench import files, tables
from thinmm._bench.results import load_results
from thinmm._bench.tables import Table

RESULTS = Path(__file__).with_name("results")
BLOCK = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def as_text(cell: str) -> str:
    return re.sub(r"([\\|*`<\[])", r"\\\1", " ".join(cell.split()))


def markdown(table: Table) -> str:
    rule = ["---" if i < table.text_columns else "---:" for i in range(len(table.header))]
    lines = [f"| {' | '.join(map(as_text, row))} |" for row in (table.header, rule, *table.rows)]
    return f"{as_text(table.title)}:\n\n" + "\n".join(lines)


def tuning_table(document: dict[str, Any]) -> Table:
    rows = [
        [
            g["mode"],
            g["protocol"],
            str(g["cases"]),
            f"{g['default_over_best']:.3f}",
            f"{g['worst']:.2f}",
        ]
        for g in document["summary"]
    ]
    header = ["mode", "protocol", "cases", "geometric mean", "worst case"]
    return Table("The default choice's time over the best tactic's", header, rows, 2)


def render(path: Path) -> str:
    document = json.loads(path.read_bytes())
    run = document["run"]
    notes = [f"{run['hardware']}."]
    if document["format"] == tables.TABLE_FORMAT:
        found = [Table(*(document[key] for key in Table._fields))]
        notes += [] if document.get("complete", True) else ["The run was cut off."]
    elif document["format"] == "thinmm-tune-1":
        found = [tuning_table(document)]
        notes += [] if document["complete"] else ["The run was cut off."]
    else:
        results = load_results(path)
        found, notes = tables.summary_tables(results), tables.notes(results)
        if (against_rivals := tables.rival_table(results)).rows:
            found.append(against_rivals)
    versions = f"PyTorch {run['torch']}, " if run["torch"] else ""
    source = f"{versions}commit {run['commit'] or 'unknown'}: `{run['command']}`"
    return "\n\n".join([*map(markdown, found), "\n".join([*map(as_text, notes), source])]) + "\n"


def updated(page: str, results: Path = RESULTS) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}\n{render(results / block[2])}\n{block[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a .json is printed, a .md is updated")
    for path in parser.parse_args().files:
        if path.suffix == ".md":
            files.write_bytes(path, updated(path.read_text("utf-8")).encode())
        else:
            print(render(path))


if __name__ == "__main__":
    main()
