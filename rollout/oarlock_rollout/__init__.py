"""The rollout service: one vLLM engine, which takes its weights from the learner."""

import oarlock_common  # noqa: F401  It keeps the released import paths working.
