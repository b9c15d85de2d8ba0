"""Kills processes of every role at seeded moments, in a GRPO run on real vLLM and DeepSpeed with a tiny model.

python -m benchmarks.chaos [--seed N] [--steps N] [--kills N]

Exits 1 unless the run ends unaided, passes its audit, and has the weights of a learner that was never stopped.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from oarlock.records.run_folder import RunFolder
from oarlock.tools.audit.run import audit
from tests.support.jobs import Job
from tests.support.models import build_model
from tests.support.processes import Processes, wait_until
from tests.support.soundness import has_unbroken_weights

# Each target's service, and how many generations below that service's own process it is.
TARGETS = {
    "orchestrator": ("orchestrator", 0),
    "learner service": ("learner-0", 0),
    "learner rank": ("learner-0", 1),
    "rollout service": ("rollout-0", 0),
    "rollout engine": ("rollout-0", 1),
    "vLLM core": ("rollout-0", 2),
    "reward service": ("reward-0", 0),
    "reward worker": ("reward-0", 1),
}
SETTINGS = ("train.lr=0.001", "train.warmup_steps=10", "train.mini_batch_size=2", "kl.coef=0.05")
SETTINGS += ("rollout.max_staleness=1", "rollout.max_new_tokens=48", "checkpoint.every=10")
# Two batches may be ready when a kill lands, so only the third commit after it needs every role.
STEPS_TO_RECOVER = 3


def victim(job: Job, target: str) -> psutil.Process:
    service, depth = TARGETS[target]
    process = psutil.Process(job.pid(service))
    for _ in range(depth):  # The others are guards and trackers, which are small.
        process = max(process.children(), key=lambda child: child.memory_info().rss)
    return process


def schedule(rng: random.Random, kills: int) -> list[str]:
    """As many kills for each role, in a random order."""
    by_service = [list(names) for _, names in itertools.groupby(TARGETS, key=lambda name: TARGETS[name][0])]
    turns = itertools.cycle([itertools.cycle(names) for names in by_service])
    return rng.sample([next(next(turns)) for _ in range(kills)], kills)


def report_repeats(job: Job, samples: int) -> None:
    begun, finished = (Counter(s for call in job.journal(e) for s in call["seeds"]) for e in ("generate", "generated"))
    print(
        f"Of {samples} samples, {sum(begun.values()) - samples} were begun again. Of those, "
        f"{sum(finished.values()) - samples} had been finished by the engine, and were on their way to be stored."
    )


def main(folder: Path, processes: Processes, seed: int, steps: int, kills: int) -> bool:
    rng, job = random.Random(seed), Job(folder, build_model(folder / "model", "llama"), processes, fake=False)
    counted = {"OARLOCK_ROLLOUT_ENGINE": "tests.support.counted_engine:CountedVllmEngine"}
    started, pauses = time.monotonic(), defaultdict(list)
    run = job.start(
        *SETTINGS, f"seed={seed}", f"train.steps={steps}", env=counted | {"FAKE_JOURNAL": str(folder / "journal")}
    )
    for number, target in enumerate(schedule(rng, kills)):
        due = 2 + number * (steps - 10) // kills
        run.wait_for(lambda due=due: job.step() >= due)
        process = victim(job, target)
        time.sleep(rng.random() * job.metrics()[-1]["seconds"] % 1)
        process.kill()
        step, commits = job.step(), [time.monotonic()]
        for later in range(1, STEPS_TO_RECOVER + 1):
            run.wait_for(lambda goal=step + later: job.step() >= goal)
            commits.append(time.monotonic())
        pauses[target].append(max(b - a for a, b in itertools.pairwise(commits)))
        print(f"kill {number + 1} at step {step}: {target}, {pauses[target][-1]:.1f} s", file=sys.stderr, flush=True)
    run.finish()
    wait_until(lambda: not processes.alive(), 30)

    usual = statistics.median(line["seconds"] for line in job.metrics())
    print(f"{job.step()} steps, {kills} kills, {time.monotonic() - started:.0f} s. A step usually takes {usual:.2f} s.")
    print("Longest pause between commits after a kill, in seconds:")
    for target in filter(pauses.get, TARGETS):
        found = pauses[target]
        print(f"  {target:16} {len(found)} kills, median {statistics.median(found):5.1f}, worst {max(found):5.1f}")
    checked = audit(RunFolder(job.output))
    unscored = sum(round(line["no_verdict"] * line["samples"]) for line in job.metrics())
    print(f"The audit passes, with {checked.skipped_rows} rows skipped and {unscored} samples unscored.")
    report_repeats(job, checked.samples)
    same = has_unbroken_weights(processes, job.output)
    print(f"The final weights {'equal' if same else 'DIFFER FROM'} those of an unbroken learner, bit for bit.")
    return same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in [("--seed", 0), ("--steps", 220), ("--kills", 32)]:
        parser.add_argument(flag, type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch, Processes() as everything:
        sys.exit(not main(Path(scratch), everything, **vars(parser.parse_args())))
