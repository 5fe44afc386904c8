"""Failures and findings as a compiler prints them: file, line, message, and the line itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from app.cli.terminal import console, say
from app.wire.pipeline_file import PipelineFile
from gpu.errors import Failure
from gpu.pipeline.code import file_of
from gpu.pipeline.model import OWN_CODE
from gpu.pipeline.problems import child

_LONGEST_QUOTE = 240


class Place(NamedTuple):
    file: str
    line: int | None = None
    column: int | None = None
    text: str | None = None

    def report(self, label: str, message: str) -> None:
        say(label, message, ":".join(str(part) for part in self[:3] if part))
        if self.text and len(self.text) <= _LONGEST_QUOTE:
            console.print(f"{self.line:5} | {self.text.expandtabs(1)}")
            if self.column:
                console.print(f"{'':5} | {'^':>{self.column}}")


def report(failure: Failure, file: PipelineFile | None = None) -> None:
    if file and failure.stage != "device":
        Diagnostics(file).report_failure(failure)
    else:
        say("error", str(failure))
        for error in failure.members.get("errors", ())[1:]:
            say("error", error["detail"], error["pointer"])
    if kernels := failure.members.get("kernels"):
        say("note", f"the kernels are: {', '.join(kernels)}")
    if not any(f"`{member}`" in failure.hint for member in failure.members):
        say("hint", failure.hint)  # The others speak of the JSON, which is not shown here.


class Diagnostics:
    def __init__(self, file: PipelineFile) -> None:
        self._file = file

    def report_failure(self, failure: Failure) -> None:
        members, code = failure.members, failure.code.name
        for error in members.get("errors", ()):
            self._in_document(error["pointer"]).report("error", f"{code}: {error['detail']}")
        for entry in members.get("diagnostics", ()):
            place = self._in_source(entry["file"], entry["line"], members.get("module", OWN_CODE))
            place.report("error", entry["message"])
        if members.get("diagnostics"):
            say("error", f"{code}: {failure.code.value.title.lower()}", str(self._file.path))
        elif not members.get("errors"):
            self._report_at("error", str(failure), failure.step, members)
            if members.get("log") and members["log"] not in failure.detail:
                console.print(members["log"])

    def report_finding(self, label: str, finding: Mapping[str, Any]) -> None:
        message = f"{finding['code']}: {finding['detail']}"
        self._report_at(label, message, finding["step"], finding)

    def _report_at(
        self, label: str, message: str, step: str | None, members: Mapping[str, Any]
    ) -> None:
        at_step = self._in_document(self._pointer_of(step))
        if members.get("line"):
            place = self._in_source(members.get("file"), members["line"], members.get("module"))
            place.report(label, message)
            if step:
                tensor = f", on tensor '{members['field']}'" if members.get("field") else ""
                at_step.report("note", f"in step {step}{tensor}")
        else:
            at_step.report(label, message)

    def _pointer_of(self, step: str | None) -> str:
        if not step or step.startswith("/"):
            return step or ""
        return next((at for at, name in _step_names(self._file.document) if name == step), "")

    def _texts(self, name: str | None, module: str | None) -> Iterator[tuple[str, Any]]:
        """The pointers and texts that a file's name may mean. PTX has no name."""
        document = self._file.document
        for at, code in {OWN_CODE: document, **document.get("modules", {})}.items():
            pointer = child("/modules", at) if at else ""
            if module not in (None, at):
                continue
            if name in (code.get("headers") or {}):
                yield child(pointer, "headers", name or ""), code["headers"][name]
            elif (key := {file_of(at): "source", None: "ptx"}.get(name)) in code:
                yield f"{pointer}/{key}", code[key]

    def _in_source(self, name: str | None, line: int | None, module: str | None) -> Place:
        """Where a line of code is, in its own file or else within the pipeline file."""
        texts = list(self._texts(name, module))
        if not texts or any(code != texts[0][1] for _, code in texts):
            return Place(name or str(self._file.path), line if name else None)
        pointer, code = texts[0]
        lines = (code if isinstance(code, str) else "\n".join(code)).split("\n")
        if not line or line > len(lines):
            return self._in_document(pointer)
        text = lines[line - 1]
        if origin := self._file.origins.get(pointer):
            return Place(str(origin), line, text=text)

        node = self._node_at(pointer)[1]
        if isinstance(node, SequenceNode) and len(node.value) == len(lines):
            row = node.value[line - 1].start_mark.line
        elif isinstance(node, ScalarNode) and node.style == "|":
            row = node.start_mark.line + line
        else:
            return Place(f"{self._file.path}#{pointer}", line, text=text)
        return Place(str(self._file.path), row + 1, text=self._lines[row])

    def _in_document(self, pointer: str) -> Place:
        if not (start := self._node_at(pointer)[0]):
            return Place(f"{self._file.path}#{pointer}" if pointer else str(self._file.path))
        mark = start.start_mark
        return Place(str(self._file.path), mark.line + 1, mark.column + 1, self._lines[mark.line])

    def _node_at(self, pointer: str) -> tuple[Node | None, Node | None]:
        """The key and the value of a member, or of the nearest enclosing one that exists."""
        key, value = None, self._root if pointer else None
        for part in pointer.split("/")[1:]:
            members = {}
            if isinstance(value, MappingNode):
                members = {child("", name.value): (name, member) for name, member in value.value}
            elif isinstance(value, SequenceNode):
                members = {f"/{index}": (item, item) for index, item in enumerate(value.value)}
            if f"/{part}" not in members:
                break
            key, value = members[f"/{part}"]
        return key, value

    @cached_property
    def _lines(self) -> list[str]:
        path = self._file.path
        return path.read_text("utf-8-sig", "replace").split("\n") if path.is_file() else []

    @cached_property
    def _root(self) -> Node | None:
        """The YAML parser keeps positions, and reads JSON too once its tabs are gone."""
        with suppress(YAMLError):
            text = "\n".join(self._lines).expandtabs(1)
            root: Node | None = YAML(typ="safe", pure=True).compose(text)
            return root
        return None


def _step_names(holder: Mapping[str, Any], pointer: str = "") -> Iterator[tuple[str, str | None]]:
    for section in ("steps", "else"):
        for index, step in enumerate(holder.get(section) or ()):
            yield child(pointer, section, index), step.get("name")
            yield from _step_names(step, child(pointer, section, index))
