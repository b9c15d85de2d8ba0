"""The size of a bf16 push over the weight channel: python -m benchmarks.speed.pushes GSM8K_FOLDER [PROMPTS]

It is workload A at a learning rate of 1e-6. A CPU without bf16 instructions is slow at it, hence the one prompt a step.
"""

import argparse
import dataclasses
import statistics
import tempfile
from pathlib import Path

from benchmarks.speed import sides, workloads

FIRST, LAST = 10, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("prompts", type=int, nargs="?", default=1, choices=range(1, 5))
    options = parser.parse_args()
    workloads.require_gsm8k(parser, options.gsm8k)
    work = workloads.on_gsm8k("A", options.gsm8k, LAST + 1, dtype="bf16")
    work = dataclasses.replace(work, batch_size=options.prompts)
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as scratch:
        steps = sides.run_oarlock(work, Path(scratch, "job"), ["rollout.shared_memory=false"]).steps
        whole = sum(path.stat().st_size for path in Path(scratch, "job", "run", "model").glob("*.safetensors"))
    measured = steps[FIRST : LAST + 1]  # A step's line has the sync that came before its batch.
    for number, step in enumerate(steps):
        print(f"Weights of step {number}: {step['push_bytes']:,} bytes in {step['push_seconds']:.2f} s")
    sizes = [step["push_bytes"] for step in measured]
    print(
        f"Steps {FIRST} to {LAST}: 1/{whole / statistics.fmean(sizes):.0f} of the whole weights on average, "
        f"and at most 1/{whole / max(sizes):.0f}"
    )


if __name__ == "__main__":
    main()
