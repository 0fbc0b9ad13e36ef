"""The deployment files, as far as they can be checked without Docker, Kubernetes or Grafana."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import typer
import yaml

from chip_worker.server import ChipServer
from helpers import ROOT, require
from podsim import _cli
from scraping import DASHBOARDS, dashboards

DEPLOY = ROOT / "deploy"


def schema(name):
    folder = os.environ.get("PODSIM_SCHEMAS")
    require(folder, "PODSIM_SCHEMAS, a folder with Grafana's and KubeRay's schemas")
    return Path(folder, name).read_bytes()


def options_of(command):
    """Raises unless it is a valid `podsim up`."""
    assert command[:2] == ["podsim", "up"]
    return typer.main.get_command(_cli.app).commands["up"].make_context("up", command[2:]).params


def test_the_dashboards_are_current_and_explained(tmp_path):
    subprocess.run([sys.executable, DEPLOY / "grafana/dashboards.py", tmp_path], check=True)
    fresh, committed = (
        {x.name: x.read_text() for x in at.iterdir()} for at in (tmp_path, DASHBOARDS)
    )
    assert fresh == committed, "Run python deploy/grafana/dashboards.py."
    panels = [panel for board in dashboards() for panel in board["panels"]]
    assert len(panels) > 30
    assert all(x["description"] and x["fieldConfig"]["defaults"]["unit"] for x in panels)


def test_the_dashboards_pass_grafanas_schema():
    for board in dashboards():
        jsonschema.validate(board, json.loads(schema("grafana-dashboard.json")))


def test_compose_passes_its_schema_and_keeps_to_loopback():
    file = DEPLOY / "compose.yaml"
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    subprocess.run([*check, file], check=True)
    services = yaml.safe_load(file.read_text())["services"]
    ports = [port for each in services.values() for port in each.get("ports", ())]
    assert all(port.startswith("127.0.0.1:") for port in ports)
    assert f"127.0.0.1:8470:{options_of(shlex.split(services['pod']['command']))['port']}" in ports
    assert not any("PASSWORD" in name for name in services["grafana"]["environment"])
    assert services["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"
    assert services["pod"]["stop_grace_period"] == "630s"
    for service in services.values():
        for source, target, _ in (x.split(":") for x in service["volumes"] if x.startswith(".")):
            inside = re.findall(rf"{target}/([\w./]+)", str(service))
            assert inside
            assert all((DEPLOY / source / each).exists() for each in inside)


def closed(node):
    """The schema, refusing keys that it does not know."""
    if not isinstance(node, dict):
        return node
    refusing = {"additionalProperties": False} if isinstance(node.get("type"), str) else {}
    return (refusing if "properties" in node else {}) | {key: closed(x) for key, x in node.items()}


def test_the_ray_cluster_passes_kuberays_schema():
    definition = yaml.load(gzip.decompress(schema("raycluster-crd.yaml.gz")), yaml.CSafeLoader)
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1")
    validator = jsonschema.Draft7Validator(closed(version["schema"]["openAPIV3Schema"]))
    claim, cluster, service = yaml.safe_load_all((DEPLOY / "kubernetes/podsim.yaml").read_text())
    validator.validate(cluster)
    assert not validator.is_valid(json.loads(json.dumps(cluster).replace("mountPath", "mountpath")))

    head, (workers,) = cluster["spec"]["headGroupSpec"], cluster["spec"]["workerGroupSpecs"]
    chips = [json.loads(*shlex.split(x["rayStartParams"]["resources"])) for x in (head, workers)]
    controller = head["template"]["spec"]["containers"][1]
    total = chips[0]["chip"] + workers["replicas"] * chips[1]["chip"]
    assert options_of(controller["command"])["slice_name"] == f"v5e-{total}"
    assert service["spec"]["selector"] == head["template"]["metadata"]["labels"]
    assert {x["port"] for x in service["spec"]["ports"]} == {
        x["containerPort"] for x in controller["ports"]
    }
    assert claim["metadata"]["name"] in str(head["template"]["spec"]["volumes"])


def ray_groups():
    _, cluster, _ = yaml.safe_load_all((DEPLOY / "kubernetes/podsim.yaml").read_text())
    return [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]


def test_the_controller_can_find_its_ray_node_and_the_workers_their_head():
    head = ray_groups()[0]
    pod = head["template"]["spec"]
    assert pod["shareProcessNamespace"] is True
    for container in pod["containers"]:
        assert {"name": "ray", "mountPath": "/tmp/ray"} in container["volumeMounts"]
    assert head["headService"]["spec"]["publishNotReadyAddresses"] is True


def test_every_ray_node_outlasts_its_chips_for_a_last_checkpoint(tmp_path):
    name = tmp_path / "7/comm"
    name.parent.mkdir()
    for pod in (group["template"]["spec"] for group in ray_groups()):
        assert pod["terminationGracePeriodSeconds"] > 600
        *shell, script = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
        # The chip ends while the hook sleeps for the first time.
        sleep = f"sleep() {{ echo waited; echo raylet > {name}; }}; "
        name.write_text(f"ray::{ChipServer.__name__}"[:15] + "\n")  # As Linux cuts it.
        command = [*shell, sleep + script.replace("/proc", str(tmp_path))]
        assert subprocess.check_output(command, text=True, timeout=60) == "waited\n"
