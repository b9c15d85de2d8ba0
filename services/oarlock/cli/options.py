"""Arguments that several commands take."""

from typing import Annotated

import typer

from oarlock_common.errors import InputError

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's, such as train.lr=1e-6."),
]
AllowChanges = Annotated[
    bool, typer.Option("--allow-changes", help="Resume although settings that affect the maths have changed.")
]
Cluster = Annotated[
    str | None,
    typer.Option(envvar="OARLOCK_CLUSTER", metavar="ADDRESS_OR_RUN_FOLDER", help="Where the orchestrator is."),
]


def required(cluster: str | None) -> str:
    if not cluster:
        raise InputError("Say where the orchestrator is: --cluster ADDRESS_OR_RUN_FOLDER, or OARLOCK_CLUSTER.")
    return cluster
