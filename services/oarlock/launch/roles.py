"""The command that starts each role."""

import importlib.util
from typing import Any

from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.errors import InputError, OarlockError
from oarlock_common.process.children import Child
from oarlock_common.process.environment import python_module
from oarlock_common.serving.service import ServiceOptions
from oarlock_common.tasks import StopSignals, first_of

_NEEDS = {"orchestrator": ("transformers", "pyarrow"), "learner": ("deepspeed",), "rollout": ("vllm",)}


def orchestrator_command(options: OrchestratorOptions) -> list[str]:
    require_libraries("orchestrator")
    return python_module("oarlock.orchestrator", options.model_dump_json())


def worker_command(role: str, options: ServiceOptions) -> list[str]:
    require_libraries(role)
    return python_module(f"oarlock_{role}", options.model_dump_json())


async def run_in_foreground(
    name: str, command: list[str], environment: dict[str, str] | None = None, **options: Any
) -> int:
    """Runs a command until it exits or this process gets a stop signal, and returns the exit status."""
    signals = StopSignals()
    child = await Child.start(name, command, environment, **options)
    try:
        if (status := await first_of(signals.wait(), child.wait())) < 0:
            raise OarlockError(f"{await child.exit_reason()}.")
        return status
    finally:
        await child.stop(grace_s=15)


def require_libraries(role: str) -> None:
    for library in _NEEDS.get(role, ()):
        if importlib.util.find_spec(library) is None:
            raise InputError(
                f"The {role} service needs {library}, which is not installed. Install Oarlock with the `gpu` extra, "
                "or with `cpu` on a machine that has no GPU."
            )
