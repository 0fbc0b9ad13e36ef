"""The cost model, through `podsim.estimate`."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import podsim
from chip_worker.hardware import generations
from compiling import GIB, MIB, array, mesh_of
from helpers import ROOT, normal
from pod_controller.compiler.cost.mxu import Product
from pod_controller.compiler.passes import tile


def cost(function, *arguments, slice="v5e-1", **options):
    (program,) = podsim.estimate(function, *arguments, slice=slice, **options).programs
    return program


SQUARE = array(4096, 4096)
SQUARE_FLOPS = 2 * 4096**3


def test_the_report_has_the_promised_fields():
    mesh = mesh_of(a=256)
    report = podsim.estimate(
        jax.jit(lambda x: x.T @ x), array(65536, 512, mesh=mesh, spec="a"), slice="v5p-512"
    )
    fields = json.loads(json.dumps(report.to_dict()))
    assert (report.slice.topology, fields["slice"]["wraparound"]) == ([4, 8, 8], [True] * 3)
    (program,) = fields["programs"]
    assert (program["executions"], program["fits"], fields["findings"]) == (1, True, [])
    assert (program["flops"], program["argument_bytes"]) == (2 * 256 * 512 * 512, 256 * 512 * 2)
    assert 0 < program["exposed_comm_seconds"] < program["seconds"]
    (collective,) = program["collectives"]
    expected = {"op": "all_reduce", "bytes": 512 * 512 * 2, "group_size": 256, "count": 1}
    assert collective.items() >= expected.items()
    assert collective["source"].startswith(f"{__file__}:")
    assert "modelled" in str(report)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="16 devices, and v5e-8 has 8"):
        cost(jnp.sin, array(16, mesh=mesh_of(a=16), spec="a"), slice="v5e-8")
    with pytest.raises(podsim.PodsimError, match=r"my_kernel.*test_estimate\.py"):
        cost(lambda x: jax.ffi.ffi_call("my_kernel", SQUARE)(x), SQUARE)


def test_no_code_names_a_generation_except_as_an_example_in_a_message():
    name = re.compile(rf"""["']({"|".join(generations())})([-:][\dx]+)?["']""")
    for folder in "chip_worker", "pod_controller", "clients":
        for file in (ROOT / folder).rglob("*.py"):
            assert not name.search(re.sub(r"as in .*", "", file.read_text())), file


def test_a_mesh_that_no_argument_is_on_is_explained():
    mesh, rows = mesh_of(a=4), jax.P("a")
    mapped = jax.shard_map(lambda x: lax.psum(x, "a"), mesh=mesh, in_specs=rows, out_specs=jax.P())

    def constrained(x):
        return 2 * lax.with_sharding_constraint(x, jax.NamedSharding(mesh, rows))

    message = r"mesh \{'a': 4\}, but no argument that it reads is on it"
    for function in mapped, constrained:
        with pytest.raises(ValueError, match=message):
            cost(function, SQUARE, slice="v5e-4")
    whole = array(4096, 4096, mesh=mesh, spec=jax.P())
    assert cost(mapped, whole, slice="v5e-4").collectives[0].group_size == 4
    placed = jax.jit(mapped, out_shardings=jax.NamedSharding(mesh, jax.P()))
    assert cost(placed, SQUARE, slice="v5e-4").collectives[0].group_size == 4


@pytest.mark.parametrize(
    ("slice", "dtype", "precision", "slowdown"),
    [
        ("v5e-1", "float32", "high", 3),
        ("v5e-1", "float32", "highest", 6),
        ("v5e-1", "int8", None, 0.5),
        ("v5e-1", "float8_e4m3fn", None, 1),
        ("tpu7x-2", "float8_e4m3fn", None, 0.5),
    ],
)
def test_types_and_precisions_have_their_rates(slice, dtype, precision, slowdown):
    def seconds(dtype, precision):
        x = array(16384, 16384, dtype=dtype)
        return cost(lambda x, y: lax.dot(x, y, precision=precision), x, x, slice=slice).seconds

    assert seconds(dtype, precision) / seconds("bfloat16", None) == pytest.approx(
        slowdown, rel=0.05
    )


def test_a_convolution_is_a_matmul_over_its_windows():
    def convolve(x, k):
        order = ("HWNC", "HWIO", "HWNC")  # Which needs no change of layout.
        return lax.conv_general_dilated(x, k, (1, 1), "SAME", dimension_numbers=order)

    program = cost(convolve, array(32, 32, 64, 256), array(3, 3, 256, 512))
    assert program.flops == 2 * (64 * 32 * 32) * (256 * 9) * 512
    assert 0.8 < program.mxu_utilization < 1


def test_elementwise_work_fuses_into_a_matmul():
    x, weights = array(65536, 2048), array(2048, 2048)
    plain = cost(jnp.dot, x, weights)
    fused = cost(lambda x, w: jax.nn.relu((x * 2) @ w), x, weights)
    assert (fused.peak_hbm_bytes, fused.seconds) == (
        pytest.approx(plain.peak_hbm_bytes, rel=1e-3),
        pytest.approx(plain.seconds, rel=0.08),  # The vector unit's own time.
    )


def test_what_fits_on_the_chip_stays_there():
    def chain(x):
        return jnp.sort(jnp.sort(x * 2, 1) + 1, 0)

    small, large = cost(chain, array(1024, 1024)), cost(chain, array(16384, 16384))
    assert small.hbm_traffic_bytes == pytest.approx(2 * 2 * MIB, rel=0.01)
    assert large.hbm_traffic_bytes == pytest.approx(8 * 512 * MIB, rel=0.01)
    assert (
        cost(chain, array(1024, 1024), slice="v3-2").hbm_traffic_bytes > 3 * small.hbm_traffic_bytes
    )


def test_padding_is_counted():
    assert cost(jnp.sin, array(29184, 2, 2560, dtype="f4")).argument_bytes == 570 * MIB
    assert cost(jnp.sin, array(129, 129, dtype="f4")).argument_bytes == 136 * 256 * 4


def test_a_program_that_does_not_fit_says_by_how_much():
    def outer_sum(x):
        return jnp.sort(x[:, None] * x, 1).sum()

    report = podsim.estimate(outer_sum, array(65536, dtype="f4"), slice="v5e-1")
    (program,), (finding,) = report.programs, report.findings
    assert not program.fits
    assert program.overflow_bytes == program.peak_hbm_bytes - 15.75 * GIB > 0
    line = f"{__file__}:{outer_sum.__code__.co_firstlineno + 1}"
    assert (finding.code, finding.source) == ("hbm-overflow", line)
    assert f"16.00 GiB  float32[65536,65536]  from {line}" in finding.message


@pytest.mark.parametrize(
    ("slice", "usable_gib"),
    [("v2-8", 7.48), ("v3-8", 15.48), ("v4-8", 30.75), ("v5e-1", 15.75), ("tpu7x-2", 94.75)],
)
def test_only_the_usable_hbm_counts(slice, usable_gib):
    def fits(gib):
        x = array(round(gib * 1024), 512, 512, dtype="f4")
        return cost(jax.jit(lambda x: x + 1, donate_argnums=0), x, slice=slice).fits

    assert (fits(usable_gib - 1 / 8), fits(usable_gib + 1 / 8)) == (True, False)


@pytest.mark.parametrize("scanned", [False, True])
def test_weights_cost_the_same_whether_passed_or_closed_over(scanned):
    weights = [normal(512, 512, seed=seed) for seed in range(4)]

    def forward(weights, x):
        def through_all(x, _=None):
            return functools.reduce(lambda x, each: jnp.tanh(x @ each), weights, x), None

        return (lax.scan(through_all, x, length=3) if scanned else through_all(x))[0]

    x = array(8, 512, dtype="f4")
    passed, closed = cost(forward, weights, x), cost(lambda x: forward(weights, x), x)
    assert passed.peak_hbm_bytes > 4 * MIB
    for figure in ("peak_hbm_bytes", "hbm_traffic_bytes", "seconds"):
        assert getattr(closed, figure) == pytest.approx(getattr(passed, figure), rel=0.02)


def test_a_constant_is_stored_once_and_never_overwritten():
    table = normal(16, 16)

    def update(x):
        x = lax.cond(x[0, 0] > 0, lambda: x + table, lambda: x * table)
        return lax.dynamic_update_slice(table, x[:1], (0, 0)), table

    program = cost(update, array(16, 16, dtype="f4"))
    assert 4 <= program.peak_hbm_bytes / 8192 < 6  # Itself, the argument and both results.


def test_a_scan_is_costed_once_and_multiplied():
    def powers(length):
        return cost(lambda x: lax.scan(lambda y, _: (y @ x, None), x, length=length)[0], SQUARE)

    assert powers(1000).flops == 1000 * SQUARE_FLOPS
    assert powers(1000).seconds == pytest.approx(10 * powers(100).seconds, rel=0.01)


def test_branches_and_trip_counts_that_follow_counters_are_exact():
    def skipping(x):
        def row(y, i):
            return lax.fori_loop(
                0, 8, lambda j, y: lax.cond(j <= i, lambda: y @ x, lambda: y), y
            ), None

        return lax.scan(row, x, jnp.arange(8))[0]

    def triangular(x):
        return lax.fori_loop(0, 8, lambda i, y: lax.fori_loop(0, i + 1, lambda _, y: y @ x, y), x)

    def downward(x):
        return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 2, s[1] @ x), (71, x))[1]

    def doubling(x):
        return lax.while_loop(lambda s: s[0] != 64, lambda s: (2 * s[0], s[1] @ x), (1, x))[1]

    assert cost(doubling, SQUARE).flops == 6 * SQUARE_FLOPS
    gradient = cost(jax.grad(lambda x: skipping(x).sum()), array(256, 256))
    assert (gradient.flops, gradient.assumptions) == (3 * 36 * 2 * 256**3, [])
    for function in (skipping, triangular, downward):
        program = cost(function, SQUARE)
        assert (program.flops, program.assumptions) == (36 * SQUARE_FLOPS, [])


def test_loops_and_branches_update_in_place_only_what_is_theirs():
    def fill(table):
        def turn(i, table):
            return lax.cond(i % 2 == 0, lambda x: x.at[i].set(1), lambda x: x, table)

        return lax.fori_loop(0, 4, turn, table)

    table = array(2**16, 2**15)
    donated, kept = cost(jax.jit(fill, donate_argnums=0), table), cost(fill, table)
    assert (donated.peak_hbm_bytes // GIB, kept.peak_hbm_bytes // GIB) == (4, 8)
    assert (donated.hbm_traffic_bytes // GIB, kept.hbm_traffic_bytes // GIB) == (0, 8)


def test_what_depends_on_data_is_assumed_and_said():
    branch = cost(lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x @ x), SQUARE)
    assert branch.flops == 2 * SQUARE_FLOPS
    assert "most expensive" in branch.assumptions[0]
    loop = cost(lambda x: lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ x, x), SQUARE)
    assert loop.flops == SQUARE_FLOPS
    assert "One iteration" in loop.assumptions[0]


def test_small_arguments_and_constants_decide_loops_and_branches():
    rate = np.array([0.1, 0.2], np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def power(name, x, options, unused):
        def turn(_, y):
            return lax.cond(jnp.sum(rate * options["scale"]) > 1, lambda: y @ x, lambda: y)

        return lax.fori_loop(0, options["turns"], turn, x)

    for scale, products in ((10.0, 10**6), (1.0, 0)):
        program = cost(power, "name", SQUARE, {"turns": 10**6, "scale": scale}, 3)
        assert (program.flops, program.assumptions) == (products * SQUARE_FLOPS, [])
    unknown = cost(power, "name", SQUARE, {"turns": 5, "scale": array(dtype="f4")}, 3)
    assert (unknown.flops, len(unknown.assumptions)) == (5 * SQUARE_FLOPS, 1)


ROWS = mesh_of(a=4)
MOVES = {
    "all_gather": lambda x: lax.all_gather(x, "a", tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "a", 0, 0, tiled=True),
    "collective_permute": lambda x: lax.ppermute(x, "a", [(at, (at + 1) % 4) for at in range(4)]),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_collective_moves_packed_bytes_through_hbm_and_links(name):
    move = jax.shard_map(MOVES[name], mesh=ROWS, in_specs=jax.P("a"), out_specs=jax.P("a"))
    whole, half = (
        cost(move, array(4 * 8192, 8192, dtype=dtype, mesh=ROWS, spec="a"), slice="v5e-4")
        for dtype in (jnp.int8, jnp.int4)
    )
    assert whole.collectives[0].bytes == 2 * half.collectives[0].bytes
    assert whole.seconds == pytest.approx(2 * half.seconds, rel=0.02)
    assert whole.hbm_traffic_bytes == 2 * half.hbm_traffic_bytes >= 2 * 64 * MIB


def total_over(mesh, *axes):
    everything = jax.P(mesh.axis_names)
    function = jax.shard_map(
        lambda x: lax.psum(x, axes), mesh=mesh, in_specs=everything, out_specs=everything
    )
    return function, array(mesh.size * 32 * MIB, mesh=mesh, spec=everything)


def test_wraparound_more_axes_and_shared_links(tmp_path):
    chip = tmp_path / "chip.toml"
    chip.write_text("hbm_gbps = 1e9")  # So that only the links take time.

    def seconds(slice, mesh, *axes, **options):
        program = cost(*total_over(mesh, *axes), slice=slice, chip=chip, **options)
        return program.collectives[0].seconds

    line, ring = (seconds(name, mesh_of(a=12), "a") for name in ("v5e:12x1", "v5e:12x1+wrap"))
    assert line / ring == pytest.approx(2, rel=0.05)
    assert seconds("v5e:12x12+wrap", mesh_of(a=144), "a") / ring == pytest.approx(0.55, abs=0.05)
    alone = seconds("tpu7x:2x1x1", mesh_of(b=1, a=2), "a")  # The two devices of one chip.
    assert max(
        seconds("tpu7x:2x1x1", mesh_of(a=2, b=2), axis) for axis in "ab"
    ) / alone == pytest.approx(11, abs=1.1)
    across = seconds("v5e-4", mesh_of(a=4, dcn=2), "dcn", num_slices=2)
    assert across == pytest.approx(64 * MIB / 3.125e9 + 2 * 333e-6, rel=0.01)


def layers(mesh, rows, scanned, count=8, policy=None):
    """The gradient of a stack of fully sharded layers, and its arguments."""

    def layer(x, weight):
        weight = lax.with_sharding_constraint(weight, jax.NamedSharding(mesh, jax.P()))
        return jnp.tanh(checkpoint_name(x @ weight, "product")), None

    def loss(weights, x):
        block = jax.checkpoint(layer, policy=policy)
        if scanned:
            return lax.scan(block, x, weights)[0].sum()
        for weight in weights:
            x, _ = block(x, weight)
        return x.sum()

    weights = [array(8192, 8192, mesh=mesh, spec="a")] * count
    if scanned:
        weights = array(count, 8192, 8192, mesh=mesh, spec=(None, "a"))
    shardings = jax.tree.map(lambda weight: weight.sharding, weights)
    x = array(mesh.size * rows, 8192, mesh=mesh, spec="a")
    return jax.jit(jax.grad(loss), out_shardings=shardings), weights, x


@pytest.mark.parametrize("scanned", [True, False])
def test_transfers_hide_behind_compute_when_there_is_enough(scanned):
    roomy, starved = (
        cost(*layers(mesh_of(a=64), rows, scanned), slice="v5p-128") for rows in (8192, 128)
    )
    assert roomy.exposed_comm_seconds < 0.35 * sum(each.seconds for each in roomy.collectives)
    assert roomy.mxu_utilization > 0.75
    assert starved.exposed_comm_seconds > 0.5 * starved.seconds
    assert sum(each.count for each in roomy.collectives if each.op == "reduce_scatter") == 8


def test_overlap_costs_memory_and_is_given_up_to_fit(tmp_path):
    def with_hbm(size):
        (tmp_path / "chip.toml").write_text(f"hbm_gib = {size / GIB}")
        return cost(
            *layers(mesh_of(a=64), 8192, True), slice="v5p-128", chip=tmp_path / "chip.toml"
        )

    roomy = with_hbm(64 * GIB)
    tight = with_hbm(roomy.peak_hbm_bytes - MIB)
    assert tight.fits
    assert tight.peak_hbm_bytes <= roomy.peak_hbm_bytes - 128 * MIB
    assert tight.seconds > roomy.seconds


def test_offloaded_activations_leave_hbm_and_cross_pcie():
    policies = jax.checkpoint_policies
    offload = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["product"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    saved, moved = (
        cost(*layers(mesh_of(a=4), 8192, True, 32, policy), slice="v5p-8")
        for policy in (policies.save_only_these_names("product"), offload)
    )
    assert (saved.host_traffic_bytes, moved.host_traffic_bytes) == (0, 2 * 32 * 128 * MIB)
    assert saved.peak_hbm_bytes - moved.peak_hbm_bytes > 26 * 128 * MIB
    assert moved.seconds > moved.host_traffic_bytes / 16e9 > saved.seconds / 2


def test_a_matmul_too_deep_for_double_buffers_is_tiled_along_its_depth(tmp_path):
    # Whole, these blocks would need 16.125 MiB.
    (rows, depth, columns), size = tile._matmul_tile(
        Product(1, 128, 8192, 128), (4, 4, 4), 16 * MIB
    )
    assert (rows, columns) == (128, 128)
    assert depth < 8192
    assert size <= 16 * MIB
    operands = array(128, 8192, dtype="f4"), array(8192, 128, dtype="f4")
    assert cost(jnp.dot, *operands, slice="v4:1x1x1").fits
    (tmp_path / "chip.toml").write_text("vmem_mib = 0.01")
    with pytest.raises(podsim.PodsimError, match="Out of VMEM"):
        cost(jnp.dot, *operands, chip=tmp_path / "chip.toml")


def test_a_copy_is_not_free_unless_the_argument_is_donated():
    assert cost(jnp.copy, SQUARE).hbm_traffic_bytes == 2 * 32 * MIB
    assert cost(jax.jit(lambda x: x, donate_argnums=0), SQUARE).hbm_traffic_bytes == 0
    assert cost(jnp.sin, np.ones((8, 128), np.float32)).argument_bytes == 4096


def test_a_report_draws_itself_in_a_notebook_and_changes_nothing_around_it():
    def square(x):
        return x @ x

    square.__name__ = "a<script>b"
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    report = podsim.estimate(square, x, slice="v5e-1")
    drawn = report._repr_html_()
    assert "<h2>Timeline" in drawn and "<h2>Roofline" in drawn
    assert "<script" not in drawn and "<html" not in drawn
    selectors = re.findall(
        r"([^{},]+)(?:,|\{[^}]*\})", re.search("(?s)<style>(.*)</style>", drawn)[1]
    )
    assert selectors and all(each.strip().startswith(".podsim") for each in selectors)
    assert "_trace" not in report.to_dict()
