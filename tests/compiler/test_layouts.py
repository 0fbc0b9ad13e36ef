"""Layout assignment: where arrays are copied, and what that costs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from chip_worker.ir import layouts
from compiling import array, plan
from pod_controller.compiler.analysis.relayouts import Change, through_reshape

X = array(8192, 8192)
HEADS = array(8, 1024, 16, 128)


def convolve(x, filters, order):
    return lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, (order, "HWIO", order))


def test_a_transpose_costs_a_copy_across_lanes():
    plain, turned = plan(lambda x: x + 1, X), plan(lambda x: x.T + 1, X)
    assert (plain.copies, turned.copies) == ([], ["lanes"])
    assert turned.seconds > 2 * plain.seconds


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (lambda x: jnp.tanh(x.T).T, [X], []),
        (lambda x: (x.T @ x.T).T, [X], []),
        (lambda x: x.swapaxes(0, 1) + 1, [HEADS], ["rows"]),
        (lambda x: x.reshape(8192, 128, 64) + 1, [X], ["lanes"]),
        (lambda x: x.reshape(8192, 64, 128) + 1, [X], ["rows"]),
        (lambda x: x.reshape(64, 128, 8192) + 1, [X], []),
        (lambda x: x.T + jnp.arange(8192.0, dtype=x.dtype)[:, None] > 0, [X], ["lanes"]),
        (lambda x: jnp.einsum("ikf,jkf->fij", x, x), [array(256, 256, 128)], ["lanes"]),
        (lambda q, k: jnp.einsum("bshd,bthd->bhst", q, k), [HEADS, HEADS], ["rows", "rows"]),
        (lambda q, k: jnp.einsum("bhd,bthd->bht", q[:, 0], k).sum(), [HEADS, HEADS], []),
        (lambda q, k: jnp.einsum("bshd,bthd->bhst", q[:, :4], k).sum(), [HEADS, HEADS], []),
        (
            lambda x: with_layout_constraint(x, Layout((1, 0))) + 1,
            [X],
            ["lanes", "lanes"],
        ),
    ],
)
def test_only_a_conflict_is_a_copy(function, arguments, expected):
    assert plan(function, *arguments).copies == expected


def test_a_matmul_splits_its_result_into_heads_as_it_goes():
    def scores(x, weights):
        q, k = ((x @ each).reshape(8, 1024, 16, 128) for each in weights)
        return jnp.einsum("bshd,bthd->bhst", q, k)

    assert plan(scores, array(8, 1024, 2048), [array(2048, 2048)] * 2).copies == []


def test_the_smaller_array_is_the_one_that_is_copied():
    compiled = plan(lambda x: x.T[:1024] + 1, X)
    assert [op.result.size for op in compiled.main.ops if op.name == "copy"] == [1024 * 8192]


@pytest.mark.parametrize(
    ("order", "expected"), [("HWNC", []), ("NHWC", ["rows"] * 2), ("NCHW", ["lanes"] * 2)]
)
def test_convolutions_want_channels_in_the_lanes_from_end_to_end(order, expected):
    def network(x, filters):
        for _ in range(3):
            x = x + jax.nn.relu(convolve(x, filters, order))
        return x

    assert plan(network, array(128, 128, 128, 128), array(3, 3, 128, 128)).copies == expected


def test_a_loop_keeps_one_layout_for_its_state():
    compiled = plan(lambda x: lax.fori_loop(0, 10, lambda _, y: y.T + 1, x), X)
    (loop,) = [op for op in compiled.main.ops if op.name == "while"]
    assert sum("moves" in op.attributes for op in loop.body.ops) == 1


def tiled_order(shape, layout):
    """The elements' numbers as they lie in memory, if the minor sides are whole tiles."""
    major_to_minor = np.arange(np.prod(shape)).reshape(shape).transpose(layout[::-1])
    rows, lanes = major_to_minor.shape[-2:]
    if rows % layouts.SUBLANES or lanes % layouts.LANES:
        return None
    tiles = major_to_minor.reshape(-1, rows // 8, 8, lanes // 128, 128)
    return tiles.swapaxes(2, 3).ravel()


def test_what_is_called_a_bitcast_moves_nothing():
    shapes = [(128, 256), (2, 64, 256), (16, 8, 256), (128, 2, 128), (128, 32, 8), (256, 128)]
    bitcasts = 0
    for old, new in itertools.permutations(shapes, 2):
        for layout in itertools.permutations(range(len(old))):
            nearest, change = through_reshape(old, layout, new)
            if change is Change.NONE and (before := tiled_order(old, layout)) is not None:
                np.testing.assert_array_equal(tiled_order(new, nearest), before)
                bitcasts += 1
    assert bitcasts >= 6


def test_a_transposed_argument_is_copied_once():
    assert plan(jnp.transpose, X).count("copy") == 1


def test_the_transpose_unit_turns_lanes_into_sublanes_faster_than_into_anything_else():
    def seconds(*order):
        return plan(lambda x: x.transpose(order), array(256, 256, 256)).seconds

    assert seconds(2, 0, 1) > 1.3 * seconds(0, 2, 1)


def test_a_layout_does_not_spread_to_where_it_would_pad():
    compiled = plan(lambda x: jnp.sort(-x[:, :3], 0).max(), array(2**20, 128), vmem_mib=16)
    assert compiled.temporaries <= 16 * 2**20


def test_what_is_made_of_iotas_comes_in_any_layout():
    def masked(x):
        mask = jnp.tri(8192, dtype=bool)
        return jnp.where(mask, x, 0), jnp.where(mask.T, x, 1)

    assert plan(masked, X).copies == []
