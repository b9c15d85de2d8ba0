"""Oarlock: post-training for language models, as services."""

import oarlock_common  # noqa: F401  It keeps the released import paths working.
