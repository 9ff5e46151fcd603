"""What a release offered stays: names, signatures, flags, error codes and struct layouts."""

import re
import subprocess
import sys

import pytest
import thinmm
from public_names import public_modules


@pytest.fixture(scope="module")
def interface():
    import interface  # It needs cffi, which a host for the GPU tests may lack.

    return interface


def test_every_recorded_fact_still_holds(interface):
    recorded = interface.SNAPSHOT.read_text("utf-8").splitlines()
    assert recorded
    current = set(interface.facts())
    broken = [fact for fact in recorded if fact not in current]
    assert not broken, "\n".join([*broken, "If this was never released, run `make interface`."])


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("} tmm_gemm_options;", "int later; } tmm_gemm_options;", True),
        ("int64_t reserved[8];", "int64_t later, reserved[7];", True),
        ("} tmm_activation;", ", TMM_LATER } tmm_activation;", True),
        ("int32_t count, tmm_error *err", "int32_t threads, tmm_error *error", True),
        ("tmm_gate gate;", "tmm_gate gate; int later;", False),
        ("char key[96];", "char key[96]; int later;", False),
        ("int32_t ndim;", "uint32_t ndim;", False),
        ("    TMM_RELU,", "    TMM_LATER, TMM_RELU,", False),
        ("TMM_NO_PDL = 4", "TMM_NO_PDL = 8", False),
        ("TMM_SCALE_BLOCK 128", "TMM_SCALE_BLOCK 64", False),
        ("tmm_set_threads(int32_t", "tmm_set_threads(int64_t", False),
        ("tmm_tuning_save(const tmm_tuning", "tmm_tuning_save(tmm_tuning", False),
    ],
)
def test_a_change_to_the_headers_is_judged_rightly(interface, old, new, compatible):
    headers = interface.header_text("thinmm/thinmm.h", set())
    assert old in headers
    before, after = (set(interface.c_facts(text)) for text in (headers, headers.replace(old, new)))
    assert (before <= after) == compatible


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda x, bias=None, later=0, *, pdl=True, newer=1: None, True),
        (lambda x, bias=None, pdl=True: None, True),
        (lambda x, later=0, bias=None, *, pdl=True: None, False),
        (lambda x, bias=None, *, pdl=True, later: None, False),
        (lambda x, bias=None, *, pdl=False: None, False),
        (lambda a, bias=None, *, pdl=True: None, False),
        (lambda x, *, bias=None, pdl=True: None, False),
    ],
)
def test_a_change_to_a_signature_is_judged_rightly(interface, changed, compatible):
    before = set(interface.function_facts("f", lambda x, bias=None, *, pdl=True: None))
    assert (before <= set(interface.function_facts("f", changed))) == compatible


def test_the_package_exports_nothing_else():
    modules = {module.__name__.removeprefix("thinmm.") for module in public_modules()}
    shown = {name for name in vars(thinmm) if not name.startswith("_")}
    assert shown - modules - {"cli"} <= set(thinmm.__all__)


def test_every_c_function_that_can_fail_is_given_bad_input(interface):
    headers = interface.header_text("thinmm/thinmm.h", set())
    tests = (interface.ROOT / "tests/c/test_bad_input.c").read_text("utf-8")
    fallible = re.findall(r"tmm_status (tmm_\w+)\(", headers)
    assert fallible and [name for name in fallible if not re.search(rf"{name}\b", tests)] == []


def test_importing_loads_no_framework_and_nothing_slow():
    script = (
        "import sys, numpy; old = {*sys.modules}; import thinmm; print(*sys.modules.keys() - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    packages = {name.partition(".")[0] for name in loaded.split()}
    assert packages - sys.stdlib_module_names == {"thinmm"}
    assert not packages & {"argparse", "json", "tomllib", "subprocess", "logging", "asyncio"}


def test_names_that_load_late_are_listed_at_once():
    script = """
import sys, thinmm
print("inspect" in sys.modules, {*thinmm.__all__} - {*dir(thinmm)}, hasattr(thinmm, "other"))
from thinmm import *
print(accelerate is thinmm.accelerate)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "set()", "False", "True"]
