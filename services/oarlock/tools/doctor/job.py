"""Checks that a job would fit on this machine, as `oarlock run` would plan it."""

from collections.abc import Iterator
from pathlib import Path

from oarlock.launch.roles import require_libraries
from oarlock.plan.hardware import FreeDevices
from oarlock.tools.doctor import machine
from oarlock.tools.doctor.finding import Finding, ok
from oarlock_common.config.settings import JobSettings
from oarlock_common.process import devices


def fit(settings: JobSettings) -> Iterator[Finding]:
    require_libraries("orchestrator")
    from oarlock.plan.job import History, NoPlanError, make_plan

    try:
        plan = make_plan(settings, FreeDevices(devices.detect()), History.of(settings))
    except NoPlanError as error:
        yield Finding("warning", f"{error} The job would run with no plan.")
        return
    advice = " ".join(plan.advice)
    for problem in plan.footprint.problems:
        yield Finding("error", problem, advice)
    for load in plan.footprint.loads:
        yield Finding("error", str(load), advice) if load.overflows else ok(str(load))
    fix = "Free some, lower checkpoint.keep, or choose another output_dir."
    yield from machine.disk(Path(settings.output_dir), plan.disk_bytes, "the run", fix)
