"""The files that 0.1.0 wrote keep opening. Its pickles name modules, which must therefore stay."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import thinmm
import torch
from thinmm.cli import main

FOLDER = Path(__file__).parents[1] / "released" / "0.1.0"
VALUES = (torch.arange(64 * 128).reshape(64, 128) % 251 - 125) / 256


def test_packed_weights_keep_their_values():
    weights = torch.load(FOLDER / "packed.pt", weights_only=False)
    rounded = VALUES.to(torch.float8_e4m3fn).float() * 0.5
    assert set(weights) == {"lossless", "tiled", "numpy", "fp8"}
    for name, packed in weights.items():
        eye = torch.eye(128, dtype=torch.bfloat16)
        if name != "fp8":
            eye = eye.to(thinmm.convert(thinmm.unpack(packed), "torch").dtype)
        values = thinmm.linear(eye, packed, out_dtype=torch.float32).T
        assert torch.equal(values, rounded if name == "fp8" else VALUES)
    assert isinstance(thinmm.unpack(weights["numpy"]), np.ndarray)


def test_an_accelerated_model_keeps_its_weight():
    (layer,) = torch.load(FOLDER / "model.pt", weights_only=False)
    assert torch.equal(layer.weight.float(), VALUES)
    result = layer(torch.zeros(1, 128, dtype=layer.weight.dtype))
    assert result.shape == (1, 64)


def test_an_error_keeps_its_code_and_class():
    error = pickle.loads((FOLDER / "error.pickle").read_bytes())
    assert isinstance(error, thinmm.Error) and isinstance(error, TypeError)
    assert error.code == thinmm.explain(str(error)).code == "TMM0203"


def test_benchmark_results_are_shown(capsys):
    assert main(["bench", "--load", str(FOLDER / "results.json")]) == 0
    assert "3.43" in capsys.readouterr().out


def test_a_tuning_file_keeps_its_choice(tmp_path):
    """The file is for one model of CPU, so it is given this one's name and instruction set."""
    x, weight = np.ones((4, 1024), np.float16), np.ones((2048, 1024), np.float16)
    plan, path = thinmm.plan_linear(x, weight), tmp_path / "tuning.txt"
    thinmm.save_tuning(path, [(plan, plan.tactic)])
    lines = (FOLDER / "tuning.txt").read_text().splitlines()
    key, tactic = lines[2].split()
    assert key == plan.key
    tactic = next((t for t in plan.tactics if t.endswith(tactic.removeprefix("avx512"))), None)
    if tactic is None:
        pytest.skip("this CPU has no vector kernels")
    lines[1:3] = path.read_text().splitlines()[1], f"{key} {tactic}"
    path.write_text("\n".join(lines))
    try:
        with warnings.catch_warnings(action="error"):
            assert thinmm.load_tuning(path)
        assert thinmm.plan_linear(x, weight).tactic == tactic
    finally:
        thinmm.load_tuning(None)
