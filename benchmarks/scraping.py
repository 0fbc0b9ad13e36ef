"""What Prometheus costs a 32-chip pod: `python benchmarks/scraping.py`. Times are wall-clock.

Steps are timed in stretches with and without a scraper, in turn, so that drift hits both alike.
The cost of one scrape in 5 s is lost in the noise, so the scraper is 20 times as eager, and the
slowdown is divided by 20.
"""

import argparse
import statistics
import sys
import threading
import time
import urllib.request
from pathlib import Path

from targets import Targets

import podsim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from submit_job import make_data, make_state, train_step

INTERVAL_SECONDS = 5  # As in deploy/prometheus/prometheus.yml.
EAGERNESS = 20


def scrape(url):
    request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
    started = time.perf_counter()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    return time.perf_counter() - started


def seconds_per_step(updates, repeat):
    """Over one interval, in which `repeat` is called EAGERNESS times."""

    def keep_calling():
        for turn in range(EAGERNESS):
            time.sleep(max(0, started + turn * INTERVAL_SECONDS / EAGERNESS - time.perf_counter()))
            repeat()

    started, steps = time.perf_counter(), 0
    (caller := threading.Thread(target=keep_calling)).start()
    while time.perf_counter() - started < INTERVAL_SECONDS or caller.is_alive():
        next(updates)
        steps += 1
    return (time.perf_counter() - started) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10, help="of stretches")
    pairs, targets, scrapes = parser.parse_args().pairs, Targets(), []
    with podsim.launch("v5e-32") as pod:
        options = {"steps": 10**6, "batch_size": 256, "strategy": "fsdp", "checkpoint_every": 10**6}
        job = pod.submit(train_step, make_state(), make_data(2048, 0), **options)
        url, updates, slowdowns = pod.metrics_url, job.watch(), []
        next(update for update in updates if update.step == 5)
        for _ in range(pairs):
            scraped = seconds_per_step(updates, lambda: scrapes.append(scrape(url)))
            slowdowns.append(
                100 * (scraped / seconds_per_step(updates, lambda: None) - 1) / EAGERNESS
            )
        job.cancel()
        idle = statistics.median(scrape(url) for _ in range(20))
    targets.check("a scrape of the idle pod (median)", 1000 * idle, 100, "ms")
    note = f"(worst {1000 * max(scrapes):.0f} ms)"
    targets.check(
        "a scrape in training (median)", 1000 * statistics.median(scrapes), 100, "ms", note
    )
    error = f"(standard error {statistics.stdev(slowdowns) / pairs**0.5:.2f})"
    targets.check("slowdown of training", statistics.mean(slowdowns), 2, "%", error)
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
