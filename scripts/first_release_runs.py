"""Has the first release write small runs, with real vLLM and DeepSpeed, and packs them into tests/stored/.

    python scripts/first_release_runs.py [NAME...]

The archives are what users have on their disks, so make one again only to add to it. Each holds a job file, its
model and data, and the run folder as a crash would have left it. `expected.jsonl` has the metrics of the same run
carried on to its end by that release.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

RELEASE = "91bf1e8"
ROOT = Path(__file__).resolve().parents[1]
HOME = Path("/tmp/oarlock-first-release")  # The runs record their absolute paths, so it is the same on every machine.

_TRAIN = {"steps": 5, "batch_size": 4, "lr": 0.01}
_RL = {
    "data": {"train": "train.jsonl"},
    "reward": {"use": "reward.py:score", "workers": 1},
    "rollout": {"group_size": 4, "max_new_tokens": 8},
}
# Each job, and where it is cut off. At "committed" a step has to be replayed; at "logged" one is still open.
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "sft": (
        "committed",
        {
            "kind": "sft",
            "data": {"train": "train.parquet", "eval": "test.jsonl"},
            "learner": {"dtype": "bf16", "zero_stage": 0},
        },
    ),
    "grpo": (
        "committed",
        {
            "kind": "grpo",
            **_RL,
            "data": {"train": "train.jsonl", "eval": "test.jsonl"},
            "kl": {"coef": 0.05},
            "eval": {"every": 1},
            "checkpoint": {"every": 2, "keep": 1, "keep_best": True},
        },
    ),
    "ppo": ("logged", {"kind": "ppo", **_RL, "learner": {"dtype": "bf16"}, "critic": {"lr": 0.01}}),
    "dpo": (
        "committed",
        {
            "kind": "dpo",
            "data": {"train": "pairs.jsonl", "eval_share": 0.2},
            "learner": {"ranks": 2, "zero_stage": 3},
        },
    ),
    "lora": (
        "logged",
        {
            "kind": "sft",
            "data": {"train": "train.jsonl"},
            "lora": {"rank": 4},
            "learner": {"ranks": 2, "zero_stage": 3},
        },
    ),
}
# Held-out prompts all score the same, so the earliest checkpoint stays the best.
_REWARD = """import zlib


def score(completion, answer):
    return 0.5 if answer == "held out" else zlib.crc32(completion.encode()) % 1000 / 1000
"""
# The orchestrator does nothing else while this runs, so the copy is what a kill at that point would leave.
_HOOK = """import os, shutil, time


def hook(point, step=None, **_):
    if (point, step) == (os.environ.get("COPY_AT"), 3):
        shutil.copytree("run", "copy", symlinks=True)
    if (point, step) == ("committed", 2) and os.path.exists("hold"):
        os.rename("hold", "held")
        time.sleep(5)
"""
_MODEL = """import pathlib
from tests.support.models import build_model

sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=1, head_dim=32, vocab_size=320)
build_model(pathlib.Path("model"), "llama", max_position_embeddings=4096, **sizes)
"""


class Release:
    """The release's source, and a way to run it."""

    def __init__(self, folder: Path) -> None:
        source = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        (folder / "cut_off.py").write_text(_HOOK)
        packages = [str(folder / name) for name in ("", "learner", "protos", "reward", "rollout", "services")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(packages),
            "OARLOCK_FAULT_HOOK": "cut_off:hook",
            "OARLOCK_CACHE": str(folder / "cache"),
            "OARLOCK_CLUSTER": "cluster",
        }
        hide = "import sys, oarlock_common.environment as e; sys.modules.update(dict.fromkeys(e.mismatched_packages()))"
        self.python(folder, "-c", f"{hide}\n{_MODEL}")
        self.model = folder / "model"

    def python(self, folder: Path, *arguments: str, **variables: str) -> str:
        command, environment = [sys.executable, *arguments], self._environment | variables
        return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE).stdout.decode()

    def oarlock(self, folder: Path, *arguments: str, **variables: str) -> str:
        return self.python(folder, "-m", "oarlock", *arguments, **variables)


def write_inputs(folder: Path, release: Release, job: dict[str, Any]) -> None:
    shutil.copytree(release.model, folder / "model")
    rows = [{"prompt": f"What is {n} + 2?", "answer": str(n + 2)} for n in range(14)]
    files = {
        "train.jsonl": rows,
        "test.jsonl": [{"prompt": f"What is {n} + 3?", "answer": "held out"} for n in range(3)],
        "pairs.jsonl": [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "Lima"} for row in rows],
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")
    (folder / "reward.py").write_text(_REWARD)
    common = {"model": "model", "output_dir": "run", "train": _TRAIN, "checkpoint": {"every": 2}}
    (folder / "job.yaml").write_text(yaml.safe_dump(common | job))


def make_run(folder: Path, release: Release) -> None:
    point, job = JOBS[folder.name]
    write_inputs(folder, release, job)
    release.oarlock(folder, "run", "job.yaml", COPY_AT=point)
    (folder / "run" / "metrics.jsonl").rename(folder / "expected.jsonl")
    shutil.rmtree(folder / "run")
    (folder / "copy").rename(folder / "run")


def make_cluster(folder: Path, release: Release) -> None:
    """A standing cluster, down, with a job that is done, one that is paused and one that waits for its result."""
    write_inputs(folder, release, {"kind": "sft", "data": {"train": "train.jsonl"}})
    (folder / "cluster.yaml").write_text(yaml.safe_dump({"rollout": 0, "reward": 0}))

    def has_state(name: str, state: str) -> bool:
        jobs = json.loads(release.oarlock(folder, "status", "--json"))["jobs"]
        return any((job["id"], job["state"]) == (name, state) for job in jobs)

    release.oarlock(folder, "up", "cluster.yaml")
    try:
        release.oarlock(folder, "submit", "job.yaml", "output_dir=done", "train.steps=1")
        wait_until(lambda: has_state("done", "done"))
        (folder / "hold").touch()
        release.oarlock(folder, "submit", "job.yaml", "output_dir=paused", "checkpoint.keep=1")
        release.oarlock(folder, "submit", "job.yaml", "output_dir=queued", "train.steps=1", "model=paused/model")
        wait_until((folder / "held").exists)
        release.oarlock(folder, "pause", "paused")
        wait_until(lambda: has_state("paused", "paused"))
    finally:
        release.oarlock(folder, "down")
    (folder / "held").unlink()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 200
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The cluster's job did not get there.")
        time.sleep(0.2)


def pack(folder: Path, archive: Path) -> None:
    def without_the_machine(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if Path(entry.name).suffix == ".log":
            return None
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as file:
        file.add(folder, folder.name, filter=without_the_machine)


def main(names: list[str]) -> None:
    if unknown := set(names) - {*JOBS, "cluster"}:
        sys.exit(f"There is no run named {min(unknown)}. They are: {', '.join(JOBS)}, cluster.")
    with tempfile.TemporaryDirectory() as temporary:
        release = Release(Path(temporary))
        for name in names or [*JOBS, "cluster"]:
            (folder := HOME / name).mkdir(parents=True)
            try:
                (make_cluster if name == "cluster" else make_run)(folder, release)
                pack(folder, ROOT / "tests" / "stored" / f"{name}.tar.xz")
            finally:
                shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1:])
