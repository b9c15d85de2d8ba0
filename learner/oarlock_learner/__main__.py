import sys

from oarlock_common.service import ServiceOptions, run_process
from oarlock_learner.server import LearnerService

if __name__ == "__main__":
    run_process(lambda: LearnerService(ServiceOptions.model_validate_json(sys.argv[1])).serve())
