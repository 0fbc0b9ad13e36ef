"""Draws the dashboards from a recording: `python draw.py FOLDER [MOMENT]`.

The moment is healthy, faults (the default), recovered or ended. The pictures go into FOLDER.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import prometheus_server

HERE = Path(__file__).resolve().parent

# Grafana's grid of 24 columns, in a window 1,500 pixels wide.
GRID = {"columnPixels": 62, "rowPixels": 38, "gapPixels": 8}

PAGE = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="page.css"><main></main>
<script src="board.js"></script><script src="page.js"></script>"""


def bundle(folder):
    options = ["--bundle", "--log-level=error", "--loader:.ttf=empty", "--define:global=window"]
    options += ['--define:process.env={"NODE_ENV": "production"}', f"--outdir={folder}"]
    subprocess.run([HERE / "node_modules/.bin/esbuild", HERE / "page.jsx", *options], check=True)
    (folder / "page.html").write_text(PAGE)


def photograph(folder, board, picture):
    (folder / "board.js").write_text(f"window.board = {json.dumps(board | GRID)};")
    rows = max(x["gridPos"]["y"] + x["gridPos"]["h"] for x in board["panels"])
    width = 24 * GRID["columnPixels"] + GRID["gapPixels"]
    height = rows * GRID["rowPixels"] + GRID["gapPixels"]
    command = [
        os.environ.get("CHROMIUM", "chromium"),
        "--headless",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--hide-scrollbars",
        "--log-level=3",
        "--virtual-time-budget=5000",
        f"--user-data-dir={folder / 'profile'}",
        f"--window-size={width},{height}",
        f"--screenshot={picture}",
        (folder / "page.html").as_uri(),
    ]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # It refuses to start as root otherwise.
    subprocess.run(command, check=True, timeout=300)


def main(recording, moment="faults"):
    if not (recording / "recording.json").exists():
        sys.exit(f"{recording} has no recording. Make one with record.py.")
    facts = json.loads((recording / "recording.json").read_text())
    span = {"start": facts["start"], "end": facts["moments"][moment]}
    with tempfile.TemporaryDirectory() as scratch, prometheus_server.running(recording) as server:
        bundle(Path(scratch))
        for file in sorted((HERE.parent / "dashboards").glob("*.json")):
            panels = [
                panel | {"answers": server.answers(panel, facts["instance"], **span)}
                for panel in json.loads(file.read_text())["panels"]
            ]
            picture = recording / f"{file.stem}-{moment}.png"
            photograph(Path(scratch), {"panels": panels, **span}, picture)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
