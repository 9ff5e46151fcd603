import os
import subprocess
import sys

import pytest
import thinmm
import torch
from reference import assert_exact, expected, normal, small_integers


@pytest.fixture(autouse=True)
def _no_table_outlives_a_test():
    yield
    thinmm.load_tuning(None)


def tune_against_the_model(path, x, weight):
    """Saves a choice that the cost model would not make, and returns it."""
    plan = thinmm.plan_linear(x, weight)
    other = next(tactic for tactic in plan.tactics if tactic != plan.tactic)
    thinmm.save_tuning(path, [(plan, other)])
    return other


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning é %s.txt"


def test_a_table_acts_only_when_loaded_and_only_on_its_shapes(device, path):
    x, weight = small_integers(4, 256, device=device), small_integers(64, 256, device=device)
    calls = [(x, {}), (x[:3], {}), (x, {"gate": "halves"}), (x, {"batch_invariant": True})]

    def tactics():
        return [thinmm.plan_linear(rows, weight, **options).tactic for rows, options in calls]

    modelled = tactics()
    tuned = tune_against_the_model(path, x, weight)
    assert tactics() == modelled
    assert thinmm.load_tuning(path)
    assert tactics() == [tuned, *modelled[1:]]
    assert_exact(thinmm.linear(x, weight), expected(x, weight))
    assert thinmm.plan_linear(x, weight, tactic=modelled[0]).tactic == modelled[0]
    thinmm.load_tuning(None)
    assert tactics() == modelled


def test_a_tuned_tactic_is_passed_over_where_it_does_not_fit(device, path):
    x, weight = normal(4, 256, device=device), normal(64, 512, device=device)[:, ::2]
    if device == "cpu":  # Its kernels take any strides, but not all take a packed weight.
        weight = thinmm.pack(weight)
    plan = thinmm.plan_linear(x, weight)
    built = next(each.tactics for each in thinmm.devices() if each.device == plan.device)
    misfit = next(tactic for tactic in built if tactic not in plan.tactics)
    thinmm.save_tuning(path, [(plan, misfit)])
    assert thinmm.load_tuning(path)
    assert thinmm.plan_linear(x, weight) == plan


EDITED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "blanks around lines": lambda text: text.replace("\n", " \t\n  "),
}


@pytest.mark.parametrize("kind", EDITED)
def test_a_file_that_went_through_an_editor_gives_the_same_choice(path, kind):
    x, weight = normal(4, 256), normal(64, 256)
    plan = thinmm.plan_linear(x, weight)
    other = next(tactic for tactic in plan.tactics if tactic != plan.tactic)
    thinmm.save_tuning(path, [(plan, other)])
    path.write_bytes(EDITED[kind](path.read_text()).encode())
    assert thinmm.load_tuning(path)
    assert thinmm.plan_linear(x, weight).tactic == other


DAMAGE = {
    "empty": (lambda lines: [], "line 1 .* is missing"),
    "truncated": (lambda lines: lines[:-1], "line 4 .* is missing"),
    "doubled": (lambda lines: lines * 2, "more follows"),
    "newer": (lambda lines: ["thinmm tuning 2", *lines[1:]], 'is not "thinmm tuning 1"'),
    "huge": (lambda lines: ["x" * 10_000_000], "too long"),
    "foreign": (lambda lines: [lines[0], "device sm_10 16 Old", *lines[2:]], '"sm_10 16 Old"'),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_ignored_whole_with_one_warning(path, kind):
    x, weight = normal(4, 256), normal(64, 256)
    plan = thinmm.plan_linear(x, weight)
    tune_against_the_model(path, x, weight)
    spoil, words = DAMAGE[kind]
    path.write_text("\n".join(spoil(path.read_text().splitlines())))
    with pytest.warns(RuntimeWarning, match=words) as warned:
        assert not thinmm.load_tuning(path)
        assert thinmm.plan_linear(x, weight) == plan
    assert [warning.filename for warning in warned] == [__file__]


def test_lines_whose_tactics_have_gone_are_skipped_with_one_warning(path):
    x, weight = normal(4, 256), normal(64, 256)
    modelled = thinmm.plan_linear(x[:3], weight)
    tuned = tune_against_the_model(path, x, weight)
    *head, kept, end = path.read_text().splitlines()
    gone = [f"{modelled.key} gone", kept + "_gone"]
    path.write_text("\n".join([*head, gone[0], kept, gone[1], end]))
    with pytest.warns(RuntimeWarning, match="skips 2 of the choices") as warned:
        assert thinmm.load_tuning(path)
    assert [warning.filename for warning in warned] == [__file__]
    assert thinmm.plan_linear(x, weight).tactic == tuned
    assert thinmm.plan_linear(x[:3], weight) == modelled


def test_a_missing_file_is_an_error_and_keeps_the_table_in_use(path):
    x, weight = normal(4, 256), normal(64, 256)
    tuned = tune_against_the_model(path, x, weight)
    thinmm.load_tuning(path)
    path.unlink()
    with pytest.raises(OSError, match=r"tuning é %s\.txt"):
        thinmm.load_tuning(path)
    assert thinmm.plan_linear(x, weight).tactic == tuned


def run_with_numpy(script, **environment):
    start = "import numpy, thinmm\nx = numpy.ones((4, 256), numpy.float16)\n"
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", start + script]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    )


def test_the_environment_may_name_the_file(path):
    x = normal(4, 256, dtype=torch.float16)
    tuned = tune_against_the_model(path, x, x)
    script = "thinmm.linear(x, x); thinmm.linear(x, x); print(thinmm.plan_linear(x, x).tactic)"
    done = run_with_numpy(script, THINMM_TUNING=str(path))
    assert (done.stdout.strip(), done.stderr) == (tuned, "")
    done = run_with_numpy(script, THINMM_TUNING=f"{path}.missing")
    assert done.stdout.strip() == thinmm.plan_linear(x, x).tactic
    assert done.stderr.count("RuntimeWarning: thinmm ignores") == 1


def test_a_write_that_fails_midway_leaves_the_old_file_and_nothing_else(path):
    path.write_text("old")
    script = """
import os, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))
plan = thinmm.plan_linear(x, x)
try:
    thinmm.save_tuning(os.environ["TARGET"], [(plan, plan.tactic)])
except OSError as error:
    print(error.code)
"""
    done = run_with_numpy(script, TARGET=str(path), PYTHONDONTWRITEBYTECODE="1")
    assert done.stdout == "TMM0234\n"
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_saving_follows_a_link_keeps_the_mode_and_replaces_only_a_file(path):
    x = normal(4, 256)
    link, pipe = path.with_name("link"), path.with_name("pipe")
    path.touch(0o600)
    link.symlink_to(path)
    tune_against_the_model(link, x, x)
    assert link.is_symlink() and thinmm.load_tuning(path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="Not a regular file"):
        tune_against_the_model(pipe, x, x)
