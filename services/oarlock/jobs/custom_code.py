"""Reads a job's custom advantage and loss functions into its settings, and checks them without running them."""

import ast
import os
from importlib.util import decode_source
from pathlib import Path

from oarlock.jobs.python_files import read_python
from oarlock_common.config.custom_functions import ARGUMENTS
from oarlock_common.config.objective_settings import LossSettings, is_custom_function
from oarlock_common.errors import InputError


def with_custom_code(loss: LossSettings) -> LossSettings:
    """Returns the loss settings with the source of each custom function in `code`.

    A run's resolved job file already holds that source, which is used if the Python file has gone.
    """
    specs = {}
    code = {}
    for setting in (name for name in ARGUMENTS if is_custom_function(getattr(loss, name))):
        written, _, name = getattr(loss, setting).rpartition(":")
        path = Path(os.path.expanduser(written)).absolute()
        try:
            kept = setting in loss.code and not path.exists()
            code[setting] = loss.code[setting] if kept else decode_source(read_python(path))
            _check(ast.parse(code[setting], path), name, setting)
        except (SyntaxError, ValueError, InputError) as error:
            raise InputError(f"loss.{setting}: {path}: {error}") from None
        specs[setting] = f"{path}:{name}"
    return loss.model_copy(update={**specs, "code": code})


def _check(module: ast.Module, name: str, setting: str) -> None:
    functions = {node.name: node.args for node in module.body if isinstance(node, ast.FunctionDef)}
    if not (given := functions.get(name)):
        raise InputError(f"there is no function {name!r}. It has: {', '.join(functions) or 'none'}.")
    required = given.args[: len(given.args) - len(given.defaults)]
    required += [each for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default]
    if unknown := [each.arg for each in required if each.arg not in ARGUMENTS[setting]]:
        raise InputError(f"{name} needs `{unknown[0]}`, but is offered only {', '.join(ARGUMENTS[setting])}.")
