"""Whether memory, open files and threads stay flat in every service through a long GRPO run.

python -m benchmarks.soak [--steps N] [--fake]

The run has checkpoints, evaluations and rewards that time out. It is on real vLLM and DeepSpeed with a tiny model, or
with --fake on simulated engines, where some requests also time out and are cancelled. Exits 1 if anything grows.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from oarlock.records.run_folder import RunFolder
from oarlock.tools.audit.run import audit
from tests.support.jobs import REWARD, Job, write_jsonl
from tests.support.models import build_model
from tests.support.processes import Processes

ROWS = 1000
SOMETIMES_HANGS = (
    REWARD
    + """
import time

def sometimes_hangs(completion, answer):
    time.sleep(60 * (answer == "hang"))
    return score(completion)
"""
)
SETTINGS = ("train.batch_size=2", "rollout.group_size=2", "rollout.max_new_tokens=4", "rollout.max_staleness=1")
SETTINGS += (
    "train.lr=1e-4",
    "checkpoint.every=50",
    "data.eval=test.jsonl",
    "eval.every=100",
    "storage.samples_gb=0.002",
)
SETTINGS += ("reward.use=reward.py:sometimes_hangs", "reward.timeout_s=1")
# How much each may rise between the second fifth of the run and the last.
ALLOWED = {"MB": lambda start: 2 + 0.02 * start, "files": lambda _: 3, "threads": lambda _: 3}

Usage = dict[str, float]


def usage(processes: list[psutil.Process]) -> Usage:
    return {
        "MB": sum(process.memory_info().rss - process.memory_info().shared for process in processes) / 1e6,
        "files": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


def soak(job: Job, steps: int, fake: bool) -> dict[str, tuple[Usage, Usage]]:
    """For each service with its children: the medians in the second fifth of the run, and in the last."""
    rows = [{"prompt": f"What is {i} + 2?", "answer": "hang" if i == 0 else str(i + 2)} for i in range(ROWS)]
    write_jsonl(job.folder / "train.jsonl", [*rows[:-1], {"prompt": "long " * 30, "answer": "1"}])
    (job.folder / "reward.py").write_text(SOMETIMES_HANGS)
    job.env |= {"FAKE_JOURNAL": "", "OARLOCK_FAULT_HOOK": "", "FAULTS": ""}
    script = {"odd_prompts_over": 80, "odd_prompt_s": 600, "generate_s": 0}
    run = job.start(*SETTINGS, f"train.steps={steps}", *["timeouts.generate_s=1"] * fake, script=script)
    readings: dict[str, dict[int, list[Usage]]] = defaultdict(lambda: defaultdict(list))
    while run.process.poll() is None:
        time.sleep(1)
        if (report := job.status()) and report["jobs"] and (step := report["jobs"][0]["step"]) < steps:
            with contextlib.suppress(psutil.Error):
                readings["supervisor"][5 * step // steps].append(usage([psutil.Process(run.process.pid)]))
                for service in report["services"]:
                    own = psutil.Process(service["pid"])
                    readings[service["id"]][5 * step // steps].append(usage([own, *own.children(recursive=True)]))
    assert "started again" not in run.finish().stderr and "being recovered" not in run.stderr
    audit(RunFolder(job.output))

    def medians(found: list[Usage]) -> Usage:
        return {name: statistics.median(each[name] for each in found) for name in ALLOWED}

    return {service: (medians(fifths[1]), medians(fifths[4])) for service, fifths in readings.items()}


def growth(results: dict[str, tuple[Usage, Usage]]) -> list[str]:
    return [
        f"{service}: {name}"
        for service, (early, late) in results.items()
        for name, allowed in ALLOWED.items()
        if late[name] - early[name] > allowed(early[name])
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--fake", action="store_true")
    options, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, Processes() as everything:
        soaked = Job(Path(scratch), build_model(Path(scratch, "model"), "llama"), everything, options.fake)
        measured = soak(soaked, options.steps, options.fake)
    print(f"{options.steps} steps in {time.monotonic() - started:.0f} s. Second fifth -> last fifth:")
    for name, (before, after) in measured.items():
        print(
            f"  {name:13}",
            ", ".join(f"{before[key]:.{key == 'MB':d}f} -> {after[key]:.{key == 'MB':d}f} {key}" for key in ALLOWED),
        )
    sys.exit(f"These grew: {', '.join(growth(measured))}" if growth(measured) else 0)
