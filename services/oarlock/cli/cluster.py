"""The commands that manage a cluster: `up`, `down`, `scale` and `credentials`."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from oarlock.cli.options import Cluster, Credentials, Ray, use_credentials
from oarlock.cli.ray_commands import on_ray
from oarlock.client import Client
from oarlock.launch import standing
from oarlock.launch.cluster_file import load_cluster
from oarlock.launch.ray_cluster.plan import Record
from oarlock_common.errors import DeniedError, InputError, UnavailableError
from oarlock_common.serving.cluster import default_folder, is_address, orchestrator_address
from oarlock_common.serving.service import run_process

_LEAVE_RAY_S = 60


def up(
    file: Annotated[Path | None, typer.Argument(metavar="[CLUSTER.yaml]", help="Default: one of each service.")] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay attached, as under systemd.")] = False,
    cluster: Annotated[
        str | None, typer.Option(envvar="OARLOCK_CLUSTER", metavar="FOLDER", help="For its queue and logs.")
    ] = None,
    credentials: Credentials = None,
    ray: Ray = None,
) -> None:
    """Start a long-running cluster, here or on Ray, and print its address. Unfinished jobs in its queue resume."""
    settings = load_cluster(file, ray)
    if not settings.state_dir and cluster and is_address(cluster):
        raise InputError(f"`oarlock up` needs a folder, and --cluster or OARLOCK_CLUSTER is the address {cluster}.")
    folder = Path(settings.state_dir or cluster or default_folder()).absolute()
    settings = settings.model_copy(update={"state_dir": str(folder)})
    use_credentials(settings.credentials or credentials)
    if foreground and settings.ray:
        raise InputError("--foreground is for a cluster on this machine. On Ray, it is Ray that keeps the services.")
    if foreground:
        run_process(lambda: standing.supervise(settings))
    if standing.supervisor_pid(folder) or (settings.ray and not on_ray().up(settings)):
        print(f"A cluster is already up in {folder}. To change it, run `oarlock down` first.", file=sys.stderr)
    else:
        if not settings.ray:
            standing.start(settings)
        how = "" if folder == default_folder() else f" Reach it with --cluster {folder}."
        print(f"The cluster is up, with its queue and logs in {folder}.{how}", file=sys.stderr)
    print(orchestrator_address(str(folder)))


def down(cluster: Cluster = None, credentials: Credentials = None) -> None:
    """Checkpoint each running job, and stop the cluster. `oarlock up` resumes the jobs."""
    client = Client(cluster, credentials)
    folder = Path(client.cluster)
    supervised_here = not is_address(client.cluster) and standing.supervisor_pid(folder)
    try:
        client.shutdown()
    except (UnavailableError, DeniedError) as error:
        if isinstance(error, UnavailableError) and Record(folder).address:
            on_ray().remove(folder)
        elif not supervised_here:
            raise
    if supervised_here:  # Its owner needs no token, and no orchestrator that answers.
        standing.stop(folder)
    with contextlib.suppress(UnavailableError):
        while not supervised_here and client.services():
            time.sleep(0.2)
    deadline = time.monotonic() + (0 if supervised_here else _LEAVE_RAY_S)  # The record may be of a Ray that has gone.
    while Record(folder).address and time.monotonic() < deadline:
        time.sleep(0.2)
    print("The cluster is down.", file=sys.stderr)


def scale(
    role: Annotated[Literal["rollout", "reward"], typer.Argument(help="Which replicas.")],
    count: Annotated[int, typer.Argument(metavar="N", min=0, max=4095, help="How many.")],
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """Change the number of rollout or reward replicas. Replicas that are removed finish their work first."""
    Client(cluster, credentials).scale(role, count)
    print(f"Scaling to {count} {role} replica(s).", file=sys.stderr)


def make_credentials(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder to create.")],
    days: Annotated[int, typer.Option(min=1, max=36500, help="How long the certificates last.")] = 1825,
) -> None:
    """Make a cluster's certificates and tokens: a folder each for services, submitters and readers."""
    from oarlock.tools import credentials

    credentials.make_credentials(folder.absolute(), days)
    for name, use in [("service", "every service"), ("submit", "those who may run code"), ("read", "viewers")]:
        print(f"{folder / name}: for {use}")
