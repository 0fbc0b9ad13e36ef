"""podsim's speed beside its peers': `python benchmarks/speed.py [training] [scaling] [all-reduce]`.

Each pair is timed in turns, so that both see the same machine, and the ratio is that of the
medians. Times are wall-clock. The all-reduce's peer needs PyTorch: `pip install '.[peers]'`.
"""

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from targets import Targets

import podsim

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 256, 4, 256, 32, 128
MEMBERS, TURNS = 8, 7

# Bytes on each member, the transport, and the most that podsim may take of Gloo's time.
ALL_REDUCES = {
    "auto": [(4 << 10, 1.0), (1 << 20, 1.0), (16 << 20, 0.5), (64 << 20, 0.5)],
    "grpc": [(64 << 20, 3)],
}


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(targets, name, most, ours, theirs):
    """Each function does the work, and returns its seconds. The first two turns warm up."""
    turns = [(ours(), theirs()) for _ in range(2 + TURNS)][2:]
    own, other = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    targets.check(name, own / other, most, "x", f"({own:.1f} ms against {other:.1f} ms)")


def mesh_of(platform):
    return Mesh(np.array(jax.devices(platform)), ("all",), axis_types=(AxisType.Auto,))


def loss(mesh, dtype, weights, batch):
    def gathered(weight):
        return jax.lax.with_sharding_constraint(weight.astype(dtype), NamedSharding(mesh, P()))

    def normalize(x):
        return jax.nn.standardize(x.astype(np.float32)).astype(dtype)

    weights = jax.tree.map(gathered, weights)
    x = weights["tokens"][batch[:, :-1]] + weights["positions"]
    for layer in weights["layers"]:
        qkv = (normalize(x) @ layer["qkv"]).reshape(BATCH, LENGTH, 3, HEADS, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        scores = jnp.einsum("bqhf,bkhf->bhqk", q, k).astype(np.float32) * q.shape[-1] ** -0.5
        attention = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
        attended = jnp.einsum("bhqk,bkhf->bqhf", attention.astype(dtype), v)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normalize(x) @ layer["up"]) @ layer["down"]
    logits = (normalize(x) @ weights["head"]).astype(np.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def trainer(platform, dtype):
    """A function that makes one step of a fully sharded transformer with Adam, and times it."""
    mesh, optimizer, random = mesh_of(platform), optax.adam(1e-3), np.random.default_rng(0)

    def matrix(rows, columns):
        return random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        "tokens": matrix(VOCABULARY, WIDTH),
        "positions": matrix(LENGTH, WIDTH),
        "layers": [
            {name: matrix(a * WIDTH, b * WIDTH) for name, (a, b) in sides.items()}
            for _ in range(LAYERS)
        ],
        "head": matrix(WIDTH, VOCABULARY),
    }
    batch = random.integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32)
    empty = jax.eval_shape(optimizer.init, weights)
    arrays = (weights, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), empty)), batch
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*["all"][: x.ndim])), arrays)
    state, batch = jax.device_put(arrays, shardings)

    @functools.partial(jax.jit, out_shardings=(shardings[0], None), donate_argnums=0)
    def train_step(state, batch):
        weights, moments = state
        value, gradients = jax.value_and_grad(functools.partial(loss, mesh, dtype))(weights, batch)
        gradients = jax.lax.with_sharding_constraint(gradients, shardings[0][0])
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    def step():
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, batch))

    return functools.partial(timed, step)


def training(targets):
    with podsim.launch("v5e-8").attach():
        for dtype in ("float32", "bfloat16"):
            name = f"step in {dtype}, to 8 CPU devices"
            compare(targets, name, 1.3, trainer("tpu", dtype), trainer("cpu", dtype))


def serve_steps(pipe):
    with podsim.launch("v5e-32").attach():
        step = trainer("tpu", "float32")
        while pipe.recv():
            pipe.send(step())


def scaling(targets):
    with workers(serve_steps, [()]) as ask, podsim.launch("v5e-8").attach():
        small = trainer("tpu", "float32")
        compare(targets, "step on 32 chips, to 8 chips", 2.5, lambda: ask(True), small)


@contextlib.contextmanager
def workers(function, arguments):
    """Gives a function that sends each process a request, and returns the longest time."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in arguments]
    processes = [
        context.Process(target=function, args=(theirs, *each))
        for (_, theirs), each in zip(pipes, arguments, strict=True)
    ]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()  # So that its death ends a wait.

    def ask(request):
        for ours, _ in pipes:
            ours.send(request)
        return max(ours.recv() for ours, _ in pipes) if request else None

    try:
        yield ask
    finally:
        with contextlib.suppress(OSError):
            ask(None)
        for process in processes:
            process.join()


def serve_gloo(pipe, rank, meeting_file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    from torch import distributed

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{meeting_file}", world_size=MEMBERS, rank=rank)
    for size, repeats in iter(pipe.recv, None):
        x = torch.ones(size // 4)
        distributed.barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            distributed.all_reduce(x)
        pipe.send((time.perf_counter() - started) / repeats)
    distributed.destroy_process_group()


def all_reducer(size, repeats):
    """As on Gloo's side, the time is that of one in a run of all-reduces."""
    mesh = mesh_of("tpu")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("all"), out_specs=P("all"), check_vma=False)
    def program(x):
        return jax.lax.fori_loop(0, repeats, lambda _, x: jax.lax.psum(x, "all"), x)

    x = jnp.ones(MEMBERS * size // 4, device=NamedSharding(mesh, P("all")))
    if program(x).min() != float(MEMBERS) ** repeats:
        sys.exit(f"The all-reduce of {size} bytes gave a wrong sum.")
    return lambda: timed(lambda: program(x).block_until_ready()) / repeats


def all_reduce(targets):
    with (
        tempfile.TemporaryDirectory() as folder,
        workers(serve_gloo, [(rank, f"{folder}/meeting") for rank in range(MEMBERS)]) as ask,
    ):
        for transport, cases in ALL_REDUCES.items():
            with podsim.launch("v4-16", transport=transport).attach():
                for size, most in cases:
                    repeats = 20 if size <= 1 << 20 else 3
                    name = f"all-reduce, {size >> 10:,} KiB, {transport}, to Gloo"
                    gloo = functools.partial(ask, (size, repeats))
                    compare(targets, name, most, all_reducer(size, repeats), gloo)


PARTS = {"training": training, "scaling": scaling, "all-reduce": all_reduce}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="the default is all three")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}")
    jax.config.update("jax_num_cpu_devices", MEMBERS)
    targets = Targets()
    for part in parts:
        if part == "all-reduce" and not importlib.util.find_spec("torch"):
            sys.exit("The all-reduce is compared with PyTorch's. Run: pip install '.[peers]'")
        PARTS[part](targets)
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
