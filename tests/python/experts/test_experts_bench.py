"""`thinmm bench` with routed experts."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import thinmm
from packed_weights import refused
from thinmm._bench import experts_workload
from thinmm._bench.cpu_timer import CpuTimer
from thinmm._bench.experts_layers import listed_layers
from thinmm._bench.model_shapes import model_experts, model_layers
from thinmm.cli import main

TINY = {
    "model_type": "qwen3_moe",
    "hidden_size": 128,
    "moe_intermediate_size": 96,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
}
RIVALS = Path(__file__).parents[3] / "bench" / "experts_transformers.py"


@pytest.fixture
def config(tmp_path):
    def saved(settings, encoding="utf-8"):
        (tmp_path / "config.json").write_text(
            json.dumps(settings, indent=1), encoding, newline="\r\n"
        )
        return str(tmp_path)

    return saved


@pytest.fixture
def bench(config, monkeypatch, capsys):
    monkeypatch.setattr(experts_workload, "COLD_BYTES", 1_000_000)
    monkeypatch.setattr(CpuTimer, "read_bandwidth", lambda _: 1e10)

    def run(*options):
        command = ["bench", "--experts", "--model", config(TINY), "--rounds", "1", "--json"]
        status = main([*command, *options])
        output = capsys.readouterr()
        return status, json.loads(output.out) if output.out else output.err

    return run


def test_a_models_layers_include_one_experts_with_gate_and_up_as_one(config):
    shapes = {layer.name.split()[1]: (layer.n, layer.k) for layer in model_layers(config(TINY), 2)}
    assert (shapes["expert_gate_up_proj"], shapes["expert_down_proj"]) == ((96, 128), (128, 48))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_reads_like_one_without(config, encoding):
    assert model_layers(config(TINY, encoding)) == model_layers(config(TINY))


@pytest.mark.parametrize(
    ("model_type", "tp", "name"),
    [
        ("mixtral", 1, "Mixtral-8x7B"),
        ("gpt_oss", 2, "gpt-oss-120b tp2"),
        ("deepseek_v3", 8, "DeepSeek-V3 tp8"),
        ("llama4_text", 4, "Llama-4-Scout tp4"),
    ],
)
def test_a_config_gives_the_experts_that_are_listed_for_its_model(config, model_type, tp, name):
    (found,) = model_experts(config({"model_type": model_type, "num_hidden_layers": 4}), tp)
    listed = {layer.name: layer for layer in listed_layers()}[name]
    assert vars(found) | {"name": name} == vars(listed)


def test_a_model_without_experts_is_refused(config):
    with refused("MODEL_SHAPES", "no routed experts"):
        model_experts(config({"model_type": "llama", "num_hidden_layers": 1}))


def test_each_mode_is_checked_and_timed_beside_its_floor_and_twin(bench, device):
    modes = ["default", "lossless", "fp8", "int4-zeros", "nvfp4"]
    status, saved = bench("--device", device, "--m", "1,6", "--modes", ",".join(modes))
    one, six = saved["cases"]
    assert (status, saved["complete"]) == (0, True)
    assert set(one["us"]) == {*modes, *(f"twin of {mode}" for mode in modes)}
    assert set(six["us"]) == set(six["floor_us"]) == set(modes)
    assert one["experts_hit"] == 2 < six["experts_hit"] <= 8
    if device == "cpu":
        assert one["floor_us"]["default"] == round(2 * 3 * 128 * 96 * 2 / 1e4, 3)


def test_a_layers_weights_are_freed_without_the_garbage_collector(bench, monkeypatch):
    alive, make = weakref.WeakSet(), experts_workload.ExpertWorkload.__init__
    monkeypatch.setattr(
        experts_workload.ExpertWorkload,
        "__init__",
        lambda self, *rest: alive.add(self) or make(self, *rest),
    )
    gc.disable()
    try:
        assert bench("--device", "cpu", "--m", "1", "--modes", "int4")[0] == 0
        assert not alive
    finally:
        gc.enable()


def test_skewed_routing_and_rivals(bench):
    options = ["--device", "cpu", "--m", "6", "--skewed", "--modes", "lossless"]
    status, saved = bench(*options, "--rivals", str(RIVALS))
    (case,) = saved["cases"]
    assert (status, case["experts_hit"]) == (0, 2)
    best = min(time for name, time in case["us"].items() if name.startswith("default:"))
    assert saved["rows"][0][-1].startswith(f"{best / case['us']['lossless']:.2f} ")


def test_a_result_that_lacks_an_expert_is_not_timed(bench, monkeypatch):
    right = thinmm.experts

    def wrong(x, gate_up, down, ids, weights, **options):
        return right(x, gate_up, down, ids[:, :1], weights[:, :1], **options)

    monkeypatch.setattr(thinmm, "experts", wrong)
    status, saved = bench("--device", "cpu", "--m", "4", "--modes", "default")
    assert status != 0
    assert (saved["cases"][0]["us"], list(saved["cases"][0]["failures"])) == ({}, ["default"])


@pytest.mark.parametrize("options", [["--sizes", "small"], ["--decode"], ["--match", "nothing"]])
def test_options_that_do_not_apply_are_refused(bench, options):
    status, message = bench(*options)
    assert status != 0
    assert "TMM0602" in message
