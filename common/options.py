"""Dataclass fields that carry their own help and limits, and the check of values against them."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Mapping
from typing import Annotated, Any, get_origin

from pydantic import Field, TypeAdapter, ValidationError

from common.messages import HeedError

Choices = dict[str, Any]  # only what the user set, by dotted name: {"model.layers": 4}
Pathlike = str | os.PathLike[str]
PLANNED = dataclasses.MISSING  # as a default: the plan works it out


def option(default: Any, help: str, low: float | None = None, high: float | None = None) -> Any:
    limits = Field(ge=low, le=high, allow_inf_nan=None if low is None else False)
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits})


def fields(kind: Any) -> dict[str, dataclasses.Field]:
    """The options of a dataclass and of those nested in it, by dotted name."""
    found: dict = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            found |= {f"{field.name}.{name}": f for name, f in fields(field.type).items()}
        elif field.metadata:
            found[field.name] = field
    return found


def flag(name: str) -> str:
    return "--" + (name if "." in name else name.replace("_", "-"))


def flatten(nested: Mapping) -> Choices:
    flat: Choices = {}
    for name, value in nested.items():
        if dataclasses.is_dataclass(value):
            value = {inner: getattr(value, inner) for inner in fields(value)}
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            flat[str(name)] = value
    return flat


def without(choices: Choices, names: set[str]) -> Choices:
    return {name: value for name, value in choices.items() if name not in names}


def as_list(*values: Any) -> list:
    """One flat list, from any mix of items and lists. Paths become strings."""
    items = []
    for value in values:
        if isinstance(value, list | tuple):
            items += as_list(*value)
        elif value is not None:
            items.append(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return items


def checked(kind: Any, choices: Mapping) -> Choices:
    """Refuse unknown names and impossible values. None means "not chosen"."""
    known = fields(kind)
    result = {}
    for name, value in flatten(choices).items():
        if name not in known:
            raise HeedError(f"unknown setting {name!r}{suggestion(name, list(known))}")
        if value is None:
            continue
        if get_origin(known[name].type) is tuple:
            value = as_list(value)
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            result[name] = validator(known[name]).validate_python(value)
        except ValidationError as error:
            rule = error.errors()[0]["msg"].replace("Input", flag(name))
            raise HeedError(f"{rule}; it is {value!r}") from None
    return result


@functools.cache
def validator(field: Any) -> TypeAdapter:
    return TypeAdapter(Annotated[field.type, field.metadata["limits"]])


def suggestion(name: str, known: list[str]) -> str:
    close = [other for other in known if other.endswith("." + name.lstrip("-"))]
    close += difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]}?" if close else "; see --help"
