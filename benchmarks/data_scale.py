"""How the orchestrator's memory and a job's start depend on the size of its data.

python benchmarks/data_scale.py [ROWS...]

Runs a short SFT job on generated rows of about 1 KB, with a real model, and watches it from outside.
"""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from oarlock import client
from oarlock_common.errors import OarlockError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "boat", "crew", "river", "stroke", "pulls", "against", "wind", "and", "tide", "until", "evening"]


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=85)) for _ in range(1000)]
    with path.open("w") as file:
        for index in range(count):
            file.write(json.dumps({"prompt": f"{index}: {rng.choice(texts)}", "response": rng.choice(texts)}) + "\n")


def measure(folder: Path, rows: int) -> str:
    data, run = folder / "train.jsonl", folder / f"run-{rows}"
    write_rows(data, rows)
    job = {"kind": "sft", "model": MODEL, "output_dir": str(run), "data": {"train": str(data)}}
    (folder / "job.yaml").write_text(json.dumps(job | {"train": {"steps": 3, "batch_size": 2}}))
    started, peak, seen = time.monotonic(), 0, {}
    process = subprocess.Popen([sys.executable, "-m", "oarlock", "run", folder / "job.yaml"], stdout=sys.stderr)
    while process.poll() is None:
        with contextlib.suppress(OarlockError, psutil.Error):
            report = client.status(str(run))
            memory = psutil.Process(report["services"][0]["pid"]).memory_info()
            peak = max(peak, memory.rss - memory.shared)
            state = report["jobs"][0]
            if state["state"] == "running":
                seen.setdefault("loaded", time.monotonic() - started)
            if state["step"]:
                seen.setdefault("first step", time.monotonic() - started)
        time.sleep(0.1)
    if process.returncode:
        sys.exit("The job failed.")
    return (
        f"{rows:,} rows ({data.stat().st_size / 1e6:,.0f} MB): private memory {peak / 1e6:.0f} MB, model loaded after "
        f"{seen['loaded']:.1f} s, first step committed {seen['first step'] - seen['loaded']:.1f} s later"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for count in map(int, sys.argv[1:] or ["50000", "500000"]):
            print(measure(Path(scratch), count), flush=True)
