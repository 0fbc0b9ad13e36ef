"""Trains a small recommender whose tables live on the SparseCores, and checks it on the CPU.

This is ordinary JAX, for v5p, v6e or tpu7x. It also needs `pip install jax-tpu-embedding`.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from jax_tpu_embedding.sparsecore.utils import utils

BATCH, WIDTH, RATE, FIRST_SQUARES = 256, 16, 5.0, 0.1
ROWS = {"films": 2048, "users": 1024}
FEATURES = {"film": ("films", 1), "history": ("films", 6), "user": ("users", 1)}  # Table, ids.

OPTIMIZERS = {
    "sgd": embedding_spec.SGDOptimizerSpec(RATE),
    "adagrad": embedding_spec.AdagradOptimizerSpec(RATE, FIRST_SQUARES),
}


def batch_of(step):
    """A few ids are far commoner than the rest. A user likes a film of the same parity."""
    random = np.random.default_rng(step)
    ids = {
        name: (ROWS[table] * random.random((BATCH, count)) ** 4).astype(np.int32)
        for name, (table, count) in FEATURES.items()
    }
    return ids, (ids["film"][:, 0] % 2 == ids["user"][:, 0] % 2).astype(np.float32)


def first_tables():
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.3, (n, WIDTH)).astype(np.float32) for name, n in ROWS.items()}


def loss_of(vectors, liked):
    scores = ((vectors["user"] + jnp.tanh(vectors["history"])) * vectors["film"]).sum(-1)
    return (jax.nn.softplus(scores) - liked * scores).mean()


def train_on_sparse_cores(optimizer, steps):
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    cores, rows = utils.num_sparsecores_per_device(), NamedSharding(mesh, P("devices"))
    where = {"global_device_count": mesh.size, "num_sc_per_device": cores}
    tables = {
        name: embedding_spec.TableSpec(
            name=name,
            vocabulary_size=count,
            embedding_dim=WIDTH,
            initializer=jax.nn.initializers.zeros,
            optimizer=OPTIMIZERS[optimizer],
            combiner="sum",
        )
        for name, count in ROWS.items()
    }
    specs = {
        name: embedding_spec.FeatureSpec(
            name=name,
            table_spec=tables[table],
            input_shape=(BATCH, count),
            output_shape=(BATCH, WIDTH),
        )
        for name, (table, count) in FEATURES.items()
    }
    embedding.prepare_feature_specs_for_training(specs, **where)

    def variables(name, table):
        shards = utils.shard_emb_table(table, num_devices=mesh.size, num_sc_per_device=cores)
        shards = shards.reshape(table.shape)
        slots = jax.tree.map(
            lambda initialize: initialize(jax.random.key(0), table.shape),
            tables[name].optimizer.slot_variables_initializers(),
        )
        return jax.device_put(embedding.EmbeddingVariables(shards, slots), rows)

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=rows.spec, out_specs=(rows.spec, P()), check_vma=False)
    def train_step(state, inputs, liked):
        vectors = embedding.tpu_sparse_dense_matmul(inputs, state, specs, **where)
        loss, gradients = jax.value_and_grad(lambda x: loss_of(x, liked) / mesh.size)(vectors)
        state = embedding.tpu_sparse_dense_matmul_grad(gradients, inputs, state, specs, **where)
        return state, jax.lax.psum(loss, "devices")

    state = {name: variables(name, table) for name, table in first_tables().items()}
    for step in range(1, steps + 1):
        ids, liked = batch_of(step)
        weights = {name: np.ones(each.shape, np.float32) for name, each in ids.items()}
        inputs, _ = embedding.preprocess_sparse_dense_matmul_input(
            ids, weights, specs, local_device_count=mesh.size, batch_number=step, **where
        )
        state, loss = train_step(state, *jax.device_put((inputs, liked), rows))
        print(f"step {step}: loss {float(loss):.4f}")
    shards = {name: np.asarray(x.table).reshape(mesh.size, -1, WIDTH) for name, x in state.items()}
    return {name: utils.unshard_emb_table(each, cores) for name, each in shards.items()}


def train_densely(optimizer, steps):
    """The same, with plain indexing."""

    def dense_loss(tables, ids, liked):
        vectors = {name: tables[table][ids[name]].sum(1) for name, (table, _) in FEATURES.items()}
        return loss_of(vectors, liked)

    tables, squares = first_tables(), dict.fromkeys(ROWS, FIRST_SQUARES)
    gradients_of = jax.jit(jax.grad(dense_loss))
    for step in range(1, steps + 1):
        with jax.default_device(jax.devices("cpu")[0]):
            gradients = jax.device_get(gradients_of(tables, *batch_of(step)))
        for name, gradient in gradients.items():
            squares[name] = squares[name] + gradient**2
            scale = squares[name] ** -0.5 if optimizer == "adagrad" else 1
            tables[name] = tables[name] - RATE * scale * gradient
    return tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    found = train_on_sparse_cores(options.optimizer, options.steps)
    dense, first = train_densely(options.optimizer, options.steps), first_tables()
    for name, table in found.items():
        moved, apart = (np.abs(table - other[name]).max() for other in (first, dense))
        print(f"{name} moved by up to {moved:.2f}, and are within {apart:.0e} of the CPU's")


if __name__ == "__main__":
    main()
