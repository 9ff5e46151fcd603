"""The records under errors/: complete, raised, documented, and with examples that run."""

import ast
import builtins
import re
import string
import sys
from importlib.metadata import distributions

import error_docs
import pytest
import thinmm
from error_catalog import raising_sites, read_records

RECORDS = read_records()
NAMES = {record["name"] for record in RECORDS}
TEXTS = {"name", "class", "message", "meaning", "triggers", "situations"}
EXAMPLE_TEXTS = {"language", "failing", "fixed", "guard"}
LISTS = {"solutions", "prevention", "tags"}


def fields_of(message):
    return [field for _, field, _, _ in string.Formatter().parse(message) if field is not None]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["name"])
def test_record_is_complete(record):
    assert set(record) - {"also_matches"} == TEXTS | LISTS | {
        "related",
        "example",
        "number",
        "file",
    }
    assert all(isinstance(record[key], str) and record[key] for key in TEXTS)
    assert all(isinstance(record[key], list) and record[key] and all(record[key]) for key in LISTS)
    assert (
        record["file"] == f"{record['number']:04}-{record['name'].lower().replace('_', '-')}.toml"
    )
    assert issubclass(getattr(builtins, record["class"]), Exception)
    assert all(re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", tag) for tag in record["tags"])
    assert set(record["related"]) <= NAMES - {record["name"]}

    example = record["example"]
    assert set(example) - {"needs", "untestable", "wrapped"} == EXAMPLE_TEXTS
    assert example["language"] in {"c", "python"}
    assert example.get("needs") in {None, *error_docs.NEEDS, "cpu-build", "no-driver"}
    assert example["failing"] != example["fixed"]
    for key in ("failing", "fixed", "guard"):
        assert example[key].strip()
        if example["language"] == "python":
            ast.parse(example[key])


def test_numbers_and_names_are_unique():
    assert len({record["number"] for record in RECORDS}) == len(NAMES) == len(RECORDS)


def test_every_raised_code_has_a_record():
    assert [site for site in raising_sites() if site.name not in NAMES] == []


def test_every_record_is_raised():
    assert NAMES - {site.name for site in raising_sites()} == set()


def test_python_gives_each_message_its_values():
    """The compiler checks this for C. In Python a mistake would show only when the error occurs."""
    fields = {record["name"]: set(fields_of(record["message"])) for record in RECORDS}
    wrong = []
    for path in {site.path for site in raising_sites() if site.path.suffix == ".py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "error":
                name = getattr(node.args[0], "value", None)
                if fields.get(name) != {keyword.arg for keyword in node.keywords}:
                    wrong.append(f"{path}:{node.lineno}")
    assert wrong == []


def test_reference_page_is_current():
    current = error_docs.PAGE.read_text("utf-8") == error_docs.page()
    assert current, "docs/errors.md is stale: run `make docs`"


def python_examples():
    on_mac = pytest.mark.skipif(sys.platform != "darwin", reason="needs a Mac with Metal")
    has_mlx_cuda = any(each.name.startswith("mlx-cuda") for each in distributions())
    with_mlx_cuda = pytest.mark.skipif(not has_mlx_cuda, reason="needs MLX's CUDA build")
    needs = {
        None: [],
        "gpu": [pytest.mark.gpu],
        "mac": [on_mac],
        "mlx-cuda": [pytest.mark.gpu, with_mlx_cuda],
    }
    for record in RECORDS:
        example = record["example"]
        if example["language"] == "python" and example.get("needs") != "vllm":
            marks = needs[example.get("needs")]
            if "untestable" in example:
                marks = [pytest.mark.skip(reason=example["untestable"])]
            yield pytest.param(record, marks=marks, id=record["name"])


@pytest.fixture
def run_example(in_own_process):
    return lambda source: in_own_process(exec, source, {"__name__": "__main__"})


@pytest.mark.parametrize("record", list(python_examples()))
def test_failing_example_raises_its_code(record, run_example):
    failure = run_example(record["example"]["failing"])
    code = f"TMM{record['number']:04}"
    if not record["example"].get("wrapped"):
        assert isinstance(failure, thinmm.Error), failure and failure.__cause__
        assert failure.code == code, failure
    assert isinstance(failure, getattr(builtins, record["class"]))
    assert thinmm.explain(str(failure)).code == code


@pytest.mark.parametrize("record", list(python_examples()))
def test_fixed_example_runs(record, run_example):
    if failure := run_example(record["example"]["fixed"]):
        raise failure
