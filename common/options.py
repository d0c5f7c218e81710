"""Dataclass fields that carry their own help and limits, and the check of values against them."""

import contextlib
import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from common.messages import HeedError

Choices = dict[str, Any]  # only what the user set, by dotted name: {"model.layers": 4}
PLANNED = dataclasses.MISSING  # as a default: the plan works it out


def option(default: Any, help: str, low: float = -math.inf, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def fields(kind: Any) -> dict[str, dataclasses.Field]:
    """The options of a dataclass and of those nested in it, by dotted name."""
    found: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            found |= {f"{field.name}.{name}": f for name, f in fields(field.type).items()}
        elif field.metadata:
            found[field.name] = field
    return found


def value_type(field: dataclasses.Field) -> Any:
    """int for `int | None`, str for a Literal or a tuple of strings."""
    if get_origin(field.type) is Literal:
        return str
    return next(iter(get_args(field.type)), field.type)


def flag(name: str) -> str:
    return "--" + (name if "." in name else name.replace("_", "-"))


def flatten(nested: Mapping[str, Any]) -> Choices:
    flat: Choices = {}
    for name, value in nested.items():
        if dataclasses.is_dataclass(value):
            value = {inner: getattr(value, inner) for inner in fields(value)}
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            flat[str(name)] = value
    return flat


def checked(kind: Any, choices: Mapping[str, Any]) -> Choices:
    """Refuse unknown names and impossible values. None means "not chosen"."""
    known = fields(kind)
    result = {}
    for name, value in flatten(choices).items():
        if name not in known:
            raise HeedError(f"unknown setting {name!r}{suggestion(name, list(known))}")
        if value is None:
            continue
        if get_origin(known[name].type) is tuple:
            values = value if isinstance(value, list | tuple) else [value]
            result[name] = tuple(checked_value(name, known[name], item) for item in values)
        else:
            result[name] = checked_value(name, known[name], value)
    return result


def checked_value(name: str, field: dataclasses.Field, value: Any) -> Any:
    kind, low, high = value_type(field), field.metadata["low"], field.metadata["high"]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # numpy's scalars
        value = value.item()
    if kind is float and isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            value = float(value)  # YAML reads 6e-4 as a string
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        raise HeedError(f"{flag(name)} must be {wanted[kind]}, not {value!r}")
    if get_origin(field.type) is Literal and value not in get_args(field.type):
        allowed = ", ".join(get_args(field.type))
        raise HeedError(f"{flag(name)} must be one of {allowed}, not {value!r}")
    if kind in (int, float) and not (low <= value <= high and value != math.inf):
        limits = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise HeedError(f"{flag(name)} must be {limits}, not {value}")
    return value


def suggestion(name: str, known: list[str]) -> str:
    close = [other for other in known if other.endswith("." + name.lstrip("-"))]
    close += difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]}?" if close else "; see --help"
