"""The plan's memory beside the measured peak of three real CPU jobs: python -m benchmarks.plan_memory [JOB ...]"""

import collections
import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed.workloads import MODEL
from oarlock.hub.models import resolve_model
from tests.support.jobs import Job, write_jsonl
from tests.support.processes import Processes

# The plan is for sequences that reach `data.max_length`, and these do.
STORY = "Write a long story about a boat with {} rowers that goes down the river, and about all that they see there."
GRPO = ("data.max_length=96", "rollout.max_new_tokens=48", "rollout.group_size=4", "train.batch_size=2")
JOBS = {
    "grpo": (*GRPO, "learner.dtype=fp32"),
    "sft-lora": ("kind=sft", "lora.rank=16", "learner.dtype=fp32", "data.max_length=1024", "train.batch_size=1"),
    "grpo-zero3": (*GRPO, "learner.dtype=bf16", "learner.ranks=2", "learner.zero_stage=3", "kl.coef=0.01"),
}
ROLES = {"oarlock_learner": "learner", "oarlock_rollout": "rollout", "oarlock_reward": "reward"}


def unreclaimable_bytes(process: psutil.Process) -> int:
    """Its anonymous and shared memory, with each shared page divided among its users. Files' pages are left out."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", rollup)))


def role_of(process: psutil.Process) -> str:
    commands = " ".join(word for each in (process, *process.parents()[:3]) for word in each.cmdline())
    return next((role for package, role in ROLES.items() if f"-m {package}" in commands), "orchestrator")


def compare(name: str, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Gigabytes by role: the plan's, and those in use when all the job's processes together were at their peak."""
    with Processes() as processes:
        job = Job(folder, resolve_model(MODEL).path, processes, fake=False)
        response = STORY * 60 if "kind=sft" in JOBS[name] else ""
        write_jsonl(folder / "train.jsonl", [{"prompt": STORY.format(n), "answer": response} for n in range(2, 10)])
        overrides = (*JOBS[name], "train.steps=2")
        plan = json.loads(job.command("plan", "job.yaml", *overrides, "--json").finish().stdout)
        command = job.start(*overrides)
        peak = collections.Counter[str]()
        while command.process.poll() is None:
            now = collections.Counter[str]()
            for process in command.descendants():
                with contextlib.suppress(psutil.Error, OSError):
                    now[role_of(process)] += unreclaimable_bytes(process)
            peak = max(peak, now, key=collections.Counter.total)
            time.sleep(0.2)
        command.finish()
    return {each["role"]: each["host_gb"] for each in plan["roles"]}, {role: size / 1e9 for role, size in peak.items()}


def main() -> None:
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            planned, measured = compare(name, Path(folder))
        totals = sum(planned.values()), sum(measured.values())
        print(f"{name}: planned {totals[0]:.2f} GB, measured {totals[1]:.2f} GB ({totals[0] / totals[1] - 1:+.1%})")
        for role, size in planned.items():
            print(f"  {role}: {size:.2f} and {measured.get(role, 0):.2f}", flush=True)


if __name__ == "__main__":
    main()
