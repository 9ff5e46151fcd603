"""What the tests of MLX's layers and of mlx-lm's blocks share."""

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")


@pytest.fixture(autouse=True)
def on_cpu():
    mx.random.seed(0)
    with mx.stream(mx.cpu):
        yield


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)
