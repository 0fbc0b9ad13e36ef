"""The reference transformer's values: attention, experts, training and decoding."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from families import TINY, tiny
from helpers import assert_close, make_mesh, normal
from podsim import models
from podsim.models import _attention, _experts, _setup, _weights

TOKENS = (np.arange(13) + 3 * np.arange(8)[:, None]).astype("i4") % 50
# The others take the same paths, with other parts.
QUICK = ("deepseek_v3", "gpt_oss")
FAMILIES = [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in TINY]


@pytest.fixture
def on_cpu():
    cpus = jax.devices("cpu")

    def mesh_of_cpus(shape, names, types):
        return jax.sharding.Mesh(np.reshape(cpus[: np.prod(shape)], shape), names, types)

    with jax.default_device(cpus[0]), mock.patch.object(jax, "make_mesh", mesh_of_cpus):
        yield


def setup_on(platform, config, **sizes):
    mesh = make_mesh(platform, **dict.fromkeys(_setup.AXES, 1) | sizes)
    return _setup.Setup(config, mesh, _setup.FOR_TRAINING, jnp.float32, "bf16")


def with_gradients(function, *inputs):
    def both(*inputs):
        result, pull = jax.vjp(function, *inputs)
        return result, pull(normal(*result.shape, seed=9))

    return jax.jit(both)(*inputs)


@pytest.mark.parametrize(
    ("family", "window", "length", "context"),
    [("llama", None, 10, 1), ("llama", 200, 512, 2), ("llama4_text", 192, 384, 1)],
)
def test_attention_is_that_of_a_plain_mask(on_cpu, monkeypatch, family, window, length, context):
    monkeypatch.setattr(_attention, "block_size", lambda *_: 128)
    setup = setup_on("cpu", tiny(family), context=context)
    order = _attention.balanced_order(length, context)
    query, key = np.ogrid[:length, :length]
    is_near = query // (window or length) == key // (window or length)
    is_near = is_near if setup.config.chunked else query - key < (window or length)

    def ours(*arrays):
        result = _attention.attention(*(x[:, order] for x in arrays), None, window, setup)
        return result[:, np.argsort(order)]

    plain = functools.partial(jax.nn.dot_product_attention, mask=is_near & (key <= query), scale=1)
    inputs = [normal(1, length, heads, 8, seed=at) for at, heads in enumerate((2, 1, 1))]
    assert_close(with_gradients(ours, *inputs), with_gradients(plain, *inputs), 1e-4)


def test_experts_on_other_chips_give_what_a_dense_sum_does(pod, highest):
    config = tiny("gpt_oss")
    layout = _weights.layer(config, config.kinds[0])["experts"]
    weights = {name: normal(*x.shape, seed=len(name)) / 4 for name, x in layout.items()}

    def dense(x, weights):
        def linear(h, name):
            return (
                jnp.einsum("ebtd,edh->ebth", h, weights[name])
                + weights[f"{name}_bias"][:, None, None]
            )

        shares = jax.nn.softmax(x @ weights["router"] + weights["router_bias"])
        gates = jnp.where(shares >= jnp.sort(shares)[..., -2:-1], shares, 0)
        x = jnp.broadcast_to(x, (4, *x.shape))
        results = linear(jax.nn.silu(linear(x, "gate")) * linear(x, "up"), "down")
        return jnp.einsum("ebtd,bte->btd", results, gates)

    setup, x = setup_on("tpu", config, fsdp=2, expert=2, tensor=2), normal(4, 6, 32)
    ours = with_gradients(lambda *xs: _experts.mixture(*xs, config.experts, setup), x, weights)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(ours, with_gradients(dense, x, weights), 1e-3)


def losses(config, mesh, tokens=TOKENS, **options):
    trainer = models.Trainer(config, mesh, learning_rate=0.01, **options)
    state, found = trainer.init(jax.random.key(0)), []
    for _ in range(3):
        state, metrics = trainer.step(state, tokens)
        found.append(float(metrics["loss"]))
    return found


@pytest.mark.slow
def test_micro_batches_give_the_gradients_of_the_whole(on_cpu):
    config = tiny("llama")
    whole, cut = (losses(config, {}, dtype="f4", micro_batches=count) for count in (1, 2))
    np.testing.assert_allclose(cut, whole, rtol=1e-4)


@pytest.mark.slow
def test_it_trains_on_a_pod_as_on_one_cpu_device(pod, highest, request):
    config, tokens = tiny("llama", num_key_value_heads=1), np.tile(TOKENS[:2], 20)[:, :257]
    options = {"save": ["context"], "offload": ["layer_input"], "dtype": jnp.float32}
    ours = losses(config, {"fsdp": 2, "context": 2, "tensor": 2}, tokens, **options)
    request.getfixturevalue("on_cpu")
    np.testing.assert_allclose(ours, losses(config, {}, tokens, dtype=jnp.float32), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", "gemma2", "gpt_oss", pytest.param("llama4_text", marks=pytest.mark.thorough)],
)
def test_each_family_learns_on_a_pod(pod, family):
    first, _, last = losses(tiny(family), {"expert" if tiny(family).experts else "fsdp": 2})
    assert last < 0.95 * first


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_quantised_training_follows_bf16(pod, precision):
    wide, narrow = (losses(tiny("mixtral"), {}, precision=each) for each in ("bf16", precision))
    assert wide != narrow
    np.testing.assert_allclose(narrow, wide, rtol=0.02)


def decoded_and_whole(server):
    """The logits after 12 tokens: of decoding the last 6, and of a prompt that has them all."""
    weights = jax.tree.map(
        lambda x: x if x.ndim < 2 or x.itemsize < 2 else 4 * x, server.init(jax.random.key(0))
    )
    _, cache = server.prefill(weights, TOKENS[:2, :6], 16)
    for at in range(6, 12):
        logits, cache = server.decode(weights, cache, TOKENS[:2, at])
    return np.asarray(logits), np.asarray(server.prefill(weights, TOKENS[:2, :12], 16)[0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_decoding_with_the_cache_gives_the_logits_of_a_whole_pass(on_cpu, family):
    assert_close(*decoded_and_whole(models.Server(tiny(family), {}, dtype=jnp.float32)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "types"),
    [
        ("deepseek_v3", {"kv_cache": "int8"}),
        pytest.param(
            "gpt_oss", {"kv_cache": "fp8", "precision": "int8"}, marks=pytest.mark.thorough
        ),
    ],
)
def test_a_quantised_server_on_a_pod_stays_near_a_plain_one(pod, request, family, types):
    config, mesh = tiny(family, num_experts_per_tok=4), {"expert": 2, "tensor": 2}
    ours, _ = decoded_and_whole(models.Server(config, mesh, weights="int8", dtype="f4", **types))
    request.getfixturevalue("on_cpu")
    _, plain = decoded_and_whole(models.Server(config, {}, dtype="f4"))
    assert 0 < np.abs(ours - plain).mean() < 0.08 * plain.std()
