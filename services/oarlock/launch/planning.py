"""Makes a job's memory plan before a launcher starts its services."""

import sys

from oarlock.launch.roles import require_libraries
from oarlock.plan.hardware import FreeDevices
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import OarlockError


def planned(settings: JobSettings, hardware: FreeDevices, may_grow: bool = False) -> tuple[JobSettings, bool]:
    """Returns the settings to launch with, and whether a plan chose them. Raises InputError if the job does not fit.

    If no plan can be made here, the orchestrator meets the same obstacle and reports it, or plans once the services
    have registered. `may_grow` is for a cluster that may add the nodes that the job lacks.
    """
    require_libraries("orchestrator")
    from oarlock.plan import report
    from oarlock.plan.job import History, make_plan

    history = History()
    try:
        history = History.of(settings)
        plan = make_plan(settings, hardware, history) if hardware.devices else None
    except OarlockError:
        plan = None
    if not plan or (may_grow and not plan.is_placed):
        return history.applied_to(settings), False
    print(report.accepted(plan), file=sys.stderr, flush=True)
    return plan.settings, True
