"""jax-tpu-embedding on a real pod, against plain indexing in NumPy."""

import dataclasses
import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import podsim
from compiling import GIB, array, mesh_of
from helpers import ROOT, assert_close, make_mesh, normal, reported, traffic_of

embedding = pytest.importorskip("jax_tpu_embedding.sparsecore.lib.nn.embedding")
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec  # noqa: E402
from jax_tpu_embedding.sparsecore.utils import utils  # noqa: E402

DEVICES, CORES = 4, 2
SPLIT = jax.P("all")


@pytest.fixture
def pod(pods):
    return pods("tpu7x:2x1x1").attach()


@dataclasses.dataclass
class Table:
    """With two features, which the library stacks."""

    rows: int = 512
    width: int = 8
    batch: int = 32
    optimizer: object = embedding_spec.SGDOptimizerSpec(0.5)
    limits: tuple = (64, 64)
    devices: int = DEVICES
    cores: int = CORES
    minibatching: bool = False
    quantization: object = None

    def __post_init__(self):
        table = embedding_spec.TableSpec(
            name="t",
            vocabulary_size=self.rows,
            embedding_dim=self.width,
            initializer=jax.nn.initializers.zeros,
            optimizer=self.optimizer,
            combiner="sum",
            max_ids_per_partition=self.limits[0],
            max_unique_ids_per_partition=self.limits[1],
            quantization_config=self.quantization,
        )
        shapes = {"input_shape": (self.batch, 3), "output_shape": (self.batch, self.width)}
        self.specs = [embedding_spec.FeatureSpec(name=x, table_spec=table, **shapes) for x in "ab"]
        self.where = {"global_device_count": self.devices, "num_sc_per_device": self.cores}
        embedding.prepare_feature_specs_for_training(self.specs, **self.where)
        self.where["enable_minibatching"] = self.minibatching

    def inputs(self, ids, gains=None):
        gains = np.ones(ids.shape, np.float32) if gains is None else gains
        return embedding.preprocess_sparse_dense_matmul_input(
            list(ids), list(gains), self.specs, self.devices, batch_number=1, **self.where
        )[0]

    def state(self, values):
        shards = utils.shard_emb_table(values, num_devices=DEVICES, num_sc_per_device=CORES)
        slots = jax.tree.map(
            lambda initialize: np.array(initialize(jax.random.key(0), values.shape)),
            self.optimizer.slot_variables_initializers(),
        )
        return {"t": embedding.EmbeddingVariables(shards.reshape(values.shape), slots)}

    def look_up(self, inputs, state, **options):
        return embedding.tpu_sparse_dense_matmul(inputs, state, self.specs, **self.where, **options)

    def update(self, gradients, inputs, state, **options):
        return embedding.tpu_sparse_dense_matmul_grad(
            list(gradients), inputs, state, self.specs, **self.where, **options
        )


def on_each_device(function, mesh=None, **options):
    mesh = mesh or make_mesh(all=DEVICES)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False)
    return jax.jit(mapped, **options)


def values_of(state):
    table = np.asarray(state["t"].table)
    return utils.unshard_emb_table(table.reshape(DEVICES, -1, table.shape[1]), CORES)


def random_ids(table, most=None):
    return np.random.default_rng(0).integers(0, most or table.rows, (2, table.batch, 3), np.int32)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_the_recommenders_tables_match_a_dense_lookup_after_ten_steps(pod, optimizer):
    example = runpy.run_path(str(ROOT / "examples/train_recommender.py"))
    found = example["train_on_sparse_cores"](optimizer, 10)
    assert_close(found, example["train_densely"](optimizer, 10))
    assert all(np.abs(found[x] - y).max() > 0.1 for x, y in example["first_tables"]().items())


@pytest.mark.parametrize("minibatching", [False, True])
@pytest.mark.parametrize("stacks_by_a_call", [False, True])
def test_weighted_ids_are_looked_up_and_updated(pod, minibatching, stacks_by_a_call):
    table = Table(minibatching=minibatching, limits=(3, 3) if minibatching else (64, 64))
    values, ids, gains = normal(512, 8), random_ids(table), normal(2, 32, 3)
    inputs, gradients = table.inputs(ids, gains), normal(2, 32, 8)
    assert (inputs.num_minibatches[0] > 1) == minibatching

    def step(gradients, inputs, state):
        found = table.look_up(inputs, state, use_activation_unstack_primitive=stacks_by_a_call)
        stacking = {"use_gradient_stacking_primitive": stacks_by_a_call}
        return found, table.update(gradients, inputs, state, **stacking)

    found, state = on_each_device(step)(list(gradients), inputs, table.state(values))
    assert_close(np.stack(found), (values[ids] * gains[..., None]).sum(2))
    np.subtract.at(values, ids, 0.5 * gains[..., None] * gradients[:, :, None])
    assert_close(values_of(state), values)


def test_adam_sees_only_the_rows_that_were_looked_up(pod):
    table = Table(optimizer=embedding_spec.AdamOptimizerSpec(0.1))
    values, ids = normal(512, 8), random_ids(table, 40)
    state = table.state(values)
    state["t"].slot[0][...] = 1  # With momentum, a row would move even without a gradient.
    state = on_each_device(table.update)(list(normal(2, 32, 8)), table.inputs(ids), state)
    assert np.flatnonzero((values_of(state) != values).any(1)).tolist() == np.unique(ids).tolist()


def test_a_quantised_table_is_read_at_its_nearest_levels(pod):
    levels = embedding_spec.QuantizationConfig(min_value=-1.0, max_value=1.0, num_buckets=5)
    table = Table(quantization=levels)
    values, ids = normal(512, 8), random_ids(table)
    found = on_each_device(table.look_up)(table.inputs(ids), table.state(values))
    assert_close(np.stack(found), (np.round(2 * values.clip(-1, 1)) / 2)[ids].sum(2))


def test_links_carry_what_is_reported_and_a_repeated_id_only_once(pod):
    table, seconds, sent = Table(limits=(256, 64), batch=256), [], []
    for name, ids in (("spread", random_ids(table)), ("repeated", random_ids(table, 8))):
        function = functools.wraps(table.look_up)(lambda *given: table.look_up(*given))
        function.__name__ = name
        arguments = table.inputs(ids), table.state(normal(512, 8))
        counted = traffic_of(pod, functools.partial(on_each_device(function), *arguments))
        program = reported(pod, name)
        assert {(x.chip, x.neighbour): x.bytes for x in program.links} == counted
        assert [x.op for x in program.collectives] == ["embedding_lookup"]
        assert not program.assumptions
        seconds.append(sum(x.seconds for x in program.kernels if x.unit == "sparsecore"))
        sent.append(counted[0, 1])
    # Four SparseCores ask for the other chip's four rows, and give their own to four.
    assert sent[1] == 4 * 4 * (4 + 8 * 4) < sent[0] / 10
    assert seconds[0] > seconds[1] > 0


@pytest.mark.parametrize(
    ("limits", "complaint"),
    [
        ((8, 64), r"has \d+ ids for shard \d .* max_ids_per_partition is 8"),
        ((64, 2), r"has \d+ distinct ids for shard \d .* max_unique_ids_per_partition is 2"),
    ],
)
def test_too_many_ids_for_a_partition_are_explained(pod, limits, complaint):
    roomy, tight = Table(), Table(limits=limits)
    inputs = roomy.inputs(8 * random_ids(roomy, 64))  # All are of one shard.
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"test_embeddings.py.*{complaint}"):
        jax.block_until_ready(on_each_device(tight.look_up)(inputs, roomy.state(normal(512, 8))))


def test_an_id_beyond_the_table_is_explained(pod):
    table = Table()
    arguments = table.inputs(random_ids(table) + 512), table.state(normal(512, 8))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"names row \d+ of 64"):
        jax.block_until_ready(on_each_device(table.look_up)(*arguments))


def estimate(table, function, *more, slice="tpu7x:2x1x1", **options):
    mesh = mesh_of(all=table.devices)
    ids = np.zeros((2, table.batch, 3), np.int32) + np.arange(table.batch, dtype="i4")[:, None]
    rows = jax.NamedSharding(mesh, SPLIT)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=rows),
        table.inputs(ids),
    )
    values = jax.ShapeDtypeStruct((table.rows, table.width), jnp.float32, sharding=rows)
    state = {"t": embedding.EmbeddingVariables(values, embedding_spec.SGDSlotVariables())}
    step = on_each_device(function, mesh, **options)
    return podsim.estimate(step, inputs, state, *more, slice=slice).programs[0]


def test_a_lookup_hides_behind_the_cores_own_work():
    table = Table(rows=1 << 20, width=128, batch=8192, limits=(4096, 4096))
    x = array(DEVICES * 4096, 4096, mesh=mesh_of(all=DEVICES), spec=["all"])
    alone = estimate(table, table.look_up)
    matmul = estimate(table, lambda inputs, state, x: x @ x, x)
    both = estimate(table, lambda inputs, state, x: (table.look_up(inputs, state), x @ x), x)
    assert "as distinct as its limits" in alone.assumptions[0]
    assert alone.kernels[0].unit == "sparsecore"
    assert both.seconds < max(alone.seconds, matmul.seconds) + 0.2 * min(
        alone.seconds, matmul.seconds
    )


def test_a_sum_that_queues_behind_a_lookup_leaves_it_its_time():
    table = Table(rows=1 << 20, width=128, batch=8192, limits=(4096, 4096))
    x = array(DEVICES * 1024, 1024, mesh=mesh_of(all=DEVICES), spec=["all"])

    def both(inputs, state, x):
        return table.look_up(inputs, state), x + jax.lax.psum(x.sum(), "all")

    program = estimate(table, both, x)
    assert program.kernels[0].unit == "sparsecore"
    assert program.exposed_comm_seconds < 0.2 * program.seconds


def test_a_table_is_updated_in_place_only_if_it_is_donated():
    table = Table(rows=1 << 23, width=128)

    def step(inputs, state):
        return table.update(table.look_up(inputs, state), inputs, state)

    kept, donated = estimate(table, step), estimate(table, step, donate_argnums=1)
    assert [round(x.peak_hbm_bytes / GIB, 1) for x in (kept, donated)] == [2, 1]
    assert kept.seconds > 5 * donated.seconds


@pytest.mark.parametrize(
    ("slice", "complaint"),
    [
        ("v5e-4", "`SparseDenseMatmulOp` at .* needs SparseCores, and v5e has none.* v5p, v6e"),
        ("v5p-8", "16 row pointers, and v5p needs 64.*num_sc_per_device=4"),
    ],
)
def test_the_wrong_hardware_is_explained(slice, complaint):
    table = Table()
    with pytest.raises(podsim.PodsimError, match=complaint):
        estimate(table, table.look_up, slice=slice)


def test_a_narrow_table_in_the_sparse_cores_layout_takes_no_padding(pod):
    mesh = make_mesh(all=DEVICES)
    wanted = utils.embedding_table_format(mesh, jax.P("all", None))

    def narrow_table():
        return jnp.ones((4096, 8))

    assert jax.jit(narrow_table, out_shardings=wanted)().format == wanted
    program = reported(pod, "narrow_table")
    assert (program.peak_hbm_bytes, program.assumptions) == (1024 * 8 * 4, [])
