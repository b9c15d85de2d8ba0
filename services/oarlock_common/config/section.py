"""What every section of settings is built from."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

_CHANGEABLE = {"changeable": True}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Int = Annotated[int, BeforeValidator(_not_boolean)]
Float = Annotated[float, BeforeValidator(_not_boolean)]
Dtype = Literal["auto", "fp32", "bf16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def changeable(**options: Any) -> Any:
    """Returns a `Field` that leaves a step's math as it is, and so may change when a run is resumed.

    A path is such a setting, because files are compared by their contents.
    """
    return Field(**options, json_schema_extra=dict(_CHANGEABLE))


def is_changeable(field: FieldInfo) -> bool:
    return field.json_schema_extra == _CHANGEABLE
