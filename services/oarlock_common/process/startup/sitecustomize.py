"""Hides the packages named in OARLOCK_HIDDEN_MODULES. See `oarlock_common.process.environment`.

Python imports this at start-up in every process that has this folder on its path, which is the only
way to reach the helper processes that vLLM starts by itself.
"""

import os
import sys

sys.modules.update(dict.fromkeys(os.environ.get("OARLOCK_HIDDEN_MODULES", "").split()))  # type: ignore[arg-type]
