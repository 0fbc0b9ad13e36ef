"""Each patch to JAX. These fail when a new JAX moves what is patched."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from helpers import make_mesh, normal, put
from pod_proto import marks
from scraping import Scrape

ODD_ARRAYS = {
    "reversed": normal(16, 6)[::-1],
    "flipped": normal(16, 6)[:, ::-1],
    "broadcast": np.broadcast_to(normal(6), (16, 6)),
    "transposed": normal(6, 16).T,
    "packed": np.ones((16, 6), [("value", "f4"), ("flag", "i1")])["value"],
    "stepped": normal(32, 12)[::2, ::2],
}


@pytest.mark.parametrize("name", ODD_ARRAYS)
def test_numpy_arrays_of_any_strides_are_accepted(pod, name):
    x, mesh = ODD_ARRAYS[name], make_mesh(a=8)
    rows = jax.NamedSharding(mesh, jax.P("a"))
    results = [jax.device_put(x), jnp.asarray(x), put(x, mesh), put(x, mesh, "a"), jnp.ones(1) * x]
    results.append(jax.make_array_from_callback(x.shape, rows, lambda index: x[index]))
    results.append(jax.make_array_from_process_local_data(rows, x))
    for function in (jax.jit(lambda x: x * 1), jax.jit(lambda x: x * 1, in_shardings=rows)):
        compiled = function.lower(x).compile()
        # JAX takes another path once it has seen a call like this one.
        results += [call(y) for call in (function, compiled) for y in (x.copy(), x.copy(), x)]
    for result in results:
        np.testing.assert_array_equal(result, x)


def test_a_numpy_buffer_can_be_refilled_at_once(pod):
    buffer, increment = np.zeros(4096, np.float32), jax.jit(lambda x: x + 0)
    senders = [jnp.array, jax.device_put, increment, increment.lower(buffer).compile()]
    for send in (*senders, lambda x: put(x, make_mesh(a=8), "a")):
        sent = []
        for number in range(20):
            buffer[:] = number
            sent.append(send(buffer))
        assert [np.unique(np.asarray(x)).tolist() for x in sent] == [[n] for n in range(20)]


def test_arrays_cross_between_the_host_and_the_pod(pod):
    x = normal(8, 8)
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = jnp.array(x) * 1
    for moved in (
        put(on_host, make_mesh(a=8), "a"),
        *(jnp.positive(on_host) * 1 for _ in range(3)),
    ):
        assert next(iter(moved.devices())).platform == "tpu"
        np.testing.assert_array_equal(moved, x)
    with jax.default_device(jax.devices("cpu")[0]):
        spectrum = jnp.fft.fft(jnp.abs(moved))
    np.testing.assert_allclose(spectrum, np.fft.fft(abs(x)), atol=1e-5)


def test_eager_ops_are_told_from_functions_of_the_same_name(pod):
    def gradient(x):
        return x @ x

    def recompilations(function):
        """Those of eager ops do not count."""
        function(normal(11, 11))
        before = Scrape(pod).value("podsim_recompilations_total")
        function(normal(13, 13))
        return Scrape(pod).value("podsim_recompilations_total") - before

    whole = {"mesh": make_mesh(a=2), "in_specs": jax.P(), "out_specs": jax.P()}
    assert recompilations(jax.jit(gradient)) == 1
    assert recompilations(lambda x: jnp.linalg.matrix_power(x, 2)) == 0
    assert recompilations(jax.shard_map(gradient, **whole)) == 0


def square(x):
    return x @ x


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: jax.pmap(square),
        lambda x: jax.jit(checkify.checkify(square)),
        lambda x: jax.jit(functools.partial(lax.map, square)),
        lambda x: jax.jit(jax.export.export(jax.jit(square))(x).call),
        lambda x: jax.jit(jax.vjp(square, x)[1]),
    ],
    ids=["pmap", "checkify", "map", "export", "vjp"],
)
def test_a_function_that_jax_transforms_is_no_eager_op(pod, transform):
    x = normal(2, 4, 4)
    assert marks.EAGER not in transform(x).lower(x).as_text()
    assert marks.EAGER in jnp.matmul.lower(x, x).as_text()


def test_memory_stats(pod):
    stats = jax.devices()[0].memory_stats()
    assert stats["bytes_limit"] == 15.75 * 2**30
    assert stats["peak_bytes_in_use"] >= stats["bytes_in_use"]
    assert jax.devices("cpu")[0].memory_stats() is None


def test_distributed_start_does_nothing(pod):
    jax.distributed.initialize("127.0.0.1:1", num_processes=4, process_id=2)
    assert (jax.process_count(), jax.device_count()) == (1, 8)
