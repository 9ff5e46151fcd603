"""Writes docs/errors.md from the built catalog. `make docs` runs it."""

import thinmm
from error_catalog import ROOT, Record, read_records

PAGE = ROOT / "docs" / "errors.md"
INTRODUCTION = """\
<!-- Generated from errors/ by `make docs`. -->

# Error reference

`thinmm explain CODE` prints any of these records. [explain.md](explain.md) covers catching,
looking up and adding errors. Every example below runs in the tests, but for those listed under
[Examples that CI cannot run](#examples-that-ci-cannot-run).

| Code | Name | Class |
|---|---|---|"""
NEEDS = {
    "gpu": "Needs an NVIDIA GPU; runs with the GPU tests.",
    "mac": "Needs a Mac with Metal.",
    "mlx-cuda": "Needs an NVIDIA GPU; runs with the GPU tests where `mlx[cuda13]` is installed.",
    "vllm": "Needs vLLM; `make engines` runs it on vLLM's loader, with a small checkpoint.",
}


def why_not_in_ci(record: Record) -> str | None:
    example = record["example"]
    return (
        str(example["untestable"]) if "untestable" in example else NEEDS.get(example.get("needs"))
    )


def page() -> str:
    records = [(thinmm.explain(record["number"]), record) for record in read_records()]
    index = [
        f"| [{e.code}](#{e.code.lower()}-{e.name.lower()}) | {e.name} | {e.builtin} |"
        for e, _ in records
    ]
    exempt = [f"| {e.code} {e.name} | {why} |" for e, r in records if (why := why_not_in_ci(r))]
    blocks = [
        "\n".join([INTRODUCTION, *index]),
        "## Examples that CI cannot run",
        "\n".join(["| Error | Reason |", "|---|---|", *exempt]),
        *(str(explanation) for explanation, _ in records),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
