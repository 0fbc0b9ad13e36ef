"""A real Prometheus, on the shipped configuration, watches a job go through faults."""

import math
import runpy
import shutil
import subprocess
import urllib.parse

import pytest
import yaml

import podsim
import training
from helpers import ROOT, eventually, require
from pod_controller.server import listeners
from scraping import Scrape, dashboards

CONFIGURATION = ROOT / "deploy/prometheus"
SERVER = runpy.run_path(ROOT / "deploy/grafana/drawing/prometheus_server.py")

# For each of Grafana's units.
SENSIBLE = {
    "percentunit": (0, 1),
    "bytes": (0, 2**34),
    "s": (1e-6, 30),
    "Bps": (0, 1e11),
    "ops": (0, 1e7),
    "cpm": (0, 600),
    "short": (1, 10**7),
    "none": (0, 10**6),
    "watt": (20, 1000),
}


def promtool(*arguments, **options):
    require(shutil.which("promtool"), "promtool, from Prometheus")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_configuration_and_passes_the_rules_tests():
    promtool("check", "config", CONFIGURATION / "prometheus.yml")
    promtool("test", "rules", CONFIGURATION / "alerts_test.yml")


def test_the_shipped_target_is_the_usual_port():
    (job,) = yaml.safe_load((CONFIGURATION / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"127.0.0.1:{listeners._USUAL_METRICS_PORT}"]}]


def test_promtool_accepts_the_metrics(service):
    training.counter().submit(service, strategy="dp").result()
    lines = [line for line in Scrape(service).text.splitlines(True) if "podsim_" in line[:14]]
    assert len(lines) > 200
    promtool("check", "metrics", input="".join(lines))


@pytest.fixture
def own_pod(tiny_cubes):
    with podsim.launch("v4:2x2x1", chip=tiny_cubes, spare_cubes=1) as pod:
        yield pod


@pytest.fixture
def query(own_pod, tmp_path):
    """It takes a dashboard's variables too."""
    require(shutil.which("prometheus"), "Prometheus")
    target = urllib.parse.urlsplit(own_pod.metrics_url).netloc
    with SERVER["running"](tmp_path, target) as server:

        def ask(expression):
            rows = server.query(SERVER["filled_in"](expression, target))
            return [(row["metric"], float(row["value"][1])) for row in rows]

        yield ask


@pytest.mark.slow
def test_every_panel_has_sensible_data_and_faults_raise_alerts(query, own_pod):
    def firing():
        return {labels["alertname"] for labels, _ in query('ALERTS{alertstate="firing"}')}

    def value(expression):
        ((_, found),) = query(expression)
        return found

    pod, name = own_pod, 'a "long"\\ run\n🙂'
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
    # Only a step that is made after the restart has the slow link in its time.
    eventually(lambda: value("podsim_job_step_modelled_seconds") > 1.01 * program.seconds, 60)
    assert value("min(podsim_chip_up)") == 1
    assert value("podsim_job_restarts_total") == 1

    for board in dashboards():
        for variable in board["templating"]["list"][1:]:
            series, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
            assert query(series)[0][0][label]
        for panel in board["panels"]:
            least, most = SENSIBLE[panel["fieldConfig"]["defaults"]["unit"]]
            for target in panel["targets"]:
                rows = query(target["expr"])
                assert rows, (panel["title"], target["expr"])
                assert all(least <= x <= most for _, x in rows), (panel["title"], rows)
                steps = {x["id"]: x["options"] for x in panel.get("transformations", ())}
                if conversion := steps.get("convertFieldType"):
                    order = conversion["conversions"][0]["targetField"]
                    assert all(x[order].isdigit() for x, _ in rows)
                if pivot := steps.get("groupingToMatrix"):
                    cells = {(x[pivot["rowField"]], x[pivot["columnField"]]) for x, _ in rows}
                    assert len(cells) == len(rows)

    pod.faults.kill_cube(1)
    eventually(lambda: firing() >= {"PodsimCubeBroken", "PodsimOutOfSpares"}, 30)
    job.cancel()
    pod.faults.repair()
    diverging = training.counter()
    diverging.state = math.nan
    diverging.submit(pod).result()
    eventually(lambda: firing() == {"PodsimChipDown", "PodsimLossNotFinite"}, 30)
