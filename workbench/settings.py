"""The base of every config: frozen, checked on creation, and strict about unknown keys."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from workbench.errors import InputError, unknown


class Settings(BaseModel):
    """A pydantic model that reports its first fault as a one-line `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, **settings: Any) -> None:
        kind = type(self)
        for name in settings:
            if name not in kind.model_fields:
                raise unknown(f"{kind.__name__} setting", name, kind.model_fields)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(_first_fault(kind.__name__, error)) from None

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some settings changed."""
        # Not `dict(self)`, which has the values of cached properties too.
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)


def _first_fault(owner: str, error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"{owner} needs the setting {where!r}"
    return f"{owner} setting {where} = {fault['input']!r:.60}: {fault['msg'][0].lower()}{fault['msg'][1:]}"
