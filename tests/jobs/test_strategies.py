"""The controller's shardings give single-device results, with textbook traffic and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import podsim
import training
from chip_worker.hardware import generations, parse_slice
from helpers import assert_close, link_bytes, normal
from models import weights
from pod_controller.compiler import worker
from pod_controller.jobs import strategies
from pod_proto.job_pb2 import JobSharding
from podsim._sdk import submission

MESH = {"data": 2, "fsdp": 2, "tensor": 2}


@functools.cache
def on_cpu(model):
    return model().on_cpu(seed=3)


@pytest.mark.parametrize(
    ("model", "strategy"),
    [
        *((training.mlp, each) for each in ("dp", "fsdp", "tp", MESH, "auto")),
        *((training.transformer, each) for each in ("fsdp", "tp", {"fsdp": 4, "tensor": 2})),
        (lambda: training.transformer(scanned=True, fused=True), MESH),
    ],
)
def test_a_strategy_gives_the_losses_of_one_device(service, highest, model, strategy):
    task = model()
    before = link_bytes(service)
    job = task.submit(service, strategy=strategy, seed=3)
    state, expected = on_cpu(model)
    np.testing.assert_allclose(training.losses(job), expected, rtol=1e-4)
    result = job.result()
    assert result["key"] == state["key"]
    if model is training.mlp:  # Adam would magnify rounding in gradients near zero.
        assert_close(result["params"], state["params"])
    sent = {
        link: now - before[link] for link, now in link_bytes(service).items() if now > before[link]
    }
    assert sent == {(x.chip, x.neighbour): 4 * x.bytes for x in job.report().programs[0].links}


def compiled(task, batch_size, chip=None, **mesh):
    request = submission.Request(task.state, task.data)
    request.set_options("", "auto", None, batch_size=batch_size)
    request.export(task.step, generations()["v5e"])
    axes = [{"name": name, "size": mesh.get(name, 1)} for name in strategies.AXES]
    first = next(request.messages())
    return worker.compile_program(
        strategies.request_for(
            first.spec, first.module, parse_slice("v5e-8", 1, chip), JobSharding(mesh=axes)
        )
    )


LARGE = {
    "mlp": lambda: training.mlp((256, 1024, 512, 1024, 16)),
    "transformer": lambda: training.transformer(2, 256),
    "scanned": lambda: training.transformer(8, 256, scanned=True),
}


@pytest.mark.parametrize("batch_size", [8, 4096])
@pytest.mark.parametrize("model", LARGE)
@pytest.mark.slow
def test_fsdp_holds_an_eighth_and_sends_the_textbook_bytes(model, batch_size):
    task = LARGE[model]()
    program = compiled(task, batch_size, fsdp=8)
    leaves = jax.tree.leaves(task.state)
    held = sum(np.prod(port.shard.shape) for port in program.parameters[: len(leaves)])
    assert held / sum(x.size for x in leaves) == pytest.approx(1 / 8, rel=0.02)
    sent = sum(link.bytes for link in program.parts[0].links) / 8
    assert 0.6 < sent / (3 * 7 / 8 * task.parameter_bytes) < 1.05


@pytest.mark.slow
def test_fsdp_fits_where_the_weights_alone_would_not(small_chip):
    task = training.transformer(4, 1024)
    assert compiled(task, 8, small_chip, fsdp=8).memory.peak_bytes < 2**27 < task.parameter_bytes


@pytest.mark.parametrize("options", [{}, {"scanned": True}, {"fused": True}], ids=str)
def test_tp_takes_four_all_reduces_a_layer_and_moves_no_weights(options):
    collectives = (
        compiled(training.transformer(3, 256, **options), 2, tensor=8).parts[0].collectives
    )
    assert sum(each.count for each in collectives if each.op == "all_reduce") == 4 * 3
    assert max(each.bytes for each in collectives) == 2 * 8 * 256 * 4  # One activation.


def variant(layer, shapes, feed=lambda batch, key: batch, optimizer=None):
    """Two of `layer` in a row, on sequences of 8 by 256."""
    parameters = [weights(**shapes) for _ in range(2)]

    def loss(parameters, batch, key):
        return (layer(layer(feed(batch, key), parameters[0]), parameters[1]) ** 2).mean()

    return training.task(loss, parameters, normal(8, 8, 256), optimizer or optax.sgd(0.1))


def feed_forward(x, layer):
    return jnp.tanh(x @ layer["up"]) @ layer["down"]


def attention(x, layer):
    q, k, v = ((x @ layer[name]).reshape(*x.shape[:2], -1, 32) for name in "qkv")
    return x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ layer["o"]


WIDE = {"up": (256, 1024), "down": (1024, 256)}


@pytest.mark.parametrize(
    "options",
    [
        {"layer": jax.checkpoint(feed_forward)},
        {"feed": lambda batch, key: jax.random.normal(key, batch.shape)},
        {"feed": lambda batch, key: batch.swapaxes(0, 1).reshape(-1, 256)},
    ],
    ids=["remat", "noise", "time-major"],
)
def test_fsdp_sends_no_more_for_unusual_steps(options):
    task = variant(**{"layer": feed_forward, "shapes": WIDE} | options)
    sent = sum(link.bytes for link in compiled(task, 1024, fsdp=8).parts[0].links) / 8
    assert 0.6 < sent / (3 * 7 / 8 * task.parameter_bytes) < 1.2


@pytest.mark.parametrize(("width", "optimizer"), [(32, None), (256, optax.contrib.muon(0.1))])
def test_tp_splits_heads_that_share_a_key_and_under_muon(width, optimizer):
    shapes = {"q": (256, 256), "k": (256, width), "v": (256, width), "o": (256, 256)}
    layout = compiled(variant(attention, shapes, optimizer=optimizer), 2, tensor=8).layout
    assert (layout.pairs, layout.split_pairs) == (2, 2)


def specs(job):
    return {array.path: array.spec for array in job.report().sharding.arrays}


def test_tp_pairs_columns_with_rows_and_the_optimiser_follows(service):
    job = training.mlp().submit(service, strategy="tp", steps=1)
    found, column, row = specs(job), [[], ["tensor"]], [["tensor"], []]
    assert [found[f"params/{name}/w"] for name in "dacb"] == [column, row, column, row]
    assert [found[f"params/{name}/b"] for name in "da"] == [[["tensor"]], [[]]]
    assert all(
        found[f"opt/0/trace/{path[7:]}"] == found[path] for path in found if "params" in path
    )
    assert {each.op for each in job.report().programs[0].collectives} == {"all_reduce"}


def test_rules_override_single_arrays(service, highest):
    task = training.mlp()
    rules = {"params/d/w": P("tensor", ("data", "fsdp")), r"params/[ab]/w$": None}
    job = task.submit(service, strategy=MESH, rules=rules)
    found = specs(job)
    assert found["params/d/w"] == found["opt/0/trace/d/w"] == [["tensor"], ["data", "fsdp"]]
    assert found["params/a/w"] == found["opt/0/trace/b/w"] == [[], []]
    assert found["params/c/w"] == [["fsdp"], ["tensor"]]
    assert_close(job.result()["params"], task.on_cpu()[0]["params"])


@pytest.mark.slow
def test_auto_takes_what_fits_when_dp_does_not(small_service):
    task = training.mlp((1024,) * 9, examples=16)
    with pytest.raises(podsim.PodsimError, match=r"does not fit.*data=8.*64\.00 MiB.*'auto'"):
        task.submit(small_service, strategy="dp")
    job = task.submit(small_service, steps=1, strategy="auto")
    assert np.isfinite(training.losses(job)).all()
    best, *losers = job.report().sharding.candidates
    assert (best.chosen, best.fits, best.seconds) == (True, True, job.report().programs[0].seconds)
    assert all(each.seconds >= best.seconds for each in losers if each.fits)
    (dp,) = (each for each in losers if each.mesh["data"] == 8)
    assert not dp.fits
    assert dp.verdict in str(job.report())
