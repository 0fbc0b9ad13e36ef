"""How long estimates take, against their targets: `python benchmarks/estimating.py`."""

import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import psutil
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from targets import Targets

import podsim

WIDTH, HEADS, LENGTH, VOCABULARY = 9216, 72, 2048, 32768
COLUMNS, ROWS = ("fsdp", "tensor"), ("tensor", "fsdp")
LAYER = {
    "qkv": ((WIDTH, 3 * WIDTH), COLUMNS),
    "out": ((WIDTH, WIDTH), ROWS),
    "up": ((WIDTH, 4 * WIDTH), COLUMNS),
    "down": ((4 * WIDTH, WIDTH), ROWS),
}


def training_step(devices, layers, scanned):
    """A transformer's step with Adam, and the shapes of its arguments."""
    mesh = AbstractMesh((devices // 4, 4), ("fsdp", "tensor"), (AxisType.Auto,) * 2)

    def array(shape, spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def batched(x, *spec):
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P("fsdp", None, *spec)))

    @jax.checkpoint
    def block(x, layer):
        layer = jax.tree.map(lambda weight: weight.astype(x.dtype), layer)
        qkv = batched(jax.nn.standardize(x) @ layer["qkv"], "tensor")
        q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], HEADS, 3, -1), axis=3)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += batched(attended.reshape(x.shape) @ layer["out"])
        hidden = jax.nn.gelu(batched(jax.nn.standardize(x) @ layer["up"], "tensor"))
        return x + batched(hidden @ layer["down"]), None

    def loss(weights, tokens):
        x = batched(weights["embedding"].astype(jnp.bfloat16)[tokens])
        if scanned:
            x, _ = lax.scan(block, x, weights["layers"])
        for layer in () if scanned else weights["layers"]:
            x, _ = block(x, layer)
        logits = batched(x @ weights["embedding"].T, "tensor")
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    def step(weights, mean, variance, tokens):
        gradients = jax.grad(loss)(weights, tokens)
        mean = optax.tree.update_moment(gradients, mean, 0.9, 1)
        variance = optax.tree.update_moment(gradients, variance, 0.95, 2)
        moved = jax.tree.map(lambda w, m, v: w - m * lax.rsqrt(v + 1e-12), weights, mean, variance)
        return moved, mean, variance

    stack = [{name: array(*entry) for name, entry in LAYER.items()}] * layers
    if scanned:
        stack = {name: array((layers, *x), (None, *spec)) for name, (x, spec) in LAYER.items()}
    weights = {"embedding": array((VOCABULARY, WIDTH), ROWS), "layers": stack}
    shardings = (jax.tree.map(lambda weight: weight.sharding, weights),) * 3
    tokens = array((devices, LENGTH), ["fsdp"], jnp.int32)
    return jax.jit(step, out_shardings=shardings, donate_argnums=(0, 1, 2)), *[weights] * 3, tokens


def seconds(function, *arguments, slice):
    started = time.perf_counter()
    report = podsim.estimate(function, *arguments, slice=slice)
    assert report.programs[0].flops > 0
    return time.perf_counter() - started


def peak_mebibytes():
    """The sum of each process's own peak, which is at least the peak of the sum. Linux only."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        status = Path(f"/proc/{process.pid}/status").read_text()
        total += int(status.partition("VmHWM:")[2].split()[0]) / 1024
    return total


def main():
    targets = Targets()
    largest = 18432, 80, True
    first = seconds(*training_step(*largest), slice="tpu7x-18432")
    targets.check("80 layers on 9,216 chips, first call", first, 15, "s")
    targets.check("its memory, with the controller's", peak_mebibytes(), 1024, "MiB")
    many = seconds(*training_step(*largest), slice="tpu7x-18432")
    few = seconds(*training_step(16, 80, True), slice="tpu7x-16")
    targets.check("9,216 chips against 8", many / few, 3, "x", f"({many:.2f} s, {few:.2f} s)")
    shallow, deep = (seconds(*training_step(16, n, False), slice="tpu7x-16") for n in (8, 80))
    targets.check(
        "80 unrolled layers against 8", deep / shallow, 12, "x", f"({deep:.1f} s, {shallow:.1f} s)"
    )
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    targets.check("one matmul", seconds(jnp.dot, x, x, slice="v5e-1"), 0.2, "s")
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
