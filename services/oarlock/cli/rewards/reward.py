"""The commands that change a job's reward."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from oarlock.cli.options import Cluster, Credentials, RewardOptions, RewardSpec
from oarlock.cli.rewards import reward_test
from oarlock.cli.rewards.comparison import describe_comparison
from oarlock.cli.tables import records_table
from oarlock.client import Client, RewardChange
from oarlock.records import reward_history
from oarlock.records.run_folder import RunFolder
from oarlock_common.errors import InputError
from oarlock_common.serving.cluster import announced

app = typer.Typer(help="Test, compare and swap rewards.", no_args_is_help=True, rich_markup_mode=None)
app.command("test")(reward_test.test)

Job = Annotated[str | None, typer.Option("--job", metavar="JOB", help="Needed if more than one job is running.")]


@app.command()
def swap(
    spec: RewardSpec,
    options: RewardOptions = None,
    job: Job = None,
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """Switch a running job to another reward, once the new one has loaded and scored some of the job's completions."""
    _report("reward", Client(cluster, credentials).swap_reward(spec, options or [], job))


@app.command()
def rollback(job: Job = None, cluster: Cluster = None, credentials: Credentials = None) -> None:
    """Undo the latest reward swap. The earlier reward's code comes from the run's ledger, not from its file."""
    if (folder := _run_folder(cluster)) and not announced(folder.root):
        undone = reward_history.roll_back_stopped(folder)
        _report("reward", RewardChange(undone.version, undone.previous, undone.from_step, None))
    else:
        _report("reward", Client(cluster, credentials).roll_back_reward(job))


@app.command()
def shadow(
    spec: Annotated[str | None, typer.Argument(metavar="[SPEC]", help="The candidate.")] = None,
    options: RewardOptions = None,
    stop: Annotated[bool, typer.Option("--stop", help="End the shadow.")] = False,
    job: Job = None,
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """Also score a running job's completions with a candidate reward, without training on it.

    `oarlock reward status` compares the two rewards.
    """
    if stop == bool(spec):
        raise InputError("Give a reward to compare, or --stop. `oarlock reward status` shows the comparison.")
    _report("shadow", Client(cluster, credentials).shadow_reward(spec, options or [], job))


@app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    job: Job = None,
    cluster: Cluster = None,
    credentials: Credentials = None,
) -> None:
    """Show a job's reward history, and how its shadow reward compares. A run folder needs no running job."""
    folder = None if job else _run_folder(cluster)
    report = reward_history.read_report(folder) if folder else Client(cluster, credentials).rewards(job)
    if as_json:
        print(json.dumps(report))
        return
    print(f"reward: {report['version'] or 'none'}\nshadow: {report['shadow'] or 'none'}\n")
    print(records_table(report["changes"], ("from_step", "action", "version")))
    if found := report["comparison"]:
        steps = f"{found['steps']} step(s) from {found['first_step']} to {found['last_step']}"
        print(f"\n{found['candidate']} against {found['against']}, in {steps}:\n{describe_comparison(found)}")


def _run_folder(cluster: str | None) -> RunFolder | None:
    return folder if cluster and (folder := RunFolder(Path(cluster))).ledger.is_file() else None


def _report(what: str, change: RewardChange) -> None:
    if change.version:
        print(change.version)
    version = change.version or "none"
    described = f" ({change.description})" if change.description else ""
    if change.version == change.previous:
        print(f"The {what} already is {version}.", file=sys.stderr)
    else:
        was = f", in place of {change.previous}" if change.previous else ""
        print(f"From step {change.from_step} on, the {what} is {version}{described}{was}.", file=sys.stderr)
