"""Programs on a pod that call back into Python, and the libraries that are built on that."""

import gc
import sys
import threading
import time
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.errors import JaxRuntimeError
from jax.experimental import checkify, io_callback

import podsim
from helpers import (
    assert_close,
    eventually,
    make_mesh,
    normal,
    per_device,
    podsim_command,
    put,
    write_script,
)
from pod_controller.fleet import watchdog


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def test_prints_come_in_order_from_loops_and_branches(pod, capsys):
    @jax.jit
    def count(limit):
        def turn(at, _):
            lax.cond(at % 2, lambda: jax.debug.print("odd {}", at, ordered=True), lambda: None)

        jax.debug.print("start", ordered=True)
        lax.fori_loop(0, limit, turn, None)
        lax.scan(lambda _, x: (jax.debug.print("row {}", x), None), None, jnp.eye(2, dtype=int))

    for limit in (4, 2):
        count(limit)
        jax.effects_barrier()
        lines = capsys.readouterr().out.splitlines()
        assert [x for x in lines if "row" not in x] == ["start", "odd 1", "odd 3"][: 1 + limit // 2]
        assert [x for x in lines if "row" in x] == ["row [1 0]", "row [0 1]"]


def test_a_sharded_array_arrives_whole_and_once(pod):
    seen, x = [], normal(16, 4, dtype=jnp.bfloat16)

    @jax.jit
    def program(x):
        jax.debug.callback(seen.append, {"x": x})
        low, high = jax.pure_callback(lambda x: (np.flip(x), x > 0), (like(x), like(x > 0)), x)
        return low * 2, high

    assert_close(program(put(x, make_mesh(a=8), "a")), (np.flip(x) * 2, x > 0), 0)
    jax.effects_barrier()
    assert_close(seen, [{"x": x}], 0)


def test_each_device_calls_under_shard_map(pod):
    seen = []

    def note(x):
        seen.append(int(x[0]))
        return x * 10

    total = per_device(lambda x: lax.psum(io_callback(note, like(x), x), "a"), make_mesh(a=8))
    assert total(np.arange(8, dtype=np.int32)).tolist() == [280] * 8
    assert sorted(seen) == list(range(8))


def test_ordered_io_keeps_its_order_across_programs(pod):
    numbers = iter(np.arange(100, dtype=np.int32))

    def take():
        return io_callback(lambda: next(numbers), like(np.int32(0)), ordered=True)

    pair = jax.jit(lambda x: x + jnp.stack([take(), take()]))
    zeros = put(np.zeros(2, np.int32), make_mesh(a=2), "a")
    results = [pair(zeros), take(), pair(0), pair(zeros)]
    assert [each.tolist() for each in results] == [[0, 1], 2, [3, 4], [5, 6]]


def test_an_exception_comes_back_with_the_line_and_the_pod_goes_on(pod):
    def check(x):
        if x.sum() < 0:
            raise ValueError("below zero")
        return x

    line = sys._getframe().f_lineno + 1
    program = jax.jit(lambda x: jax.pure_callback(check, like(x), x).sum())
    ones = put(np.ones(8, np.float32), make_mesh(a=8), "a")
    with pytest.raises(JaxRuntimeError, match=f"test_callbacks.py:{line}.*ValueError: below zero"):
        program(-ones).block_until_ready()
    assert program(ones) == 8


@pytest.mark.slow
def test_a_slow_callback_is_not_taken_for_a_stuck_chip(pod):
    def wait(x):
        time.sleep(watchdog.STALL_SECONDS + 3)
        return x

    program = jax.jit(lambda x: jax.pure_callback(wait, like(x), x).sum())
    assert program(put(np.ones(8, np.float32), make_mesh(a=8), "a")) == 8


@pytest.mark.slow
def test_a_script_prints_before_it_exits(tmp_path):
    script = "import jax; jax.jit(lambda x: jax.debug.print('got {}', x + 1))(1)"
    result = podsim_command("run", "--slice", "v5e-1", write_script(tmp_path, script))
    assert (result.returncode, result.stdout) == (0, "got 2\n")
    assert "Traceback" not in result.stderr


def test_an_estimate_counts_the_trip_to_the_host():
    x = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    plain, printing = (
        podsim.estimate(function, x, slice="v5e-1").programs[0].seconds
        for function in (lambda x: x + 1, lambda x: (jax.debug.print("{}", x), x + 1))
    )
    assert printing > 10 * plain


def test_a_callback_has_the_types_of_its_caller(pod, x64):
    x = np.array([1 + 1e-12])
    assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(x) == -x


def test_a_function_is_let_go_once_jax_and_every_run_are_done_with_it(pod):
    may_go_on = threading.Event()

    def wait(x):
        may_go_on.wait(60)
        return x

    def start():
        def double(x):
            return 2 * x

        def program(x):
            return jax.pure_callback(double, like(x), jax.pure_callback(wait, like(x), x))

        return weakref.ref(double), jax.jit(program)(np.float32(4))

    function, result = start()
    jax.clear_caches()
    gc.collect()
    jax.devices()[0].memory_stats()  # The pod has heard that the program is gone.
    may_go_on.set()
    assert result == 8
    eventually(lambda: gc.collect() >= 0 and function() is None)


def test_checkify(pod):
    def pick(x, at):
        checkify.check(x.sum() > 0, "the sum is {}", x.sum())
        return jnp.log(x)[at]

    checked = jax.jit(checkify.checkify(pick, checkify.all_checks))
    x = put(np.ones(8, np.float32), make_mesh(a=8), "a")
    assert checked(x, 3)[0].get() is None
    assert "the sum is -8" in checked(-x, 3)[0].get()
    assert "out-of-bounds" in checked(x, 9)[0].get()
    assert "nan generated" in checked(x.at[0].set(-1), 3)[0].get()


@pytest.mark.slow
def test_equinox_trains_and_raises_its_errors(pod, highest):
    optimizer = optax.sgd(0.1)

    @eqx.filter_jit
    def step(model, x):
        x = eqx.error_if(x, jnp.isnan(x).any(), "the batch has a NaN")
        loss, gradients = eqx.filter_value_and_grad(lambda m: (jax.vmap(m)(x) ** 2).mean())(model)
        updates, _ = optimizer.update(gradients, optimizer.init(eqx.filter(model, eqx.is_array)))
        return eqx.apply_updates(model, updates), loss

    def train(platform, x):
        with jax.default_device(jax.devices(platform)[0]):
            model = eqx.nn.MLP(4, 2, 16, 2, key=jax.random.key(0))
        for _ in range(3):
            model, loss = step(model, put(x, make_mesh(platform, a=8), "a"))
        return float(loss)

    assert train("tpu", normal(16, 4)) == pytest.approx(train("cpu", normal(16, 4)), 1e-4)
    with pytest.raises(Exception, match="the batch has a NaN"):
        train("tpu", normal(16, 4) * np.nan)
