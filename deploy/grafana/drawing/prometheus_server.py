"""A Prometheus on loopback, and a dashboard's queries as Grafana would put them to it."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

SHIPPED = Path(__file__).parents[2] / "prometheus"

_START_SECONDS = 60


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        url = f"http://{self._address}/{path}?{urllib.parse.urlencode(parameters)}"
        unproxied = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with unproxied.open(url, timeout=30) as reply:
            return reply.read()

    def query(self, expression, **when):
        """`when` is nothing for now, a `time`, or a `start`, an `end` and a `step`."""
        path = "api/v1/query_range" if "step" in when else "api/v1/query"
        return json.loads(self.get(path, query=expression, **when))["data"]["result"]

    def answers(self, panel, instance, start, end):
        """The result of each of a panel's queries, with every chip and job chosen."""
        whole_range = {"start": start, "end": end, "step": 1}
        return [
            self.query(
                filled_in(target["expr"], instance),
                **({"time": end} if target.get("instant") else whole_range),
            )
            for target in panel["targets"]
        ]


def filled_in(expression, instance):
    variables = {"$pod": instance, "$chip": ".*", "$job": ".*", "$__rate_interval": "20s"}
    for name, value in variables.items():
        expression = expression.replace(name, value)
    return expression


@contextlib.contextmanager
def running(folder, target=None):
    """Serves `folder`/data. It scrapes any target as the shipped configuration does, but faster."""
    configuration = {}
    if target:
        configuration = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
        # A lost chip is replaced in a few seconds.
        configuration["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
        configuration["rule_files"] = [str(SHIPPED / x) for x in configuration["rule_files"]]
        configuration["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--log.level=error",
    ]
    with subprocess.Popen(command) as process:
        try:
            yield _when_ready(Prometheus(address), process)
        finally:
            process.terminate()


def _when_ready(server, process):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            server.get("-/ready")
            return server
        time.sleep(0.05)
    raise RuntimeError(f"Prometheus ended, or was not ready in {_START_SECONDS} s.")
