"""podsim's speed beside its peers': `python benchmarks/speed.py [PART ...]`.

Each pair is timed in turns, so that both see the same machine, and the ratio is that of the
medians. Times are wall-clock. The all-reduce's peer needs PyTorch: `pip install '.[peers]'`.
"""

import argparse
import contextlib
import functools
import importlib.util
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
import steps
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from steps import mesh_of, timed
from targets import Targets

import podsim

MEMBERS, TURNS = 8, 7

# The last of each is the most that podsim may take of its peer's time.
STEPS = {
    "step in f32": (functools.partial(steps.trainer, dtype="float32"), 0.8),
    "step in bf16": (functools.partial(steps.trainer, dtype="bfloat16"), 0.9),
    "a CNN's step": (steps.cnn, 1.2),
    "a decode loop": (steps.decoder, 1.2),
    "the demo's step": (steps.demo, 1.2),
}
SCALES = {32: (32, 1.5), 64: (128, math.inf), 128: (128, math.inf)}  # By chips, with the sequences.
ALL_REDUCES = {  # By transport, with the bytes on each member.
    "auto": [(4 << 10, 1.0), (1 << 20, 1.0), (16 << 20, 0.4), (64 << 20, 0.4)],
    "grpc": [(64 << 20, 1.5)],
}

ADDITION = """
import jax, numpy as np
rows = jax.NamedSharding(jax.make_mesh((8,), ("all",)), jax.P("all"))
x = jax.device_put(np.arange(8), rows)
assert (x + x).tolist() == list(range(0, 16, 2))
"""


def compare(targets, name, most, ours, theirs, turns=TURNS):
    """Each function does the work, and returns its seconds. The first two turns warm up."""
    pairs = [(ours(), theirs()) for _ in range(2 + turns)][2:]
    own, other = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    targets.check(name, own / other, most, "x", f"({own:.1f} ms against {other:.1f} ms)")


def training(targets):
    with podsim.launch("v5e-8").attach():
        for name, (work, most) in STEPS.items():
            compare(targets, f"{name}, to 8 CPU devices", most, work("tpu"), work("cpu"))


def serve_steps(pipe, chips, sequences):
    """Asked for its memory, it gives the MiB of a chip, counting a shared page once in all."""
    with podsim.launch(f"v5e-{chips}") as pod:
        status = pod._client.status()
        processes = [psutil.Process(chip.process_id) for chip in status.chips]
        pod.attach()
        step = steps.trainer("tpu", "float32", sequences)
        for request in iter(pipe.recv, None):
            if request == "memory":
                usages = (process.memory_full_info() for process in processes)
                pipe.send(statistics.mean(getattr(x, "pss", x.uss) for x in usages) / 2**20)
            else:
                pipe.send(step())


def scaling(targets):
    with podsim.launch("v5e-8").attach():
        for chips, (sequences, most) in SCALES.items():
            with workers(serve_steps, [(chips, sequences)]) as ask:
                idle, small = ask("memory"), steps.trainer("tpu", "float32", sequences)
                name, large = f"step on {chips} chips, to 8 chips", functools.partial(ask, "step")
                compare(targets, name, most, large, small, turns=3 if chips > 32 else TURNS)
                note = f"({ask('memory'):.0f} with that step's arrays)"
                targets.check(f"memory of each of {chips} chips", idle, 60, "MiB", note)


def starting(targets):
    """The cache of compiled programs is empty each time."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "add.py")).write_text(ADDITION)

        def run(*command, **variables):
            environment = {**os.environ, "PODSIM_CACHE_DIR": "", **variables}
            command = [sys.executable, *command, script]
            return timed(
                lambda: subprocess.run(
                    command, env=environment, check=True, stderr=subprocess.DEVNULL
                )
            )

        ours = functools.partial(run, "-m", "podsim", "run", "--slice", "v5e-8")
        theirs = functools.partial(run, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
        compare(targets, "a script that adds, to 8 CPU devices", 6, ours, theirs, turns=3)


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


PARTS = {"training": training, "scaling": scaling, "all-reduce": all_reduce, "start": starting}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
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
