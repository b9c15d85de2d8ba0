"""Times Oarlock and TRL in turn, on the same work: python -m benchmarks.speed GSM8K_FOLDER [OPTIONS]"""

import argparse
import dataclasses
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.speed import learning, machine, sides, workloads
from benchmarks.speed.arithmetic import needed_flop
from benchmarks.speed.sides import ON_GPU, TRL_SETTINGS, Result
from benchmarks.speed.workloads import Workload
from oarlock_common.process import devices

WARM_UP_STEPS = 1
# What `--trl all` found on the CPU of docs/measurements.md.
FASTEST_ON_CPU = {
    "A": "generate-2",
    "B": "generate-2",
    "C": "padding-free-2",
    "D": "generate-1",
    "demo": learning.TRL_SETTING,
}
PHASES = ("generation", "passes", "update")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices="ABCDE", default="ABCDE")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one to warm up")
    parser.add_argument("--busy", action="store_true", help="also time Oarlock beside one busy process")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16" if ON_GPU else "fp32")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument(
        "--trl",
        nargs="+",
        choices=["all", *(name for kind in TRL_SETTINGS.values() for name in kind)],
        default=["all"] if ON_GPU else [],
        help="TRL's settings to try. Unset: all on a GPU, and on a CPU the one that is known to be fastest",
    )
    options = parser.parse_args()
    workloads.require_gsm8k(parser, options.gsm8k)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def run_trl(work: Workload, folder: Path, wanted: list[str]) -> Iterator[Result]:
    settings = [name for name in TRL_SETTINGS[work.kind] if name in wanted or "all" in wanted]
    if work.has_long_tail:  # Its lengths are set through `generate`.
        settings = [name for name in settings if name.startswith("generate")]
    for setting in settings or [FASTEST_ON_CPU[work.name]]:
        try:
            yield sides.run_trl(work, folder / setting, setting)
        except subprocess.CalledProcessError as error:
            reason = next((line for line in reversed(error.output.splitlines()) if "Error" in line), error)
            print(f"TRL, {setting}, does not run here: {reason}", flush=True)


def mean(result: Result, figure: str) -> float:
    return statistics.fmean(step.get(figure) or 0 for step in result.steps[WARM_UP_STEPS:])


def report(work: Workload, results: list[Result], flop: float, rate: float) -> None:
    columns = ["Seconds a step", "Range", *map(str.title, PHASES), "Other", "Completion tokens", "Of the matrix rate"]
    columns += ["Learner GB", "All GB", "Shared once", *(["GPU GB"] if ON_GPU else [])]
    table = Table(f"Workload {work.name}", *columns)
    for result in results:
        seconds, phases, peaks = mean(result, "seconds"), [mean(result, phase) for phase in PHASES], result.peaks
        each = [step["seconds"] for step in result.steps[WARM_UP_STEPS:]]
        sizes = (result.learner_bytes, peaks.together, peaks.shared_once, *[peaks.on_gpus] * ON_GPU)
        table.add_row(
            result.trainer,
            f"{seconds:.2f}",
            f"{min(each):.2f}-{max(each):.2f}",
            *(f"{part:.2f}" for part in (*phases, seconds - sum(phases))),
            f"{mean(result, 'completion_length'):.1f}" if work.kind == "grpo" else "",
            f"{flop / rate / seconds:.0%}",
            *(f"{size / 1e9:.2f}" for size in sizes),
        )
    Console(width=185).print(table)
    ours, seconds = results[0], mean(results[0], "seconds")
    outside = 1 - (mean(ours, "generation") + mean(ours, "passes")) / seconds
    print(f"Needed arithmetic: {flop / 1e12:.2f} TFLOP, or {flop / rate:.2f} s.")
    print(
        f"Outside generation and passes: {outside:.1%}, of which the optimizer is {mean(ours, 'update') / seconds:.1%} "
        f"and the push {mean(ours, 'push_seconds') / seconds:.1%}."
    )
    if best := min(results[1:], key=lambda result: mean(result, "seconds"), default=None):
        print(
            f"Against {best.trainer}: {mean(best, 'seconds') / seconds:.2f} times as fast, with "
            f"{ours.learner_bytes / best.learner_bytes:.0%} of its host memory in the learner.\n",
            flush=True,
        )


def by_the_clock(folder: Path, options: argparse.Namespace) -> None:
    """Workload E: the demo's whole task, from the command to the saved model."""
    work = dataclasses.replace(learning.demo(folder, seed=0), model=options.model, dtype=options.dtype)
    ours, *theirs = sides.run_oarlock(work, folder / "oarlock"), *run_trl(work, folder, options.trl)
    for result in (ours, *theirs):
        in_steps = sum(step["seconds"] for step in result.steps)
        print(f"Workload E, {result.trainer}: {result.seconds:.0f} s, of which {in_steps:.0f} are in steps")
    if theirs:
        print(f"Against the fastest: {min(each.seconds for each in theirs) / ours.seconds:.2f} times as fast\n")


def beside_a_busy_process(work: Workload, folder: Path, alone: Result) -> None:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            seconds = mean(sides.run_oarlock(work, folder), "seconds")
        finally:
            busy.kill()
    print(f"Beside one busy process: {seconds:.2f} s a step, or {seconds / mean(alone, 'seconds'):.2f} times as long\n")


def main() -> None:
    options = arguments()
    rate, steps = machine.matrix_rate(options.dtype), WARM_UP_STEPS + options.steps
    print(f"{options.model} in {options.dtype}, on {'a GPU and ' * ON_GPU}{devices.cpu_cores()} cores")
    print(f"Matrix-multiply rate: {rate / 1e9:.0f} GFLOP/s\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as scratch:
        for name in options.workloads:
            if name == "E":
                by_the_clock(Path(scratch, name), options)
                continue
            work = workloads.on_gsm8k(name, options.gsm8k, steps, model=options.model, dtype=options.dtype)
            folder = Path(scratch, name)
            results = [sides.run_oarlock(work, folder / "oarlock"), *run_trl(work, folder, options.trl)]
            timed = range(WARM_UP_STEPS + 1, steps + 1)
            flop = statistics.fmean(needed_flop(work, folder / "oarlock" / "run", step) for step in timed)
            report(work, results, flop, rate)
            if options.busy:
                beside_a_busy_process(work, folder / "busy", results[0])
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
