"""What a program sends to the SparseCores itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import compute_on
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc

import podsim
from chip_worker.errors import PodError
from compiling import array, mesh_of, plan
from helpers import assert_close, make_mesh, normal, put, reported


def offloaded(function):
    if hasattr(compute_on, "compute_on2"):  # Before JAX 0.11, it has no other arguments.
        return compute_on.compute_on("tpu_sparsecore")(jax.jit(function))
    spaces = jax.memory.Space.Device
    return compute_on.compute_on(function, compute_type="tpu_sparsecore", out_memory_spaces=spaces)


def take(table, ids):
    return jnp.take(table, ids, axis=0)


def units(compiled):
    return {(x.name, x.unit) for part in compiled.compiled.parts for x in part.kernels}


def test_sharded_gathers_and_scatters_have_numpys_values(pods):
    pod, table = pods("tpu7x:2x1x1").attach(), normal(64, 16)
    ids, mesh = np.random.default_rng(0).integers(0, 64, 32, np.int32), make_mesh(all=4)

    def moving_rows(table, ids):
        rows = offloaded(lambda table, ids: jnp.tanh(take(table, ids)))(table, ids)
        return rows, offloaded(lambda x, at, y: x.at[at].add(y))(table, ids, 2 * rows)

    rows, total = jax.jit(moving_rows)(put(table, mesh, "all"), put(ids, mesh, "all"))
    assert_close(rows, np.tanh(table[ids]))
    np.add.at(table, ids, 2 * np.tanh(table[ids]))
    assert_close(total, table)
    found = {(x.name, x.unit) for x in reported(pod, "moving_rows").kernels}
    assert {("gather", "sparsecore"), ("scatter", "sparsecore")} <= found


@pytest.mark.parametrize(("function", "published"), [(offloaded(take), 4.05e-3), (take, 18.1e-3)])
def test_a_gather_of_rows_takes_its_published_time(function, published):
    shapes = array(4096, 128, dtype="i4"), array(4_194_304, dtype="i4")
    assert plan(function, *shapes, slice="tpu7x-2").seconds == pytest.approx(published, rel=0.2)


def test_it_runs_beside_the_core_and_leaves_it_the_matmuls():
    def both(table, ids, x):
        return offloaded(take)(table, ids), offloaded(jnp.dot)(x, x)

    shapes = array(4096, 128, dtype="f4"), array(1 << 20, dtype="i4"), array(8192, 8192)
    together = plan(both, *shapes, slice="tpu7x-2")
    assert ("dot_general", "mxu") in units(together)
    assert together.seconds < 1.05 * plan(jnp.dot, shapes[2], shapes[2], slice="tpu7x-2").seconds


def test_a_function_is_offloaded_only_where_it_is_asked_to_be():
    def twice(table, ids):
        return offloaded(take)(table, ids), take(table, ids + 1)

    compiled = plan(twice, array(64, 128), array(4096, dtype="i4"), slice="v5p-8")
    assert {unit == "sparsecore" for name, unit in units(compiled) if name == "gather"} == {
        False,
        True,
    }


def test_a_sum_that_is_offloaded_does_not_hold_the_core():
    mesh = mesh_of(all=4)

    def seconds(wrap):
        @jax.shard_map(mesh=mesh, in_specs=jax.P("all"), out_specs=jax.P("all"), check_vma=False)
        def both(x):
            return wrap(lambda x: jax.lax.psum(x, "all"))(x), x @ x

        return plan(both, array(4 * 8192, 8192, mesh=mesh, spec=["all"]), slice="v5p-8").seconds

    assert seconds(offloaded) < 0.8 * seconds(lambda function: function)


def test_a_generation_without_sparse_cores_refuses_it():
    with pytest.raises(PodError, match=r"compute_on.*test_compute_on.py.* v4 has none"):
        plan(offloaded(take), array(64, 128), array(128, dtype="i4"), slice="v4-8")


@pytest.mark.filterwarnings("ignore:Destination semaphore")
def test_a_pallas_kernel_for_them_is_refused_by_name():
    def copy(x):
        mesh = tpu_sc.VectorSubcoreMesh(core_axis_name="c", subcore_axis_name="s", num_cores=1)

        @pl.kernel(out_type=x, mesh=mesh, scratch_types=[pltpu.VMEM(x.shape, x.dtype)])
        def through_a_tile(source, target, held):
            pltpu.sync_copy(source, held)
            pltpu.sync_copy(held, target)

        return through_a_tile(x)

    with pytest.raises(podsim.PodsimError, match=r"`through_a_tile` at .* is for a SparseCore"):
        podsim.estimate(copy, array(8, 128, dtype="f4"), slice="v5p-8")


def test_it_pays_for_as_much_of_an_array_as_it_touches():
    def seconds(function):
        shapes = array(1 << 22, 128, dtype="f4"), array(8, dtype="i4")
        return plan(offloaded(function), *shapes, slice="tpu7x-2").seconds

    whole = seconds(lambda x, ids: x.sum())
    assert seconds(lambda x, ids: x[:8] + 1) < whole / 100
    assert seconds(lambda x, ids: jax.lax.dynamic_slice_in_dim(x, ids[0], 8) + 1) < whole / 100
    assert seconds(lambda x, ids: (x[ids], x.sum())) >= whole
