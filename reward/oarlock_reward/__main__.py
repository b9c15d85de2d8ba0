import sys

from oarlock_common.serving.service import ServiceOptions, run_process
from oarlock_reward.server import RewardService

if __name__ == "__main__":
    run_process(lambda: RewardService(ServiceOptions.model_validate_json(sys.argv[1])).serve())
