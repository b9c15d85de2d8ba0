"""Loads a custom advantage or loss function.

Its source travels in the settings, so that a replayed step runs the code that first ran.
"""

import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from oarlock_common.config.objective_settings import LossSettings, is_custom_function
from oarlock_common.errors import InputError

# The arguments that each kind of custom function may take, by name.
ARGUMENTS = {"advantage": ("rewards", "lengths"), "policy": ("logprobs", "old_logprobs", "advantages", "lengths")}


def custom_function(loss: LossSettings, setting: str) -> Callable[..., Any] | None:
    """Returns the custom function that `loss.<setting>` names, or None for a built-in.

    The function takes all of its ARGUMENTS by keyword. Its errors become InputError, except for running out of memory.
    """
    spec = getattr(loss, setting)
    if is_custom_function(spec) and setting not in loss.code:
        raise InputError(f"loss.code lacks the file of loss.{setting}. Submit the job with Oarlock's own client.")
    return _load(setting, spec, loss.code[setting]) if is_custom_function(spec) else None


@functools.lru_cache(16)
def _load(setting: str, spec: str, code: str) -> Callable[..., Any]:
    path, _, name = spec.rpartition(":")
    module = sys.modules[f"oarlock_user_{setting}"] = types.ModuleType(f"oarlock_user_{setting}")
    module.__file__ = path

    def guarded(work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (Exception, SystemExit) as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            place = f", line {lines[-1]}" if lines else ""
            raise InputError(f"loss.{setting}: {spec}{place}: {type(error).__name__}: {error}") from None

    guarded(lambda: exec(compile(code, path, "exec"), vars(module)))
    parameters = guarded(lambda: inspect.signature(getattr(module, name)).parameters)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return lambda **given: guarded(
        lambda: getattr(module, name)(**{key: each for key, each in given.items() if takes_all or key in parameters})
    )
