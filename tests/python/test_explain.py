"""Exceptions, `thinmm.explain`, `thinmm explain` and the err-lookup export."""

import copy
import io
import json
import pickle
import re
import string
import subprocess
import sys
import textwrap
import traceback
from datetime import datetime

import numpy as np
import pytest
import thinmm
from error_catalog import ROOT
from thinmm._catalog import err_lookup
from thinmm._catalog.record import catalog
from thinmm._errors import error
from thinmm.cli import main

NO_MEMORY = "could not allocate 64 bytes for a copy; free some memory or use smaller arrays"
PREFIX = "[2026-03-01 12:00:07 TP0] ERROR (worker pid=4711) "


def no_memory():
    return error("OUT_OF_MEMORY", bytes=64, purpose="a copy")


def filled(template):
    pieces = string.Formatter().parse(template)
    return "".join(text + ("" if field is None else "4096") for text, field, _, _ in pieces)


def test_exception_keeps_its_message_class_and_code():
    failure = no_memory()
    assert (str(failure), failure.args, failure.code) == (NO_MEMORY, (NO_MEMORY,), "TMM0002")
    assert isinstance(failure, MemoryError) and isinstance(failure, thinmm.Error)


def test_traceback_ends_with_the_hint():
    assert traceback.format_exception(no_memory()) == [
        f"thinmm.MemoryError: {NO_MEMORY}\n",
        "For more, run: thinmm explain TMM0002\n",
    ]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_copy_keeps_everything_and_one_hint(clone):
    failure = no_memory()
    failure.add_note("in layer 3")
    twin = clone(failure)
    assert (type(twin), twin.args, twin.code) == (type(failure), failure.args, "TMM0002")
    assert twin.__notes__ == ["For more, run: thinmm explain TMM0002", "in layer 3"]


def test_class_can_be_pickled_and_raised_again_as_data_loaders_do():
    again = pickle.loads(pickle.dumps(type(no_memory())))("Caught in worker 0")
    assert (str(again), again.code) == ("Caught in worker 0", "TMM0002")


@pytest.mark.parametrize(
    "what",
    [
        2,
        np.int32(2),
        "2",
        "0002",
        "TMM0002",
        " tmm2\n",
        "OUT_OF_MEMORY",
        "out-of-memory",
        "TMM_E_OUT_OF_MEMORY",
        "failed with TMM_E_OUT_OF_MEMORY in step 4",
        "error TMM0002: something else",
        no_memory(),
        RuntimeError(NO_MEMORY),
    ],
    ids=repr,
)
def test_explain_takes_codes_names_and_exceptions(what):
    assert thinmm.explain(what).code == "TMM0002"


def test_explain_follows_an_exception_to_its_cause():
    wrapper = RuntimeError("backend failed")
    wrapper.__cause__ = no_memory()
    assert thinmm.explain(wrapper).code == "TMM0002"


def hard_wrapped(text, width):
    return [text[i : i + width] for i in range(0, len(text), width)]


PASTES = {
    "plain": lambda m: m,
    "traceback": lambda m: f'Traceback (most recent call last):\n  File "a.py", line 1\nE: {m}\n',
    "word wrap": lambda m: textwrap.fill(m, 30),
    "prefixed wrap": lambda m: "".join(f"{PREFIX}{line}\r\n" for line in hard_wrapped(m, 23)),
    "colour": lambda m: "".join(f"\x1b[1;3{i % 8}m{w}\x1b[0m " for i, w in enumerate(m.split())),
    "spelled colour": lambda m: "".join(f"\\u001b[31m{word}^[[0m " for word in m.split()),
    "box": lambda m: "\n".join(f"│ {line:40} │" for line in textwrap.wrap(m, 40)),
    "json log": lambda m: json.dumps({"level": "error", "text": textwrap.fill(m, 40)}),
}


@pytest.mark.parametrize("paste", PASTES)
def test_every_message_resolves_as_pasted(paste):
    expected = {filled(record.message): code for code, record in catalog().items()}
    assert {m: thinmm.explain(PASTES[paste](m)).code for m in expected} == expected


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        (
            "ValueError: The MLX tensor bridge supports CPU and MPS targets, got cuda:0",
            "MLX_BRIDGE_TARGET",
        ),
        ("TypeError: mlx_call_multi outputs must be MLX arrays", "RESULTS_NOT_MLX"),
        (
            "ValueError: TGV cute_ext backend supports [torch.bfloat16, torch.float16]; "
            "got torch.float32.",
            "TGV_INPUT_DTYPE",
        ),
    ],
)
def test_sglang_messages_resolve(printed, name):
    assert {thinmm.explain(paste(printed)).name for paste in PASTES.values()} == {name}


@pytest.mark.parametrize(
    "text",
    [
        "ImportError: cannot import name 'x' from 'y'",
        "OSError: cannot write mode RGBA as JPEG",
        "TypeError: Cannot read properties of undefined\n    at main (app.js:12:3)",
        "ValueError: padding cannot be negative, so pass a larger size",
        "RuntimeError: input has dtype int64, and cannot pass through autograd",
    ],
)
def test_another_librarys_message_gets_no_record_for_a_few_common_words(text):
    with pytest.raises(LookupError) as raised:
        thinmm.explain(text)
    assert raised.value.code == "TMM0003"


def test_a_file_that_cannot_be_read_is_found_by_the_start_of_its_message():
    assert thinmm.explain("cannot read shapes.csv: No such file or directory").code == "TMM0601"


def test_the_last_of_several_errors_counts():
    first = "".join(traceback.format_exception(error("NULL_ARGUMENT", argument="x")))
    assert thinmm.explain(f"{first}\nDuring handling:\n{NO_MEMORY}").code == "TMM0002"
    assert thinmm.explain(f"{NO_MEMORY}\n{first}\n{NO_MEMORY}\n{first}").code == "TMM0001"


def test_an_error_is_found_at_the_end_of_a_long_log():
    assert thinmm.explain(f"{PREFIX}step done\n" * 100_000 + NO_MEMORY).code == "TMM0002"


@pytest.mark.parametrize(
    ("what", "nearest"),
    [("could not allocate", "TMM0002"), ("out of memry", "TMM0002"), ("TMM0000", "TMM0001")],
)
def test_no_match_offers_the_nearest_records(what, nearest):
    with pytest.raises(LookupError) as caught:
        thinmm.explain(what)
    assert caught.value.code == "TMM0003"
    assert str(caught.value).splitlines()[1].split()[0] == nearest


@pytest.mark.parametrize(
    "what", ["", "\0", "{}", "(", "\ud800", "9" * 5000, -1, 10**5000, KeyError()], ids=type
)
def test_odd_input_is_no_match(what):
    with pytest.raises(thinmm.Error, match="no error record matches"):
        thinmm.explain(what)


@pytest.mark.parametrize("what", [None, 1.5, ["TMM0002"], ValueError, np.zeros(2)], ids=type)
def test_other_types_are_refused(what):
    with pytest.raises(TypeError, match="explain takes a code"):
        thinmm.explain(what)


def test_command_prints_the_record_for_unquoted_words(capsys):
    assert main(["explain", *NO_MEMORY.split()]) == 0
    output = capsys.readouterr().out
    record = thinmm.explain(2)
    assert output.startswith("## TMM0002 OUT_OF_MEMORY")
    for part in (record.meaning, *record.solutions, record.fixed_example, record.guard):
        assert part in output


def test_command_reads_standard_input_in_any_encoding():
    log = b"caf\xe9 \xff\n" + PASTES["prefixed wrap"](NO_MEMORY).encode()
    command = [sys.executable, "-m", "thinmm", "explain", "--json"]
    assert json.loads(subprocess.check_output(command, input=log))["errorCode"] == "TMM0002"


def test_command_fails_without_a_match_and_keeps_escapes_off_the_screen(capsys, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"could not allocate \x1b]0;x\a"))
    )
    assert main(["explain"]) == 1
    output = capsys.readouterr()
    assert output.out == "" and "TMM0002 OUT_OF_MEMORY" in output.err and "\x1b" not in output.err


def test_ids_slugs_and_patterns_are_those_err_lookup_published():
    message = "The MLX tensor bridge supports CPU and MPS targets, got {target_device}"
    file = "python/sglang/srt/utils/tensor_bridge.py"
    assert err_lookup.record_id("sgl-project/sglang", message, file) == "b566954a3b160507"
    assert err_lookup.slug(message) == "the-mlx-tensor-bridge-supports-cpu-and-mps-targets"
    assert err_lookup.message_pattern(message) == message.replace("{target_device}", "(.+?)")


@pytest.mark.parametrize(
    ("message", "pattern"),
    [
        ("bad size [%d] for ${a}-%(b)s.", r"bad size \[(.+?)\] for (.+?)-(.+?)\."),
        ("{a}: {b}", r"\{a\}: \{b\}"),
        ("x" * 500 + "{a}", "x" * 500 + r"\{a\}"),
    ],
    ids=["placeholders", "too little text", "too long"],
)
def test_pattern_rules(message, pattern):
    assert err_lookup.message_pattern(message) == pattern


def text(value):
    return isinstance(value, str) and value != ""


def matching(pattern):
    return lambda value: re.fullmatch(pattern, value)


def nullable(check):
    return lambda value: value is None or check(value)


def each(check):
    return lambda values: isinstance(values, list) and all(map(check, values))


TAG = matching(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
SCHEMA = {
    "id": matching("[0-9a-f]{16}"),
    "repo": matching("acme/thinmm"),
    "slug": matching("[a-z0-9]([a-z0-9-]*[a-z0-9])?"),
    "errorType": matching("exception|error_code|console|http|validation|panic"),
    "httpStatus": lambda value: value is None,
    "severity": matching("critical|error|warning|info"),
    "sourceCode": lambda value: len(value.split("\n")) <= 40,
    "githubUrl": matching(r"https://github.com/acme/thinmm/blob/[0-9a-f]{40}/\S+#L\d+-L\d+"),
    "handlingStrategy": matching("try-catch|type-guard|validation|retry|fallback"),
    "tags": each(TAG),
    "backgroundTag": nullable(TAG),
    "analyzedSha": matching("[0-9a-f]{40}"),
    "analyzedAt": lambda value: value.endswith("Z") and datetime.fromisoformat(value),
    "schemaVersion": lambda value: value == 2,
    **dict.fromkeys(["errorCode", "errorClass", "errorMessage", "messagePattern"], text),
    **dict.fromkeys(["filePath", "documentation", "triggerScenarios", "commonSituations"], text),
    **dict.fromkeys(["lineNumber", "sourceCodeStart", "sourceCodeEnd"], lambda value: value >= 1),
    **dict.fromkeys(["solutions", "preventionTips"], each(text)),
    **dict.fromkeys(
        ["exampleFix", "validationCode", "typeGuard", "tryCatchPattern"], nullable(text)
    ),
}


@pytest.fixture
def exported(capsys):
    assert main(["explain", "--all", "--json", "--repo", "acme/thinmm"]) == 0
    return json.loads(capsys.readouterr().out)


def test_export_follows_the_schema(exported):
    assert len(SCHEMA) == 31
    for record in exported:
        assert set(record) == set(SCHEMA)
        assert [key for key, check in SCHEMA.items() if not check(record[key])] == []
        assert re.search(record["messagePattern"], filled(record["errorMessage"]))
    for key in ("id", "slug"):
        assert len({record[key] for record in exported}) == len(catalog())


def test_export_points_at_the_raising_line(exported):
    for record in exported:
        lines = (ROOT / record["filePath"]).read_text("utf-8").splitlines()
        line, start, end = (record[k] for k in ("lineNumber", "sourceCodeStart", "sourceCodeEnd"))
        assert (start, end) == (max(1, line - 18), min(len(lines), line + 18))
        assert record["sourceCode"] == "\n".join(lines[start - 1 : end])
        assert catalog()[record["errorCode"]].name in "".join(lines[line - 1 : line + 1])
