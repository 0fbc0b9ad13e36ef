"""What the dashboards show, from the exporter's text through Prometheus and Grafana's library."""

import collections
import json
import runpy
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from chip_worker.hardware import CUT, parse_slice
from helpers import ROOT, require
from pod_controller.monitoring import prometheus
from scraping import dashboards

DRAWING = ROOT / "deploy/grafana/drawing"
SERVER = runpy.run_path(DRAWING / "prometheus_server.py")
NOW = 1_700_000_000

PODS = {
    "four": parse_slice("v5e-4").with_fault(2, 3, CUT).with_fault(0, 1, 4),
    "flat": parse_slice("v5e-32").with_fault(26, 30, CUT).with_fault(9, 10, 4),
    "ring": parse_slice("v5e-32+wrap"),
    "deep": parse_slice("v5p-64"),
    "sliced": parse_slice("v5e-4", num_slices=3).with_fault(1, 9, CUT),
}
LOST_CHIP = 1
MAPS = "Chip map: MXU utilisation", "Chip map: HBM peak", "Link map", "Faulty links"

RED, ORANGE, GREEN = "#C4162A", "#FA6400", "#37872D"
GREY, DULL, BLUE, PURPLE = "#3d424d", "#34527f", "#1F60C4", "#8F3BB8"


def row(**figures):
    return collections.defaultdict(int, figures)


def snapshot(pod):
    """Chip N's MXU is 3N% busy, and the links that it sends on N%, or 83% from chip 0."""
    chips, links = [], []
    for chip in range(pod.chips):
        *position, slice_index = pod.chip_position(chip)
        place = dict(zip("xyz", position, strict=False), slice_index=slice_index)
        peak = 0.95 if chip == 2 else 0.008
        chips.append(row(chip=chip, up=chip != LOST_CHIP, mxu=0.03 * chip, hbm_peak=peak, **place))
        chips[-1]["job_id"] = "0a" if chip < 2 else ""
        for other in pod.fabric.neighbours(chip):
            health, busy = 1 / pod.slowness(chip, other), chip / 100 or 0.83
            links.append(row(chip=chip, neighbour=other, health=health, busy=busy))
    jobs = [row(job_id=x, running=x == "live", metrics={"loss": 2}) for x in ("ended", "live")]
    cubes = [row(cube=10, place=0, state="in use"), row(cube=2, place="", state="broken")]
    tables = {"chips": chips, "links": links, "jobs": jobs, "cubes": cubes}
    return tables | {"pod": [row()], "collectives": [], "circuits": []}


def scraped_lines():
    yield f'up{{instance="four"}} 1 {NOW}'
    yield f'up{{instance="dead"}} 0 {NOW}'
    for name, pod in PODS.items():
        text = b"".join(prometheus._own_metrics(snapshot(pod))).decode()
        for sample in (x for each in text_string_to_metric_families(text) for x in each.samples):
            labels = (f'{key}="{x}"' for key, x in (sample.labels | {"instance": name}).items())
            yield f"{sample.name}{{{','.join(labels)}}} {sample.value} {NOW}"
    yield "# EOF\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require(shutil.which("prometheus") and shutil.which("promtool"), "Prometheus and promtool")
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "samples").write_text("\n".join(scraped_lines()))
    backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "samples", "data"]
    subprocess.run(backfill, cwd=folder, check=True)
    with SERVER["running"](folder) as running:
        yield running


def panels():
    return [panel for board in dashboards() for panel in board["panels"]]


@pytest.fixture(scope="module")
def tables(server):
    """By pod and title."""
    is_installed = shutil.which("node") and (DRAWING / "node_modules/@grafana/data").exists()
    require(is_installed, "Node.js, and `npm install --omit=dev` in deploy/grafana/drawing")
    asked = {
        (name, panel["title"]): panel | {"answers": server.answers(panel, name, NOW, NOW)}
        for panel in panels()
        if panel["title"] in (*MAPS, "Chip map: jobs", "Cubes")
        for name in PODS
    }
    text = json.dumps(list(asked.values()))
    shown = subprocess.check_output(["node", DRAWING / "tables.js"], input=text, encoding="utf-8")
    return dict(zip(asked, json.loads(shown), strict=True))


def texts(table):
    return [[cell["text"] for cell in cells] for cells in table["rows"]]


def colours(table):
    return {cell["text"]: cell["color"] for cells in table["rows"] for cell in cells}


def test_the_maps_of_four_chips(tables):
    mxu, hbm, links, faults = (tables["four", title] for title in MAPS)
    assert mxu["headings"] == ["Row", "x=0", "x=1"]
    assert texts(mxu) == [["y=0", "#0: 0%", "#1: DOWN"], ["y=1", "#2: 6%", "#3: 9%"]]
    assert colours(mxu)["#1: DOWN"] == RED
    assert [colours(hbm)[x] for x in ("#0: 0.8%", "#1: DOWN", "#2: 95%")] == [GREEN, RED, ORANGE]
    assert links["headings"] == ["Row", "→ x=0", "↓ x=0", "↓ x=1"]
    assert texts(links) == [
        ["y=0", "0-1: 83% (slow)", "0-2: 83%", "1-3: 3%"],
        ["y=1", "2-3: CUT", "", ""],
    ]
    wanted = {"0-1: 83% (slow)": ORANGE, "0-2: 83%": PURPLE, "1-3: 3%": GREY, "2-3: CUT": RED}
    assert colours(links).items() >= wanted.items()
    assert texts(faults) == [["0-1", "25%"], ["2-3", "CUT"]]


def test_jobs_and_cubes_have_their_places(tables):
    jobs, cubes = tables["four", "Chip map: jobs"], tables["four", "Cubes"]
    assert texts(jobs) == [["y=0", "#0: 0a", "#1: 0a"], ["y=1", "#2: free", "#3: free"]]
    assert [colours(jobs)[x] for x in ("#0: 0a", "#2: free")] == [BLUE, GREY]
    assert cubes["headings"] == ["Cube", "State", "Place"]
    assert [cells[:2] for cells in texts(cubes)] == [["2", "broken"], ["10", "in use"]]
    assert colours(cubes)["broken"] == RED


def test_the_maps_of_32_chips(tables):
    mxu, _, links, faults = (tables["flat", title] for title in MAPS)
    chips = [[text.partition(":")[0] for text in cells] for cells in texts(mxu)]
    assert chips == [[f"y={y}", *(f"#{4 * y + x}" for x in range(4))] for y in range(8)]
    assert [colours(mxu)[x] for x in ("#9: 27%", "#10: 30%", "#20: 60%")] == [DULL, BLUE, PURPLE]
    assert texts(links)[2][:5] == ["y=2", "8-9: 9%", "9-10: 10% (slow)", "10-11: 11%", "8-12: 12%"]
    assert texts(links)[6][4:] == ["24-28: 28%", "25-29: 29%", "26-30: CUT", "27-31: 31%"]
    assert texts(faults) == [["9-10", "25%"], ["26-30", "CUT"]]


def test_rings_third_axes_and_further_slices_have_their_places(tables):
    assert texts(tables["ring", "Link map"])[7][4:6] == ["31-28: 31%", "28-0: 83%"]
    assert texts(tables["ring", "Faulty links"]) == []
    deep = tables["deep", MAPS[0]]
    assert deep["headings"][1:5] == ["x=0", "x=1", "x=0 z=1", "x=1 z=1"]
    assert texts(deep)[3][-1] == "#31: 93%"
    assert tables["sliced", MAPS[0]]["headings"][-1] == "x=1 slice 2"
    assert texts(tables["sliced", "Faulty links"]) == [["1-9", "CUT"]]


@pytest.mark.parametrize("name", PODS)
def test_every_link_within_a_slice_has_one_cell(tables, name):
    pod = PODS[name]
    cells = [text for cells in texts(tables[name, "Link map"]) for text in cells[1:] if text]
    shown = [sorted(map(int, text.partition(":")[0].split("-"))) for text in cells]
    assert sorted(shown) == [
        [chip, other]
        for chip in range(pod.chips)
        for other in pod.fabric.neighbours(chip)
        if chip < other and pod.chip_position(chip)[-1] == pod.chip_position(other)[-1]
    ]


def test_every_dashboard_says_whether_the_controller_answers(server):
    for tile, *_ in (board["panels"] for board in dashboards()):
        (mapping,) = tile["fieldConfig"]["defaults"]["mappings"]
        for instance, text in (("four", "UP"), ("dead", "DOWN"), ("vanished", "DOWN")):
            ((answer,),) = server.answers(tile, instance, NOW, NOW)
            assert mapping["options"][answer["value"][1]]["text"] == text


def test_a_job_that_has_ended_draws_no_line(server):
    (board,) = (each for each in dashboards() if each["uid"] == "podsim-job")
    graphs = [panel for panel in board["panels"] if panel["type"] == "timeseries"]
    assert len(graphs) == 10
    for panel in graphs:
        (lines,) = server.answers(panel, "four", NOW, NOW)
        assert [line["metric"]["job_id"] for line in lines] == ["live"], panel["title"]


def test_shares_are_drawn_out_of_the_whole():
    settings = [panel["fieldConfig"]["defaults"] for panel in panels()]
    assert {(x["min"], x["max"]) for x in settings if x["unit"] == "percentunit"} == {(0, 1)}
