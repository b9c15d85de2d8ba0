"""Loads the commands for a Ray cluster, which need an optional package."""

import importlib.util
from types import ModuleType

from oarlock_common.errors import InputError


def on_ray() -> ModuleType:
    """Returns the module with the commands for Ray. Raises InputError if Ray is not installed."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("Ray is not installed. Install Oarlock with the `ray` extra, on every node.")
    from oarlock.launch.ray_cluster import control

    return control
