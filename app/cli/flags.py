"""Flags derived from the settings, so that each setting is declared once."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from typing import Any, get_origin

from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from app.settings import Settings

FLAGS = tuple(name for name in Settings.model_fields if name != "token")
_METAVARS = {"ByteSize": "SIZE", "Path": "PATH", "float": "SECONDS", "int": "N"}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "GRAPHREEL_" + name.upper()


def default_of(setting: FieldInfo) -> str | None:
    """The default as a user would type it; None where the setting is off or unset."""
    default = setting.get_default(call_default_factory=True)
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    if isinstance(default, list):
        return ",".join(default) or None
    return str(default) if default else None


def add_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also a variable: --memory-limit is GRAPHREEL_MEMORY_LIMIT."
    )
    for name in names:
        setting = Settings.model_fields[name]
        default = default_of(setting)
        text = f"{setting.description} Default: {default}" if default else f"{setting.description}"
        how: dict[str, Any] = {"action": BooleanOptionalAction}
        if setting.annotation is not bool:
            spelt = str(setting.annotation)
            how = {
                "action": "append" if get_origin(setting.annotation) is list else "store",
                "metavar": next((word for kind, word in _METAVARS.items() if kind in spelt), None),
            }
        group.add_argument(flag_of(name), default=SUPPRESS, help=text.replace("%", "%%"), **how)


def settings_from(arguments: Namespace, **fixed: Any) -> Settings:
    """Flags win over variables. A bad value ends the command, naming where it came from."""
    given = {name: value for name, value in vars(arguments).items() if name in FLAGS}
    try:
        return Settings(**given | fixed)
    except ValidationError as invalid:
        complaints = []
        for error in invalid.errors():
            name = str(error["loc"][0])
            origin = flag_of(name) if name in given else variable_of(name)
            complaints.append(f"{origin} {error['input']!r}: {error['msg']}")
        parser: ArgumentParser = arguments.parser
        parser.exit(2, "".join(f"error: {complaint}\n" for complaint in complaints))
