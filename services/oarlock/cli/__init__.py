"""The `oarlock` command."""

import os
import sys

import typer

from oarlock_common.errors import OarlockError


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Read when gRPC is imported.
    from oarlock.cli import run, service, status

    app = typer.Typer(
        help="Post-training for language models.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (run.run, status.status, service.service):
        app.command()(command)
    try:
        app(prog_name="oarlock")
    except OarlockError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
