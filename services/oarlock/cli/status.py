import json
from typing import Annotated

import typer

from oarlock.cli.options import Cluster, Credentials
from oarlock.cli.tables import one_line, records_table
from oarlock.client import JOB_FIELDS, SERVICE_FIELDS, Client


def status(
    cluster: Cluster = None,
    job: Annotated[str | None, typer.Option(help="Show only this job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    credentials: Credentials = None,
) -> None:
    """Show the jobs and services of a running orchestrator."""
    report = Client(cluster, credentials).status()
    page = report["services"][0]["metrics_url"].removesuffix("metrics")
    if job:
        report["jobs"] = [entry for entry in report["jobs"] if entry["id"] == job]
        report["services"] = [entry for entry in report["services"] if entry["job"] == job]
    parts = [
        records_table(report["jobs"], JOB_FIELDS),
        "\n".join(one_line(f"{each['id']}: {each['limited_by']}") for each in report["jobs"] if each["limited_by"]),
        records_table(report["services"], SERVICE_FIELDS),
        f"Live page: {page}",
    ]
    print(json.dumps(report) if as_json else "\n\n".join(filter(None, parts)))
