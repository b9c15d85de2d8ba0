"""The learner service: weights, optimizer and objectives, on a group of DeepSpeed ranks."""

import oarlock_common  # noqa: F401  It keeps the released import paths working.
