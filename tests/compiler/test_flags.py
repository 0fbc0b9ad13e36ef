"""What the flags of a TPU's compiler change, SparseCores among it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from chip_worker.errors import PodError
from compiling import ASYNCHRONOUS_SUMS, MIB, array, mesh_of, plan
from helpers import assert_close, per_device

MESH = mesh_of(a=4)
OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload_all_reduce"
SHARDED_BITS = {"xla_tpu_spmd_rng_bit_generator_unsafe": True}


def beside_a_matmul(collective, slice="v5e-4", **flags):
    def both(x, y):
        return collective(x), y @ y

    shapes = [array(4 * rows, 8192, mesh=MESH, spec="a") for rows in (1024, 8192)]
    return plan(per_device(both, MESH), *shapes, slice=slice, flags=flags)


def total(x):
    return lax.psum(x, "a")


def gather(x):
    return lax.all_gather(x, "a", tiled=True)


def test_a_sum_overlaps_only_under_its_flag_and_a_gather_unless_it_is_turned_off():
    def exposed(collective, **flags):
        return beside_a_matmul(collective, **flags).total("exposed_seconds")

    assert exposed(total, **ASYNCHRONOUS_SUMS) < 0.3 * exposed(total)
    assert exposed(gather) < 0.3 * exposed(gather, xla_enable_async_all_gather=False)


def test_without_the_pipeliner_a_loops_gather_stays_in_its_iteration():
    def layers(x, weights):
        return lax.scan(lambda x, each: (x @ gather(each), None), x, weights)[0]

    def exposed(**flags):
        shapes = (
            array(4 * 8192, 4096, mesh=MESH, spec="a"),
            array(4 * 16, 1024, 4096, mesh=MESH, spec="a"),
        )
        compiled = plan(per_device(layers, MESH), *shapes, slice="v5e-4", flags=flags)
        return compiled.total("exposed_seconds")

    assert exposed() < 0.5 * exposed(xla_tpu_enable_ag_backward_pipelining=False)


@pytest.mark.parametrize(
    ("slice", "flags", "is_offloaded"),
    [
        ("tpu7x-8", {}, True),
        ("tpu7x-8", {OFFLOAD: False}, False),
        ("v5p-8", {}, False),
        ("v5p-8", {OFFLOAD: True}, True),
        ("v5e-4", {OFFLOAD: True}, False),
    ],
)
def test_sparse_cores_take_a_sum_off_the_core(slice, flags, is_offloaded):
    alone = beside_a_matmul(lambda x: (), slice).seconds
    added = beside_a_matmul(total, slice, **flags).seconds - alone
    assert (added < 20e-6) == is_offloaded


def test_sparse_cores_gather_rows_of_a_large_table_beside_the_core():
    def both(table, rows, y):
        return table[rows], y @ y

    def seconds(**flags):
        shapes = array(1 << 20, 256), array(1 << 18, dtype="i4"), array(8192, 8192)
        return plan(both, *shapes, slice="tpu7x-2", flags=flags).seconds

    alone = plan(lambda y: y @ y, array(8192, 8192), slice="tpu7x-2").seconds
    assert seconds() < 1.2 * alone
    assert seconds(xla_tpu_enable_offloading_gather_to_sparsecore=False) > alone + 1e-3


def draws(dtype, shape):
    def bits(state):
        drawn = lax.rng_bit_generator(state, shape, dtype)[1]
        return lax.with_sharding_constraint(drawn, jax.NamedSharding(MESH, jax.P(None, "a")))

    return bits


def test_under_its_flag_a_device_draws_only_its_own_random_bits():
    def peak(flags):
        state = array(4, dtype="u4", mesh=MESH)
        return plan(draws("u4", (4096, 4096)), state, slice="v5e-4", flags=flags).peak

    assert peak(SHARDED_BITS) < 17 * MIB < 64 * MIB < peak({})


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_a_shard_of_random_bits_is_that_part_of_the_cpus(dtype):
    state = np.array([3, 0xFFFFFFF0, 0xFFFFFFFE, 0xFFFFFFFF], "u4")  # Its counter overflows.
    compiled = plan(
        draws(dtype, (5, 12)), array(4, dtype="u4", mesh=MESH), slice="v5e-4", flags=SHARDED_BITS
    )
    assert compiled.count("draw") == 1
    on_cpu = jax.device_put(state, jax.devices("cpu")[0])
    expected = np.asarray(lax.rng_bit_generator(on_cpu, (5, 12), dtype)[1])
    assert_close(compiled.evaluate([state] * 4)[0], expected[:, :3], 0)


def test_flags_that_are_not_modelled_are_listed_once():
    flags = {"xla_b": 1, "xla_a": "x", "xla_tpu_scoped_vmem_limit_kib": 8192}
    (assumption,) = plan(jnp.sin, array(8), flags=flags).compiled.assumptions
    assert assumption.endswith("ignored: xla_a, xla_b.")


@pytest.mark.parametrize(
    ("name", "wanted"), [(OFFLOAD, "true or false"), ("xla_tpu_scoped_vmem_limit_kib", "a whole")]
)
def test_a_flag_with_a_bad_value_is_named(name, wanted):
    with pytest.raises(PodError, match=f"--{name} must be {wanted}.*'much'"):
        plan(jnp.sin, array(8), flags={name: "much"})


def test_flags_are_read_in_each_of_abseils_forms(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", " --noxla_a --xla_b 5 --xla_c  --xla_d=-1 --nothing\n")
    expected = {"xla_a": "false", "xla_b": "5", "xla_c": "true", "xla_d": "-1", "nothing": "true"}
    assert dict(plan(jnp.sin, array(8)).compiled.flags) == expected
