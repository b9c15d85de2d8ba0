"""The command that starts each role."""

import importlib.util

from oarlock_common.environment import python_module
from oarlock_common.errors import InputError
from oarlock_common.service import ServiceOptions
from oarlock_common.settings import JobSettings

_NEEDS = {"orchestrator": ("transformers", "pyarrow"), "learner": ("deepspeed", "zmq"), "rollout": ("vllm", "zmq")}


def orchestrator_command(options: ServiceOptions, job: JobSettings | None, allow_changes: bool) -> list[str]:
    _require_libraries("orchestrator")
    job_arguments = [job.model_dump_json(), *(["--allow-changes"] if allow_changes else [])] if job else []
    return python_module("oarlock.orchestrator", options.model_dump_json(), *job_arguments)


def worker_command(role: str, options: ServiceOptions) -> list[str]:
    _require_libraries(role)
    return python_module(f"oarlock_{role}", options.model_dump_json())


def _require_libraries(role: str) -> None:
    for library in _NEEDS.get(role, ()):
        if importlib.util.find_spec(library) is None:
            raise InputError(
                f"The {role} service needs {library}, which is not installed. Install Oarlock with the `gpu` extra, "
                "or with `cpu` on a machine that has no GPU."
            )
