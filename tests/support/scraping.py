"""Reads a pod's metrics as Prometheus would."""

import json
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from helpers import ROOT

DASHBOARDS = ROOT / "deploy/grafana/dashboards"


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=10
    ) as reply:
        return reply.read().decode()


class Scrape:
    def __init__(self, pod):
        self.text = fetch(pod.metrics_url)
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def select(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [x for x in self.samples if x.name == name and x.labels.items() >= wanted]

    def values(self, name, **labels):
        return [sample.value for sample in self.select(name, **labels)]

    def value(self, name, **labels):
        (value,) = self.values(name, **labels)
        return value


def dashboards():
    return [json.loads(file.read_text()) for file in sorted(DASHBOARDS.glob("*.json"))]
