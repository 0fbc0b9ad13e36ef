"""What a TPU's compiler does with a scan over layers, and what that takes of the HBM."""

import jax
import jax.numpy as jnp
from jax import lax

from compiling import MIB, array, plan
from helpers import assert_close, normal, run_on


def layers(x, weights):
    return lax.scan(lambda x, each: (jnp.tanh(x @ each.astype(x.dtype)), None), x, weights)[0]


def loop_state(compiled):
    loop = next(op for op in compiled.main.ops if op.name == "while")
    return {value.dtype.name for value in loop.operands if len(value.shape) == 3}


def test_weights_that_are_only_read_as_bf16_are_cast_before_the_loop():
    x, weights = normal(8, 16, dtype=jnp.bfloat16), normal(3, 16, 16) / 4
    compiled = plan(layers, x, weights)
    assert loop_state(compiled) == {"bfloat16"}
    assert_close(compiled.run(x, weights)[0], run_on("cpu", layers, x, weights), 0.03)


def test_weights_that_are_also_read_wide_stay_wide():
    def with_sums(x, weights):
        return lax.scan(lambda x, each: (x @ each.astype(x.dtype), each.sum()), x, weights)

    assert loop_state(plan(with_sums, array(8, 16), array(3, 16, 16, dtype="f4"))) == {"float32"}


def test_stacked_gradients_are_there_during_the_loss_if_there_is_room():
    def loss(weights, x, table):
        return jax.nn.logsumexp((layers(x, weights) @ table).astype("f4"), 1).sum()

    def peak(**figures):
        shapes = array(32, 2048, 2048), array(1024, 2048), array(2048, 1 << 18)
        return plan(jax.grad(loss), *shapes, **figures).peak

    roomy = peak()
    assert roomy - peak(hbm_gib=(roomy - 100 * MIB) / 2**30) >= 200 * MIB
