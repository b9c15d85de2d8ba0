"""The `oarlock reward` commands."""
