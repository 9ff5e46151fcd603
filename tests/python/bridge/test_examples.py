"""The Python programs under examples/, on the real model that they download."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(("name", "needs"), [("jax_decoder", "jax"), ("mlx_lm_generate", "mlx_lm")])
def test_example_knows_the_capital_of_france(name, needs, capsys):
    pytest.importorskip(needs)
    runpy.run_path(EXAMPLES / f"{name}.py")["main"]()
    assert "Paris" in capsys.readouterr().out
