"""Run by test_jax_weights.py, in a process whose JAX has two devices."""

import functools

import numpy as np
import thinmm
from arrays import raises
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_helpers import assert_equal, integers, jax, wide

MESH = Mesh(np.array(jax.devices()), ("ranks",))
X, WEIGHT = integers(4, 128), integers(32, 128)
EXPECTED = wide(X) @ wide(WEIGHT).T
linear = functools.partial(thinmm.linear, out_dtype="float32")


def mapped(function, in_specs, out_specs):
    return jax.shard_map(function, mesh=MESH, in_specs=in_specs, out_specs=out_specs)


def placed(tree, *axes):
    return jax.device_put(tree, NamedSharding(MESH, P(*axes)))


def check_rows_of_x():
    constant = placed(thinmm.pack(WEIGHT))
    closed = mapped(lambda x: linear(x, constant), P("ranks"), P("ranks"))
    assert_equal(jax.jit(closed)(X), EXPECTED)
    packed = placed(thinmm.pack(WEIGHT))
    assert_equal(mapped(linear, (P("ranks"), P()), P("ranks"))(X, packed), EXPECTED)
    assert_equal(jax.jit(linear)(placed(X, "ranks"), packed), EXPECTED)


def check_stack_of_shards():
    def summed(x, stack):
        return jax.lax.psum(linear(x, stack.expert(0)), "ranks")

    stack = placed(thinmm.pack(WEIGHT.reshape(32, 2, 64).swapaxes(0, 1)), "ranks")
    layer = mapped(summed, (P(None, "ranks"), P("ranks")), P())
    assert_equal(jax.jit(layer)(X, stack), EXPECTED)
    gradient = jax.jit(jax.grad(lambda x, stack: layer(x, stack).sum()))(X, stack)
    assert_equal(gradient, np.broadcast_to(wide(WEIGHT).sum(0), X.shape))


def check_plain_shards_and_their_gradient():
    layer = mapped(linear, (P(), P("ranks")), P(None, "ranks"))
    assert_equal(jax.jit(layer)(X, WEIGHT), EXPECTED)
    gradient = jax.jit(jax.grad(lambda x: layer(x, WEIGHT).sum()))(X)
    assert_equal(gradient, np.broadcast_to(wide(WEIGHT).sum(0), X.shape))


def check_result_is_known_to_differ_between_ranks():
    try:
        jax.jit(mapped(linear, (P(), P("ranks")), P()))(X, WEIGHT)
    except ValueError as refusal:
        assert "out_specs" in str(refusal)
    else:
        raise AssertionError("one rank's result passed for that of all")


def check_split_matrix():
    split = placed(thinmm.pack(WEIGHT, "tiled"), "ranks")
    with raises("PACKED_SHARDED"):
        jax.jit(mapped(linear, (P(), P("ranks")), P(None, "ranks")))(X, split)
    assert_equal(jax.jit(linear)(X, split), EXPECTED)  # Outside shard_map, XLA gathers it.


def check_explicit_axes():
    mesh = jax.make_mesh((2,), ("ranks",), axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, P("ranks")))
    packed = jax.device_put(thinmm.pack(WEIGHT), NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        assert_equal(jax.jit(linear)(x, packed), EXPECTED)
        gradient = jax.jit(jax.grad(lambda x, packed: linear(x, packed).sum()))(x, packed)
    assert_equal(gradient, np.broadcast_to(wide(WEIGHT).sum(0), X.shape))


if __name__ == "__main__":
    check_rows_of_x()
    check_stack_of_shards()
    check_plain_shards_and_their_gradient()
    check_result_is_known_to_differ_between_ranks()
    check_split_matrix()
    check_explicit_axes()
