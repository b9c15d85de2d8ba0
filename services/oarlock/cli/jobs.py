"""The commands that manage a cluster's jobs."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from oarlock.cli.options import AllowChanges, Cluster, Credentials, JobFile, JobId, JobOption, Overrides
from oarlock.cli.tables import records_table
from oarlock.client import JOB_FIELDS, Client, Job
from oarlock_common.errors import UnavailableError


def submit(
    job: JobFile,
    overrides: Overrides = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show its log until it ends, and exit with its status.")] = False,
    allow_changes: AllowChanges = False,
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """Queue a job on a running cluster, and print its id. Submitting the same output_dir again resumes that run."""
    client = Client(cluster, credentials)
    submitted = client.submit(job, overrides or [], allow_changes)
    print(submitted.id, flush=True)
    if not wait:
        _report(submitted)
        return
    for text in client.logs(submitted.id, follow=True):
        print(text, end="", file=sys.stderr, flush=True)
    ended = client.wait(submitted.id)
    _report(ended)
    raise typer.Exit(0 if ended.state == "done" else ended.exit_status or 1)


def jobs(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON list.")] = False,
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """List the cluster's jobs, in queue order."""
    found = [dataclasses.asdict(job) for job in Client(cluster, credentials).jobs()]
    print(json.dumps(found) if as_json else records_table(found, (*JOB_FIELDS, "output_dir", "error")))


def logs(
    job_id: JobId = None,
    job: JobOption = None,
    service: Annotated[str | None, typer.Option(metavar="ID", help="Show this service's log instead.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """Print a job's log."""
    for text in Client(cluster, credentials).logs(job_id or job, service, follow):
        print(text, end="", flush=True)


def pause(
    job_id: JobId = None, job: JobOption = None, cluster: Cluster = None, credentials: Credentials = None
) -> None:
    """Checkpoint a job and free its services. Returns once the job is paused."""
    client = Client(cluster, credentials)
    _report(client.wait(client.pause(job_id or job).id, states=("paused", "queued")))


def resume(
    job_id: JobId = None, job: JobOption = None, cluster: Cluster = None, credentials: Credentials = None
) -> None:
    """Queue a paused, failed or canceled job again."""
    _report(Client(cluster, credentials).resume(job_id or job))


def cancel(
    job_id: JobId = None, job: JobOption = None, cluster: Cluster = None, credentials: Credentials = None
) -> None:
    """Stop a job at once. Its run folder is kept, and it can be resumed."""
    client = Client(cluster, credentials, patience_s=0)
    cancelled = client.cancel(job_id or job)
    try:
        _report(client.wait(cancelled.id, states=("queued",)))
    except UnavailableError:  # The orchestrator of `oarlock run` ends with its job.
        _report(dataclasses.replace(cancelled, state="cancelled"))


def _report(job: Job) -> None:
    detail = f": {job.error}" if job.error else f", and waits for {job.waiting_for}." if job.state == "queued" else "."
    print(f"Job {job.id} is {job.state} at step {job.step}{detail}", file=sys.stderr)
