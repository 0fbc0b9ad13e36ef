"""Metrics agree with reports and with the chips, and cost a scraper no wait."""

import io
import json
import re
import time

import jax
import numpy as np
import pytest
from rich.console import Console, ConsoleDimensions
from tpu_info import device, metrics

import training
from helpers import ROOT, chip_process, eventually, link_bytes, normal, podsim_command
from pod_controller.jobs.queue import MONITORED_JOBS
from pod_proto import pod_pb2
from podsim._cli import top
from scraping import Scrape

HBM_BYTES = 15.75 * 2**30
SHARES = ("duty_cycle", "tensorcore_utilization", "memory_bandwidth_utilization")


def is_idle(pod):
    samples = Scrape(pod).samples
    return not any(
        x.value for x in samples if re.search("(chip|link).*utiliz|duty|^tensor", x.name)
    )


@pytest.mark.slow
def test_a_jobs_metrics_are_those_of_its_report(service):
    eventually(lambda: is_idle(service))
    before, sent = Scrape(service), link_bytes(service)
    job = training.mlp().submit(service, steps=6, checkpoint_every=4, strategy="fsdp")
    last, program = list(job.watch())[-1], job.report().programs[0]
    after = Scrape(service)

    def growth(name, **labels):
        return after.value(f"podsim_{name}", **labels) - before.value(f"podsim_{name}", **labels)

    expected = {
        "step": 6,
        "running": 0,
        "checkpoints_total": 2,
        "restarts_total": 0,
        "metric": last.metrics["loss"],
        "step_modelled_seconds": program.seconds,
        "mxu_utilization_ratio": program.mxu_utilization,
    }
    assert {x: after.value(f"podsim_job_{x}", job_id=job.id) for x in expected} == expected
    assert program.seconds < after.value("podsim_job_step_wall_seconds", job_id=job.id) < 10
    for name, share in {
        "podsim_chip_mxu_utilization_ratio": program.mxu_utilization,
        "podsim_chip_power_watts": program.joules / program.seconds / 8,
        "tensorcore_utilization": 100 * program.mxu_utilization,
        "duty_cycle": 100 * (1 - program.exposed_comm_seconds / program.seconds),
        "memory_bandwidth_utilization": 100 * program.hbm_traffic_bytes / program.seconds / 819e9,
    }.items():
        assert after.values(name) == pytest.approx([share] * 8, rel=2e-3)
    peak = (program.peak_hbm_bytes + program.resident_bytes) / HBM_BYTES
    assert max(after.values("podsim_chip_hbm_peak_ratio")) == pytest.approx(peak, rel=0.05)
    assert 0 < after.value("podsim_chip_vector_utilization_ratio", chip=0) < 1
    assert 0 < after.value("podsim_chip_vmem_peak_bytes", chip=0) <= 2**27
    assert growth("modelled_seconds_total") == pytest.approx(6 * program.seconds)
    assert growth("chip_flops_total", chip=7) == 6 * program.flops
    assert growth("compilations_total") == 2  # To choose, and to run.
    gathers = sum(each.count for each in program.collectives if each.op == "all_gather")
    assert growth("collectives_total", kind="all_gather") == 6 * gathers > 0
    for (chip, neighbour), total in link_bytes(service).items():
        counted = growth("link_sent_bytes_total", chip=chip, neighbour=neighbour)
        assert counted == total - sent[chip, neighbour]
    assert 0 < max(after.values("podsim_link_utilization_ratio")) < 1
    eventually(lambda: is_idle(service))
    assert Scrape(service).values("podsim_chip_power_watts") == [35] * 8


def test_gkes_metrics_have_its_labels(service):
    scrape = Scrape(service)
    for name in (*SHARES, "memory_used", "memory_total"):
        labels = [dict(sample.labels) for sample in scrape.select(name)]
        numbers = [re.fullmatch(r"\d+-(\d+)", each.pop("accelerator_id"))[1] for each in labels]
        assert numbers == list("01234567")
        expected = {"make": "cloud-tpu", "model": "tpu-v5-lite-podslice", "tpu_topology": "2x4"}
        assert labels == [expected] * 8
    assert scrape.values("memory_total") == [HBM_BYTES] * 8


def test_odd_names_stay_intact_and_old_jobs_leave(service):
    name, key = 'a "b" \\n \n{c}=ü🙂', 'x\\"}\n y/z'
    task = training.Task(lambda s, b: (s, {key: s / 0, "nan": s * np.nan}), 1.0, np.zeros(16))
    sizes = []
    for _ in range(MONITORED_JOBS + 2):
        job = task.submit(service, steps=1, name=name, strategy="dp")
        job.result()
        sizes.append(len((scrape := Scrape(service)).samples))
    assert sizes[-1] == sizes[-2] == sizes[-3]
    assert scrape.value("podsim_job_metric", job_id=job.id, job_name=name, key=key) == np.inf
    assert np.isnan(scrape.value("podsim_job_metric", job_id=job.id, key="nan"))


def test_a_scrape_waits_for_no_chip(service):
    chip = chip_process(service, 1)
    chip.suspend()
    try:
        started = time.monotonic()
        assert len(Scrape(service).values("podsim_chip_up")) == 8
        assert time.monotonic() - started < 1.5  # Asking a chip is given up after 2 s.
    finally:
        chip.resume()


def test_recompiling_a_step_is_counted_and_eager_ops_are_not(pod):
    before, square = Scrape(pod).value("podsim_recompilations_total"), jax.jit(lambda x: x.T @ x)
    for rows in (3, 4, 5):
        square(jax.numpy.tanh(normal(rows, 7)) @ normal(7, 7)).block_until_ready()
    assert Scrape(pod).value("podsim_recompilations_total") == before + 2


def test_tpu_info_reads_memory_and_duty_cycle(small_pod):
    """Each of these chips has two devices."""
    address = small_pod.tpu_info_address
    eventually(lambda: is_idle(small_pod))
    before = metrics.get_chip_usage(device.TpuChip.V3, address)
    held = jax.jit(lambda x: x @ x)(jax.device_put(normal(512, 512), jax.devices()[3]))
    stats = held.block_until_ready().device.memory_stats()
    after = metrics.get_chip_usage(device.TpuChip.V3, address)
    assert [each.device_id for each in after] == list(range(8))
    assert (after[3].memory_usage, after[3].total_memory) == (stats["bytes_in_use"], 2**26)
    assert after[3].memory_usage - before[3].memory_usage == 2**20
    assert [each.duty_cycle_pct for each in after] == [0, 0, 50, 50, 0, 0, 0, 0]
    assert [at for at, x in metrics.get_runtime_hbm_utilization(address) if 0 < x < 100] == [3]
    cores = [(x.chip_id, x.core_on_chip_index) for x in metrics.get_tpuz_info(address)]
    assert cores == [divmod(core, 2) for core in range(8)]
    with metrics.grpc.insecure_channel(address) as channel:
        listing = metrics.tpu_metrics_grpc.RuntimeMetricServiceStub(channel).ListSupportedMetrics
        listed = listing(metrics.tpu_metrics.ListSupportedMetricsRequest(filter="duty"))
    assert [x.metric_name for x in listed.supported_metric] == [
        metrics.MetricName.DUTY_CYCLE_PCT.value
    ]


def test_top_shows_the_torus_and_the_job(service):
    job = training.counter().submit(service, name="[bold]x", strategy="dp")
    job.result()
    service.faults.cut_link(0, 6)
    try:
        shown = podsim_command("top", "--address", service.address).stdout
        client = service._client
        snapshot = json.loads(client.call(client.stub.GetSnapshot, pod_pb2.Empty()).json)
    finally:
        service.faults.repair()
    for text in (f"{job.id} [bold]x: succeeded", "step 4/4", "loss 3", "link 0-6 is cut", "8/8"):
        assert text in shown
    assert re.search(r"chip 6 +chip 7 *\n.*\n.*\n +│cut +│\d+%", shown)
    snapshot["chips"][5]["up"] = False
    Console(file=(screen := io.StringIO())).print(top.View("").draw(snapshot))
    assert re.search(r"chip 5 *\n.*DOWN", screen.getvalue())
    small = top.View("").draw(snapshot, ConsoleDimensions(80, 14))
    Console(file=(screen := io.StringIO())).print(small)
    assert len(screen.getvalue().splitlines()) <= 14
    assert "chip 5 is down" in screen.getvalue()


def test_the_manual_lists_every_metric(service):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"# TYPE (?:podsim_)?(\w+)", Scrape(service).text)
    assert [name for name in names if f"`{name}`" not in manual] == []
