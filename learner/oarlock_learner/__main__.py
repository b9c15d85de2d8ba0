import sys

from oarlock_common.process.environment import reuse_message_buffers
from oarlock_common.serving.service import ServiceOptions, run_process
from oarlock_learner.service.member_server import MemberService
from oarlock_learner.service.server import LearnerService

if __name__ == "__main__":
    reuse_message_buffers()
    options = ServiceOptions.model_validate_json(sys.argv[1])
    run_process(lambda: (MemberService if options.leader else LearnerService)(options).serve())
