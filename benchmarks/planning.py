"""How long planning takes: `python benchmarks/planning.py`. Times are wall-clock, of a command."""

import argparse
import subprocess
import sys
import time

from targets import Targets

WORK = "--model llama3-70b --batch 512 --seq-len 8192 --slice v5p-512"
EXPERTS = "--model deepseek-v3 --batch 2048 --seq-len 4096 --slice tpu7x-512"


def seconds(command):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "podsim", *command.split()], check=True)
    return time.perf_counter() - started


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    one, search = seconds(f"estimate {WORK} --mesh fsdp=64,tensor=4"), seconds(f"plan {WORK}")
    targets = Targets()
    targets.check("one estimate of Llama 3 70B", one, 10, "s")
    targets.check("its plan on 256 chips", search, 45, "s")
    targets.check("the plan of DeepSeek V3 on 256 chips", seconds(f"plan {EXPERTS}"), 120, "s")
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
