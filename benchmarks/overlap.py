"""Overlapped steps against on-policy ones: python -m benchmarks.overlap

Simulated engines stand behind the real services. Sampling a batch takes them as long as training on it.
"""

import statistics
import tempfile
from pathlib import Path

from tests.support.jobs import Job, write_jsonl
from tests.support.models import build_model
from tests.support.processes import Processes

SECONDS, PROMPTS, GROUP_SIZE, ANSWER_TOKENS = 3.0, 4, 8, 64
WARM_UP_STEPS, MEASURED_STEPS = 2, 10


def seconds_a_step(folder: Path, model: Path, staleness: int) -> float:
    folder.mkdir()
    with Processes() as processes:
        job = Job(folder, model, processes, fake=True)
        job.env |= {"FAKE_JOURNAL": "", "OARLOCK_FAULT_HOOK": "", "FAULTS": ""}
        write_jsonl(folder / "train.jsonl", [{"prompt": f"What is {i} + 2?", "answer": i + 2} for i in range(100)])
        settings = [f"train.batch_size={PROMPTS}", f"train.steps={WARM_UP_STEPS + MEASURED_STEPS + 1}"]
        settings += [f"rollout.group_size={GROUP_SIZE}", f"rollout.max_new_tokens={ANSWER_TOKENS}"]
        engines = {"slots": PROMPTS, "generate_s": SECONDS, "ticks": ANSWER_TOKENS, "step_s": SECONDS}
        job.run(*settings, f"rollout.max_staleness={staleness}", script=engines)
        return statistics.fmean(line["seconds"] for line in job.metrics()[WARM_UP_STEPS:][:MEASURED_STEPS])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = build_model(Path(scratch, "model"), "llama")
        on_policy, overlapped = (seconds_a_step(Path(scratch, str(each)), tiny, each) for each in (0, 1))
    print(
        f"On-policy {on_policy:.3f} s a step, overlapped {overlapped:.3f} s: {on_policy / overlapped:.2f} times as fast"
    )
