"""What the JAX tests share. They need no PyTorch, so that they run beside any release of JAX."""

import jax.numpy as jnp
import numpy as np
import pytest
from arrays import module

jax = module("jax")


@pytest.fixture(autouse=True)
def on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


def integers(*shape, dtype="bfloat16", seed=0):
    """Values from -3 to 3, whose sums are exact."""
    values = np.random.default_rng([seed, *shape]).integers(-3, 4, shape)
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def normal(*shape, dtype="bfloat16", seed=0, scale=1.0):
    values = np.random.default_rng([seed, *shape]).normal(0, scale, shape)
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_equal(actual, expected):
    """`expected` is rounded to the dtype of `actual`. A NaN fails."""
    assert actual.shape == expected.shape
    assert (wide(actual) == wide(np.asarray(expected).astype(actual.dtype))).all()


def assert_slope(function, point, step=2**-9):
    """Compares the derivative in one direction with a difference of the kernel's own results."""
    direction = normal(*point.shape, dtype=point.dtype, seed=9)
    slope = jax.jit(lambda at: jax.jvp(function, (at,), (direction,))[1])(point)
    ahead, behind = (wide(function(point + sign * step * direction)) for sign in (1, -1))
    assert abs(wide(slope)).max() > 0
    np.testing.assert_allclose(wide(slope), (ahead - behind) / (2 * step), rtol=0.01, atol=0.01)
