import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from oarlock.cli.options import AllowChanges, Cluster, Credentials, Overrides, use_credentials
from oarlock.jobs.job_file import load_job
from oarlock.launch import roles
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.errors import InputError
from oarlock_common.process.environment import child_environment
from oarlock_common.serving.cluster import default_folder
from oarlock_common.serving.service import ServiceOptions


def service(
    role: Annotated[Literal["orchestrator", "learner", "rollout", "reward"], typer.Argument(help="Which service.")],
    job: Annotated[Path | None, typer.Argument(metavar="[JOB.yaml]", help="A job for the orchestrator to run.")] = None,
    overrides: Overrides = None,
    cluster: Cluster = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For gRPC. 0 takes a free port.")] = 0,
    metrics_port: Annotated[int, typer.Option(min=0, max=65535, help="For /metrics. 0 takes a free port.")] = 0,
    name: Annotated[str, typer.Option("--id", help="Its name in status and logs.")] = "",
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback, unauthenticated.")] = False,
    credentials: Credentials = None,
    state_dir: Annotated[Path | None, typer.Option(help="For the queue of an orchestrator with no job file.")] = None,
    lease_s: Annotated[float, typer.Option(min=1, help="The lease that such an orchestrator gives.")] = 30,
    allow_changes: AllowChanges = False,
    nodes: Annotated[int, typer.Option(min=1, help="A learner's nodes. Start each further one with --leader.")] = 1,
    leader: Annotated[str, typer.Option(metavar="ID", help="Be a further node of the learner with this --id.")] = "",
) -> None:
    """Run one service in the foreground."""
    options = ServiceOptions(id=name, host=host, port=port, metrics_port=metrics_port, insecure=insecure)
    if (nodes > 1 or leader) and (role != "learner" or (nodes > 1 and (leader or not name))):
        raise InputError("A learner's first node takes --nodes and --id, and each of its others --leader with that id.")
    options = options.model_copy(update={"nodes": nodes, "leader": leader})
    use_credentials(credentials)
    if role == "orchestrator":
        own = OrchestratorOptions(
            **options.model_dump(),
            state_dir=str((state_dir or default_folder()).absolute()),
            job=load_job(job, overrides or []) if job else None,
            allow_changes=allow_changes,
            lease_s=lease_s,
        )
        command = roles.orchestrator_command(own)
    elif job:
        raise InputError(f"Only the orchestrator takes a job file. The {role} service gets its job from there.")
    else:
        command = roles.worker_command(role, options.model_copy(update={"cluster": cluster or str(default_folder())}))
    os.execve(command[0], command, child_environment())
