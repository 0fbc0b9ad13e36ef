"""What an estimate works out, against JAX on the CPU. No pod is needed for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from chip_worker.hardware import parse_slice
from helpers import assert_close, make_mesh, per_device
from pod_controller.compiler import worker
from pod_controller.compiler.small_values import SmallValues
from podsim._sdk import estimates

LARGE = jax.ShapeDtypeStruct((512, 512), np.float32)


def program(function, *arguments, devices=1):
    module, _ = estimates.lower(jax.jit(function, keep_unused=True), arguments)
    request = estimates.request_for(module, parse_slice("v5e-8"), range(devices))
    compiled = worker.compile_program(request)
    return compiled, SmallValues(compiled)


def given(*arguments):
    return {at: (np.asarray(x),) for at, x in enumerate(arguments) if x is not LARGE}


def train(weights, count, key):
    def turn(state, _):
        weights, count, key = state
        key, noise = jax.random.split(key)
        weights = weights @ weights + jax.random.normal(noise, weights.shape) * count
        return (weights, count + 1, key), count * 0.5

    (weights, count, key), rates = lax.scan(turn, (weights, count, key), length=5)
    loss = weights.mean()
    count, loss = lax.cond(count > 2, lambda: (count * 2, loss + 1), lambda: (count, loss))
    return count, key, rates, jnp.tril(jnp.ones((1024, 1024), bool)), loss, loss > 0


def test_counters_keys_and_masks_are_told_from_the_data_beside_them():
    small = np.int32(3), np.array([0, 7], np.uint32)
    found = program(train, LARGE, *small)[1].results(given(LARGE, *small))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(train)(np.zeros((2, 2), np.float32), *small)
    assert_close({at: x for at, (x,) in found.items()}, dict(enumerate(expected[:4])), 0)


def test_small_arrays_cross_devices():
    def collectives(x):
        return (
            lax.psum(x, "a", axis_index_groups=[[3, 0], [1, 2]]) + lax.axis_index("a"),
            lax.all_gather(x, "a", axis=1, tiled=True),
            lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "a", 1, 0, tiled=True),
            lax.ppermute(x, "a", [(0, 2), (2, 1)]),
        )

    function, x = per_device(collectives, make_mesh("cpu", a=4)), np.arange(64, dtype=np.int32)
    x = jax.device_put(x.reshape(8, 8), jax.NamedSharding(make_mesh("cpu", a=4), jax.P("a")))
    found = program(function, x, devices=4)[1].results({0: tuple(np.split(np.asarray(x), 4))})
    assert len(found[1]) == 1  # What is the same on all is held once.
    found[1] *= 4
    assert_close([np.concatenate(found[at]) for at in range(5)], list(function(x)), 0)


def collatz(x, number):
    def turn(state):
        x, number = state
        x = lax.cond(x.sum() > 0, lambda: x + 1, lambda: x)
        return lax.cond(number % 2, lambda: (x @ x, 3 * number + 1), lambda: (x, number // 2))

    return lax.while_loop(lambda state: state[1] != 1, turn, (x, number))


def test_known_values_decide_what_they_can_and_the_rest_is_assumed():
    compiled, values = program(collatz, LARGE, np.int32(27))
    tally = values.tally(given(LARGE, np.int32(27)))
    flops = sum(compiled.parts[part].flops * count for part, count in tally.counts.items())
    assert flops == 41 * 2 * 512**3  # From 27, the sequence has 41 odd steps.
    line = collatz.__code__.co_firstlineno + 3
    assert [f"branch at {__file__}:{line} " in each for each in tally.assumptions] == [True]


@pytest.mark.timeout(60)
def test_the_work_is_bounded_and_a_repeated_call_gets_less():
    _, values = program(collatz, LARGE, np.int32(0))
    endless = given(LARGE, np.int32(0))
    assert any("One iteration is assumed" in each for each in values.tally(endless).assumptions)
    assert values.results(endless) == {}
    assert values.results(given(LARGE, np.int32(27))) == {}  # 111 turns are too many now,
    assert values.results(given(LARGE, np.int32(6))) == {1: (1,)}  # and 8 are not.
