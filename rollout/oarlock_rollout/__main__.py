import sys

from oarlock_common.serving.service import ServiceOptions, run_process
from oarlock_rollout.server import RolloutService

if __name__ == "__main__":
    run_process(lambda: RolloutService(ServiceOptions.model_validate_json(sys.argv[1])).serve())
