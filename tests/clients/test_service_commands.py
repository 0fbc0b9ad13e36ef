"""The commands for a pod that serves many clients."""

import concurrent.futures
import json
import socket
import subprocess
import sys

import psutil
import pytest

import podsim
import training
from helpers import PODSIM, ROOT, eventually, is_alive, podsim_command, write_script
from podsim import _folders


def output(*arguments):
    result = podsim_command(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_jobs_faults_and_status(service):
    at = "--address", service.address.replace("127.0.0.1", "localhost")
    job = training.counter().submit(service, steps=10**6, name="[red]\x1b[2J", strategy="dp")
    next(job.watch())
    output("fault", "slow-link", 0, 1, 2.5, *at)
    output("fault", *at, "kill-chip", 5, "--at-step", 10**6)
    shown = output("status", *at)
    for line in ("1 running", "link 0-1: 2.5 times slower", "at step 1000000: kill-chip 5"):
        assert line in shown
    output("fault", "repair", *at)
    output("jobs", "cancel", job.id, *at)
    facts = json.loads(output("status", "--json", *at))
    assert (facts["running"], facts["faulty_links"], facts["waiting_faults"]) == (0, [], [])
    assert [chip["state"] for chip in facts["chips"]] == ["up"] * 8
    row = output("jobs", "list", *at).splitlines()[-1].split()
    assert (row[0], row[1], row[-1]) == (job.id, "cancelled", r"[red]\x1b[2J")
    assert "mesh     data=8" in output("jobs", "show", job.id, *at)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["jobs", "show", "nothing", "--address", "POD"], "no job 'nothing'"),
        (["fault", "cut-link", 0, 3, "--address", "POD"], "No link joins"),
        (["status"], "pods running. Give one address"),
        (["down", "--address", "127.0.0.1:1"], "no pod at 127.0.0.1:1"),
        (["status", "--address", "nowhere"], "HOST:PORT"),
        (["run", "--address", "POD", "--slice", "v5e-8", __file__], "only --address"),
        (["up", "--slice", "v5e-1", "--port", "PORT"], "Cannot listen on"),
        (["up", "--slice", "v5e-1", "--metrics-port", "PORT"], "Cannot listen on"),
        (["run", "--address", "POD", "--trace", __file__, __file__], "not a folder"),
        (["up", "--slice", "v5e-1", "--state-dir", __file__], "Cannot open the job store"),
        (["up", "--slice", "v5e-1", "--ray-address", "127.0.0.1:1"], "Could not join"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(service, small_service, arguments, complaint):
    given = {"POD": service.address, "PORT": service.address.rpartition(":")[2]}
    result = podsim_command(*(given.get(each, each) for each in arguments))
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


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
        eventually(lambda: len(service.jobs()) > count)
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


@pytest.mark.slow
def test_a_watcher_follows_a_pod_that_is_killed_and_brought_up_again(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    up = "up", "--slice", "v5e-1", "--state-dir", tmp_path, "--port", port
    address = output(*up).strip()

    def family():
        return _folders.leader(_folders.folder_of(address)).children(recursive=True)

    try:
        with podsim.connect(address) as pod, concurrent.futures.ThreadPoolExecutor() as threads:
            job = training.counter().submit(pod, steps=1500)
            idle = podsim.connect(address).job(job.id)
            watched = threads.submit(training.losses, job)
            eventually(lambda: job.status().step > 120)
            next(each for each in family() if "pod_controller.main" in each.cmdline()).kill()
            assert output(*up).strip() == address
            assert watched.result() == list(range(1500))
            assert idle.status().restarts == 1
            processes = family()
    finally:
        output("down", "--address", address)
    assert not any(map(is_alive, processes))


@pytest.mark.slow
def test_a_pod_in_the_foreground_ends_with_its_command():
    command = [*PODSIM, "up", "--slice", "v5e-1", "--foreground"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert podsim.connect(process.stdout.readline().strip()).jobs() == []
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
    assert process.returncode == 0
    assert not any(map(is_alive, family))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "ending"),
    [("submit_job.py", "held-out accuracy"), ("fault_drill.py", "same bits as the calm run: True")],
)
def test_the_examples_run(example, ending):
    shown = subprocess.check_output([sys.executable, ROOT / "examples" / example], text=True)
    assert ending in shown.splitlines()[-1]
