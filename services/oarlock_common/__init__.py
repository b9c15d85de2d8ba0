"""Code that the orchestrator, learner, rollout and reward services share. Nothing here imports torch."""

import sys

from oarlock_common.released_paths import ReleasedPaths

sys.meta_path.insert(0, ReleasedPaths())
