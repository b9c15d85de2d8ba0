import dataclasses
import importlib.util
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from oarlock.cli.options import Overrides
from oarlock.cli.tables import one_line
from oarlock.hub.hubs import cache_folder
from oarlock.jobs.job_file import load_job
from oarlock.launch.cluster_file import load_cluster
from oarlock.tools.doctor import hub, machine, software
from oarlock.tools.doctor.finding import Finding
from oarlock.tools.doctor.job import fit
from oarlock_common.errors import OarlockError

_CACHE_BYTES = 1e9


def doctor(
    job: Annotated[
        Path | None, typer.Argument(metavar="[JOB.yaml]", help="Also see whether this job would fit.")
    ] = None,
    overrides: Overrides = None,
    cluster_file: Annotated[Path | None, typer.Option(metavar="CLUSTER.yaml", help="Check its ports.")] = None,
    port: Annotated[list[int] | None, typer.Option(min=1, max=65535, help="Check this port. May be repeated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each finding.")] = False,
) -> None:
    """Check this machine's setup, and say how to fix each problem. Exits 1 if something would stop a job."""
    settings = load_job(job, overrides or []) if job else None
    cluster = load_cluster(cluster_file)
    ports = {name: value for name in ("port", "metrics_port") if (value := getattr(cluster, name))}
    ports |= {f"the service's port from {each}": each for each in port or ()}
    cache_fix = "Free some, or set OARLOCK_CACHE to another folder."
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "builds": software.builds,
        "devices": machine.visible_devices,
        "shared memory": machine.shared_memory,
        "compiler": software.tools,
        "disk": lambda: machine.disk(cache_folder(), _CACHE_BYTES, "the data cache", cache_fix),
        "ports": lambda: machine.ports(cluster.host, ports or {"host": 0}),
    }
    if importlib.util.find_spec("huggingface_hub"):
        needed = bool(settings and not Path(settings.model).is_absolute())
        checks["hub"] = lambda: hub.reachable(settings.hub if settings else "huggingface", needed)
    if settings:
        checks["job"] = lambda: fit(settings)

    failed = False
    for name, check in checks.items():
        for finding in _findings(check):
            failed |= finding.level == "error"
            fix = f"\n{'':24}Fix: {finding.fix}" if finding.fix else ""
            as_text = f"{finding.level:9}{name:15}{one_line(finding.text)}{fix}"
            print(json.dumps({"check": name, **dataclasses.asdict(finding)}) if as_json else as_text, flush=True)
    raise typer.Exit(int(failed))


def _findings(check: Callable[[], Iterable[Finding]]) -> Iterable[Finding]:
    try:
        yield from check()
    except OarlockError as error:
        yield Finding("error", str(error))
