"""Named points in the code, at which tests inject faults. They do nothing unless OARLOCK_FAULT_HOOK is set."""

import os
import pkgutil

_hook = pkgutil.resolve_name(name) if (name := os.environ.get("OARLOCK_FAULT_HOOK")) else None


def fault_point(point: str, **details: object) -> None:
    if _hook:
        _hook(point, **details)
