"""What every role needs. Nothing here imports torch."""

import sys

from oarlock_common.released_paths import ReleasedPaths

sys.meta_path.insert(0, ReleasedPaths())
