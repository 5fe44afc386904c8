"""Checks the arguments of public methods against their annotations."""

from __future__ import annotations

import inspect
import numbers
import types
import typing
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from graphreel.errors import InvalidParameter

Function = TypeVar("Function", bound=Callable[..., Any])

_NUMBERS: dict[type, type] = {int: numbers.Integral, float: numbers.Real}  # NumPy's count too.


def invalid(field: str | None, detail: str, expected: str | None = None) -> InvalidParameter:
    """A refusal in the server's form, for what the client does not send at all."""
    problem = {
        "code": "InvalidParameter",
        "status": 422,
        "title": "An argument or input does not fit",
        "detail": detail,
        "stage": "validate",
        "field": field,
        "expected": expected,
    }
    return InvalidParameter(problem)


def require(holds: object, field: str, expected: str) -> None:
    if not holds:
        raise invalid(field, f"'{field}' must be {expected}", expected)


def checked(function: Function) -> Function:
    """Makes a missing, unknown or wrongly typed argument an InvalidParameter."""
    accepted: set[tuple[object, ...]] = set()

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        form = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        if form not in accepted:  # Binding takes a third as long as a small replay.
            _check(function, args, kwargs)
            accepted.add(form)

    def call(*args: Any, **kwargs: Any) -> Any:
        check(args, kwargs)
        return function(*args, **kwargs)

    async def call_coroutine(*args: Any, **kwargs: Any) -> Any:
        check(args, kwargs)
        return await function(*args, **kwargs)

    wrapper = call_coroutine if inspect.iscoroutinefunction(function) else call
    return cast(Function, wraps(function)(wrapper))


def _check(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        names = ", ".join(list(signature.parameters)[1:])
        unknown = next((name for name in kwargs if name not in signature.parameters), None)
        raise invalid(unknown, f"{function.__name__}({names}): {error}") from None
    for name, hint in typing.get_type_hints(function).items():
        if name not in given:
            continue
        is_many = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        kinds = _classes(hint)
        for field, value in given[name].items() if is_many else [(name, given[name])]:
            if not isinstance(value, tuple(_NUMBERS.get(kind, kind) for kind in kinds)):
                expected = " or ".join(kind.__name__.removesuffix("Type") for kind in kinds)
                detail = f"'{field}' must be {expected}, not {type(value).__name__}"
                raise invalid(field, detail, expected)


def _classes(hint: Any) -> list[type]:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [kind for member in members for kind in _classes(member)]
    return [type(members[0]) if origin is typing.Literal else origin or hint]
