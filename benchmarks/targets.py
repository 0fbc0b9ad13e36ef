"""Prints measured figures beside their targets."""

import math
import os
import sys

import jax


class Targets:
    def __init__(self):
        self.missed = False
        print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}, JAX {jax.__version__}")

    def check(self, name, figure, most, unit, note=""):
        self.missed |= bool(figure > most)
        verdict = "MISSED" if figure > most else "met"
        target = f"at most {most:4}: {verdict}  " if math.isfinite(most) else ""
        print(f"{name:38}{figure:8.2f} {unit:4} {target}{note}", flush=True)
