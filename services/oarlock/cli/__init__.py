"""The `oarlock` command."""

import os
import sys

import typer

from oarlock_common.errors import OarlockError


def build_app() -> typer.Typer:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Read when gRPC is imported.
    from oarlock.cli import (
        cluster,
        doctor,
        importing,
        jobs,
        page,
        plan,
        preview,
        records,
        run,
        service,
        status,
    )
    from oarlock.cli.models import evaluate, export, likelihood, serve
    from oarlock.cli.rewards import reward

    app = typer.Typer(
        help="Post-training for language models.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (
        *(run.run, plan.plan, preview.preview, cluster.up, cluster.down, cluster.scale, status.status),
        *(jobs.submit, jobs.jobs, jobs.logs, jobs.pause, jobs.resume, jobs.cancel),
        *(records.audit, records.fork, export.export, serve.serve, service.service),
        *(doctor.doctor, page.page, likelihood.likelihood),
    ):
        app.command()(command)
    app.command("eval")(evaluate.evaluate)
    app.command("import")(importing.import_command)
    app.command("credentials")(cluster.make_credentials)
    app.add_typer(reward.app, name="reward")
    return app


def main() -> None:
    try:
        build_app()(prog_name="oarlock")
    except OarlockError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
