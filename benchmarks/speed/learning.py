"""The reward at each step of the demo's task, under Oarlock and TRL: python -m benchmarks.speed.learning [SEEDS...]

For each seed, both get the same rows in the same order. They sample with different random numbers.
"""

import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.speed import sides
from benchmarks.speed.workloads import Workload, read_rows, turn
from examples.demo import make_data

DEMO = yaml.safe_load(Path(make_data.__file__).with_name("job.yaml").read_text())
TRL_SETTING = "generate-8"
STEPS_A_COLUMN = 5


def demo(folder: Path, seed: int) -> Workload:
    make_data.main(folder)
    system, train = turn("system", DEMO["data"]["system_prompt"]), DEMO["train"]
    rows = [row | {"prompt": system + turn("user", row["prompt"])} for row in read_rows(folder / "train.jsonl")]
    random.Random(seed).shuffle(rows)
    return Workload(
        "demo",
        "grpo",
        rows,
        train["batch_size"],
        train["steps"],
        model=DEMO["model"],
        max_new_tokens=DEMO["rollout"]["max_new_tokens"],
        reward="last_number_is_right",
        lr=float(train["lr"]),
        schedule=train["schedule"],
        seed=seed,
    )


def describe(rewards: list[float]) -> str:
    columns = [statistics.fmean(rewards[at : at + STEPS_A_COLUMN]) for at in range(0, len(rewards), STEPS_A_COLUMN)]
    return f"{' '.join(f'{each:.3f}' for each in columns)}; all steps {statistics.fmean(rewards):.3f}"


def main(seeds: list[int]) -> None:
    curves: dict[str, list[list[float]]] = {}
    print(f"Mean reward, {STEPS_A_COLUMN} steps at a time")
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as scratch:
        for seed in seeds:
            work = demo(folder := Path(scratch, str(seed)), seed)
            for result in (sides.run_oarlock(work, folder / "ours"), sides.run_trl(work, folder / "trl", TRL_SETTING)):
                curves.setdefault(result.trainer, []).append(rewards := [step["reward"] for step in result.steps])
                seconds = statistics.fmean(step["seconds"] for step in result.steps[1:])
                print(f"Seed {seed}, {result.trainer}: {describe(rewards)}; {seconds:.1f} s a step", flush=True)
            shutil.rmtree(folder)
    for trainer, runs in curves.items():
        print(f"All seeds, {trainer}: {describe([statistics.fmean(step) for step in zip(*runs, strict=True)])}")


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:] or "012"])
