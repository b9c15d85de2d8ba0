import json
from typing import Annotated, Any

import typer

from oarlock import client
from oarlock.cli.options import Cluster, required
from oarlock.cli.tables import table


def status(
    cluster: Cluster = None,
    job: Annotated[str | None, typer.Option(help="Show only this job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the jobs and services of a running orchestrator."""
    report = client.status(required(cluster))
    if job:
        report["jobs"] = [entry for entry in report["jobs"] if entry["id"] == job]
        report["services"] = [entry for entry in report["services"] if entry["job"] == job]
    if as_json:
        print(json.dumps(report))
    else:
        print(_table(report["jobs"], client.JOB_FIELDS), _table(report["services"], client.SERVICE_FIELDS), sep="\n\n")


def _table(entries: list[dict[str, Any]], names: tuple[str, ...]) -> str:
    rows = [[name.upper() for name in names]]
    rows += [["-" if entry[name] is None else str(entry[name]) for name in names] for entry in entries]
    return table(rows)
