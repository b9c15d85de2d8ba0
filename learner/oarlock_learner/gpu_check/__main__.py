"""Checks the learner's GPU paths against plain PyTorch, times two steps, and writes a report. It needs no network."""

import argparse
import sys
import tempfile
from pathlib import Path

from oarlock_common.process import devices
from oarlock_learner.gpu_check.catalogue import CHECKS, Bench
from oarlock_learner.gpu_check.report import markdown, summary
from oarlock_learner.gpu_check.runner import run_checks


def main() -> int:
    groups = list(dict.fromkeys(check.group for check in CHECKS))
    parser = argparse.ArgumentParser(prog="python -m oarlock_learner.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="use tiny models, which a CPU can run too")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="run just these groups of checks")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9.5, help="what is unfinished by then fails")
    options = parser.parse_args()

    device = devices.detect()[0].kind
    if device != "cuda" and not (options.small and device == "cpu"):
        parser.error("torch can use no NVIDIA GPU here. Check nvidia-smi and torch's build, or add --small for a CPU.")
    log = options.report.with_name(options.report.name + ".log")
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text("")
        log.write_text("")
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}. Choose another --report.")

    checks = [check for check in CHECKS if check.group in options.only or check is CHECKS[0]]
    results = []
    with tempfile.TemporaryDirectory(prefix="oarlock-gpu-check-") as scratch:
        for result in run_checks(checks, Bench(device, options.small, Path(scratch)), log, 60 * options.minutes):
            results.append(result)
            print(f"{result.status:8}{result.name}: {result.detail}", file=sys.stderr, flush=True)
            options.report.write_text(markdown(results, options.small), encoding="utf-8")
    print(f"{summary(results)}. The report is {options.report}, and the libraries' output is in {log}.")
    return int(any(result.status == "FAILED" for result in results))


if __name__ == "__main__":
    sys.exit(main())
