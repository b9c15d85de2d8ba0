import sys

from oarlock.orchestrator.monitoring.job_log import ClusterHandler
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.process.environment import work_without_torch
from oarlock_common.serving.service import PlainHandler, run_process


def main() -> None:
    work_without_torch()
    from oarlock.orchestrator.server import OrchestratorService

    options = OrchestratorOptions.model_validate_json(sys.argv[1])
    run_process(lambda: OrchestratorService(options).serve(), PlainHandler() if options.job else ClusterHandler())


if __name__ == "__main__":
    main()
