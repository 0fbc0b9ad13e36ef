"""Work that is moved across collectives: fewer bytes, less waiting, and the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from compiling import array, mesh_of, plan
from helpers import assert_close, normal, per_device
from pod_controller.compiler.passes import windowed

MESH = mesh_of(a=4)


def planned(function, *arguments, **options):
    """`function` of each device's rows."""
    shapes = [array(*x.shape, dtype=x.dtype, mesh=MESH, spec="a") for x in arguments]
    return plan(per_device(function, MESH), *shapes, slice="v5e-4", **options)


def windows_from(mebibytes):
    return {"xla_jf_spmd_threshold_for_windowed_einsum_mib": mebibytes}


def first_result(compiled, *arguments):
    return compiled.evaluate(*(np.split(x, 4) for x in arguments))[0]


def gather(x, axis=0):
    return lax.all_gather(x, "a", axis=axis, tiled=True)


def sent(compiled):
    return [str(value) for op in compiled.collectives for value in op.results]


def test_an_array_is_narrowed_before_it_is_gathered():
    x = normal(32, 16)
    compiled = planned(lambda x: gather(x).T.astype(jnp.bfloat16), x)
    assert sent(compiled) == ["bfloat16[32,16]"]
    assert_close(first_result(compiled, x), x.T.astype(jnp.bfloat16), 0)


def test_an_array_is_widened_after_it_is_gathered():
    x = np.arange(64, dtype="i1").reshape(8, 8)
    compiled = planned(lambda x: gather(x.astype("f4")), x)
    assert sent(compiled) == ["int8[8,8]"]
    assert_close(first_result(compiled, x), x.astype("f4"), 0)


def test_what_is_needed_wide_or_is_summed_stays_wide():
    def both(x):
        return gather(x).astype("f2") + gather(x)

    assert sent(planned(both, normal(8, 8))) == ["float32[8,8]"]
    assert sent(planned(lambda x: lax.psum(x, "a").astype("f2"), normal(8, 8))) == ["float32[2,8]"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_one_hot_is_made_where_it_is_needed(axis):
    ids = np.arange(32, dtype="i4") * 7 % 64
    compiled = planned(lambda ids: gather(jax.nn.one_hot(ids, 64), axis), ids)
    assert sum(value.size for op in compiled.collectives for value in op.results) == 32
    expected = np.concatenate(np.split(np.eye(64, dtype="f4")[ids], 4), axis)
    assert_close(first_result(compiled, ids), expected, 0)


def test_a_large_gather_is_hidden_behind_its_own_matmul():
    def product(**options):
        return planned(
            lambda x, y: gather(x) @ y, array(65536, 4096), array(4 * 4096, 4096), **options
        )

    cut, tight, whole = product(), product(hbm_gib=1), product(flags=windows_from(1 << 20))
    assert (len(cut.collectives), len(whole.collectives)) == (8, 1)
    assert cut.total("flops") == whole.total("flops")
    assert cut.total("exposed_seconds") < 0.4 * whole.total("exposed_seconds")
    assert cut.seconds < 0.9 * whole.seconds
    assert tight.peak <= 2**30 < whole.peak


@pytest.mark.parametrize(
    ("shape", "axis", "formula"),
    [((1024, 16), 0, "ik,kj->ij"), ((8, 256), 0, "ki,jk->ji"), ((8, 4, 16), 1, "bik,kj->bij")],
)
def test_windows_give_the_whole_product(monkeypatch, shape, axis, formula):
    monkeypatch.setattr(windowed, "_pays", lambda *_: True)
    x = normal(*shape)
    whole = np.concatenate(np.split(x, 4), axis)
    y = normal(*(4 * 16, 16) if "kj" in formula else (4 * 16, 8))
    compiled = planned(
        lambda x, y: jnp.einsum(formula, gather(x, axis), y, precision="highest"),
        x,
        y,
        flags=windows_from(0),
    )
    assert compiled.count("dot_general") == 2
    assert_close(first_result(compiled, x, y), np.einsum(formula, whole, y[:16]), 1e-4)


def scattered_product(x, y):
    precision = "highest" if x.dtype == "f4" else None
    return lax.psum_scatter(jnp.dot(x, y, precision=precision), "a", tiled=True)


def test_a_large_sum_is_hidden_behind_its_own_matmul():
    shapes = array(4 * 65536, 4096), array(4 * 4096, 4096)
    cut = planned(scattered_product, *shapes)
    whole = planned(scattered_product, *shapes, flags=windows_from(1 << 20))
    assert (len(cut.collectives), len(whole.collectives)) == (8, 1)
    assert cut.total("flops") == whole.total("flops")
    assert cut.seconds < 0.9 * whole.seconds


def test_windows_give_the_whole_sum(monkeypatch):
    monkeypatch.setattr(windowed, "_pays", lambda *_: True)
    x, y = normal(4 * 8, 16), normal(4 * 16, 256)
    compiled = planned(scattered_product, x, y, flags=windows_from(0))
    assert compiled.count("dot_general") == 2
    expected = sum(a @ b for a, b in zip(np.split(x, 4), np.split(y, 4), strict=True))
    assert_close(first_result(compiled, x, y), expected[:2], 1e-4)


def test_rows_that_an_iota_picks_stay_on_their_device():
    def chosen(x, choices):
        return x[jnp.arange(len(x))[:, None], choices]

    x, choices = normal(32, 16), np.arange(64, dtype="i4").reshape(32, 2) * 5 % 16
    shapes = [array(*each.shape, dtype=each.dtype, mesh=MESH, spec="a") for each in (x, choices)]
    compiled = plan(chosen, *shapes, slice="v5e-4")
    assert compiled.collectives == []
    assert_close(first_result(compiled, x, choices), np.take_along_axis(x, choices, 1)[:8], 0)


def test_a_collective_of_one_device_is_dropped():
    mesh, x = mesh_of(a=1, b=4), normal(8, 8)
    alone = per_device(lambda x: gather(lax.psum(x, "a")) + 1, mesh)
    compiled = plan(alone, array(8, 8, dtype="f4", mesh=mesh, spec="b"), slice="v5e-4")
    assert compiled.collectives == []
    assert_close(first_result(compiled, x), x[:2] + 1, 0)
