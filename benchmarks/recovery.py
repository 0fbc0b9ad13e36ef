"""How soon a job trains again after losing a chip: `python benchmarks/recovery.py`.

Times are wall-clock, from the fault until the job's notes name the chip, and until the first step
that had not been made before it.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from targets import Targets

import podsim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from submit_job import make_data, make_state, train_step

SATURATED_SECONDS = 30


def recover(job, fault, chip):
    """The seconds until the chip is named, and until work resumes."""
    started, restarts = time.perf_counter(), job.status().restarts
    fault(chip)
    while (status := job.status()).restarts == restarts:
        time.sleep(0.05)
    named = time.perf_counter() - started
    assert f"Lost chip {chip}" in status.notes[-1], status.notes
    while job.status().step == status.step:
        time.sleep(0.05)
    return named, time.perf_counter() - started


def false_alarms(job):
    """While eight busy processes compete for each core."""
    restarts, spin = job.status().restarts, [sys.executable, "-c", "while True: pass"]
    rivals = [subprocess.Popen(spin) for _ in range(8 * os.cpu_count())]
    try:
        time.sleep(SATURATED_SECONDS)
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    return job.status().restarts - restarts


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    targets = Targets()
    with podsim.launch("v5e-8") as pod:
        options = {"steps": 10**6, "batch_size": 256, "strategy": "fsdp", "checkpoint_every": 10}
        job = pod.submit(train_step, make_state(), make_data(2048, 0), **options)
        next(update for update in job.watch() if update.step == 15)
        kills, freezes = (
            np.max([recover(job, fault, chip) for chip in (0, 3, 7)], axis=0)
            for fault in (pod.faults.kill_chip, pod.faults.freeze_chip)
        )
        alarms = false_alarms(job)
    targets.check("resuming after a kill, worst of 3", kills[1], 15, "s")
    targets.check("naming a frozen chip, worst of 3", freezes[0], 3, "s")
    targets.check("resuming after a freeze, worst of 3", freezes[1], 6, "s")
    targets.check(f"false alarms in {SATURATED_SECONDS} s on saturated cores", alarms, 0, "")
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
