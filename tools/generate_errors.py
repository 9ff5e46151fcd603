"""Turns the records under errors/ into C. The build runs it: generate_errors.py PART FOLDER."""

import json
import re
import string
import subprocess
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from error_catalog import ROOT, Record, raising_sites, read_records

BANNER = "/* Generated from errors/ by tools/generate_errors.py. */\n"
EXCERPT_MARGIN = 18  # Lines on each side of a raise, as err-lookup takes them.


def c_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("??", r"?\?")  # No trigraphs.


def c_strings(texts: Iterable[str]) -> str:
    return "(const char *const[]){" + ", ".join([*map(c_string, texts), "NULL"]) + "}"


def printf_format(message: str) -> str:
    pieces = []
    for literal, field, spec, _ in string.Formatter().parse(message):
        pieces.append(c_string(literal.replace("%", "%%")))
        if field is not None:
            pieces.append('"%" PRId64' if spec == "d" else '"%s"')
    return " ".join(pieces)


def header(guard: str, body: str) -> str:
    return f"#ifndef {guard}\n#define {guard}\n\n{body}\n#endif\n"


def table_row(record: Record, numbers: dict[str, int]) -> str:
    example = record["example"]
    related = [str(numbers[name]) for name in record["related"] if name in numbers]
    explanation = [
        f"TMM_E_{record['name']}",
        *(c_string(record[k]) for k in ("name", "message", "meaning", "triggers", "situations")),
        *(c_strings(record[k]) for k in ("solutions", "prevention", "tags")),
        "(const tmm_status[]){" + ", ".join([*related, "TMM_OK"]) + "}",
        *(c_string(example[k].strip()) for k in ("language", "failing", "fixed", "guard")),
    ]
    python_class, aliases = c_string(record["class"]), c_strings(record.get("also_matches", []))
    return "{{" + ",\n  ".join(explanation) + f"}},\n {python_class}, {aliases}}},\n"


def library() -> dict[str, str]:
    """The codes, the messages as printf formats, and the table behind tmm_explain."""
    records = read_records()
    numbers = {r["name"]: r["number"] for r in records}
    codes = "".join(f"    TMM_E_{r['name']} = {r['number']},\n" for r in records)
    enum = f"typedef enum tmm_status {{\n    TMM_OK = 0,\n{codes}}} tmm_status;\n"
    formats = "".join(
        f"#define TMM_MESSAGE_{r['name']} {printf_format(r['message'])}\n" for r in records
    )
    return {
        "thinmm/status.h": header("THINMM_STATUS_H", enum),
        "error/messages.h": header("TMM_ERROR_MESSAGES_H", formats),
        "error/records.inc": "".join(table_row(record, numbers) for record in records),
    }


def revision() -> tuple[str, float]:
    """The commit and its time. Outside a checkout: git's null id, and the sources' time."""
    if (ROOT / ".git").exists():
        try:
            command = ["git", "-C", str(ROOT), "log", "-1", "--format=%H %ct"]
            commit, seconds = subprocess.check_output(command, text=True).split()
            return commit, float(seconds)
        except (OSError, subprocess.CalledProcessError):
            pass
    return "0" * 40, max(path.stat().st_mtime for path in (ROOT / "errors").iterdir())


def origins() -> dict[str, str]:
    """Where each code is first raised, for the err-lookup export."""
    rows: dict[str, str] = {}
    for name, path, line in raising_sites():
        if name not in rows:
            start = max(1, line - EXCERPT_MARGIN)
            lines = path.read_text("utf-8").splitlines()[start - 1 : line + EXCERPT_MARGIN]
            file, excerpt = c_string(path.relative_to(ROOT).as_posix()), c_string("\n".join(lines))
            rows[name] = f"    {{{c_string(name)}, {file}, {line}, {start}, {excerpt}}},\n"
    commit, seconds = revision()
    time = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    return {
        "error/origins.inc": f'static const char commit[] = "{commit}";\n'
        f'static const char commit_time[] = "{time}";\n'
        f"static const origin origins[] = {{\n{''.join(rows.values())}}};\n"
    }


def examples() -> dict[str, str]:
    """Each C example as a function, for tests/c/test_error_examples.c."""
    functions, rows = "", ""
    for record in read_records():
        name, example = record["name"], record["example"]
        if example["language"] != "c" or "untestable" in example:
            continue
        only_if = f"#if {'defined TMM_TEST_CUDA' if example.get('needs') == 'gpu' else 1}\n"
        for kind in ("failing", "fixed"):
            include = re.compile(r"^#include .*\n", re.MULTILINE)
            functions += only_if + "".join(include.findall(example[kind]))
            functions += f"EXAMPLE({kind}_{name}, {include.sub('', example[kind])})\n#endif\n"
        needs = c_string(example.get("needs", ""))
        rows += f"{only_if}    {{TMM_E_{name}, failing_{name}, fixed_{name}, {needs}}},\n#endif\n"
    return {"error/examples.inc": f"{functions}static const example examples[] = {{\n{rows}}};\n"}


def main(part: str, folder: str) -> None:
    for name, body in {"library": library, "origins": origins, "examples": examples}[
        part
    ]().items():
        path, text = Path(folder, name), BANNER + body
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text("utf-8") != text:  # Spare needless rebuilds.
            path.write_text(text, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
