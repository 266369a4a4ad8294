"""The library's own classes, under the names that files know them by.

A record's name and the names of its fields are part of the file format. To change one, raise the
format's version and translate older files in `migration.py`.
"""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from .archive import require
from .trees import ARRAYS

_Class = TypeVar("_Class", bound=type)
_classes: dict[str, type] = {}
_names: dict[type, str] = {}


def record(name: str) -> Callable[[_Class], _Class]:
    """Lets a NamedTuple or dataclass be saved. Its annotations say what a file may put in it."""

    def register(cls: _Class) -> _Class:
        _classes[name], _names[cls] = cls, name
        return cls

    return register


def described(value: Any) -> Any:
    """Returns a record as a dict of its fields, with its name under "record".

    Any other value is returned unchanged.
    """
    if type(value) not in _names:
        return value
    fields = {name: described(getattr(value, name)) for name in type(value).__annotations__}
    return {"record": _names[type(value)]} | fields


def built(description: dict, *expected: str) -> Any:
    """Returns the record that `described` turned into a dict, after checking its fields' types.

    The record must have one of the `expected` names, if any are given.
    """
    require(not expected or description["record"] in expected, "a record is of the wrong kind")
    cls, fields = _classes[description["record"]], {}
    for name, annotation in cls.__annotations__.items():
        value = description[name]
        if name == "own" and not _is_known(value):
            # An adaptation of the user's keeps any pytree here. `resume` restores its classes.
            is_dict = isinstance(value, dict)
            fields[name] = {k: x for k, x in value.items() if k != "record"} if is_dict else value
            continue
        fields[name] = built(value) if isinstance(value, dict) else value
        require(_is_instance(fields[name], annotation), f"{name} is of the wrong type")
    return cls(**fields)


def _is_known(value: Any) -> bool:
    return isinstance(value, dict) and value.get("record") in _classes


def _is_instance(value: Any, annotation: Any) -> bool:
    """Returns whether a file may put `value` in a field with this annotation."""
    if isinstance(annotation, types.UnionType):
        return any(_is_instance(value, option) for option in annotation.__args__)
    if annotation is Any:
        return value is None or isinstance(value, (*ARRAYS, *_names))
    if annotation == list[jax.Array]:
        return isinstance(value, list) and all(isinstance(x, ARRAYS) for x in value)
    return isinstance(value, ARRAYS if annotation is jax.Array else annotation)
