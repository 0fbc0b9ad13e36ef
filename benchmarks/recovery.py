"""How soon a job trains again after losing a chip: `python benchmarks/recovery.py`.

The time is wall-clock, from the fault until the first step that had not been made before it.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from targets import Targets

import podsim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from submit_job import make_data, make_state, train_step


def seconds_to_resume(job, fault):
    started, restarts = time.perf_counter(), job.status().restarts
    fault()
    while (status := job.status()).restarts == restarts:
        time.sleep(0.05)
    while job.status().step == status.step:
        time.sleep(0.05)
    return time.perf_counter() - started


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    targets = Targets()
    with podsim.launch("v5e-8") as pod:
        options = {"steps": 10**6, "batch_size": 256, "strategy": "fsdp", "checkpoint_every": 10}
        job = pod.submit(train_step, make_state(), make_data(2048, 0), **options)
        next(update for update in job.watch() if update.step == 15)
        kills, freezes = (
            [seconds_to_resume(job, lambda f=fault, c=chip: f(c)) for chip in (0, 3, 7)]
            for fault in (pod.faults.kill_chip, pod.faults.freeze_chip)
        )
    note = f"(median {statistics.median(kills):.1f} s)"
    targets.check("resuming after a kill, worst of 3", max(kills), 15, "s", note)
    print(f"resuming after a freeze, worst of 3: {max(freezes):.1f} s")
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
