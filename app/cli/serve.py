"""graphreel serve"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from app.cli import import_quickly
from app.cli.flags import FLAGS, add_flags, settings_from


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [settings]"
    parser.epilog = "The token itself may be given as GRAPHREEL_TOKEN."
    add_flags(parser, FLAGS)


def execute(arguments: Namespace) -> int:
    settings = settings_from(arguments)
    import_quickly("app.main").serve(settings)
    return 0
