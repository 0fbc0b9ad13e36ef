"""Training on a pod, against the same steps on the CPU."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import nnx

import models
from helpers import assert_close, make_mesh, normal, put, run_on, traffic_of

# The mesh, and the axes over which a matrix's rows and columns are split.
STRATEGIES = {
    "data": ({"data": 8, "model": 1}, (None, None)),
    "fully sharded": ({"data": 8, "model": 1}, ("data", None)),
    "tensor": ({"data": 1, "model": 8}, (None, "model")),
    "2D": ({"data": 4, "model": 2}, ("data", "model")),
}
MODELS = {
    "mlp": models.nnx_mlp,
    "transformer": models.transformer,
    "cnn": models.linen_cnn,
    "experts": models.mixture_of_experts,
    "state space": models.state_space,
}


def shard(parameters, mesh, axes):
    def place(x):
        pairs = zip(x.shape[-2:], axes, strict=False)
        fitting = [axis if axis and side % mesh.shape[axis] == 0 else None for side, axis in pairs]
        return put(x, mesh, *[None] * (x.ndim - 2), *fitting)

    return jax.tree.map(place, parameters)


@functools.cache
def build(make_model):
    with jax.default_device(jax.devices("cpu")[0]):
        model = make_model()
    model.parameters, model.statistics = jax.device_get((model.parameters, model.statistics))
    return model


def train(model, mesh, axes, steps):
    parameters, optimizer = shard(model.parameters, mesh, axes), optax.sgd(0.05)
    shardings = jax.tree.map(lambda x: x.sharding, parameters)
    whole = jax.NamedSharding(mesh, jax.P())

    @functools.partial(jax.jit, out_shardings=(shardings, whole, whole), donate_argnums=0)
    def step(parameters, statistics, batch, number):
        key = jax.random.fold_in(jax.random.key(0), number)
        gradient_of = jax.value_and_grad(model.loss, has_aux=True)
        (loss, statistics), gradients = gradient_of(parameters, statistics, batch, key)
        updates, _ = optimizer.update(gradients, optimizer.init(parameters))
        return optax.apply_updates(parameters, updates), statistics, loss

    batch, statistics, losses = put(model.batch, mesh, "data"), put(model.statistics, mesh), []
    with jax.set_mesh(mesh):
        for number in range(steps):
            parameters, statistics, loss = step(parameters, statistics, batch, number)
            losses.append(loss)
    assert loss.sharding.mesh == mesh
    return np.array(losses), jax.device_get((parameters, statistics))


@functools.cache
def reference(make_model, steps):
    devices = 8 if make_model is models.mixture_of_experts else 1
    return train(build(make_model), make_mesh("cpu", data=devices, model=1), (None, None), steps)


def train_on_pod(make_model, strategy, steps):
    sizes, axes = STRATEGIES[strategy]
    return train(build(make_model), make_mesh(**sizes), axes, steps)


def assert_trains_as_on_the_cpu(make_model, strategy, steps=3):
    losses, state = train_on_pod(make_model, strategy, steps)
    expected_losses, expected_state = reference(make_model, steps)
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    assert_close(state, expected_state, 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("model", MODELS)
def test_training_matches_the_cpu(pod, highest, model, strategy):
    assert_trains_as_on_the_cpu(MODELS[model], strategy)


@pytest.mark.parametrize("model", ["transformer", "experts"])
def test_each_link_carries_what_the_report_says(pod, model):
    def modelled():
        totals = collections.Counter()
        for program in pod._client.report().programs:
            totals.update(
                {(x.chip, x.neighbour): x.bytes * program.executions for x in program.links}
            )
        return totals

    before = modelled()
    traffic = traffic_of(pod, lambda: train_on_pod(MODELS[model], "2D", steps=2))
    assert collections.Counter(traffic) == modelled() - before
    assert sum(traffic.values()) > 0


@pytest.mark.slow
def test_chips_with_two_devices_stay_with_the_cpu_for_ten_steps(small_pod, highest):
    assert_trains_as_on_the_cpu(models.transformer, "2D", steps=10)


@pytest.mark.slow
def test_bf16_training_follows_f32_and_repeats_bit_for_bit(pod):
    in_bf16 = functools.partial(models.transformer, jnp.bfloat16)
    first, second = (train_on_pod(in_bf16, "2D", steps=4) for _ in range(2))
    np.testing.assert_allclose(first[0], reference(models.transformer, 4)[0], rtol=0.02)
    for ours, again in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert ours.tobytes() == again.tobytes()


@functools.cache
def decoded_on_the_cpu():
    return run_on("cpu", models.decode, models.transformer_weights(), models.tokens()[:, 0])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_decoding_with_a_cache(pod, highest, strategy):
    sizes, axes = STRATEGIES[strategy]
    mesh, weights, prompts = make_mesh(**sizes), models.transformer_weights(), models.tokens()[:, 0]
    decoded = jax.jit(models.decode)(shard(weights, mesh, axes), put(prompts, mesh, "data"))
    assert_close(decoded, decoded_on_the_cpu(), 1e-4)


def test_an_nnx_training_loop_with_adam(pod, highest):
    def losses():
        model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(0.05), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
            optimizer.update(model, gradients)
            return loss

        return [float(step(model, optimizer, normal(16, 8))) for _ in range(10)]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = losses()
    np.testing.assert_allclose(losses(), expected, rtol=1e-4)


def test_orbax_saves_and_restores_onto_another_mesh(pod, tmp_path):
    weights = {"dense": normal(16, 8), "half": normal(8, 8, dtype=jnp.bfloat16)}
    target = shard(weights, make_mesh(data=8), (None, "data"))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        saved = shard(weights, make_mesh(data=4, model=2), ("data", "model"))
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jax.tree.map(jnp.zeros_like, target))
    assert_close(restored, weights, 0)
    assert restored["dense"].sharding == target["dense"].sharding
