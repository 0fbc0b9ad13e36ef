"""Fine-tunes a pretrained GPT-2, with its weights and optimiser state split over every device.

This is ordinary JAX and Optax. It also needs `pip install huggingface-hub tokenizers`.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tokenizers import Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]

# The settings that `predict` implements, which are GPT-2's defaults.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load(model):
    """The configuration, weights and tokenizer from a folder, or else from the hub."""
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=FILES))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    config = json.loads((folder / "config.json").read_text("utf-8-sig"))
    for name, value in ASSUMED.items():
        if config.get(name, value) != value:
            raise ValueError(f"its {name} is {config[name]!r}, and this example needs {value!r}")
    weights = {
        name.removeprefix("transformer."): array.astype(np.float32)
        for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items()
        if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight"))  # Masks, and a copy.
    }
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    return config, weights, tokenizer


def make_mesh():
    return jax.make_mesh((jax.device_count(),), ("fsdp",), axis_types=(AxisType.Auto,))


def split(mesh, array):
    """Along the last axis, since the vocabulary's 50,257 rows divide by next to nothing."""
    return NamedSharding(mesh, P(*[None] * (array.ndim - 1), "fsdp") if array.ndim else P())


def predict(config, mesh, weights, tokens):
    def whole(name):
        return jax.lax.with_sharding_constraint(weights[name], NamedSharding(mesh, P()))

    def by_batch(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("fsdp")))

    def linear(name, x):
        return by_batch(x @ whole(f"{name}.weight") + whole(f"{name}.bias"))

    def normalize(name, x):
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_epsilon"])
        return x * whole(f"{name}.weight") + whole(f"{name}.bias")

    batch, length = tokens.shape
    embedding = whole("wte.weight")
    x = by_batch(embedding[tokens] + whole("wpe.weight")[:length])  # [batch, length, width]
    for layer in (f"h.{number}" for number in range(config["n_layer"])):
        qkv = linear(f"{layer}.attn.c_attn", normalize(f"{layer}.ln_1", x))
        q, k, v = jnp.unstack(qkv.reshape(batch, length, 3, config["n_head"], -1), axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = linear(f"{layer}.mlp.c_fc", normalize(f"{layer}.ln_2", x))
        x += linear(f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return by_batch(normalize("ln_f", x) @ embedding.T)  # [batch, length, vocabulary]


def train_step(config, mesh, optimizer, weights, state, batch):
    def loss(weights):
        logits = predict(config, mesh, weights, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    shardings = jax.tree.map(functools.partial(split, mesh), weights)
    gradients = jax.lax.with_sharding_constraint(gradients, shardings)  # A reduce-scatter.
    updates, state = optimizer.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, value


def read_inputs():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a text file (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8, help="sequences in each step")
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--save", type=Path, help="a safetensors file for the tuned weights")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.length) < 1:
        parser.error("--steps, --batch and --length must be positive")
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"there is no folder {arguments.save.parent} to save in")
    try:
        text = arguments.data.read_text("utf-8-sig", "replace") if arguments.data else None
    except OSError as error:
        parser.error(f"cannot read {arguments.data}: {error.strerror}")
    try:
        config, weights, tokenizer = load(arguments.model)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        parser.error(f"cannot load {arguments.model}: {error}")
    text = " ".join(" ".join(topics.values()).split()) if text is None else text
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if arguments.length > (longest := min(config["n_positions"], len(tokens) - 1)):
        parser.error(f"this model and text allow a --length of {max(longest, 0)} at most")
    if config["n_embd"] % (count := jax.device_count()) or arguments.batch % count:
        width = config["n_embd"]
        parser.error(
            f"{count} devices must divide the width, {width}, and --batch {arguments.batch}"
        )
    return arguments, config, weights, tokens


def main():
    arguments, config, weights, tokens = read_inputs()
    mesh, optimizer = make_mesh(), optax.adamw(5e-5)
    shapes = weights, jax.eval_shape(optimizer.init, weights)
    shardings = jax.tree.map(functools.partial(split, mesh), shapes)
    weights = jax.device_put(weights, shardings[0])
    state = jax.jit(optimizer.init, out_shardings=shardings[1])(weights)
    step = jax.jit(
        functools.partial(train_step, config, mesh, optimizer),
        out_shardings=(*shardings, None),
        donate_argnums=(0, 1),
    )

    size = sum(weight.size for weight in weights.values())
    print(
        f"{size:,} weights on {mesh.size} x {jax.devices()[0].device_kind}, {len(tokens):,} tokens"
    )
    random, started = np.random.default_rng(0), time.monotonic()
    for number in range(1, arguments.steps + 1):
        starts = random.integers(len(tokens) - arguments.length, size=(arguments.batch, 1))
        batch = tokens[starts + np.arange(arguments.length + 1)]
        batch = jax.device_put(batch, NamedSharding(mesh, P("fsdp")))
        weights, state, loss = step(weights, state, batch)
        progress = f"step {number:3}/{arguments.steps}  loss {float(loss):.3f}"
        print(f"{progress}  {time.monotonic() - started:3.0f} s wall-clock", flush=True)
    if arguments.save:
        safetensors.numpy.save_file(jax.device_get(weights), arguments.save)


if __name__ == "__main__":
    main()
