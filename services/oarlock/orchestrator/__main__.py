import os
import sys

from oarlock_common.service import ServiceOptions, run_process
from oarlock_common.settings import JobSettings


def main() -> None:
    # transformers and datasets import torch wherever it is installed, which costs seconds and memory for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from oarlock.orchestrator.progress import TerminalHandler
    from oarlock.orchestrator.server import OrchestratorService

    options = ServiceOptions.model_validate_json(sys.argv[1])
    job = JobSettings.model_validate_json(sys.argv[2]) if len(sys.argv) > 2 else None
    run_process(lambda: OrchestratorService(options).serve(job, "--allow-changes" in sys.argv[3:]), TerminalHandler())


if __name__ == "__main__":
    main()
