"""How throughput follows the number of replicas, with simulated engines of fixed latency behind the real services.

python -m benchmarks.replica_scale [REPLICAS...]

The batch grows with the replicas, and the learner takes no time. Every service shares this machine's cores.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.jobs import Job, write_jsonl
from tests.support.models import build_model
from tests.support.processes import Processes, wait_until
from tests.support.standing import up

GROUP_SIZE, ANSWER_TOKENS = 8, 32
SLOTS, LATENCY_S = 4, 4.0  # An engine works on so many groups at once, each for so long.
GROUPS_A_REPLICA = 8  # In a step.
WARM_UP_STEPS, MEASURED_STEPS = 3, 6


def measure(folder: Path, model: Path, replicas: int, batch: int, latency_s: float) -> tuple[float, float]:
    """Samples a second, and samples for each second of the orchestrator's processor time."""
    folder.mkdir()
    with Processes() as processes:
        job = Job(folder, model, processes, fake=True)
        job.env |= {"FAKE_JOURNAL": "", "OARLOCK_FAULT_HOOK": "", "FAULTS": ""}
        write_jsonl(folder / "train.jsonl", [{"prompt": f"What is {i} + 2?", "answer": i + 2} for i in range(batch)])
        engines = {
            "slots": SLOTS,
            "generate_s": latency_s,
            "ticks": 32 if latency_s else 1,
            "answer": [7] * ANSWER_TOKENS,
        }
        client = up(job, script=engines, rollout=replicas, lease_s=120)
        settings = (f"train.batch_size={batch}", "train.steps=100000", "reward.use=gsm8k", "reward.workers=2")
        settings += (f"rollout.group_size={GROUP_SIZE}", f"rollout.max_new_tokens={ANSWER_TOKENS}")
        job.command("submit", "job.yaml", *settings, "rollout.max_staleness=1", "timeouts.slow_s=600").finish()
        wait_until(lambda: sum(s.role == "rollout" and bool(s.version) for s in client.services()) == replicas, 900)
        orchestrator, marks = psutil.Process(job.pid("orchestrator")), []
        first = job.step() + WARM_UP_STEPS
        for step in (first, first + MEASURED_STEPS):
            wait_until(lambda step=step: job.step() >= step)
            marks.append((time.monotonic(), sum(orchestrator.cpu_times()[:2])))
        samples = sum(line["samples"] for line in job.metrics()[first : first + MEASURED_STEPS])
        job.command("cancel").finish()
        job.command("down").finish()
    return samples / (marks[1][0] - marks[0][0]), samples / (marks[1][1] - marks[0][1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny, one = build_model(Path(scratch, "model"), "llama"), 0.0
        for count in map(int, sys.argv[1:] or ["1", "4", "16", "64"]):
            rate, _ = measure(Path(scratch, str(count)), tiny, count, count * GROUPS_A_REPLICA, LATENCY_S)
            one, ideal = one or rate / count, count * SLOTS * GROUP_SIZE / LATENCY_S
            print(
                f"{count} replicas: {rate:.1f} samples/s, {rate / count / one:.1%} of linear, "
                f"{rate / ideal:.1%} of the engines' limit",
                flush=True,
            )
        rate, ceiling = measure(Path(scratch, "ceiling"), tiny, 4, 1024, latency_s=0)
        print(f"With no latency: {rate:.0f} samples/s, and {ceiling:.0f} a second of the orchestrator's CPU time")
