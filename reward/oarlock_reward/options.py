"""Checks the options of a built-in or remote reward."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from oarlock_common.config.section import Section
from oarlock_common.errors import InputError

Options = TypeVar("Options", bound=Section)


def read_options(schema: type[Options], given: Mapping[str, Any]) -> Options:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        raise InputError(f"It has no option `{name}`. Its options: {', '.join(schema.model_fields) or 'none'}.")
    if problem["type"] == "missing":
        raise InputError(f"It needs the option `{name}`.")
    raise InputError(f"Its option `{name}` is wrong: {problem['msg'].removeprefix('Value error, ')}.")
