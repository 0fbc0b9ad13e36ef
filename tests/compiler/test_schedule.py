"""The clock, the scheduler, and the analysis of memory that it asks."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from chip_worker.ir import text
from compiling import ASYNCHRONOUS_SUMS, GIB, MIB, after, array, mesh_of, names, plan, target_of
from pod_controller.compiler.analysis.buffers import Buffers
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.cost.target import Options
from pod_controller.compiler.cost.transfers import HBM, Transfer
from pod_controller.compiler.cost.work import Work
from pod_controller.compiler.passes.fuse import fuse
from pod_controller.compiler.passes.schedule import schedule
from pod_controller.compiler.timing.clock import Clock
from pod_controller.compiler.timing.timing import Timer


def transfer(seconds, *units, **others):
    return Transfer("test", 0, seconds, frozenset(units), **others)


def test_transfers_queue_for_a_unit_and_run_beside_the_core():
    clock = Clock()
    first, second, other = (clock.start(transfer(3, unit)) for unit in "xxy")
    clock.work(Work(2))
    assert [clock.remaining(each) for each in (first, second, other)] == [1, 4, 1]
    clock.wait(second)
    assert clock.now == 6
    clock.start(transfer(5, "x", holds_core=True))
    assert clock.now == 11


def test_a_prefetch_gets_only_the_hbm_that_kernels_leave():
    clock = Clock()
    prefetch = clock.start(transfer(3, HBM))
    clock.work(Work(10, dma_seconds=9))
    assert clock.remaining(prefetch) == 2


def test_a_loop_goes_no_faster_than_its_pipelined_transfers():
    clock = Clock()
    clock.start_for_another_iteration(transfer(5, "x", core=Work(1)))
    clock.work(Work(2))
    assert clock.now == 3
    clock.finish()
    assert clock.now == 5


# With fast links, a sort takes longer than the gather. Each array of 4,096 rows is 64 MiB.
GATHER = """
(%x: float32[4096,4096] borrowed, %shard: float32[1024,4096] borrowed) {
  %a: float32[4096,4096] = sort(%x) dimension=1
  %b: float32[4096,4096] = sort(%a) dimension=1
  %c: float32[4096,4096] = sort(%b) dimension=1
  %whole: float32[4096,4096] = all_gather(%shard) axes=[0] groups=int64[1,4][0, 1, 2, 3]
  return %c, %whole
}"""


def test_a_transfer_starts_just_early_enough():
    target = target_of("v5e-4", link_gbps=500)
    block = after(schedule, GATHER, target)
    assert names(block)[:3] == ["sort", "sort", "all_gather"]
    timeline = Timer(target).timeline(block)
    assert timeline.exposed_seconds < 0.01 * timeline.seconds


@pytest.mark.parametrize(("spare", "is_hidden"), [(64, True), (63, False), (-64, False)])
def test_a_transfer_starts_early_only_if_its_result_fits(spare, is_hidden):
    """So a program that cannot fit at all gets its smallest plan."""
    usable = (64 + 16 + 2 * 64 + spare) * MIB + 1024
    hbm_gib = usable / Options().scheduler_share / GIB
    block = after(schedule, GATHER, target_of("v5e-4", link_gbps=500, hbm_gib=hbm_gib))
    assert (names(block)[2] == "all_gather") == is_hidden
    assert Memory(block).usage(block).peak.growth == (3 if is_hidden else 2) * 64 * MIB


def test_later_work_fills_a_wait():
    program = """
    (%x: float32[4096,4096], %y: float32[4096,4096]) {
      %sum: float32[4096,4096] = all_reduce(%x) combiner="add" groups=int64[1,4][0, 1, 2, 3]
      %a: float32[4096,4096] = sort(%sum) dimension=1 # waits
      %b: float32[4096,4096] = sort(%y) dimension=1 # fills
      return %a, %b
    }"""
    block = after(schedule, program, target_of("v5e-4"))
    assert [op.source or op.name for op in block.ops] == ["start", "fills", "done", "waits"]


UPDATE = """
(%x: float32[8,128], %row: float32[1,128], %at: int32[]) {
  %flat: float32[1024] = reshape(%x)
  %sorted: float32[1024] = sort(%flat) dimension=0
  %new: float32[8,128] = dynamic_update_slice(%x, %row, %at, %at)
  return %new, %sorted
}"""


@pytest.mark.parametrize(
    ("old", "new", "is_in_place"),
    [
        ("", "", True),
        ("%x: float32[8,128]", "%x: float32[8,128] borrowed", False),
        ("%new, %sorted", "%new, %flat", False),
    ],
)
def test_an_update_is_in_place_only_if_no_alias_is_needed_after_it(old, new, is_in_place):
    block = text.parse(UPDATE.replace(old, new))
    buffers, x = Buffers(block), block.parameters[0]
    assert buffers.of[block.ops[0].result] is x
    assert buffers.overwritable(block.ops[-1]) == ([x] if is_in_place else [])


def test_an_update_waits_for_the_other_readers_of_its_array():
    """Otherwise it could fill the wait for the sum, but only by copying the array."""
    program = """
    (%x: float32[4096,4096], %y: float32[4096,4096], %row: float32[1,4096], %at: int32[]) {
      %sum: float32[4096,4096] = all_reduce(%y) combiner="add" groups=int64[1,4][0, 1, 2, 3]
      %a: float32[4096,4096], %b: float32[4096,4096] = sort(%sum, %x) dimension=1
      %new: float32[4096,4096] = dynamic_update_slice(%x, %row, %at, %at)
      return %a, %new
    }"""
    block = after(schedule, program, target_of("v5e-4"))
    assert names(block) == ["all_reduce", "done", "sort", "dynamic_update_slice"]


def test_the_cast_before_a_gather_comes_forward_with_it():
    program = GATHER.replace("%shard: float32", "%narrow: bfloat16").replace(
        "  %whole:", "  %shard: float32[1024,4096] = convert(%narrow)\n  %whole:"
    )

    def fuse_and_schedule(block, target):
        return schedule(fuse(block, target), target)

    block = after(fuse_and_schedule, program, target_of("v5e-4", link_gbps=500))
    assert names(block)[:4] == ["sort", "sort", "fusion", "all_gather"]


def test_a_loop_holds_its_weights_on_the_chip():
    def repeated(x, weights):
        return lax.fori_loop(0, 10, lambda _, x: x @ weights, x)

    assert plan(repeated, array(8, 4096), array(4096, 4096)).traffic < 2 * 32 * MIB


def test_unrolled_layers_hide_their_gathers():
    mesh = mesh_of(a=4)

    def layers(weights, x):
        for weight in weights:
            whole = lax.with_sharding_constraint(weight, jax.NamedSharding(mesh, jax.P()))
            x = x @ whole.astype(x.dtype)
        return x

    weights = [array(4096, 4096, dtype="f4", mesh=mesh, spec="a")] * 8
    compiled = plan(layers, weights, array(65536, 4096, mesh=mesh, spec="a"), slice="v5e-4")
    gathering = sum(each.seconds for each in compiled.compiled.parts[0].collectives)
    assert compiled.total("exposed_seconds") < 0.2 * gathering


def test_a_loop_gathers_ahead_and_sums_behind_if_it_has_the_room():
    mesh = mesh_of(a=4)
    weights = array(8, 4096, 4096, mesh=mesh, spec=(None, "a"))

    def loss(weights, x):
        @jax.checkpoint
        def layer(x, weight):
            weight = lax.with_sharding_constraint(weight, jax.NamedSharding(mesh, jax.P()))
            return jnp.tanh(x @ weight), None

        return lax.scan(layer, x, weights)[0].sum()

    def pipelined(**figures):
        step = jax.jit(jax.grad(loss), out_shardings=weights.sharding)
        x = array(32768, 4096, mesh=mesh, spec="a")
        main = plan(step, weights, x, slice="v5e-4", flags=ASYNCHRONOUS_SUMS, **figures).main
        return {op.body.ops[0].name for op in main.walk() if op.get("pipelined")}

    assert pipelined() == {"all_gather", "reduce_scatter"}
    assert "reduce_scatter" not in pipelined(hbm_gib=0.25)


def test_a_layers_gradient_is_finished_before_the_next_is_begun():
    def loss(weights, x):
        for weight in weights:
            x = jax.checkpoint(lambda x, weight: jnp.tanh(x @ weight) @ weight.T)(x, weight)
        return x.sum()

    # Each layer keeps its input, of 128 MiB. What it computes again is eight times as large.
    compiled = plan(jax.grad(loss), [array(128, 1024)] * 8, array(2**19, 128), hbm_gib=64)
    assert compiled.temporaries < 4 * GIB
