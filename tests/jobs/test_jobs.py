"""Submitting, watching, cancelling and resuming."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import linen, nnx
from flax.training import train_state

import podsim
import training
from chip_worker.hardware import generations
from helpers import ROOT, assert_close, buffers, eventually, normal
from pod_proto import pod_pb2
from podsim._sdk import submission


def test_batches_come_in_shuffled_epochs(service):
    def members(seed):
        job = training.counter(24).submit(service, steps=6, batch_size=8, seed=seed, strategy="dp")
        return [int(update.metrics["members"]) for update in job.watch()]

    first = members(seed=1)
    assert sum(first[:3]) == sum(first[3:]) == 2**24 - 1
    assert all(each.bit_count() == 8 for each in first)
    assert first[:3] != first[3:]
    assert members(seed=1) == first != members(seed=2)


@pytest.mark.slow
def test_a_job_outlives_its_client_and_is_watched_again(service):
    script = f"""
import os, podsim, training
job = training.counter().submit(podsim.connect({service.address!r}), steps=30, name="orphan")
print(job.id, flush=True)
os._exit(0)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/support")}
    job_id = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    job = service.job(job_id.strip())
    assert [update.step for update in job.watch()] == list(range(1, 31))
    assert training.losses(job) == list(range(30))
    assert job.result() == {"state": 30}
    status = job.status()
    assert (status.name, status.state, status.step, status.error) == (
        "orphan",
        "succeeded",
        30,
        None,
    )
    assert job.report().programs[0].executions == 30


@pytest.mark.slow
def test_states_of_flax_come_back_as_they_were(service, highest):
    with jax.default_device(jax.devices("cpu")[0]):
        dense, data = linen.Dense(16), normal(16, 8)
        parameters = dense.init(jax.random.key(0), data)
        old = train_state.TrainState.create(
            apply_fn=dense.apply, params=parameters, tx=optax.sgd(0.1)
        )
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        graph, new = nnx.split((model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)))

    def step(state, batch):
        model, optimizer = nnx.merge(graph, state[1])
        hidden = state[0].apply_fn(state[0].params, batch)
        loss, gradients = nnx.value_and_grad(lambda model: (model(hidden) ** 2).mean())(model)
        optimizer.update(model, gradients)
        shrunk = state[0].apply_gradients(grads=state[0].params)
        return (shrunk, nnx.state((model, optimizer))), {"loss": loss}

    task = training.Task(step, (old, new), data)
    job = task.submit(service, strategy="fsdp")
    np.testing.assert_allclose(training.losses(job), task.on_cpu()[1], rtol=1e-4)
    for result in (job.result(), service.job(job.id).result(like=task.state)):
        assert jax.tree.structure(result) == jax.tree.structure(task.state)
        assert (result[0].step, type(result[0].params["params"]["kernel"])) == (4, np.ndarray)


def test_mapped_strided_and_wide_arrays_arrive_whole(service, tmp_path):
    np.save(tmp_path / "x.npy", normal(16, 40_000, dtype=np.float64))
    data = {"mapped": np.load(tmp_path / "x.npy", "r"), "rows": normal(300_000, 16).T[::-1]}

    def step(state, batch):
        return jax.tree.map(lambda x: x.max(0), batch), {}

    expected = jax.tree.map(lambda x: x.max(0).astype("f4"), data)
    job = service.submit(step, jax.tree.map(np.zeros_like, expected), data, steps=1, batch_size=16)
    assert_close(job.result(), expected, 0)
    left = {each.name for each in Path(job.status().checkpoints[0]).parent.iterdir()}
    assert left == {"step-0000000001.safetensors", "trace"}


def test_a_step_may_close_over_large_arrays(service):
    table = normal(16, 512)
    shift = jax.jit(lambda x: x + table)
    with jax.default_device(jax.devices("cpu")[0]):
        shift(table)  # JAX has seen it already.
    task = training.Task(lambda state, batch: (shift(state) * table, {}), table, np.zeros(16))
    assert_close(task.submit(service, steps=1, strategy="fsdp").result(), 2 * table**2)


def test_checkpoints_open_without_podsim(service):
    import orbax.checkpoint.experimental.v1 as orbax

    state = {"a": [normal(64, 256)], "b": normal(8, dtype=ml_dtypes.bfloat16), "n": 0}
    task = training.Task(
        lambda s, batch: (jax.tree.map(lambda x: x + 1, s), {}), state, np.zeros(16)
    )
    job = task.submit(service, steps=7, checkpoint_every=2, strategy="fsdp")
    result, files = job.result(), job.status().checkpoints
    assert [safetensors.numpy.load_file(file)["n"] for file in files] == [6, 7]
    expected = {"a/0": result["a"][0], "b": result["b"], "n": result["n"]}
    assert_close(safetensors.numpy.load_file(files[-1]), expected, 0)
    with orbax.Context(checkpoint_layout=orbax.options.CheckpointLayout.SAFETENSORS):
        assert_close(orbax.load(files[-1]), expected, 0)


@pytest.mark.slow
def test_a_cancelled_job_resumes_on_another_slice_and_strategy(service, small_service, highest):
    task = training.mlp()
    first = task.submit(service, steps=10**6, strategy="fsdp")
    waiting = task.submit(service, strategy="dp")
    next(first.watch())
    assert (first.status().state, waiting.status().state) == ("running", "queued")
    waiting.cancel()
    first.cancel()
    assert (first.status().state, waiting.status().state) == ("cancelled", "cancelled")
    assert training.losses(waiting) == []
    with pytest.raises(podsim.PodsimError, match="was cancelled"):
        first.result()
    with pytest.raises(podsim.PodsimError, match="no checkpoint"):
        task.submit(service, resume_from=waiting)

    done = first.status().step
    expected = task.on_cpu(done + 2)[1]
    for pod, source in (
        (small_service, first),
        (service, first.id),
        (service, first.status().checkpoints[-1]),
    ):
        second = task.submit(pod, steps=done + 2, strategy="tp", resume_from=source)
        assert [update.step for update in second.watch()] == [done + 1, done + 2]
        joined = training.losses(first) + training.losses(second)
        np.testing.assert_allclose(joined, expected, rtol=1e-4)
    with pytest.raises(podsim.PodsimError, match=f"has made {done} steps"):
        task.submit(service, steps=done, resume_from=first)
    with pytest.raises(podsim.PodsimError, match=r"params/d/w is float32\[32,64\] in `state`"):
        training.mlp((32, 64, 128, 256, 8)).submit(service, resume_from=first)


def test_a_step_that_never_ends_can_be_cancelled(service):
    def spin(state, batch):
        return jax.lax.while_loop(lambda x: x >= 0, jnp.abs, state), {}

    used, held = service._client.memory(0).used_bytes, buffers(service)
    job = service.submit(spin, 1.0, np.zeros(8), steps=1, batch_size=8, strategy="dp")
    eventually(lambda: service._client.status().chips[0].devices[0].run)
    job.cancel()
    assert (job.status().state, service._client.memory(0).used_bytes) == ("cancelled", used)
    eventually(lambda: buffers(service) <= held)
    assert training.counter().submit(service).result() == 4


def foreign(x):
    return jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def changed(change):
    task = training.mlp()
    return {"step": lambda state, batch: change(*task.step(state, batch))}


REFUSALS = [
    (changed(lambda s, m: ({**s, "extra": 1}, m)), r"output state differs.*extra is absent going"),
    (changed(lambda s, m: ({**s, "key": 1.0}, m)), r"key is key<fry>\[\] going in and float32"),
    (changed(lambda s, m: ({**s, "opt": list(s["opt"])}, m)), "output state differs"),
    (changed(lambda s, m: s), r"must return \(state, metrics\)"),
    (changed(lambda s, m: (s, {"all": jnp.ones(3)})), r"'all' is float32\[3\].*scalar"),
    (changed(lambda s, m: (s, {"x": foreign(m["loss"])})), "my_kernel.*test_jobs.py"),
    (changed(lambda s, m: (s, jax.debug.print("{}", m["loss"]))), "host callback"),
    ({"batch_size": 30}, "batch_size=30 does not divide among 8 devices. Use 24 or 32"),
    ({"batch_size": 48}, "only 40 examples"),
    ({"strategy": {"fsdp": 3}}, "fsdp=3 does not divide the 8 devices.*Use 2 or 4"),
    ({"strategy": {"fsdp": 2, "tensor": 2}}, "has 4 devices.*{'fsdp': 4, 'tensor': 2}"),
    ({"strategy": {"pipe": 8}}, "no axis 'pipe'"),
    ({"strategy": "zero"}, "no strategy 'zero'"),
    ({**vars(training.mlp((8, 12, 4))), "strategy": "tp"}, "tensor=8 divides none.*tensor=4"),
    ({**vars(training.mlp((8, 12))), "rules": {"b": ["data"]}}, "size of 12.*by 8.*8 or 16"),
    ({"rules": {"kernel": None}}, "'kernel' matches none of the paths key, opt/0"),
    ({"rules": {"b": (None, "data")}}, "has 2 dimensions"),
    ({"rules": {"w": ("model",)}}, "names model"),
    ({"data": {"x": normal(40, 32), "y": normal(39, 8)}}, "40 in x, 39 in y"),
    ({"data": {"x": normal(0, 32), "y": normal(0, 8)}}, "0 in x"),
    ({"data": {}}, "no data"),
    ({"data": [1, 2]}, "is a scalar"),
    ({"data": np.array(["a"])}, "must hold numbers"),
    ({"state": {"f": len}}, "f is a builtin_function_or_method"),
    ({"steps": 0}, "steps must be a whole number from 1"),
    ({"steps": 2.5}, "steps must be a whole number"),
    ({"steps": 10**10}, "to 1,000,000,000"),
    ({"name": "x" * 201}, "to 200, not 201"),
    ({"resume_from": "abc123"}, "no job 'abc123'"),
    ({"resume_from": __file__}, "is damaged"),
]


def assert_refused(pod, complaint, submit):
    folder = Path(pod._client.status().state_folder)
    before = len(pod.jobs()), set(folder.glob("jobs/*"))
    with pytest.raises(podsim.PodsimError, match=complaint):
        submit()
    assert len(pod.jobs()) == before[0]
    assert set(folder.glob("jobs/*")) == before[1]


@pytest.mark.parametrize(("change", "complaint"), REFUSALS, ids=[x for _, x in REFUSALS])
def test_a_bad_submission_is_refused_with_its_cause(service, change, complaint):
    options = vars(training.mlp()) | {"steps": 1, "batch_size": 16, "strategy": "dp"} | change
    assert_refused(service, complaint, lambda: service.submit(**options))


def test_a_model_that_cannot_fit_is_refused_before_it_is_sent(service):
    state = {"table": np.broadcast_to(np.float32(0), (2**18, 2**18))}
    task = training.Task(lambda state, batch: (state, {}), state, np.zeros(16))
    complaint = r"(?s)does not fit.*fsdp=8.*32\.00 GiB and has 15\.75 GiB.*from table"
    assert_refused(service, complaint, lambda: task.submit(service, strategy="auto"))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda first, rest: setattr(first, "module", first.module[:-40]), "corrupt"),
        (lambda first, rest: first.spec.metrics.append("more"), "corrupt"),
        (lambda first, rest: first.spec.state[0].type.shape.append(2), "corrupt"),
        (lambda first, rest: rest.pop(), "68 bytes, but 4 were sent"),
        (lambda first, rest: rest.append(pod_pb2.Submission(data=b"x")), "but 69 were sent"),
    ],
)
def test_a_corrupt_submission_is_refused(service, damage, complaint):
    task = training.counter()
    request = submission.Request(task.state, task.data)
    request.set_options("", "dp", None, steps=1, batch_size=8, checkpoint_every=1)
    request.export(task.step, generations()["v5e"])
    first, *rest = request.messages()
    damage(first, rest)
    client = service._client
    assert_refused(
        service, complaint, lambda: client.call(client.stub.Submit, iter([first, *rest]))
    )


def test_a_name_is_only_ever_text(service, tmp_path):
    for name in (f"{tmp_path}/x", "../" * 9 + "x", "'); DROP TABLE jobs; --", "\0\n\x1b[2J ü", ""):
        job = training.counter().submit(service, name=name, steps=1, strategy="dp")
        assert (job.result(), job.status().name) == (1, name)
        assert Path(job.status().checkpoints[0]).parent.name == job.id
    assert not list(tmp_path.iterdir())
    with pytest.raises(podsim.PodsimError, match="no job"):
        service.job(f"../jobs/{job.id}")


def test_twenty_clients_at_once_lose_no_job(service):
    def client(number):
        with podsim.connect(service.address) as pod:
            job = training.counter().submit(pod, name=f"crowd {number}", strategy="dp")
            if number % 3 == 0:
                job.cancel()
            return job.id, training.losses(job), job.status().state

    with concurrent.futures.ThreadPoolExecutor(20) as threads:
        outcomes = list(threads.map(client, range(20)))
    listed = {job.id: job.name for job in service.jobs()}
    for number, (job_id, losses, state) in enumerate(outcomes):
        assert listed[job_id] == f"crowd {number}"
        assert losses == [0, 1, 2, 3][: len(losses) if state == "cancelled" else 4]
        assert state == "succeeded" or (state == "cancelled" and number % 3 == 0)
