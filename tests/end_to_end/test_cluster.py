"""A pod on a Ray cluster of two hosts: two network namespaces, joined by a virtual cable."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

import numpy as np
import psutil
import pytest

import podsim
import training
from chip_worker.errors import PodError
from chip_worker.hardware import parse_slice
from helpers import PODSIM, ROOT, eventually, require, write_script
from pod_controller.fleet import cluster
from pod_controller.server import certificate
from podsim._connection import folders

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
RAY = Path(sys.executable).with_name("ray")


def node(name, chips=None):
    return cluster.Node(name, name, name, chips, 2**40)


def test_chips_go_to_few_nodes_that_declare_them_or_else_to_all():
    def shares(*nodes):
        return {x.id: count for x, count in cluster.share_out("v5e-8", 8, nodes).items()}

    assert shares(node("a"), node("b"), node("c")) == {"a": 3, "b": 3, "c": 2}
    assert shares(node("a"), node("b", 4), node("c", 6), node("d", 2)) == {"c": 6, "b": 2}
    with pytest.raises(PodError, match="has 6 `chip` resources free: 4 on a, 2 on b"):
        shares(node("a", 4), node("b", 2), node("c"))


def test_a_node_gets_a_compact_block_of_chips():
    pod = parse_slice("v5p:4x4x4")
    order = cluster.neighbourly_order(pod, range(64))
    blocks = np.array([pod.chip_position(chip) for chip in order]).reshape(8, 8, 4)
    assert sorted(order) == list(range(64))
    assert (np.ptp(blocks, axis=1) == [1, 1, 1, 0]).all()


def test_a_damaged_identity_is_not_taken_for_no_tls(tmp_path):
    kept = certificate.file_in(tmp_path).read_bytes()
    assert certificate.file_in(tmp_path).read_bytes() == kept
    certificate.file_in(tmp_path).write_bytes(b"")
    with pytest.raises(PodError, match=r"identity\.pem does not hold a key"):
        certificate.file_in(tmp_path)


def test_any_editor_may_save_a_certificate_and_an_empty_one_is_refused(tmp_path, monkeypatch):
    pem, copy = certificate.read(certificate.file_in(tmp_path))[0], tmp_path / "copy.pem"
    monkeypatch.setenv("PODSIM_CERTIFICATE", str(copy))
    for encoding in ("utf-8-sig", "utf-16"):
        copy.write_text(pem.decode(), encoding, newline="\r\n")
        assert folders.find_certificate(f"{HEAD}:1").split() == pem.split()
    copy.write_text("")
    with pytest.raises(podsim.PodsimError, match=r"copy\.pem is none"):
        folders.find_certificate(f"{HEAD}:1")


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.names = {host: f"podsim-{secrets.token_hex(4)}" for host in (HEAD, WORKER)}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT / "tests/support"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def run(self, host, *command, check=True, **environment):
        inside = ["ip", "netns", "exec", self.names[host], *map(str, command)]
        with tempfile.TemporaryFile("w+") as output:  # A daemon would hold a pipe open.
            streams = {"stdout": output, "stderr": output}
            status = subprocess.call(inside, env=self.environment | environment, **streams)
            output.seek(0)
            text = output.read()
        assert (status == 0) == check, text
        return text

    def start(self, host, *command, **environment):
        inside = ["ip", "netns", "exec", self.names[host], *map(str, command)]
        environment = self.environment | environment
        return subprocess.Popen(inside, env=environment, stdin=PIPE, stdout=PIPE, text=True)

    def give_ray_tls(self):
        key, file = self.folder / "ray.key", self.folder / "ray.crt"
        names = f"subjectAltName=DNS:localhost,IP:127.0.0.1,IP:{HEAD},IP:{WORKER}"
        request = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ray"
        self.run(HEAD, *request, "-addext", names, "-keyout", key, "-out", file)
        self.environment |= {"RAY_USE_TLS": "1", "RAY_TLS_SERVER_KEY": str(key)}
        self.environment |= dict.fromkeys(("RAY_TLS_SERVER_CERT", "RAY_TLS_CA_CERT"), str(file))

    def wire(self):
        for name in self.names.values():
            subprocess.run(["ip", "netns", "add", name], check=True)
        peer = "peer", "name", "cable", "netns", self.names[WORKER]
        self.run(HEAD, "ip", "link", "add", "cable", "type", "veth", *peer)
        for host in self.names:
            self.run(host, "ip", "address", "add", f"{host}/24", "dev", "cable")
            for link in ("lo", "cable"):
                self.run(host, "ip", "link", "set", link, "up")

    def start_ray(self, host, *options, **environment):
        head = "--head", "--include-dashboard=false", f"--temp-dir={self.folder}"
        role = head if host == HEAD else [f"--address={HEAD}:6379"]
        sizes = "--num-cpus=0", "--num-gpus=0", "--object-store-memory=80000000"
        self.run(
            host, RAY, "start", *role, f"--node-ip-address={host}", *sizes, *options, **environment
        )

    def processes(self, host):
        listing = ["ip", "netns", "pids", self.names[host]]
        return list(map(int, subprocess.run(listing, capture_output=True).stdout.split()))

    def chips(self, host):
        count = 0
        for process in self.processes(host):
            with contextlib.suppress(psutil.Error):
                count += "ChipServer" in " ".join(psutil.Process(process).cmdline())
        return count

    def switch_off(self, host):
        for process in self.processes(host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def dismantle(self):
        for host, name in self.names.items():
            self.switch_off(host)
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture
def hosts():
    require(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        made = Hosts(Path(folder))
        try:
            made.wire()
            yield made
        finally:
            made.dismantle()


UP = *PODSIM, "up", "--ephemeral", "--ray-address", f"{HEAD}:6379"

CLIENT = """
import json, sys, jax, podsim, training
jax.config.update("jax_default_matmul_precision", "highest")
pod, task = podsim.connect(sys.argv[1]), training.mlp()
pod.faults.freeze_chip(3, at_step=6)
job = task.submit(pod, steps=8, checkpoint_every=4)
print(json.dumps([training.losses(job), job.status().restarts]))

job = task.submit(pod, steps=10**6, checkpoint_every=4)
next(update for update in job.watch() if update.step == 6)
print("running")
input()
reached = job.status().step + 3
next(update for update in job.watch() if update.step == reached)
job.cancel()
last = job.status().step + 1
resumed, calm = (task.submit(pod, steps=last, resume_from=x).result() for x in (job, None))
print(json.dumps([training.bits(resumed) == training.bits(calm), job.status().restarts]))
"""


@pytest.mark.slow
def test_a_job_trains_across_two_nodes_and_outlives_one(hosts, highest):
    for host in (HEAD, WORKER):
        hosts.start_ray(host, '--resources={"chip": 2, "TPU": 0}')
    assert "has 4 `chip` resources free" in hosts.run(HEAD, *UP, "--slice", "v5e-8", check=False)
    address = f"{HEAD}:8470"
    said = hosts.run(HEAD, *UP, "--slice", "v5e-4", "--host", HEAD, "--port", 8470)
    assert "this Ray cluster has no TLS" in said
    try:
        facts = json.loads(hosts.run(HEAD, *PODSIM, "status", "--json", "--address", address))
        placed = [chip["address"].partition(":")[0] for chip in facts["chips"]]
        assert placed == [HEAD, HEAD, WORKER, WORKER]

        def bytes_from_worker():
            (cable,) = json.loads(
                hosts.run(WORKER, "ip", "-json", "-stats", "link", "show", "cable")
            )
            return cable["stats64"]["tx"]["bytes"]

        before, task = bytes_from_worker(), training.mlp()
        client = hosts.start(
            HEAD, sys.executable, "-u", write_script(hosts.folder, CLIENT), address
        )
        losses, restarts = json.loads(client.stdout.readline())
        np.testing.assert_allclose(losses, task.on_cpu(8)[1], rtol=1e-4)
        assert restarts == 1
        # Half of the sum of the gradients is made on each side, and half is passed on.
        assert bytes_from_worker() - before > 8 * task.parameter_bytes
        assert hosts.chips(WORKER) == 2

        assert client.stdout.readline() == "running\n"
        hosts.run(WORKER, "ip", "link", "set", "cable", "down")  # So that it says no goodbye.
        hosts.switch_off(WORKER)
        assert json.loads(client.communicate("\n", 200)[0]) == [True, 1]
        assert hosts.chips(HEAD) == 4
    finally:
        hosts.run(HEAD, *PODSIM, "down", "--address", address)
    eventually(lambda: hosts.chips(HEAD) + hosts.chips(WORKER) == 0)
    hosts.run(HEAD, RAY, "health-check", "--address", f"{HEAD}:6379")  # The cluster lives on.


CAPTURE = """
import socket, sys
cable = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
cable.bind(("cable", 0))
print("listening", flush=True)
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        file.write(cable.recv(1 << 17))
"""

# The array crosses the cable from the client, between two chips, and from a chip to the controller.
SENDER = """
import sys, jax, numpy as np, podsim
podsim.connect(sys.argv[1]).attach()
near, far = jax.devices()[0], jax.devices()[-1]
secret = np.frombuffer(sys.argv[2].encode() * 512, np.uint8)
assert (np.asarray(jax.device_put(jax.device_put(secret, near), far)) == secret).all()
try:
    huge = jax.jit(lambda x: jax.numpy.zeros((1 << 20, 1 << 20)) + x[0])
    huge(jax.device_put(secret, far)).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_cable_shows_no_secret_and_only_the_right_client_gets_in(hosts):
    address, tensor, chip = f"{HEAD}:8470", secrets.token_hex(8), hosts.folder / "chip.toml"
    chip.write_text("hbm_gib = 100000")
    hosts.give_ray_tls()
    for host in (HEAD, WORKER):
        hosts.start_ray(host, '--resources={"chip": 1, "TPU": 0}')

    def refusal(**keys):
        return hosts.run(WORKER, *PODSIM, "status", "--address", address, check=False, **keys)

    for options in ([], ["--no-tls"]):  # The second shows that the capture would see them.
        seen = hosts.folder / f"capture{len(options)}"
        capture = hosts.start(WORKER, sys.executable, "-c", CAPTURE, seen)
        assert capture.stdout.readline()
        where = "--host", HEAD, "--port", 8470, "--chip", chip
        said = hosts.run(HEAD, *UP, "--slice", "v5e:2x1", *where, *options)
        try:
            folder = Path(re.search(r"from (\S+)/token", said)[1])
            keys = {
                "PODSIM_TOKEN": (folder / "token").read_text().strip(),
                "PODSIM_CERTIFICATE": "none" if options else str(folder / "certificate.pem"),
            }
            said += hosts.run(WORKER, sys.executable, "-c", SENDER, address, tensor, **keys)
            assert f"The node {WORKER} has too little RAM" in said
            assert "has no TLS" not in said
            if not options:
                assert "token" in refusal(**keys | {"PODSIM_TOKEN": "wrong"})
                other = {"PODSIM_CERTIFICATE": str(hosts.folder / "ray.crt")}
                assert "check PODSIM_CERTIFICATE" in refusal(**keys | other)
        finally:
            hosts.run(HEAD, *PODSIM, "down", "--address", address)
            capture.kill()
            capture.communicate()
        shown = [x.encode() in seen.read_bytes() for x in (keys["PODSIM_TOKEN"], tensor)]
        assert shown == [bool(options)] * 2
        assert seen.stat().st_size > 4 * 512 * len(tensor)


@pytest.mark.slow
def test_nodes_that_lack_memory_or_this_podsim_are_named(hosts):
    other = hosts.folder / "site" / "podsim-0.0.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: podsim\nVersion: 0.0.1\n")
    hosts.start_ray(HEAD, "--memory=100000000", '--resources={"TPU": 0}')
    hosts.start_ray(WORKER, '--resources={"TPU": 0}', PYTHONPATH=str(other.parent))
    started = time.monotonic()
    complaint = hosts.run(HEAD, *UP, "--slice", "v5e-4", check=False)
    assert time.monotonic() - started < 30
    assert "95.37 MiB of memory free, and its 2 chips need 128.00 MiB" in complaint
    assert complaint.index(HEAD) < complaint.index("MiB") < complaint.index(WORKER)
    assert "has podsim 0.0.1" in complaint
