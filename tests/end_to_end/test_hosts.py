"""JAX with one process on each host, and what is said when one of them goes wrong."""

import re
import subprocess
import time

import numpy as np
import pytest

from helpers import PODSIM, ROOT, line_of, podsim_command, write_script

EXAMPLE = ROOT / "examples" / "train_on_hosts.py"

PREAMBLE = """
        import os, sys, time
        import jax, jax.numpy as jnp, numpy as np
        jax.distributed.initialize()
        me = jax.process_index()
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        x = jax.make_array_from_process_local_data(rows, np.full((4, 2), me + 1.0))
"""


def on_two_hosts(folder, body, *options, pod=None):
    """An estimate has all of it but the chips, and starts sooner."""
    script = write_script(folder, PREAMBLE + body)
    where = ["run", "--address", pod.address] if pod else ["estimate", "--slice", "v5e-8"]
    return podsim_command(*where, "--processes", 2, *options, script)


def losses(result):
    assert result.returncode == 0, result.stderr
    return np.array(re.findall(r"loss (\S+)", result.stdout), float)


@pytest.mark.slow
def test_four_hosts_train_as_one_process_does(tmp_path):
    four = podsim_command("run", "--slice", "v5e-16", "--processes", 4, EXAMPLE, tmp_path / "four")
    one = podsim_command("run", "--slice", "v5e-16", EXAMPLE, tmp_path / "one")
    assert len(losses(four)) == 10
    assert losses(four)[-1] < 0.7 * losses(four)[0]
    np.testing.assert_allclose(losses(four), losses(one), rtol=1e-4)
    assert "[host 1] process 1 has devices [2, 3, 6, 7]\n" in four.stdout
    assert {f"ocdbt.process_{x}" for x in range(4)} <= {
        x.name for x in (tmp_path / "four").iterdir()
    }
    assert "jit_train_step, 10 executions" in four.stderr


def test_what_a_host_can_do_with_its_arrays(service, tmp_path):
    body = """
        from jax.experimental import multihost_utils
        local = jax.local_devices()
        assert [each.id for each in local] == list(range(4 * me, 4 * me + 4))
        assert float(x.sum()) == 24
        assert multihost_utils.process_allgather(np.array(me)).tolist() == [0, 1]

        a = np.arange(6, dtype=np.float32).reshape(2, 3)
        for view in (a[::-1].T, np.broadcast_to(a[0], (2, 3)), a[:0], a.astype(jnp.int4)):
            assert jax.device_put(jax.device_put(view), local[1]).tolist() == view.tolist()
        large = np.arange(1 << 20, dtype=np.int32)
        on_host = jax.sharding.SingleDeviceSharding(local[0], memory_kind="pinned_host")
        assert (np.asarray(jax.device_put(jnp.asarray(large), on_host)) == large).all()

        kept = jnp.zeros((1024, 1024))
        before = local[0].memory_stats()["bytes_in_use"]
        doubled = jax.jit(lambda x: 2 * x + 1, donate_argnums=0)(kept)
        assert kept.is_deleted() and local[0].memory_stats()["bytes_in_use"] == before
        del doubled
        assert local[0].memory_stats()["bytes_in_use"] == before - (4 << 20)

        compiled = jax.jit(lambda x: x @ x.T).lower(x).compile()
        assert compiled.cost_analysis()["flops"] > 0
        assert compiled.memory_analysis().argument_size_in_bytes > 0

        from jax.experimental.layout import Format, Layout
        assert jax.device_put(np.ones((1024, 8))).format.layout == Layout((1, 0), ((8, 128),))
        linear = Format(Layout((0, 1), ((8,),)), rows)  # That of the SparseCores' tables.
        table = jax.jit(lambda x: x + 1, out_shardings=linear)(x)
        assert table.format == linear and float(table.sum()) == 40

        def tell(shard):
            jax.debug.print("shard {}", shard[0, 0])
            return shard
        jax.jit(jax.shard_map(tell, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec))(x)

        try:
            jax.jit(lambda x: jnp.broadcast_to(x[0, 0], (1 << 33,)))(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(str(error).partition(":")[0])
        sys.stdout.buffer.write(b"caf\\xc3\\xa9 with no end")
    """
    result = on_two_hosts(tmp_path, body, pod=service)
    assert result.returncode == 0, result.stderr
    for host in (0, 1):
        said = re.findall(rf"^\[host {host}\] (.*)", result.stdout, re.MULTILINE)
        expected = [f"shard {host + 1}.0"] * 4 + ["RESOURCE_EXHAUSTED", "café with no end"]
        assert sorted(said) == sorted(expected)


def test_hosts_that_launch_different_programs_are_named(tmp_path):
    body = """
        if me == 1:
            jax.jit(jnp.max)(x)  # extra
        print(jax.jit(jnp.sum)(x))  # usual
    """
    result = on_two_hosts(tmp_path, body)
    assert result.returncode == 1
    assert (
        f"[host 0] jax.errors.JaxRuntimeError: FAILED_PRECONDITION: The hosts launched different "
        f"programs: host 0 launched jit_sum at {line_of(tmp_path, '# usual')}; host 1 launched "
        f"jit_max at {line_of(tmp_path, '# extra')}."
    ) in result.stderr


@pytest.mark.slow
def test_one_program_may_be_launched_from_different_lines_but_not_with_other_constants(tmp_path):
    body = """
        if me:
            print(jax.jit(lambda x: x.sum())(x))
        else:
            print(jax.jit(lambda x: x.sum())(x))
        print(jax.jit(lambda x: x.sum() + me)(x))
    """
    result = on_two_hosts(tmp_path, body)
    assert sorted(result.stdout.splitlines()) == ["[host 0] 24.0", "[host 1] 24.0"]
    assert "a constant that depends on the host" in result.stderr


LOSSES = {
    "sys.exit()": "has reached the end of its script",
    "jax.distributed.shutdown()": "has reached the end of its script",
    "os._exit(7)": "has exited",
    "sys.exit(3)": "has failed with 'SystemExit: 3' at",
    "raise KeyError(me)": "has failed with 'KeyError: 1' at",
}


@pytest.mark.parametrize(
    "ending", ["sys.exit()", *(pytest.param(x, marks=pytest.mark.slow) for x in list(LOSSES)[1:])]
)
@pytest.mark.slow
def test_a_host_that_leaves_is_named_within_ten_seconds(tmp_path, ending):
    body = f"""
        x.sum().block_until_ready()
        if me == 1:
            {ending}
        else:
            started = time.monotonic()
            try:
                x.sum().block_until_ready()  # waits
            finally:
                print(time.monotonic() - started)
    """
    result = on_two_hosts(tmp_path, body)
    assert result.returncode == {"os._exit(7)": 7, "sys.exit(3)": 3}.get(ending, 1)
    assert float(result.stdout.split()[-1]) < 10
    waiting = f"Host 0 launched jit__reduce_sum at {line_of(tmp_path, '# waits')}"
    assert f"{waiting}, which needs host 1 too, and that {LOSSES[ending]}" in result.stderr


@pytest.mark.slow
def test_losing_the_first_host_names_it_and_the_line(tmp_path):
    body = """
        x.sum().block_until_ready()  # last
        if me == 0:
            os._exit(7)
        x.sum().block_until_ready()
    """
    result = on_two_hosts(tmp_path, body)
    assert result.returncode == 7
    assert re.search(
        rf"host 0 .*exited.* last seen at {line_of(tmp_path, '# last')}", result.stderr
    )


@pytest.mark.slow
def test_a_host_that_waits_outside_the_pod_is_stopped_when_another_fails(tmp_path):
    body = """
        assert me == 0
        time.sleep(600)  # waits
    """
    started, result = time.monotonic(), on_two_hosts(tmp_path, body)
    assert (result.returncode, time.monotonic() - started < 60) == (1, True)
    assert f"stopping at {line_of(tmp_path, '# waits')}, because host 1 has failed" in result.stderr


@pytest.mark.slow
def test_hosts_that_wait_in_a_circle_are_named(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np
        me = jax.process_index()
        pair = [x for x in jax.devices() if (x.process_index - me) % 3 < 2]
        rows = jax.NamedSharding(jax.sharding.Mesh(pair, "d"), jax.P("d"))
        x = jax.make_array_from_callback((2,), rows, lambda index: np.ones(1))
        x.sum().block_until_ready()  # waits
        """,
    )
    result = podsim_command("estimate", "--slice", "v5e:3x1", "--processes", 3, script)
    launched = f"launched jit__reduce_sum at {line_of(tmp_path, '# waits')}"
    assert f"in a circle: hosts 0, 1 and 2 {launched}" in result.stderr


@pytest.mark.slow
def test_a_slow_reader_gets_all_output_and_one_that_leaves_ends_the_hosts(tmp_path):
    def start(body):
        command = *PODSIM, "estimate", "--slice", "v5e-8", "--processes", "2"
        return subprocess.Popen([*command, write_script(tmp_path, body)], stdout=subprocess.PIPE)

    with start("for line in range(5000): print('0123456789')") as slow:
        slow.stdout.readline()
        time.sleep(3)
        assert len(slow.stdout.readlines()) == 9999
    with start("while True: print()") as endless:
        endless.stdout.readline()
        endless.stdout.close()
        assert endless.wait(60) != 0


@pytest.mark.slow
def test_an_exit_that_is_caught_is_no_failure(tmp_path):
    body = """
        try:
            sys.exit(3)
        except SystemExit:
            time.sleep(7 * me)
    """
    assert on_two_hosts(tmp_path, body).returncode == 0


def test_a_host_that_exits_before_it_uses_the_pod_is_named(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        if os.environ["TPU_WORKER_ID"] == "0":
            import jax
            jax.devices()
        """,
    )
    result = podsim_command("estimate", "--slice", "v5e-8", "--processes", 2, script)
    assert result.returncode == 1
    assert "needs host 1 too, and that has exited with status 0" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("deadline", [600, 2])
def test_a_late_host_is_named_and_waited_for_until_the_deadline(tmp_path, deadline):
    body = """
        x.sum().block_until_ready()
        time.sleep(8 * me)  # sleeps
        print(x.sum())
    """
    result = on_two_hosts(tmp_path, body, "--host-deadline", deadline)
    assert f"the wait is for host 1 (last seen at {line_of(tmp_path, '# sleeps')})" in result.stderr
    assert ("DEADLINE_EXCEEDED" in result.stderr) == (deadline == 2) == bool(result.returncode)
    assert result.stdout.count("24.0") == (0 if deadline == 2 else 2)


@pytest.mark.slow
def test_an_estimate_stops_every_host_after_its_steps(tmp_path):
    body = """
        step = jax.jit(lambda x, w: x @ w)
        while True:
            x = step(x, np.ones((2, 2)))
    """
    result = on_two_hosts(tmp_path, body, "--max-steps", 3)
    assert result.returncode == 0, result.stderr
    assert "jit__lambda, 3 executions" in result.stderr
    assert "warning" not in result.stderr


def test_hosts_must_share_the_chips_evenly():
    result = podsim_command("run", "--slice", "v5e-16", "--processes", 3, EXAMPLE)
    assert result.returncode == 2
    assert "16 chips, which 3 hosts cannot share evenly. Try 4" in result.stderr
