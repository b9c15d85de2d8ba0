import json
from typing import Annotated

import typer

from oarlock.cli.options import Cluster, Credentials
from oarlock.cli.tables import records_table
from oarlock.client import JOB_FIELDS, SERVICE_FIELDS, Client


def status(
    cluster: Cluster = None,
    job: Annotated[str | None, typer.Option(help="Show only this job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    credentials: Credentials = None,
) -> None:
    """Show the jobs and services of a running orchestrator."""
    report = Client(cluster, credentials).status()
    if job:
        report["jobs"] = [entry for entry in report["jobs"] if entry["id"] == job]
        report["services"] = [entry for entry in report["services"] if entry["job"] == job]
    tables = (records_table(report["jobs"], JOB_FIELDS), records_table(report["services"], SERVICE_FIELDS))
    print(json.dumps(report) if as_json else "\n\n".join(tables))
