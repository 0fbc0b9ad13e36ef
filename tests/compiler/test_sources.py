"""A source is the line that the user would edit. The lines here are marked with `# @name`."""

import functools
import linecache

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

from compiling import array, mesh_of, plan, slice_with
from pod_controller.reporting.programs import ProgramRecord

MESH = mesh_of(a=4)
ROWS, WIDTH, LAYERS = 8192, 2048, 4
X = array(ROWS, WIDTH, dtype="f4", mesh=MESH, spec=("a",))
W = array(WIDTH, WIDTH, dtype="f4", mesh=MESH, spec=("a",))
STACKED = array(LAYERS, WIDTH, WIDTH, dtype="f4", mesh=MESH, spec=(None, "a"))


def reported(function, *arguments):
    return ProgramRecord(plan(function, *arguments, slice="v5e-4").compiled).to_report(
        slice_with("v5e-4")
    )


def marks(rows):
    """Of the lines that rows name. A line with no mark stands for itself."""
    found = set()
    for row in rows:
        file, _, line = row.source.rpartition(":")
        found.add(linecache.getline(file, int(line or 0)).partition("# @")[2].strip() or row.source)
    return found


def matmuls(program):
    return [kernel for kernel in program.kernels if kernel.flops]


def all_marks(program):
    """Of all that matters: the kernels, the collectives and the large arrays that are made."""
    arrays = [x for x in program.peak_arrays if ":" in x.source and x.bytes > 1 << 20]
    kernels = [x for x in program.kernels if x.seconds > 1e-3 * program.seconds]
    return marks([*kernels, *program.collectives, *arrays])


def constrain(x, *spec):
    return lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P(*spec)))


def whole(x):
    return constrain(x)


def layer(x, w):
    h = x @ w  # @product
    return jnp.tanh(h)  # @activation


@jax.custom_vjp
def custom(x, w):
    return layer(x, w)


def custom_backward(kept, gradient):
    x, w = kept
    return gradient @ w.T, x.T @ gradient  # @backward


custom.defvjp(lambda x, w: (layer(x, w), (x, w)), custom_backward)

LAYER_FORMS = {
    "plain": layer,
    "checkpoint": jax.checkpoint(layer),
    "jit": jax.jit(layer),
    "vmap": jax.vmap(layer, (0, None)),
    "shard_map": jax.shard_map(
        layer, mesh=MESH, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
    ),
}


@pytest.mark.parametrize("unroll", [1, True])
@pytest.mark.parametrize("form", LAYER_FORMS)
def test_a_scanned_layer_and_its_gradient_name_the_layers_lines(form, unroll):
    def body(x, w):
        return LAYER_FORMS[form](x, w), None

    def loss(weights, x):
        y, _ = lax.scan(body, x, weights, unroll=unroll)
        return y.sum()  # @loss

    program = reported(jax.grad(loss), STACKED, X)
    assert program.collectives
    assert marks(matmuls(program)) == {"product"}
    assert all_marks(program) <= {"product", "activation", "loss"}


def test_a_custom_gradient_names_its_own_lines_or_its_call():
    def body(x, w):
        return custom(x, w), None  # @call

    def loss(weights, x):
        y, _ = lax.scan(body, x, weights)
        return y.sum()  # @loss

    # JAX itself gives what it traces for such a function the frames of the call.
    found = all_marks(reported(jax.grad(loss), STACKED, X))
    assert found <= {"call", "product", "activation", "backward", "loss"}


def test_the_sum_of_a_shared_weights_gradients_is_the_layers():
    def loss(w, x):
        y, _ = lax.scan(lambda x, _: (layer(x, w), None), x, length=LAYERS)
        return y.sum()  # @loss

    assert all_marks(reported(jax.grad(loss), W, X)) <= {"product", "activation", "loss"}


def test_a_resharding_names_the_line_that_asks_for_it_through_any_wrappers():
    def step(x):
        y = jnp.tanh(x)
        return whole(y)  # @gather

    def nothing_else(x):
        return whole(x)  # @gather

    def gather(x):
        return lax.all_gather(x, "a", tiled=True)  # @gather

    def written(x):
        specs = {"in_specs": jax.P("a"), "out_specs": jax.P(), "check_vma": False}
        return whole(jax.shard_map(gather, mesh=MESH, **specs)(x))

    for function in (step, nothing_else, written):
        assert marks(reported(function, X).collectives) == {"gather"}


def test_a_function_that_does_one_thing_for_several_lines_is_a_wrapper():
    def dense(x, w):
        return jnp.dot(x, w.astype(x.dtype))  # @dense

    def once(x, w):
        return dense(x, w)

    def twice(x, w):
        x = dense(x, w)  # @first
        return dense(x, w)  # @second

    def loss(x, w):
        y = dense(x, w)  # @first
        z = dense(x, w.T)  # @second
        return (y * z).sum()

    def two_layers(x, w):
        x = layer(x, w)
        return layer(x, w)

    assert marks(matmuls(reported(once, X, W))) == {"dense"}
    assert marks(matmuls(reported(twice, X, W))) == {"first", "second"}
    assert marks(matmuls(reported(jax.grad(loss), X, W))) == {"first", "second"}
    assert marks(matmuls(reported(two_layers, X, W))) == {"product"}


def test_a_decorator_is_a_wrapper():
    def gathered(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            result = function(*arguments)
            return whole(result)

        return wrapper

    def step(x, w):
        x = gathered(jnp.dot)(x, w)  # @first
        return gathered(jnp.sort)(constrain(x + 1, "a"))  # @second

    assert all_marks(reported(step, X, W)) == {"first", "second"}


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        h = nn.LayerNorm()(x)  # @norm
        h = nn.Dense(WIDTH)(h)  # @product
        return x + nn.gelu(h), None  # @activation


def linen_model():
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYERS}
    model = nn.scan(nn.remat(LinenBlock), **options)()

    def apply(weights, x):
        return model.apply(weights, x, None)[0]

    return apply, jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.ones((1, WIDTH)), None))


class NnxBlock(nnx.Module):
    def __init__(self, key):
        self.norm = nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(key))
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key))

    def __call__(self, x):
        h = self.norm(x)  # @norm
        h = self.linear(h)  # @product
        return x + nnx.gelu(h)  # @activation


def nnx_model():
    blocks = nnx.eval_shape(lambda: nnx.vmap(NnxBlock)(jax.random.split(jax.random.key(0), LAYERS)))
    structure, shapes = nnx.split(blocks)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def through(x, block):
        return block(x)

    return lambda weights, x: through(x, nnx.merge(structure, weights)), shapes


class EquinoxBlock(eqx.Module):
    norm: eqx.nn.LayerNorm
    linear: eqx.nn.Linear

    def __init__(self, key):
        self.norm, self.linear = eqx.nn.LayerNorm(WIDTH), eqx.nn.Linear(WIDTH, WIDTH, key=key)

    def __call__(self, x):
        h = self.norm(x)  # @norm
        h = self.linear(h)  # @product
        return x + jax.nn.gelu(h)  # @activation


def equinox_model():
    def apply(blocks, x):
        return lax.scan(lambda x, block: (jax.vmap(block)(x), None), x, blocks)[0]

    keys = jax.ShapeDtypeStruct((LAYERS, 2), "u4")
    return apply, jax.eval_shape(jax.vmap(EquinoxBlock), keys)


@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model])
def test_a_frameworks_layers_and_optimizer_name_the_users_lines(make):
    apply, weights = make()
    optimizer = optax.adam(1e-3)

    def loss(weights, x):
        y = apply(weights, x)
        return (y * y).mean()  # @loss

    def step(weights, moments, x):
        gradients = jax.grad(loss)(weights, x)
        updates, moments = optimizer.update(gradients, moments)  # @optimizer
        return optax.apply_updates(weights, updates), moments  # @optimizer

    program = reported(step, weights, jax.eval_shape(optimizer.init, weights), X)
    assert marks(matmuls(program)) == {"product"}
    assert {"optimizer", "norm"} <= all_marks(program)
    assert all_marks(program) <= {"norm", "product", "activation", "loss", "optimizer"}


PACKAGE = """
def mlp(x, w):
    x = x @ w
    return x @ w

def model(x, w):
    x = x @ w
    x = x @ w
    x = x @ w
    return x @ w
"""


def installed(file, code=PACKAGE, **names):
    exec(compile(code, file, "exec"), names)
    return names


def test_an_installed_package_is_named_only_if_it_holds_the_model():
    file = "/env/site-packages/mine/layers.py"
    package = installed(file)

    def step(name, x, w):
        return package[name](x, w)  # @call

    assert marks(matmuls(reported(functools.partial(step, "mlp"), X, W))) == {"call"}
    program = reported(functools.partial(step, "model"), X, W)
    assert marks(matmuls(program)) == {f"{file}:{line}" for line in range(7, 11)}


def test_a_path_comes_back_as_it_was_written():
    file = '/home/zoë/a "b"/layers.py'
    program = reported(installed(file)["mlp"], X, W)
    assert marks(matmuls(program)) == {f"{file}:3", f"{file}:4"}
