"""A matmul that is scattered along its columns is computed transposed, to the same values."""

import jax
import numpy as np
import pytest

from chip_worker.ops import flipping, inlining
from compiling import array, mesh_of, plan


def scattered_product(mesh, axis, *, is_kept):
    def function(x, y):
        # The two precisions differ, and y's numbers need the higher one.
        product = jax.numpy.einsum("kab,ckd->abcd", x, y, precision=("default", "highest"))
        total = jax.lax.psum_scatter(product, "x", scatter_dimension=axis, tiled=True)
        return total, product if is_kept else x

    specs = (jax.P("x"), jax.P(None, "x")), (jax.P(*[None] * axis, "x"), jax.P("x"))
    return jax.shard_map(function, mesh=mesh, in_specs=specs[0], out_specs=specs[1])


@pytest.mark.parametrize(
    ("axis", "is_kept", "is_flipped"), [(2, False, True), (2, True, False), (3, False, False)]
)
def test_only_the_first_column_axis_of_a_product_that_nothing_else_reads(
    pod, axis, is_kept, is_flipped
):
    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (32, 3, 5)).astype(np.float32)
    y = random.integers(1000, size=(16, 32, 8)).astype(np.float32)

    mesh = mesh_of(x=8)
    shapes = (array(*each.shape, dtype=each.dtype, mesh=mesh) for each in (x, y))
    main = plan(scattered_product(mesh, axis, is_kept=is_kept), *shapes, slice="v5e-8").main
    block = flipping.flip_scattered_dots(inlining.inline(main))
    (scatter,) = (op for op in block.ops if op.name == "reduce_scatter")
    assert scatter["axes"] == (0 if is_flipped else axis,)

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    total, _ = jax.jit(scattered_product(mesh, axis, is_kept=is_kept))(x, y)
    np.testing.assert_array_equal(total, np.einsum("kab,ckd->abcd", x, y))


def test_a_product_of_three_axes_is_turned_back_beside_an_operand_that_stays(pod):
    def function(x, y):
        product = jax.numpy.einsum("ka,ckd->acd", x, y)
        pair = product, y.transpose(1, 0, 2)
        return jax.lax.psum_scatter(pair, "x", scatter_dimension=1, tiled=True)

    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (32, 3)).astype(np.float32)
    y = random.integers(100, size=(16, 32, 5)).astype(np.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    specs = {"in_specs": (jax.P("x"), jax.P(None, "x")), "out_specs": jax.P(None, "x")}
    total, other = jax.jit(jax.shard_map(function, mesh=mesh, **specs))(x, y)
    np.testing.assert_array_equal(total, np.einsum("ka,ckd->acd", x, y))
    np.testing.assert_array_equal(other, y.transpose(1, 0, 2).reshape(8, 4, 16, 5).sum(0))
