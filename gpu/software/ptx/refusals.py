"""Says in the user's own terms why a module did not load: by its file, its line and its kernel."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpu.compiler.lines import kernel_at, source_files, source_line
from gpu.driver.interface import DriverError
from gpu.driver.status import Status


@contextmanager
def explaining(ptx: str, *, assembled: bool) -> Iterator[None]:
    """PTX that was `assembled` is valid, so whatever is not understood here is not supported."""
    try:
        yield
    except DriverError as error:
        line, feature = error.report.get("line"), error.report.get("feature")
        if error.status == Status.INVALID_PTX and assembled:
            reason = re.sub(r"^line \d+: ", "", error.detail)
            feature = f"this form of PTX ({reason})"
        if not (feature and line):
            raise
        place: dict[str, Any] = {"line": line}
        where = f" (PTX line {line})"
        if files := source_files(ptx):
            found = source_line(ptx, line, files)
            place = {"file": found[0], "line": found[1]} if found else {}
            where = f" ({found[0]}:{found[1]})" if found else ""
        if assembled and (kernel := kernel_at(ptx, line)):
            place["kernel"] = kernel
            where = f", which '{kernel}' uses{where}"
        detail = f"the software device does not support {feature}{where}"
        report = {"feature": feature, **place}
        raise DriverError(Status.NOT_SUPPORTED, error.call, detail, **report) from error
