"""A source's files as NVRTC gets them: without the host code that nvcc would compile apart.

Every edit keeps every line in its place. None changes what a launched kernel does: where one needs
a part that was taken out, the compile fails, and the part's own errors are reported.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpu.compiler.binary import Source
from gpu.compiler.diagnostics import Diagnostic
from gpu.compiler.effects import closure
from gpu.compiler.headers import in_place_of, is_host_header, resolve_include, user_files
from gpu.compiler.names import OVERLOAD
from gpu.compiler.outline import Declaration, Directive, Outline

_WORD = re.compile(r"[^\W\d]\w*")
_INCLUDED = re.compile(r'([<"])([^>"\n]+)[>"]')
_DEVICE_WORDS = {"__global__", "__device__", "__constant__", "__managed__", "constexpr"}
_PREDEFINED = re.compile(r"defined|_\w+|CUDA\w*|WIN\d+|USE_ROCM")
"""Macros that a condition may test, and that no header of the user's would set."""
_MOST_CAUSES = 50
_STILL_USED = re.compile(r"referenced but not defined|inline function .* never defined")


@dataclass(eq=False)
class _Part:
    file: str
    declaration: Declaration
    owner: _Part | None
    names: set[str]
    """Any of them makes it needed."""
    head: set[str]
    """The words before its body, and those of their macros."""

    @property
    def outermost(self) -> _Part:
        return self.owner.outermost if self.owner else self

    @property
    def is_kernel(self) -> bool:
        return self.declaration.kind == "function" and "__global__" in self.head

    @property
    def on_device(self) -> bool:
        return not self.head.isdisjoint(_DEVICE_WORDS)


class Draft:
    def __init__(self, source: Source, has_header: Callable[[str], bool]) -> None:
        self.original = user_files(source)
        self.skipped: list[str] = []
        """The headers that are not there, and are not included after all."""
        self._source = source
        self._has_header = has_header
        self._edits: defaultdict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self._hollow: set[_Part] = set()
        self._gone: set[_Part] = set()
        self._errors: list[tuple[Diagnostic, Collection[_Part]]] = []
        """Those for which parts were taken out."""

    @property
    def files(self) -> dict[str, str]:
        return {name: self._edited(name) for name in self.original}

    def drop_host_code(self) -> bool:
        """Takes out what is plainly not for the launched kernels. False if there is nothing."""
        for part in self._parts:
            kind = part.declaration.kind
            if self._is_needed(part) or (part.on_device and not part.is_kernel):
                continue
            if part.owner and kind == "function" and part.declaration.body:
                self._hollow_out(part)
            elif not part.owner and kind == "function":
                self._remove(part)
        self._skip_missing_headers()
        return self._has_dropped

    def drop_erring(self, errors: Sequence[Diagnostic]) -> bool:
        """Takes out the parts that hold these errors. False if that cannot help."""
        steps: dict[_Part, Callable[[_Part], None]] = {}
        for error in errors:
            found = {part: self._remedy(part, error) for part in self._parts_at(error)}
            if not (remedies := {part: remedy for part, remedy in found.items() if remedy}):
                # After host code, this may be only the parser's confusion over an earlier error.
                if steps and self._has_dropped:
                    break
                return False
            # A needed part may only have tripped over an earlier one: the next run will tell.
            first = next(iter(steps), None)
            if first and any(self._is_needed(p) and p.outermost != first.outermost for p in found):
                continue
            steps |= {part: remedy for part, remedy in remedies.items() if part not in steps}
            self._errors.append((error, remedies))
        for part, remedy in steps.items():
            remedy(part)
        return True

    @property
    def dropped_errors(self) -> list[Diagnostic]:
        return [error for error, _ in self._errors]

    def with_causes(self, errors: Sequence[Diagnostic]) -> list[Diagnostic]:
        """The errors that bear on launched kernels, after those of the parts that they miss."""
        found = list(errors)
        if self._has_dropped:
            found = [e for e in errors if all(map(self._is_needed, self._parts_at(e)))] or found
        for error, parts in reversed(self._errors):
            text = " ".join(each["message"] for each in found[:_MOST_CAUSES])
            missed = (
                not part.names.isdisjoint(_WORD.findall(text))
                or (part.declaration.kind == "type" and "complete" in text)
                for part in filter(self._is_needed, parts)
            )
            if error not in found and any(missed):
                found.insert(0, error)
        return found

    @property
    def _has_dropped(self) -> bool:
        return bool(self._gone or self._hollow or self.skipped)

    def rename_overloads(self, name: str) -> int:
        """Numbers the kernels that are defined with this bare name, and returns how many."""
        parts = [p for p in self._parts if p.is_kernel and p.declaration.body and name in p.names]
        for index, part in enumerate(parts):
            end = part.declaration.names[0].end
            self._edits[part.file][end, end] = f"{OVERLOAD}{index}"
        return len(parts)

    def make_variable(self, name: str) -> None:
        """Takes `const` off the variables of this bare name, so that nothing folds their values."""
        for part in self._parts:
            if name in part.names and part.declaration.kind == "other" and not part.owner:
                head = part.declaration.head
                star = max((token.start for token in head if token.text == "*"), default=-1)
                placed = not part.head.isdisjoint(_DEVICE_WORDS - {"constexpr"})
                for token in head:
                    if token.text == "constexpr" or (token.text == "const" and token.start > star):
                        self._edits[part.file][token.start, token.end] = (
                            "" if placed else "__constant__"
                        )

    def _remedy(self, part: _Part, error: Diagnostic) -> Callable[[_Part], None] | None:
        declaration, needed = part.declaration, self._is_needed(part)
        if part.is_kernel and declaration.body and not part.names.isdisjoint(self._launched):
            return None
        if declaration.body and part not in self._hollow:
            # A declaration stays, so that no call silently finds another overload.
            if part.owner or needed or part.on_device or declaration.kind == "type":
                return self._hollow_out
        # With every header at hand, an unknown type is a mistake, not a library's.
        elif needed and part.on_device and not part.is_kernel:
            return (
                self._remove if self.skipped and not _STILL_USED.search(error["message"]) else None
            )
        return self._remove

    def _parts_at(self, error: Diagnostic) -> Iterator[_Part]:
        """The innermost parts on an error's line that can go without changing a struct's layout."""
        starts = self._line_starts.get(error["file"] or "", [])
        if not 0 < (line := error["line"] or 0) < len(starts):
            return
        found = [
            part
            for part in self._parts
            if part.file == error["file"]
            and part.declaration.start < starts[line]
            and part.declaration.end > starts[line - 1]
            and part not in self._gone
            and not (part.owner and part.owner in self._gone | self._hollow)
            and not (part.owner and self._takes_space(part))
        ]
        owners = {part.owner for part in found}
        yield from (part for part in found if part not in owners)

    def _takes_space(self, member: _Part) -> bool:
        if member.declaration.kind == "function":
            return "virtual" in member.head and (
                member in self._hollow or not member.declaration.body
            )
        return member.head.isdisjoint(("static", "typedef", "using", "friend", "static_assert"))

    def _hollow_out(self, part: _Part) -> None:
        assert part.declaration.body
        self._hollow.add(part)
        ending = ";" if part.declaration.kind == "function" else ""
        self._edits[part.file][part.declaration.body] = ending

    def _remove(self, part: _Part) -> None:
        self._gone.add(part)
        self._edits[part.file][part.declaration.start, part.declaration.end] = ""

    def _skip_missing_headers(self) -> None:
        for file, outline in self._outlines.items():
            for keyword, rest, start, end in outline.directives:
                if keyword != "include" or not (found := _INCLUDED.match(rest)):
                    continue
                name = found[2]
                if resolve_include(file, name, self.original) or self._has_header(name):
                    continue
                if is_host_header(name) or not (name.startswith("/") or self._is_configurable):
                    self.skipped.append(name)
                    self._edits[file][start, end] = in_place_of(name)

    @cached_property
    def _is_configurable(self) -> bool:
        """Whether a macro from an unknown header could silently choose other code."""
        for file, outline in self._outlines.items():
            gone = [part.declaration for part in self._gone if part.file == file]
            for directive, following in zip(
                outline.directives, outline.directives[1:], strict=False
            ):
                tested = _WORD.findall(re.sub(r"//.*|/\*.*|\b\d\w*", "", directive.rest))
                if (
                    directive.keyword.startswith(("if", "elif"))
                    and not _is_guard(directive, following)
                    and not all(
                        _PREDEFINED.fullmatch(n) or n in self._source.defines for n in tested
                    )
                    and not any(each.start < directive.start < each.end for each in gone)
                ):
                    return True
        return False

    def _is_needed(self, part: _Part) -> bool:
        if not part.names:
            return part.on_device
        return not part.names.isdisjoint(self._needed)

    @cached_property
    def _launched(self) -> set[str]:
        return set(map(bare_name, self._source.kernels))

    @cached_property
    def _needed(self) -> set[str]:
        """The names that the launched kernels use, directly or through others."""
        uses = defaultdict(set, {name: set(words) for name, words in self._macros.items()})
        roots = set(_WORD.findall(" ".join((*self._source.kernels, *self._source.variables))))
        for part in self._parts:
            for name in part.names:
                uses[name] |= part.declaration.words
            if not part.names and part.on_device:
                roots |= part.declaration.words
        return closure(roots, uses)

    @cached_property
    def _parts(self) -> list[_Part]:
        def parts(file: str, found: Iterable[Declaration], owner: _Part | None) -> Iterator[_Part]:
            for declaration in found:
                names = {token.text for token in declaration.names}
                if "operator" in names:  # Nothing calls it by that name.
                    names = owner.names if owner else set()
                launches = "<<<" in self.original[file][declaration.start : declaration.end]
                head = closure((token.text for token in declaration.head), self._macros)
                if launches and declaration.kind == "function" and head.isdisjoint(_DEVICE_WORDS):
                    names = set()  # It is the host's, even if a kernel has its name.
                yield (part := _Part(file, declaration, owner, names, head))
                yield from parts(file, declaration.members, part)

        outlines = self._outlines.items()
        return [part for file, each in outlines for part in parts(file, each.declarations, None)]

    @cached_property
    def _macros(self) -> Mapping[str, set[str]]:
        """The words of each macro's definitions."""
        texts = [f"{name} {value}" for name, value in self._source.defines.items()]
        for outline in self._outlines.values():
            texts += [each.rest for each in outline.directives if each.keyword == "define"]
        macros = defaultdict[str, set[str]](set)
        for words in filter(None, map(_WORD.findall, texts)):
            macros[words[0]].update(words[1:])
        return macros

    @cached_property
    def _outlines(self) -> Mapping[str, Outline]:
        return {name: Outline(text) for name, text in self.original.items()}

    @cached_property
    def _line_starts(self) -> Mapping[str, list[int]]:
        return {
            name: [0, *(found.end() for found in re.finditer("\n", text)), len(text) + 1]
            for name, text in self.original.items()
        }

    def _edited(self, file: str) -> str:
        text, pieces, done = self.original[file], [], 0
        for (start, end), new in sorted(
            self._edits[file].items(), key=lambda e: (e[0][0], -e[0][1])
        ):
            if start >= done:
                pieces += [text[done:start], new, self._blank(file, start, end)]
                done = end
        return "".join([*pieces, text[done:]])

    def _blank(self, file: str, start: int, end: int) -> str:
        """Its line ends, and its directives: an `#endif` may belong to an `#if` outside."""
        text, directives = self.original[file], self._outlines[file].directives
        pieces = []
        first = bisect_right(directives, start, key=lambda directive: directive.start)
        last = bisect_right(directives, end, key=lambda directive: directive.end)
        for keyword, _, begins, ends in directives[first:last]:
            if keyword not in ("include", "pragma"):
                pieces += ["\n" * text.count("\n", start, begins), text[begins:ends]]
                start = ends
        return "".join([*pieces, "\n" * text.count("\n", start, end)])


def bare_name(name: str) -> str:
    """`reduce`, for `ns::reduce<float, 256>`."""
    return name.partition("<")[0].rpartition("::")[2].strip()


def _is_guard(condition: Directive, following: Directive) -> bool:
    defines = following.keyword == "define" and following.rest.split()[:2] == condition.rest.split()
    return condition.keyword == "ifndef" and defines
