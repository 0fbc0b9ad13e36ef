"""Ops that XLA's partitioner gets wrong on its own, against one CPU device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, make_mesh, put, run_on


@pytest.fixture(autouse=True, params=["shardy", "gspmd"])
def propagation(request, pod):
    """torch_xla uses the older one."""
    if request.param == "gspmd" and jax.__version_info__ >= (0, 12):
        pytest.skip("this JAX lowers for Shardy alone")
    jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    yield
    jax.config.update("jax_use_shardy_partitioner", True)


def counting(*shape):
    return (np.arange(np.prod(shape), dtype=np.float32) % 7 + 1).reshape(shape)


def assert_exact(function, *pairs):
    """Each pair is an argument and its spec, on a mesh of 4 by 2."""
    mesh = make_mesh(a=4, b=2)
    results = jax.jit(function)(*[put(x, mesh, *spec) for x, spec in pairs])
    assert_close(results, run_on("cpu", function, *[x for x, _ in pairs]), tolerance=0)


@pytest.mark.parametrize("spec", [("b",), (None, "b"), ("a",)])
def test_an_uneven_scatter_touches_only_the_rows_that_it_names(spec):
    def scatter(table, ids, updates):
        rows = table.at[ids[:-1]]
        return [getattr(rows, name)(updates[:-1]) for name in ("add", "multiply", "max", "min")]

    ids = np.arange(16) % 5 + 3
    assert_exact(scatter, (counting(8, 2), spec), (ids, ["a"]), (counting(16, 2), [("a", "b")]))


def test_a_job_with_an_odd_number_of_ids_leaves_row_0_alone(service):
    def step(table, tokens):
        loss, gradient = jax.value_and_grad(lambda table: table[tokens.ravel()[:-1]].sum())(table)
        return table - gradient, loss

    table, tokens = np.zeros((8, 1), np.float32), np.full((4, 4), 5, np.int32)
    mesh = {"data": 1, "fsdp": 2, "tensor": 4}
    job = service.submit(step, table, tokens, steps=1, batch_size=4, strategy=mesh)
    assert job.result().ravel().tolist() == [0, 0, 0, 0, 0, -15, 0, 0]


def test_a_window_outside_a_split_axis_is_moved_inside():
    def move(x, starts):
        results = []
        for start in (*starts, jnp.int32(70)):
            corner, options = (start, start), {"allow_negative_indices": False}
            results.append(lax.dynamic_slice(x, corner, (1, 4), **options))
            results.append(lax.dynamic_update_slice(x, -x[:1], corner, **options))
            results.append(lax.dynamic_update_slice(x, -x[:3, :1], corner, **options))
        return results

    assert_exact(move, (counting(8, 4), ["a", "b"]), (np.array([-3, 8]), []))


def with_gradients(x, kernel, **options):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", **options)

    result, backward = jax.vjp(convolve, x, kernel)
    return result, backward(result % 3)


@pytest.mark.parametrize("spec", [("a",), ("a", "b"), ("b", "a"), ("b", None, "a")])
def test_grouped_convolutions_and_their_gradients(spec):
    def convolve(x, kernel):
        return (
            with_gradients(x, kernel[:, :2], feature_group_count=2),
            with_gradients(x, kernel[:, :1], feature_group_count=4),
            with_gradients(x, kernel, batch_group_count=2),
        )

    assert_exact(convolve, (counting(8, 4, 8), spec), (counting(4, 4, 3), []))


def test_a_grouped_convolution_inside_a_partial_shard_map():
    def convolve(x, kernel):
        return with_gradients(x, kernel, feature_group_count=2)[1][1]

    mesh, x, kernel = make_mesh(a=2, b=2, c=2), counting(8, 4, 8), counting(8, 2, 3)
    halves = jax.shard_map(
        convolve, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"), axis_names={"a"}
    )
    expected = [run_on("cpu", convolve, x[at : at + 4], kernel[at : at + 4]) for at in (0, 4)]
    result = jax.jit(halves)(put(x, mesh, ("a", "b")), put(kernel, mesh, "a"))
    assert_close(result, np.concatenate(expected), tolerance=0)


def test_a_strided_slice_may_leave_fewer_elements_than_devices():
    assert_exact(lambda x: lax.slice_in_dim(x, 7, None, 3, 1), (counting(8, 8), ["b", "a"]))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_small_indices_reach_into_a_long_split_axis(dtype):
    def move(x, ids):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return (
            lax.gather(x, ids, numbers, (1,), mode="promise_in_bounds"),
            lax.dynamic_update_slice(x, -x[:1], ids[1], allow_negative_indices=False),
        )

    assert_exact(move, (counting(512), ["a"]), (np.array([[1], [200]]).astype(dtype), []))


def test_partial_sums_do_not_overflow_where_the_whole_sum_fits():
    def sums(x, ids):
        return (
            x.T @ jnp.ones_like(x),
            lax.reduce(x, np.float16(0), lax.add, (0,)),
            jax.ops.segment_sum(x, ids, 2),
        )

    mesh, x = make_mesh(a=2), np.array([[49152] * 2] * 2 + [[-49152] * 2] * 2, np.float16)
    for total in jax.jit(sums)(*put((x, np.zeros(4, int)), mesh, "a")):
        assert total.dtype == np.float16
        assert not np.asarray(total).any()


def test_zeros_keep_their_signs_on_the_way_between_devices():
    def move(x, ids):
        results = x[ids], jnp.concatenate([x, jnp.zeros(4), -x]), x.at[ids].add(-0.0)
        return [jnp.signbit(each) for each in results]

    x = np.array([-0.0, 0.0] * 4, np.float32)
    assert_exact(move, (x, ["a"]), (np.array([0, 7, 4, 1]), ["b"]))


def test_negative_padding_and_uneven_pools_across_devices():
    def pool(x):
        return lax.reduce_window(x[:5], -np.inf, lax.max, (4,), (1,), [(2, 2)]).sum()

    def windows(x):
        dilated = lax.conv_general_dilated(x[None, None], x[None, None, :1], (1,), [(-1, 2)], (2,))
        return lax.pad(x, 1.0, [(-4, 5, 1)]), dilated, jax.grad(pool)(x)

    assert_exact(windows, (counting(16), [("a", "b")]))


def test_a_split_that_reaches_an_op_through_two_reshapes_is_repaired_too():
    def spaced(x, like):
        return lax.pad(x, 1.0, [(0, 0, 0), (-4, 5, 1)]).ravel().reshape(like.shape) + like

    assert_exact(spaced, (counting(3, 12), []), (counting(3, 24), [None, "a"]))
