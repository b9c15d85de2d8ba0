import sys

from oarlock_common.environment import work_without_torch
from oarlock_common.service import PlainHandler, ServiceOptions, run_process
from oarlock_common.settings import JobSettings


def main() -> None:
    work_without_torch()
    from oarlock.orchestrator.server import OrchestratorService

    options = ServiceOptions.model_validate_json(sys.argv[1])
    job = JobSettings.model_validate_json(sys.argv[2]) if len(sys.argv) > 2 else None
    run_process(lambda: OrchestratorService(options).serve(job, "--allow-changes" in sys.argv[3:]), PlainHandler())


if __name__ == "__main__":
    main()
