"""The commands for a pod that serves many clients."""

import asyncio
import concurrent.futures
import itertools
import json
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import podsim
import training
from helpers import PODSIM, ROOT, eventually, is_alive, podsim_command, podsim_process, write_script
from pod_controller.jobs.store import Store
from pod_controller.server.api import PodService
from pod_proto import channels, pod_pb2
from pod_proto.settings import Settings
from podsim._connection import folders


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def command(*arguments, status=0):
    """On a Latin-1 terminal."""
    result = podsim_command(*arguments, encoding="latin-1")
    assert result.returncode == status, result.stderr
    return result.stdout, result.stderr


def test_jobs_faults_and_status(service):
    at = "--address", service.address.replace("127.0.0.1", "localhost")
    job = training.counter().submit(service, steps=10**6, name="[red]\x1b[2Jé错", strategy="dp")
    try:
        next(job.watch())
        assert "link 0-1 is 2.5 times slower" in command("fault", "slow-link", 0, 1, 2.5, *at)[1]
        _, said = command("fault", *at, "kill-chip", 5, "--at-step", 10**6)
        assert "step 1000000, chip 5 is killed" in said
        shown, _ = command("status", *at)
        for line in ("1 running", "link 0-1: 2.5 times slower", "at step 1000000: kill-chip 5"):
            assert line in shown
        assert "chip 7" in command("top", "--once", *at)[0]
        assert "is running, and only a job" in command("jobs", "delete", job.id, *at, status=2)[1]
    finally:
        command("fault", "repair", *at)
        command("jobs", "cancel", job.id, *at)
    facts = json.loads(command("status", "--json", *at)[0])
    assert (facts["running"], facts["faulty_links"], facts["waiting_faults"]) == (0, [], [])
    assert [chip["state"] for chip in facts["chips"]] == ["up"] * 8
    row = command("jobs", "list", *at)[0].splitlines()[-1].split()
    assert (row[0], row[1], row[-1]) == (job.id, "cancelled", r"[red]\x1b[2Jé\u9519")
    assert "mesh     data=8" in command("jobs", "show", job.id, *at)[0]
    folder = Path(job.status().checkpoints[-1]).parent
    command("jobs", "delete", job.id, *at)
    assert not folder.exists()
    assert job.id not in command("jobs", "list", *at)[0] + command("top", "--once", *at)[0]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["jobs", "show", "nothing", "--address", "POD"], "no job 'nothing'"),
        (["jobs", "delete", "..", "--address", "POD"], "no job '..'"),
        (["fault", "cut-link", 0, 3, "--address", "POD"], "No link joins"),
        (["down", "--address", "127.0.0.1:1"], "no pod at 127.0.0.1:1"),
        (["status", "--address", "nowhere"], "HOST:PORT"),
        (["run", "--address", "POD", "--num-slices", "2", __file__], "only a --slice of it"),
        (["up", "--slice", "v5e-1", "--port", "PORT"], "Cannot listen on"),
        (["up", "--slice", "v5e-1", "--metrics-port", "PORT"], "Cannot listen on"),
        (["run", "--address", "POD", "--trace", __file__, __file__], "not a folder"),
        (["up", "--slice", "v5e-1", "--state-dir", __file__], "Cannot open the job store"),
        (["up", "--slice", "v5e-1", "--state-dir", "x", "--ephemeral"], "Give only one"),
        (["up", "--slice", "v5e-1", "--ephemeral", "--ray-address", "127.0.0.1:1"], "not join"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(service, state_home, arguments, complaint):
    given = {"POD": service.address, "PORT": service.address.rpartition(":")[2]}
    shown, said = command(*(given.get(each, each) for each in arguments), status=2)
    assert (shown, complaint in said, state_home.exists()) == ("", True, False), said


@pytest.fixture
def pretend_pod(tmp_path, monkeypatch):
    """Leaves a pod's folder, for a process that only waits. No other pod can be seen."""
    monkeypatch.setattr(folders, "_parents", lambda: [tmp_path])
    processes = []

    def pretend(port, *, is_stale=False, **settings):
        folder, _ = folders.create()
        Settings("", **settings).write(folder)
        ending = "pod_controller", tmp_path if is_stale else folder, "1"
        waiting = ["sh", "-c", "read line", *ending]
        processes.append(subprocess.Popen(waiting, stdin=subprocess.PIPE))
        folders.publish(folder, f"127.0.0.1:{port}", processes[-1].pid)
        eventually(lambda: psutil.Process(processes[-1].pid).cmdline()[:1] == ["sh"], 60)

    yield pretend
    for process in processes:
        process.communicate(b"\n")
    assert {process.returncode for process in processes} == {0}


def test_down_spares_what_is_not_its_to_end(pretend_pod):
    pretend_pod(1, is_stale=True)
    assert "no pod at" in command("down", "--address", "127.0.0.1:1", status=2)[1]
    pretend_pod(2, for_script=True)
    pretend_pod(3, estimating=True)
    assert "no pod to end" in command("down", status=2)[1]
    for port in (2, 3):
        assert "Stop the command" in command("down", "--address", f"localhost:{port}", status=2)[1]
    assert folders.only_pod() == "127.0.0.1:2"
    pretend_pod(4)
    assert folders.only_pod(to_end=True) == "127.0.0.1:4"
    assert "pods running. Give one address" in command("status", status=2)[1]


@pytest.mark.slow
def test_scripts_take_their_turn(service, tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, jax
        held = jax.jit(lambda: jax.numpy.ones(1 << 20))()
        print(held.sum(), flush=True)
        sys.exit(int(input()))
        """,
    )

    def start():
        count = len(service.jobs())
        command = [*PODSIM, "run", "--address", service.address, script]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        eventually(lambda: len(service.jobs()) > count, 120)
        return process, service.jobs()[-1]

    used = service._client.memory(0).used_bytes
    (first, failing), (second, cancelled) = start(), start()
    last = training.counter().submit(service, strategy="dp")
    with first, second:
        assert first.stdout.readline() == b"1.048576e+06\n"
        assert [x.status().state for x in (failing, cancelled, last)] == [
            "running",
            *["queued"] * 2,
        ]
        first.communicate(b"7\n")
        assert (first.returncode, failing.status().error) == (7, "The script exited with status 7.")
        assert (failing.name, failing.status().kind) == (script, "script")
        assert {each.executions for each in failing.report().programs} == {1}
        assert second.stdout.readline()
        cancelled.cancel()
        assert (second.wait(), cancelled.status().state) == (143, "cancelled")
    assert last.result() == 4
    assert service._client.memory(0).used_bytes == used


def family_of(address):
    leader = folders.leader(folders.folder_of(address))
    return [leader, *leader.children(recursive=True)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_outlives_its_pod_however_that_ends(state_home):
    started = []

    def up(*options):
        result = podsim_process("up", "--slice", "v5e-1", *options)
        assert result.returncode == 0, result.stderr
        started.extend(family_of(result.stdout.strip()))
        return result.stdout.strip(), result.stderr

    def wait_for_steps(job):
        reached = job.status().step + 20
        eventually(lambda: job.status().step > reached, 120)
        return reached

    def saved_step():
        return int(max(folder.glob("jobs/*/*.safetensors")).stem.removeprefix("step-"))

    folder = state_home / "podsim" / "v5e-1x1"
    try:
        address, said = up()
        assert f"kept in {folder}\n" in said
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        same_port = "--port", address.rpartition(":")[2]
        with podsim.connect(address) as pod, concurrent.futures.ThreadPoolExecutor() as threads:
            job = training.counter().submit(pod, steps=10**8, checkpoint_every=10**8, strategy="dp")
            idle = podsim.connect(address).job(job.id)

            # A watcher follows a pod that is killed and brought up again.
            def watch():
                return [x.metrics["loss"] for x in itertools.islice(job.watch(), target)]

            target = wait_for_steps(job) + 500
            next(
                x for x in family_of(address) if "pod_controller.server.main" in x.cmdline()
            ).kill()
            watched = threads.submit(watch)
            eventually(lambda: not any(map(is_alive, started)), 60)
            assert up(*same_port)[0] == address
            assert watched.result() == list(range(target))
            assert idle.status().restarts == 1

            other, said = up()
            assert f"kept in {folder}.2\n" in said
            assert podsim.connect(other).jobs() == []
            command("down", "--address", other)
            reached = wait_for_steps(job)
            assert f"job {job.id} is at step" in command("down", "--address", address)[1]
            assert saved_step() > reached
        eventually(lambda: not any(map(is_alive, started)))

        foreground = [*PODSIM, "up", "--slice", "v5e:1x1", "--foreground"]
        with subprocess.Popen(foreground, stdout=subprocess.PIPE, text=True) as process:
            try:
                address = process.stdout.readline().strip()
                started.extend(family_of(address))
                with podsim.connect(address) as pod:
                    reached = wait_for_steps(pod.job(job.id))
            finally:
                process.terminate()
        assert process.returncode == 0
        assert not any(map(is_alive, started))
    finally:
        for each in filter(is_alive, started):
            each.kill()
    status = Store(folder).record(job.id).status
    assert (status.state, status.restarts, status.step) == ("queued", 1, saved_step())
    assert status.step > reached


def test_a_pod_of_run_refuses_to_be_shut_down_from_afar():
    settings, aborted = Settings("", for_script=True), []

    class Context:
        def invocation_metadata(self):
            return channels.credentials("token")

        async def abort(self, code, message):
            aborted.append(message)

    service = PodService(None, None, None, "token", None, None, None, None, settings)
    asyncio.run(asyncio.wait_for(service.ShutDown(pod_pb2.Empty(), Context()), 60))
    assert (aborted, service.is_shutting_down.is_set()) == ([channels.BELONGS_TO_SCRIPT], False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "ending"),
    [
        pytest.param("submit_job.py", "held-out accuracy", marks=pytest.mark.thorough),
        ("fault_drill.py", "same bits as the calm run: True"),
    ],
)
def test_the_examples_run(example, ending):
    shown = subprocess.check_output([sys.executable, ROOT / "examples" / example], text=True)
    assert ending in shown.splitlines()[-1]
