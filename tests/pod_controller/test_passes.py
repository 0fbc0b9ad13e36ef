"""The compiler's passes, seen in the programs that a pod compiles and in what its links carry."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

from helpers import assert_close, make_mesh, normal, per_device, program_text, put, traffic_of

pytestmark = pytest.mark.usefixtures("pod", "highest")

MIB = 2**20


def op_names(function, *arguments):
    return re.findall(r" = (\w+)\(", program_text(function, *arguments))


def collectives(function, *arguments):
    return [name for name in op_names(function, *arguments) if re.match("all_|reduce_sc", name)]


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def plan(function, *arguments, **options):
    return jax.jit(function, **options).lower(*arguments).compile().memory_analysis()


@pytest.mark.parametrize(
    ("contracted", "result", "expected"),
    [
        (("a", "b"), (("a", "b"), None), ["reduce_scatter"]),
        (("a", "b"), (None, ("b", "a")), ["reduce_scatter"]),
        (("a", "b"), ("a", "b"), ["reduce_scatter", "reduce_scatter"]),
        (("a", "b"), ("b", None), ["reduce_scatter", "all_reduce"]),
        ("a", ("a", "b"), ["reduce_scatter"]),
        ("a", (None, None), ["all_reduce"]),
    ],
)
def test_a_sum_that_is_then_split_becomes_a_reduce_scatter(contracted, result, expected):
    mesh, x = make_mesh(a=4, b=2), normal(512, 16)
    gram = jax.jit(lambda x: x.T @ x, out_shardings=jax.NamedSharding(mesh, jax.P(*result)))
    assert collectives(gram, put(x, mesh, contracted)) == expected
    assert_close(gram(put(x, mesh, contracted)), x.T @ x, 1e-4)


def test_a_reduce_scatter_forms_through_a_transpose_and_a_conversion():
    mesh, x, y = make_mesh(a=8), normal(512, 16), normal(512, 24)

    def gradient(x, y):
        whole = lax.with_sharding_constraint(
            (x.T @ y).T.astype("f2"), jax.NamedSharding(mesh, jax.P())
        )
        return lax.with_sharding_constraint(whole, jax.NamedSharding(mesh, jax.P("a")))

    arguments = put((x, y), mesh, "a")
    assert collectives(jax.jit(gradient), *arguments) == ["reduce_scatter"]
    assert_close(jax.jit(gradient)(*arguments), (y.T @ x).astype("f2"), 2e-3)


def test_a_fully_sharded_gradient_crosses_the_links_once(pod):
    mesh = make_mesh(a=8)
    x = put(normal(1024, 64), mesh, "a")
    gradient = jax.jit(lambda x: x.T @ x, out_shardings=x.sharding)
    assert sum(traffic_of(pod, lambda: gradient(x)).values()) == 7 * 64 * 64 * 4


def test_sums_that_are_only_added_together_cross_the_links_once(pod):
    def sums(x):
        return x + lax.psum(x * 2, "a") + lax.psum(x, "a") + lax.pmax(x, "a")

    function, x = per_device(sums, make_mesh(a=8)), np.arange(8 * MIB, dtype="f4") % 7
    assert collectives(function, x) == ["all_reduce"] * 2
    rows = x.reshape(8, -1)
    np.testing.assert_array_equal(function(x), (rows + 3 * rows.sum(0) + rows.max(0)).ravel())


@pytest.mark.parametrize(
    ("source", "target", "first", "second", "expected"),
    [
        ("bfloat16", "float16", [98304, -98304], [1, 1], 2),
        ("bfloat16", "float8_e5m2", [9, -8], [0, 0], 1),
        ("float16", "float16", [40000, -40000], [40000, -40000], 0),
        ("float8_e4m3fn", "float8_e4m3fn", [256, -256], [256, -256], 0),
        ("bfloat16", "bfloat16", [256, -256], [1, 1], 2),
        ("float16", "float32", [40000, 40000], [1, 1], math.inf),
        ("bfloat16", "float32", [256, 1], [0, 0], 256),
    ],
)
def test_sums_are_not_reordered_in_a_narrow_type(source, target, first, second, expected):
    def total(x, y):
        return lax.psum(x, "a").astype(target) + lax.psum(y, "a").astype(target)

    result = per_device(total, make_mesh(a=2))(np.array(first, source), np.array(second, source))
    assert result.tolist() == [expected] * 2


def test_the_partitioners_own_bf16_sums_cross_the_links_once():
    mesh = make_mesh(a=8)
    x = jax.ShapeDtypeStruct((2048, 2048), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("a")))
    whole = jax.NamedSharding(mesh, jax.P())
    assert collectives(jax.jit(lambda x, y: x.T @ x + y.T @ y, out_shardings=whole), x, x) == [
        "all_reduce"
    ]


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_two_narrow_sums_in_a_row_keep_their_order(first, second):
    def total(x):
        return lax.dynamic_slice_in_dim(
            lax.psum(lax.psum(x, first), second), lax.axis_index("a"), 1, 1
        )

    # Along the first axis they cancel, and along the second they would overflow.
    x = np.array([[40000, 40000], [-40000, -40000]], np.float16)
    x = (x if first == "a" else x.T).reshape(4, 1).repeat(2, 1)
    assert per_device(total, make_mesh(a=2, b=2))(x).tolist() == [[0]] * 4


def test_a_counted_loop_still_runs_the_callbacks_in_its_condition():
    seen = []

    def condition(at):
        io_callback(lambda at: seen.append(int(at)), None, at)
        return at < 3

    jax.jit(lambda: lax.while_loop(condition, lambda at: at + 1, 0))().block_until_ready()
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_small_independent_collectives_are_combined():
    def sums(x):
        first = [lax.psum(x * k, "a") for k in (1, 2, 3)]
        gathered = [lax.all_gather(x + k, "a", tiled=True) for k in (1, 2)]
        return lax.psum(math.prod(first), "a") + sum(gathered)[:1]

    function = per_device(sums, make_mesh(a=8))
    assert sorted(collectives(function, normal(8, 4))) == ["all_gather", "all_reduce", "all_reduce"]
    assert len(collectives(function, shaped(8, MIB))) == 6
    assert_close(
        function(normal(8, 4)), per_device(sums, make_mesh("cpu", a=8))(normal(8, 4)), 1e-4
    )


def test_an_optimizer_update_is_one_kernel():
    def adam(weight, gradient, mean, variance):
        mean, variance = 0.9 * mean + 0.1 * gradient, 0.99 * variance + 0.01 * gradient**2
        return weight - mean / (jnp.sqrt(variance) + 1e-8), mean, variance, (gradient**2).sum()

    arguments = [shaped(8192, 8192)] * 4
    assert op_names(jax.jit(adam), *arguments).count("fusion") == 1
    assert plan(adam, *arguments, donate_argnums=(0, 2, 3)).temp_size_in_bytes < 4096


def test_fusion_makes_no_cycle_through_a_matmul():
    def function(x):
        y = jnp.tanh(x)
        return y + jnp.exp(y @ y)

    x = normal(8, 8)
    assert op_names(jax.jit(function), x).count("fusion") == 2
    assert_close(jax.jit(function)(x), np.tanh(x) + np.exp(np.tanh(x) @ np.tanh(x)), 1e-4)


def test_the_peak_counts_only_what_is_alive():
    def chain(x):
        for _ in range(6):
            x = x @ x
        return x

    x, size = shaped(8192, 8192), 256 * MIB  # Too large to stay in VMEM.
    memory = plan(chain, x)
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (size, size)
    assert memory.temp_size_in_bytes == size
    assert plan(chain, x, donate_argnums=0).alias_size_in_bytes == size


def test_views_take_no_memory():
    assert plan(lambda x: (x[:, None] * x).sum(), shaped(16384)).temp_size_in_bytes < MIB


def test_a_scan_fills_its_output_in_place():
    def powers(x):
        return lax.scan(lambda y, _: (y @ x, y), x, length=50)[1]

    text = program_text(jax.jit(powers), shaped(512, 512))
    assert "trip_count=50" in text
    assert "in_place=1" in text
    assert plan(powers, shaped(8192, 8192)).temp_size_in_bytes < 4 * 256 * MIB


def test_a_loop_never_writes_into_its_arguments():
    fill = jax.jit(
        lambda x: lax.fori_loop(0, 4, lambda i, y: lax.dynamic_update_index_in_dim(y, 1.0, i, 0), x)
    )
    x = jnp.zeros(6)
    assert fill(x).tolist() == [1, 1, 1, 1, 0, 0]
    assert float(x.sum()) == 0


def test_remat_saves_memory():
    def peak(wrap):
        def loss(weights, x):
            for weight in weights:
                x = wrap(lambda x, weight: jnp.sin(jnp.sin(x @ weight) @ weight))(x, weight)
            return x.sum()

        return plan(jax.grad(loss), [shaped(128, 128)] * 12, shaped(2**19, 128)).temp_size_in_bytes

    assert peak(jax.checkpoint) < 0.6 * peak(lambda function: function)


def test_ops_keep_the_users_line_through_libraries():
    def loss(x):
        return optax.huber_loss(x)

    line = loss.__code__.co_firstlineno + 1
    assert set(re.findall(r"# (.*)", program_text(jax.jit(loss), shaped(4)))) == {
        f"{__file__}:{line}"
    }
