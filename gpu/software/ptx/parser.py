"""PTX text to a `syntax.Module`. It checks form and names; lowering checks meaning."""

from __future__ import annotations

import math
import re
from itertools import chain

from gpu.driver.interface import DriverError
from gpu.driver.status import Status
from gpu.software.ptx.syntax import (
    LOAD_CALL,
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Label,
    Location,
    Module,
    Name,
    Negated,
    Operand,
    Register,
    Relocation,
    Scope,
    Variable,
    leaves,
    malformed,
    unsupported,
)
from gpu.software.ptx.tokens import Tokens, bits_of, is_name

NEWEST_VERSION = (9, 99)
"""A minor version only adds to the language, and what is unknown here is refused by name."""
NEWEST_TARGET = 90

_LINKAGES = (".visible", ".extern", ".weak", ".common")
_SPACES = (".global", ".const", ".shared", ".local", ".param", ".reg")
_TUNING = (
    ".minnctapersm",
    ".maxnctapersm",
    ".maxnreg",
    ".maxclusterrank",
    ".abi_preserve",
    ".abi_preserve_control",
)
_TARGET_OPTIONS = ("debug", "texmode_unified", "texmode_independent")
_LEFT_OUT = {
    **dict.fromkeys((".texref", ".samplerref", ".tex"), "textures"),
    ".surfref": "surfaces",
    ".blocksareclusters": "clusters",
}
_LANES = {"x": 0, "y": 1, "z": 2, "w": 3, "r": 0, "g": 1, "b": 2, "a": 3}
_LARGEST_INITIALIZER = 1 << 28


def parse(text: str) -> Module:
    parser = _Parser(text)
    try:
        return parser.parse_module()
    except RecursionError:
        raise malformed(parser.line, "nested too deeply") from None


def _register(name: str, element: str, lanes: int) -> Register | Group:
    if lanes == 1:
        return Register(name, element)
    return Group(tuple(Register(name, element) for _ in range(lanes)))


class _Parser(Tokens):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.module = Module()
        self.scope = Scope()
        self.location: Location | None = None
        self.locations: dict[tuple[int, int, int], Location] = {}
        self.sums: list[Instruction] = []

    def unexpected(self, wanted: str) -> DriverError:
        if self.next in _LEFT_OUT:
            return unsupported(self.line, f"{_LEFT_OUT[self.next]} ({self.next})")
        return super().unexpected(wanted)

    def parse_module(self) -> Module:
        self.header()
        while self.next:
            extern = self.accept(*_LINKAGES) == ".extern"
            if self.next in (".entry", ".func"):
                self.function()
            elif self.next in (".global", ".const", ".shared"):
                self.declarations(None, extern=extern)
            elif self.accept(".alias"):
                self.alias()
            elif not self.annotation():
                raise self.unexpected("a function or a variable")
        return self.module

    def header(self) -> None:
        self.expect(".version")
        if not re.fullmatch(r"\d{1,4}\.\d{1,4}", self.next, re.ASCII):
            raise self.unexpected("a version such as 9.0")
        major, minor = map(int, self.take().split("."))
        if (major, minor) > NEWEST_VERSION:
            detail = f"PTX {major}.{minor} is newer than this device's"
            status = Status.UNSUPPORTED_PTX_VERSION
            raise DriverError(status, LOAD_CALL, detail, major=major, minor=minor)
        self.expect(".target")
        for target in [self.name() for _ in self.commas()]:
            match = re.fullmatch(r"(?:sm|compute)_(\d{2,3})[af]?", target)
            if int(match[1]) > NEWEST_TARGET if match else target not in _TARGET_OPTIONS:
                detail = f"the software device runs sm_{NEWEST_TARGET} and older, not {target}"
                raise DriverError(Status.NO_BINARY_FOR_GPU, LOAD_CALL, detail, target=target)
        if not self.accept(".address_size") or self.natural() != 64:
            raise malformed(self.line, "expected .address_size 64")

    def annotation(self) -> bool:
        """Reads a directive that only describes the code, if one is next."""
        if self.accept(".loc"):
            self.source_location()
        elif self.accept(".file"):
            number = self.natural()
            self.module.files[number] = self.take().strip('"')
            while self.accept(","):
                self.natural()
        elif self.accept(".pragma"):
            self.skip_past(";")
        elif self.accept(".section"):
            self.skip_past("}")
        else:
            return False
        return True

    def source_location(self) -> None:
        position = self.natural(), self.natural(), self.natural()
        caller = None
        while self.accept(","):
            if self.accept("inlined_at"):
                site = self.natural(), self.natural(), self.natural()
                caller = self.locations.get(site, Location(site[0], site[1], None))
            else:
                self.expect("function_name")
                self.take()
                self.displacement()
        self.location = self.locations[position] = Location(position[0], position[1], caller)

    def alias(self) -> None:
        name = self.name()
        self.expect(",")
        if self.next not in self.module.functions:
            raise self.unexpected("a function")
        self.module.functions[name] = self.module.functions[self.take()]
        self.expect(";")

    # Declarations

    def declarations(self, function: Function | None, *, extern: bool = False) -> None:
        kind = self.kind()
        for _ in self.commas(";"):
            declared = self.declare(*kind, extern=extern)
            if not isinstance(declared, Variable):
                continue
            if declared.space in ("global", "const"):
                self.module.variables.append(declared)
            elif function and declared.space != "shared":
                function.frame.append(declared)

    def kind(self) -> tuple[str, str, int, int]:
        """The space, element type, vector length and alignment that start a declaration."""
        space = self.accept(*_SPACES)
        if not space:
            raise self.unexpected("a state space")
        element, lanes, alignment = None, 1, 1
        while self.next.startswith("."):
            if self.accept(".align"):
                alignment = self.natural()
            elif vector := self.accept(".v2", ".v4"):
                lanes = int(vector[2])
            elif self.accept(".attribute"):
                self.skip_past(")")
            elif self.accept(".ptr"):  # what follows describes the memory pointed to
                self.accept(*_SPACES)
                if self.accept(".align"):
                    self.natural()
            elif self.next[1:] in TYPE_BITS and not element:
                element = self.take()[1:]
            else:
                break
        if not element or (element == "pred" and space != ".reg"):
            raise self.unexpected("a type")
        if alignment.bit_count() != 1 or alignment > 1 << 16:
            raise malformed(self.line, f"cannot align to {alignment}")
        return space[1:], element, lanes, alignment

    def declare(
        self, space: str, element: str, lanes: int, alignment: int, *, extern: bool = False
    ) -> Operand | None:
        line, name = self.line, self.name()
        declared: Operand
        if space != "reg":
            width = TYPE_BITS[element] // 8
            declared = Variable(name, space, 0, max(alignment, width * lanes), line, extern)
            self.contents(declared, element, lanes)
        elif self.accept("<"):
            self.scope.families[name] = self.natural(), element, lanes
            self.expect(">")
            return None
        else:
            declared = _register(name, element, lanes)
        earlier = self.scope.names.get(name)
        if earlier and not (isinstance(earlier, Variable) and earlier.extern):
            raise malformed(line, f"{name} is declared twice")
        self.scope.names[name] = declared
        return declared

    def contents(self, variable: Variable, element: str, lanes: int) -> None:
        shape = []
        while self.accept("["):
            shape.append(0 if self.next == "]" else self.integer())
            self.expect("]")
        if min(shape, default=0) < 0 or len(shape) > 16:
            raise malformed(variable.line, f"{variable.name} has an impossible shape")
        shape += [lanes] * (lanes > 1)
        variable.size = math.prod(shape) * TYPE_BITS[element] // 8
        if not self.accept("="):
            return
        data = bytearray()
        relocations: list[Relocation] = []
        self.initializer(element, shape, data, relocations)
        variable.size = variable.size or len(data)
        if len(data) > variable.size or variable.space not in ("global", "const"):
            raise malformed(variable.line, f"{variable.name} cannot hold its initializer")
        variable.data, variable.relocations = bytes(data), tuple(relocations)

    def initializer(
        self, element: str, shape: list[int], data: bytearray, relocations: list[Relocation]
    ) -> None:
        width = TYPE_BITS[element] // 8
        if self.next == "{":
            self.take()
            row = math.prod(shape[1:]) * width or 1
            for _ in self.commas("}"):
                if self.next.startswith("{"):
                    if row + len(data) > _LARGEST_INITIALIZER:
                        raise malformed(self.line, "the initializer is too large")
                    data += bytes(-len(data) % row)
                self.initializer(element, shape[1:], data, relocations)
        elif self.next.startswith("{"):
            self.table(element, data)
        else:
            literal = 0xFF if is_name(self.next) else self.constant()
            masked = self.accept("(")
            if isinstance(literal, int) and is_name(self.next):
                shift = max(literal.bit_length() - 8, 0)
                relocations.append(Relocation(len(data), width, *self.symbol(), shift))
            if masked:
                self.expect(")")
            bits = bits_of(literal, element, 8 * width)
            if bits is None:
                raise malformed(self.line, f"a fraction cannot be a .{element}")
            data += bits.to_bytes(width, "little")

    def table(self, element: str, data: bytearray) -> None:
        line, text = self.line, self.take()[1:-1]
        if element == "b8" and not re.search(r"\b0\d", text):
            try:
                data += bytes(map(int, text.split(",")))
            except ValueError:
                raise malformed(line, "expected a list of bytes") from None
        else:
            rest = _Parser("\n" * (line - 1) + "{\n" + text + "}")
            rest.initializer(element, [], data, [])

    def symbol(self) -> tuple[str, int]:
        if not self.accept("generic"):
            return self.name(), self.displacement()
        self.expect("(")
        name = self.name()
        self.expect(")")
        return name, self.displacement()

    # Functions

    def function(self) -> None:
        function = Function("", self.take() == ".entry", self.line)
        outer, self.scope, self.location = self.scope, Scope(self.scope), None
        function.results = self.formals()
        function.name = self.name()
        function.parameters = self.formals()
        self.launch_bounds(function)
        if not self.accept(";"):
            self.expect("{")
            self.block(function)
            function.defined = True
        self.scope = outer
        earlier = self.module.functions.get(function.name)
        if not earlier or not earlier.defined:
            self.module.functions[function.name] = function
        elif function.defined:
            raise malformed(function.line, f"{function.name} is defined twice")

    def formals(self) -> list[Register | Variable]:
        formals: list[Register | Variable] = []
        for _ in self.commas(")") if self.accept("(") else ():
            if self.next not in (".param", ".reg"):
                raise self.unexpected("a parameter")
            for formal in leaves(self.declare(*self.kind()) or 0):  # A vector goes lane by lane.
                if not isinstance(formal, Register | Variable):
                    raise malformed(self.line, "a parameter is one variable or one register")
                formals.append(formal)
        return formals

    def launch_bounds(self, function: Function) -> None:
        while self.next not in ("{", ";"):
            if bound := self.accept(".maxntid", ".reqntid"):
                block = tuple(self.natural() for _ in self.commas())
                function.max_threads = math.prod(block[:3])
                if bound == ".reqntid":
                    function.required_block = (*block, 1, 1)[:3]
            elif self.accept(".reqnctapercluster"):
                function.required_cluster = (*(self.natural() for _ in self.commas()), 1, 1)[:3]
            elif self.accept(*_TUNING):
                self.natural()
            elif not self.accept(".noreturn", ".explicitcluster") and not self.annotation():
                raise self.unexpected("the function's body")

    def block(self, function: Function) -> None:
        self.scope = Scope(self.scope)
        while not self.accept("}"):
            if self.accept("{"):
                self.block(function)
            elif self.next in _SPACES:
                self.declarations(function)
            elif self.accept(".extern"):
                self.declarations(function, extern=True)
            elif not self.annotation():
                self.statement(function)
        self.scope = self.scope.parent or self.scope

    def statement(self, function: Function) -> None:
        line = self.line
        guard = self.operand(pairs=False) if self.accept("@") else None
        word = self.name()
        if guard is None and self.accept(":"):
            self.label(word, function, line)
            return
        opcode, *modifiers = word.split(".")
        operands = tuple(self.operand(lists=opcode == "call") for _ in self.commas(";"))
        instruction = Instruction(opcode, tuple(modifiers), operands, guard, line, self.location)
        function.body += [*self.sums, instruction]
        self.sums.clear()

    def label(self, name: str, function: Function, line: int) -> None:
        if name in self.scope.labels:
            raise malformed(line, f"{name} is defined twice")
        label = self.scope.labels[name] = Label(len(function.body))
        if self.accept(".branchtargets"):
            label.targets = tuple(self.operand() for _ in self.commas(";"))
        elif self.accept(".callprototype", ".calltargets"):
            self.skip_past(";")

    # Operands

    def operand(self, *, lists: bool = False, pairs: bool = True) -> Operand:
        if self.accept("["):
            return self.address()
        if self.accept("{"):
            items = tuple(self.operand() for _ in self.commas("}"))
            return Group((Group(items), self.operand())) if self.accept("|") else Group(items)
        if lists and self.accept("("):
            passed = [self.operand() for _ in self.commas(")")]
            lanes = (each.items if isinstance(each, Group) else [each] for each in passed)
            return Group(tuple(chain.from_iterable(lanes)))
        if self.accept("!"):
            register = self.resolve(self.name())
            if not isinstance(register, Register):
                raise malformed(self.line, "only a predicate can be negated")
            return Negated(register)
        if not is_name(self.next) or self.next == "WARP_SZ":
            return self.constant()
        named = self.resolve(self.take())
        if pairs and self.accept("|"):
            return Group((named, self.operand(pairs=False)))
        if isinstance(named, Variable) and self.next in ("+", "-"):
            return Address(named, self.displacement())
        if isinstance(named, Register) and self.next in ("+", "-"):
            return self.sum(named, self.displacement())
        return named

    def sum(self, register: Register, constant: int) -> Register:
        """Stands for the operand `register + constant`, which an `add` before it computes."""
        total = Register(f"{register.name}{constant:+}", register.type)
        if register.type[0] not in "bsu":
            raise unsupported(self.line, f"a .{register.type} register plus a constant")
        modifiers, operands = (f"s{TYPE_BITS[register.type]}",), (total, register, constant)
        self.sums.append(Instruction("add", modifiers, operands, None, self.line, self.location))
        return total

    def address(self) -> Operand:
        if not is_name(self.next):
            address = Address(None, self.integer())
        else:
            name = self.take()
            base = self.resolve(name)
            if not isinstance(base, Register | Variable):
                raise malformed(self.line, f"{name} is not a declared register or variable")
            address = Address(base, self.displacement())
        if self.accept(","):  # coordinates, for an instruction that lowering will refuse by name
            return Group((address, *(self.operand() for _ in self.commas("]"))))
        self.expect("]")
        return address

    def displacement(self) -> int:
        return self.integer() if self.next in ("+", "-") else 0

    def resolve(self, name: str) -> Operand:
        stem, _, lane = name.partition(".")
        family = stem.rstrip("0123456789")
        number = stem[len(family) :]
        for scope in self.scope.outwards():
            if name in scope.names:
                return scope.names[name]
            count, element, lanes = scope.families.get(family, (0, "", 1))
            if 0 < len(number) < 20 and int(number) < count and stem not in scope.names:
                scope.names[stem] = _register(stem, element, lanes)
                if not lane:
                    return scope.names[stem]
            vector = scope.names.get(stem)
            if isinstance(vector, Group) and _LANES.get(lane, 4) < len(vector.items):
                return vector.items[_LANES[lane]]
        return Name(name, self.scope)
