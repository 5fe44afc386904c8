"""Pipeline files as the server reads them: the client's reader, with the catalogue's failures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from app.wire.pipeline_file import (
    MODEL_SUFFIX,
    SUFFIXES,
    PipelineFile,
    UnreadableFile,
    read_pipeline,
)
from gpu.errors import Code, Failure


def load_pipeline(path: Path) -> PipelineFile:
    with unreadable_as_failure():
        return read_pipeline(Path(path))


def pipeline_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Each path that is a file, and the pipeline files directly inside each that is a folder."""
    for path in paths:
        if path.is_dir():
            yield from _pipelines_in(path)
        else:
            yield path


def _pipelines_in(folder: Path) -> list[Path]:
    """Models count only where there is no pipeline file, of which they might be steps."""
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    documents = [file for file in files if file.suffix.lower() in SUFFIXES]
    return documents or [file for file in files if file.suffix.lower() == MODEL_SUFFIX]


@contextmanager
def unreadable_as_failure() -> Iterator[None]:
    try:
        yield
    except UnreadableFile as error:
        hint = "Check the path and the contents of the file."
        raise Failure(Code.Validation, str(error), hint=hint, status=400) from error
