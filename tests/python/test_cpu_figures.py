"""bench/cpu_figures.py, on small shapes. It stops if a contender's result is wrong."""

import json
import sys

import cpu_figures
import pytest
from thinmm._bench.cpu_timer import CpuTimer


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        ("peak", 1),
        ("others", 4),
        ("formats", 3),
        ("layouts", 4),
        ("scaling", 1),
        ("alternating", 1),
    ],
)
def test_each_table_is_measured_and_saved(table, rows, monkeypatch, tmp_path):
    if table == "others":
        pytest.importorskip("mlx.core")
    monkeypatch.setattr(CpuTimer, "copy_count", lambda *_: 2)
    monkeypatch.setattr("thinmm._bench.cpu_timer._TURN_SECONDS", 1e-9)
    small = {"SHAPES": [(96, 128)], "SQUARE": (96, 128), "SCALED": [((8, 64), (80, 64))]}
    small["FORMAT_SHAPES"] = small["SHAPES"]
    for name, value in (small | {"ROUNDS": 1, "PEAK_ROUNDS": 100, "PAUSE_SECONDS": 0}).items():
        monkeypatch.setattr(cpu_figures, name, value)
    monkeypatch.setattr(
        sys, "argv", ["cpu_figures.py", table, "--json", str(tmp_path / "table.json")]
    )
    cpu_figures.main()
    saved = json.loads((tmp_path / "table.json").read_text())
    assert [len(row) for row in saved["rows"]] == [len(saved["header"])] * rows
