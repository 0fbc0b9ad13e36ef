"""A real Prometheus, on the shipped configuration, watches a job go through faults."""

import contextlib
import json
import math
import shutil
import socket
import subprocess
import urllib.parse

import pytest

import podsim
import training
from helpers import ROOT, eventually, podsim_command, require
from scraping import Scrape, dashboards, fetch

CONFIGURATION = ROOT / "deploy/prometheus"
TARGET = "127.0.0.1:9464"

# For each of Grafana's units.
SENSIBLE = {
    "percentunit": (0, 1),
    "bytes": (0, 2**34),
    "s": (1e-6, 30),
    "Bps": (0, 1e11),
    "ops": (0, 1e7),
    "cpm": (0, 600),
    "none": (0, 10**6),
}


def promtool(*arguments, **options):
    require(shutil.which("promtool"), "promtool, from Prometheus")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_configuration_and_passes_the_rules_tests():
    promtool("check", "config", CONFIGURATION / "prometheus.yml")
    promtool("test", "rules", CONFIGURATION / "alerts_test.yml")


def test_promtool_accepts_the_metrics(service):
    training.counter().submit(service, strategy="dp").result()
    lines = [line for line in Scrape(service).text.splitlines(True) if "podsim_" in line[:14]]
    assert len(lines) > 200
    promtool("check", "metrics", input="".join(lines))


@pytest.fixture
def query(tmp_path):
    require(shutil.which("prometheus"), "Prometheus")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def ask(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with contextlib.suppress(OSError):  # It is still starting.
            rows = json.loads(fetch(url))["data"]["result"]
            return [(row["metric"], float(row["value"][1])) for row in rows]
        return []

    command = [
        "prometheus",
        f"--config.file={CONFIGURATION / 'prometheus.yml'}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        yield ask
        process.terminate()


@pytest.fixture
def usual_pod():
    result = podsim_command("up", "--slice", "v5e-4")
    with podsim.connect(result.stdout.strip()) as pod:
        try:
            require(TARGET in pod.metrics_url, f"{TARGET} to be free")
            yield pod
        finally:
            podsim_command("down", "--address", pod.address)


def filled_in(expression):
    variables = {"$pod": TARGET, "$chip": ".*", "$job": ".*", "$__rate_interval": "20s"}
    for name, value in variables.items():
        expression = expression.replace(name, value)
    return expression


@pytest.mark.slow
def test_every_panel_has_sensible_data_and_faults_raise_alerts(query, usual_pod):
    def firing():
        return {labels["alertname"] for labels, _ in query('ALERTS{alertstate="firing"}')}

    def value(expression):
        ((_, found),) = query(expression)
        return found

    pod, name = usual_pod, 'a "long"\\ run\n🙂'
    job = training.mlp().submit(pod, steps=10**6, strategy="fsdp", name=name, checkpoint_every=10)
    eventually(lambda: query("rate(podsim_chip_flops_total[20s]) > 0"), 60)
    program = job.report().programs[0]
    assert value("podsim_job_step_modelled_seconds") == pytest.approx(program.seconds)
    assert value("avg(tensorcore_utilization)") == pytest.approx(100 * program.mxu_utilization)
    assert value('podsim_chip_hbm_used_bytes{chip="0"}') == pytest.approx(
        program.argument_bytes, 0.1
    )
    assert query("podsim_job_step")[0][0]["job_name"] == name
    assert firing() == set()

    pod.faults.kill_chip(2)
    pod.faults.slow_link(0, 1, 4)
    eventually(lambda: firing() == {"PodsimChipDown", "PodsimLinkDegraded"}, 30)
    eventually(lambda: query("min(podsim_chip_up) * sum(delta(podsim_job_step[11s])) > 0"), 30)
    assert value("podsim_job_step_modelled_seconds") > program.seconds
    assert value("podsim_job_restarts_total") == 1

    for board in dashboards():
        for variable in board["templating"]["list"][1:]:
            series, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
            assert query(filled_in(series))[0][0][label]
        for panel in board["panels"]:
            least, most = SENSIBLE[panel["fieldConfig"]["defaults"]["unit"]]
            for target in panel["targets"]:
                rows = query(filled_in(target["expr"]))
                assert rows, (panel["title"], target["expr"])
                assert all(least <= x <= most for _, x in rows), (panel["title"], rows)
                if steps := panel.get("transformations"):
                    _, order, pivot = (each["options"] for each in steps[:3])
                    assert all(x[order["sort"][0]["field"]].isdigit() for x, _ in rows)
                    cells = {(x[pivot["rowField"]], x[pivot["columnField"]]) for x, _ in rows}
                    assert len(cells) == len(rows)

    job.cancel()
    pod.faults.repair()
    diverging = training.counter()
    diverging.state = math.nan
    diverging.submit(pod).result()
    eventually(lambda: firing() == {"PodsimChipDown", "PodsimLossNotFinite"}, 30)
