"""The session, with no protocol and no pod: an estimate's engine, and a compiler in-process."""

import asyncio
import functools
import gc
import weakref

import jax
import numpy as np
import pytest

from chip_worker.errors import Code, PodError
from chip_worker.hardware import parse_slice
from chip_worker.ir.program import Value
from pod_controller.compiler import worker
from pod_controller.monitoring.meter import Meter
from pod_controller.reporting.recorder import Recorder
from pod_controller.runtime.engine import Engine
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.session import Pick, Piece, Session
from pod_controller.runtime.tenants import Tenants
from pod_proto import report
from podsim._sdk import estimates

SLICE = parse_slice("v5e-4")
TILE = np.arange(8 * 128, dtype=np.int32).reshape(8, 128)  # It has no padding.


class Compiler:
    recompilations = 0
    failure = None

    async def compile(self, request):
        if self.failure:
            raise self.failure
        return worker.compile_program(request)


class ChangeableEngine(Engine):
    slice = SLICE


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@pytest.fixture
def runtime():
    return Runtime(ChangeableEngine(SLICE), Compiler())


@pytest.fixture
def session(runtime):
    return Session(runtime, pytest.fail)


def piece(array, *places):
    data = asyncio.Future()
    data.set_result(array)
    return Piece(places, Value(array.dtype, array.shape), data)


def put(session, handle, devices):
    """The shard on device d holds TILE + d."""
    pieces = [piece(TILE + device, place) for place, device in enumerate(devices)]
    session.put(handle, devices, "device", pieces)


async def offset_of(session, handle):
    """How much the first shard is above TILE."""
    value, pieces = session.fetch(handle)
    array = np.frombuffer(b"".join(await pieces), value.dtype).reshape(value.shape)
    (offset,) = np.unique(array - TILE)
    return offset


def tiles_in_use(session):
    return [hbm.used / TILE.nbytes for hbm in session.runtime.hbm]


async def compile_increment(session, **options):
    module, _ = estimates.lower(jax.jit(lambda x: x + 1, **options), [TILE])
    return await session.compile(estimates.request_for(module, SLICE, [0]))


async def compile_sum(session):
    mesh = jax.sharding.AbstractMesh((4,), ("a",))
    x = jax.ShapeDtypeStruct((32, 128), "i4", sharding=jax.NamedSharding(mesh, jax.P("a")))
    total = jax.shard_map(
        lambda x: jax.lax.psum(x, "a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P()
    )
    return await session.compile(
        estimates.request_for(estimates.lower(total, [x])[0], SLICE, range(4))
    )


@in_a_loop
async def test_a_shard_stays_until_its_last_handle_is_deleted(session):
    put(session, 1, [2, 0])
    session.disassemble([2, 3], 1)
    assert tiles_in_use(session) == [1, 0, 1, 0]
    session.delete([1, 3])
    assert tiles_in_use(session) == [0, 0, 1, 0]
    assert (session.is_deleted(1), session.is_deleted(2)) == (True, False)
    assert await offset_of(session, 2) == 2
    with pytest.raises(PodError, match="deleted or donated"):
        session.fetch(1)


@pytest.mark.parametrize(("copying", "tiles"), [(False, 1), (True, 2)])
@in_a_loop
async def test_shards_are_shared_unless_a_copy_is_asked_for(session, copying, tiles):
    for device in range(4):
        put(session, device + 1, [device])
    session.assemble(5, [2, 1], copying=copying)
    session.regroup([6], [4, 3], [[Pick(source=1, shard=0)]], copying=copying)
    session.copy(7, 4, may_share=not copying)
    assert tiles_in_use(session) == [tiles] * 4
    assert [session.devices_of(handle) for handle in (5, 6, 7)] == [[1, 0], [2], [3]]
    assert [await offset_of(session, handle) for handle in (5, 6, 7)] == [1, 2, 3]


@in_a_loop
async def test_a_copy_to_another_place_is_always_made(session):
    put(session, 1, [1])
    session.copy(2, 1, [3], may_share=True)
    session.copy(3, 1, memory_kind="pinned_host", may_share=True)
    session.delete([1])
    assert tiles_in_use(session) == [0, 0, 0, 1]
    assert [await offset_of(session, handle) for handle in (2, 3)] == [1, 1]


@in_a_loop
async def test_an_array_that_does_not_fit_leaves_no_shard(session):
    session.runtime.engine.has_data = True  # An estimate would go on.
    session.runtime.hbm[1].capacity = TILE.nbytes - 1
    with pytest.raises(PodError, match="Device 1 is out of HBM"):
        put(session, 1, [0, 1])
    assert tiles_in_use(session) == [0] * 4


@in_a_loop
async def test_a_donated_argument_is_gone_under_every_handle_unless_it_is_kept(session):
    program = await compile_increment(session, donate_argnums=0)
    put(session, 1, [0])
    session.disassemble([2], 1)
    assert session.execute(program, [1], results=[3], kept=[0]) == [3]
    assert (session.is_deleted(1), tiles_in_use(session)[0]) == (False, 2)
    (result,) = session.execute(program, [1], future=4)
    assert (session.is_deleted(1), session.is_deleted(2)) == (True, True)
    await session.wait(4)
    await session.until_ready([3, result])
    assert (await offset_of(session, result), tiles_in_use(session)[0]) == (1, 2)


@in_a_loop
async def test_a_failure_waits_under_the_names_of_what_was_not_made(session):
    error = PodError(Code.INTERNAL, "It went wrong.")
    put(session, 1, [0])
    session.fail_arrays([1, 2], error)
    session.fail_future(3, error)
    assert (await offset_of(session, 1), session.is_deleted(2)) == (0, False)
    with pytest.raises(PodError, match="went wrong"):
        session.copy(4, 2)
    with pytest.raises(PodError, match="went wrong"):
        await session.wait(3)


@in_a_loop
async def test_no_listener_keeps_an_unloaded_program(runtime):
    meter = Meter().listener(SLICE, range(SLICE.chips))
    session = Session(runtime.with_listener(Recorder(SLICE)).with_listener(meter), print)
    program = await compile_increment(session)
    alive = weakref.ref(session.executable(program))
    put(session, 1, [0])
    await session.until_ready(session.execute(program, [1]))
    session.unload(program)
    gc.collect()
    assert alive() is None
    with pytest.raises(PodError, match="unloaded"):
        session.execute(program, [1])


@in_a_loop
async def test_a_listener_hears_only_of_its_own_view(runtime):
    recorders = Recorder(SLICE), Recorder(SLICE)
    for executions, recorder in enumerate(recorders, 1):
        session = Session(runtime.with_listener(recorder), print)
        program = await compile_increment(session)
        put(session, 1, [0])
        for _ in range(executions):
            session.execute(program, [1])
    await runtime.engine.settle()
    reports = [recorder.to_report() for recorder in recorders]
    assert [[x.executions for x in each.programs] for each in reports] == [[1], [2]]
    assert report.from_json(report.to_json(reports[1])) == reports[1]


@pytest.mark.parametrize("can_time", [True, False])
@in_a_loop
async def test_a_fault_is_timed_or_the_report_says_that_it_is_not(runtime, can_time):
    recorder = Recorder(SLICE)
    session = Session(runtime.with_listener(recorder), print)
    program = await compile_sum(session)
    (healthy,) = recorder.to_report().programs
    runtime.engine.slice = SLICE.with_fault(0, 1, 100)
    if not can_time:
        runtime.compiler.failure = PodError(Code.INTERNAL, "The partitioner crashed.")
    put(session, 1, range(4))
    await session.until_ready(session.execute(program, [1]))
    await recorder.settle()
    (faulty,) = recorder.to_report().programs
    if can_time:
        assert faulty.seconds > healthy.seconds
        assert faulty.assumptions == []
    else:
        (assumption,) = faulty.assumptions
        assert assumption.endswith("healthy ones are assumed. The partitioner crashed.")
        assert faulty.seconds == healthy.seconds


@in_a_loop
async def test_the_end_of_a_job_closes_its_sessions_and_no_others(runtime):
    tenants, closed = Tenants(runtime, "secret", print), []

    def open_as(job, token=b"secret"):
        return tenants.open(token, job, f"client of {job}", lambda: closed.append(job))

    put(other := open_as(""), 1, [0])
    with tenants.admitting("job", runtime, print):
        put(session := open_as("job"), 1, [1])
        assert tenants.callbacks("client of job") is session.callbacks
    tenants.close(session)
    assert (closed, tiles_in_use(other)) == (["job"], [1, 0, 0, 0])
    with pytest.raises(PodError, match="turn of job job on this pod is over"):
        open_as("job")
    with pytest.raises(PodError) as refusal:
        open_as("", b"wrong")
    assert refusal.value.code == Code.UNAUTHENTICATED
