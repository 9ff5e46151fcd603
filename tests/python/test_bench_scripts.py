"""The scripts under bench/, on small shapes."""

import importlib
import json
import sys

import pytest
import real_weights
import render
import torch
import views
from PIL import Image
from safetensors.torch import load_file
from thinmm._bench.cpu_timer import CpuTimer
from thinmm._bench.layers import Layer
from thinmm._bench.results import Case, Results


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    monkeypatch.setattr(CpuTimer, "copy_count", lambda *_: 2)
    monkeypatch.setattr(CpuTimer, "read_bandwidth", lambda _: 1e10)
    monkeypatch.setattr("thinmm._bench.cpu_timer._TURN_SECONDS", 1e-9)

    def run(name, device, *words, **constants):
        script, path = importlib.import_module(name), tmp_path / "table.json"
        for constant, value in constants.items():
            monkeypatch.setattr(script, constant, value)
        monkeypatch.setattr(sys, "argv", [name, *words, "--device", device, "--json", str(path)])
        script.main()
        table = json.loads(path.read_text())
        assert render.render(path).count("\n| ") == 2 + len(table["rows"])
        return [dict(zip(table["header"], row, strict=True)) for row in table["rows"]]

    return run


def test_host_time_covers_calls_with_and_without_a_bias(run_script, device):
    rows = run_script("host_time", device, SHAPES={device: [(1, 16, 64)]}, CALLS=2, ROUNDS=1)
    assert [row["bias"] for row in rows] == ["no", "yes"]


def test_packing_reports_each_formats_bits(run_script, device):
    rows = run_script("packing", device, SHAPES={device: [(512, 1024)]})
    bits = {row["format"]: float(row["bits a weight"]) for row in rows}
    assert 4.125 <= bits["int4, from codes"] == bits["int4, rounding"] < 4.25
    assert 8 <= bits["fp8, rounding"] < 12 <= bits["lossless"] < 16 <= bits["tiled"]


def test_real_weights_are_sampled_as_rows_of_n_and_measured(run_script, device, tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=300, n_positions=8))
    model.save_pretrained(tmp_path / "tiny")
    sample = tmp_path / "sample.safetensors"
    real_weights.sample([str(tmp_path / "tiny")], sample)
    expected = model.h[0].attn.c_attn.weight.T.bfloat16()
    assert torch.equal(load_file(sample)["tiny/h.0.attn.c_attn"], expected)
    rows = run_script("real_weights", device, "measure", str(sample), SHAPES={device: [(512, 512)]})
    assert [row["values"] for row in rows] == ["normal, std 0.02", "tiny"]


def test_shared_conversions_are_timed_for_the_pairs_that_share(run_script, device):
    sizes = {"small": 2**10, "large": 2**12}
    rows = run_script("conversion", device, "shared", SHARED_SIZES=sizes, ROUNDS=1)
    pairs = {row["pair"] for row in rows}
    assert {"torch to jax", "jax to torch"} <= pairs and "torch to torch" not in pairs


def test_forced_copies_are_timed_in_each_layout(run_script):
    rows = run_script("conversion", "cpu", "copied", COPIED_SIZES={"1 KB": 2**10}, ROUNDS=1)
    assert [row["layout"] for row in rows][:3] == ["row-major", "transposed", "reversed"]


def test_tiling_up_keeps_each_row_within_one_layer():
    parts = [torch.tensor([[1, 2]]), torch.tensor([[3, 4, 5, 6]])]
    assert real_weights.tile_up(parts, 3, 3).tolist() == [[1, 2, 1], [3, 4, 5], [1, 2, 1]]


def test_a_pages_block_is_rewritten_from_its_results(tmp_path):
    run = {"hardware": "GPU", "torch": "2.11", "commit": "abc", "command": "python x.py"}
    table = {"title": "T", "header": ["a", "b"], "rows": [["x|y", "1"]], "text_columns": 1}
    (tmp_path / "x.json").write_text(json.dumps({"format": "thinmm-table-1", "run": run} | table))
    page = render.updated("top\n<!-- results: x.json -->\nstale\n<!-- end -->\nfoot\n", tmp_path)
    assert page == (
        "top\n<!-- results: x.json -->\n\nT:\n\n| a | b |\n| --- | ---: |\n| x\\|y | 1 |\n\n"
        "GPU.\nPyTorch 2.11, commit abc: `python x.py`\n\n<!-- end -->\nfoot\n"
    )


@pytest.fixture
def two_layers(tmp_path):
    """In the mixed protocol int4 is 8 and 0.5 times as fast as cuBLAS, and 2 times as a rival."""
    times = [
        {"cuBLAS": 8, "int4": 1, "int4:A, fast": 2, "int4:B": 3},
        {"cuBLAS": 8, "int4": 16},
    ]
    cases = [
        Case(Layer(name, 64, 64), 1, protocol, 1000, us if protocol == "mixed" else times[0])
        for name, us in zip("ab", times, strict=True)
        for protocol in ("chain", "mixed")
    ]
    run = {"hardware": "GPU (sm_90)", "torch": None, "commit": "abc", "command": "thinmm bench"}
    (tmp_path / "x.json").write_text(Results(run, "bfloat16", cases, True).to_json([]))
    return tmp_path / "x.json"


def test_views_give_the_geometric_mean_and_the_worst_case(two_layers):
    assert views.brief(two_layers).rows == [["int4", "2.00 (0.50)", "8.00 (8.00)"]]
    assert views.by_m(two_layers).rows == [["int4", "2.00 (0.50)"]]
    assert views.rivals(two_layers).rows == [["int4", "A, B", "1", "2.00 (2.00)"]]
    assert views.worst(two_layers).rows[0] == ["b", "64 x 64", "int4", "mixed", "1", "0.50"]
    assert views.worst(two_layers).title.startswith("1 of 4 timings")


def test_experts_speed_ups_get_a_column_for_each_count_of_tokens(tmp_path):
    rows = [[mode, count, "9", mode + count] for mode in "ab" for count in ("4", "16")]
    header = ["mode", "tokens", "time over the floor", "speed-up over rivals"]
    saved = {"title": "", "header": header, "rows": rows, "text_columns": 1}
    (tmp_path / "x.json").write_text(json.dumps(saved))
    found = views.experts_by_tokens(tmp_path / "x.json")
    assert found.header == ["mode", "4 tokens", "16 tokens"]
    assert found.rows == [["a", "a4", "a16"], ["b", "b4", "b16"]]


def test_cpu_formats_are_averaged_over_shapes(tmp_path):
    rows = [["a", "1", "9", "1.00"], ["a", "4", "9", "3.00"], ["b", "1", "9", "4.00"]]
    saved = {"title": "", "header": ["N, K", "M", "plain, us", "int4"], "text_columns": 2}
    run = {"hardware": "Intel(R) Xeon(R) (avx2, 2 threads)"}
    (tmp_path / "x.json").write_text(json.dumps(saved | {"rows": rows, "run": run}))
    found = views.cpu_formats(tmp_path / "x.json").rows
    assert found == [["Intel, avx2", "1", "2.00"], ["Intel, avx2", "4", "3.00"]]


def test_a_figure_in_a_sentence_is_rewritten_from_its_cell(two_layers):
    sentence = "It is <!-- cell: x.json; mixed, 1, int4; all; worst -->{}<!-- end --> at worst."
    assert render.updated(sentence.format("9"), two_layers.parent) == sentence.format("0.50")
    with pytest.raises(LookupError, match="0 cells"):
        render.cell(two_layers, "mixed, 1, int8", "all")


@pytest.mark.parametrize("path", render.PAGES, ids=lambda path: path.name)
def test_the_published_figures_match_the_saved_results(path):
    page = path.read_text("utf-8")
    assert render.updated(page) == page, "run: python bench/render.py"


def test_the_chart_was_drawn_from_the_saved_results():
    with Image.open(render.CHART) as chart:
        assert render.chart_source().items() <= chart.text.items(), "run: python bench/render.py"
