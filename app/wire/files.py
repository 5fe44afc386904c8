"""Pipeline files as the server reads them: the client's reader, with the catalogue's failures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from app.wire.pipeline_file import SUFFIXES, PipelineFile, UnreadableFile, read_pipeline
from gpu.errors import Code, Failure


def load_pipeline(path: Path) -> PipelineFile:
    with unreadable_as_failure():
        return read_pipeline(Path(path))


def pipeline_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Each path that is a file, and the pipeline files directly inside each that is a folder."""
    for path in paths:
        if path.is_dir():
            yield from sorted(
                file
                for file in path.iterdir()
                if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
            )
        else:
            yield path


@contextmanager
def unreadable_as_failure() -> Iterator[None]:
    try:
        yield
    except UnreadableFile as error:
        hint = "Check the path and the contents of the file."
        raise Failure(Code.Validation, str(error), hint=hint, status=400) from error
