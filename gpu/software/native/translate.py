"""Compiles a small subset of Python to LLVM IR.

Integers are signed 64-bit and floats are doubles. A ctypes structure or array stands for its
address, and pointers are followed without `.contents`. `//` and `%` are for operands that are not
negative. Statements are assignment, `if`, `while`, `for` over a `range` that counts up, `break`,
`continue` and `return`. Every function returns an integer.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import inspect
import operator
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpu.software.ir import ATTRIBUTES, F64, POINTER, S32, S64, U8, U16, U32, Builder, Type, Value

_SCALARS: dict[Any, Type] = {
    ctypes.c_uint8: U8,
    ctypes.c_uint16: U16,
    ctypes.c_int32: S32,
    ctypes.c_uint32: U32,
    ctypes.c_int64: S64,
    ctypes.c_uint64: S64,
    ctypes.c_double: F64,
}
_OPERATORS: dict[type[ast.AST], Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.truediv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: lambda value: value.eq(0).to(S64),
    ast.Eq: Value.eq,
    ast.NotEq: Value.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_primitives: dict[Any, Callable[..., Value]] = {min: Value.min, max: Value.max}


def primitive(emit: Callable[..., Value]) -> Callable[..., int]:
    """Marks a function that writes its own IR. It gets values, and addresses for the rest."""
    _primitives[emit] = emit
    return typing.cast("Callable[..., int]", emit)


class Place(NamedTuple):
    """Memory that has a ctypes type."""

    address: Value
    ctype: Any

    def field(self, name: str) -> Place:
        offset = getattr(self.ctype, name).offset
        return Place(self.address + offset, dict(self.ctype._fields_)[name])

    def item(self, index: Value | int) -> Place:
        element = self.ctype._type_
        return Place(self.address + index * ctypes.sizeof(element), element)

    def follow(self) -> Place:
        """What a pointer points to, as one structure or as an array."""
        return Place(self.address.load(POINTER), self.ctype._type_)

    def load(self, suffix: str = "") -> Value:
        return self.address.load(_SCALARS.get(self.ctype, POINTER), suffix)


def translate(exported: Iterable[Callable[..., int | None]]) -> str:
    """The functions under their own names, and whatever they call."""
    builder = Builder()
    pending = list(exported)
    public = len(pending)
    for index, function in enumerate(pending):  # grows as calls are found
        _Function(builder, function, pending).emit("" if index < public else "internal")
    return "\n".join((ATTRIBUTES, *builder.declarations.values(), *builder.lines))


class _Function:
    def __init__(self, builder: Builder, function: Any, pending: list[Any]) -> None:
        self.builder = builder
        self.function = function
        self.pending = pending
        self.cells: list[str] = []
        self.locals: dict[str, tuple[Value, Any]] = {}
        """Each local's cell, and its `Type` or the ctypes type that it refers to."""
        self.loops: list[tuple[str, str]] = []

    def emit(self, linkage: str) -> None:
        hints = typing.get_type_hints(self.function)
        hints.pop("return")
        formals = []
        body: list[str] = []
        with self.builder.into(body):
            for name, hint in hints.items():
                formal = Value(self.builder, S64 if hint is int else POINTER, f"%{name}")
                formals.append(str(formal))
                self.assign(name, formal if hint is int else Place(formal, hint))
            (definition,) = ast.parse(inspect.getsource(self.function)).body
            self.run(typing.cast(ast.FunctionDef, definition).body)
        header = f"define {linkage} i64 @{self.function.__name__}({', '.join(formals)}) #0 {{"
        self.builder.lines += [header, *self.cells, *body, "ret i64 0", "}"]

    def assign(self, name: str, content: Value | Place) -> None:
        value, kind = content if isinstance(content, Place) else (content, content.type)
        if name not in self.locals:
            with self.builder.into(self.cells):
                self.locals[name] = self.builder.let(POINTER, f"alloca {value.type}"), kind
        self.locals[name][0].store(value)

    # Statements

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(ast.Constant(str())):
                    pass
                case ast.Expr(call):
                    self.evaluate(call)
                case ast.Assign([target], source) | ast.AnnAssign(target, _, ast.expr() as source):
                    self.store(target, self.evaluate(source))
                case ast.AugAssign(target, op, source):
                    self.store(target, self.evaluate(ast.BinOp(target, op, source)))
                case ast.If(test, body, otherwise):
                    self.choose(test, lambda: self.run(body), lambda: self.run(otherwise))
                case ast.While(test, body):
                    self.loop(test, body, [])
                case ast.For(ast.Name() as counter, ast.Call(ast.Name("range"), bounds), body):
                    self.count(counter, bounds, body)
                case ast.Break() | ast.Continue():
                    self.builder.jump(self.loops[-1][isinstance(statement, ast.Break)])
                    self.builder.label(self.builder.fresh("unreached"))
                case ast.Return(result):
                    self.builder.do(f"ret {self.number(result or ast.Constant(0))}")
                    self.builder.label(self.builder.fresh("unreached"))
                case _:
                    raise NotImplementedError(ast.unparse(statement))

    def store(self, target: ast.expr, content: Value | Place) -> None:
        if isinstance(target, ast.Name):
            self.assign(target.id, content)
            return
        place = self.place(target)
        type = _SCALARS.get(place.ctype, S64)  # A pointer takes a number as its address.
        place.address.store(content.address if isinstance(content, Place) else content.to(type))

    def choose(self, test: ast.expr, yes: Callable[[], None], no: Callable[[], None]) -> None:
        first, second, after = (self.builder.fresh(name) for name in ("yes", "no", "after"))
        self.builder.branch(self.number(test).ne(0), first, second)
        for label, arm in ((first, yes), (second, no)):
            self.builder.label(label)
            arm()
            self.builder.jump(after)
        self.builder.label(after)

    def loop(self, test: ast.expr, body: list[ast.stmt], step: list[ast.stmt]) -> None:
        top, inside, latch, after = (self.builder.fresh("loop") for _ in range(4))
        self.builder.jump(top)
        self.builder.label(top)
        self.builder.branch(self.number(test).ne(0), inside, after)
        self.loops.append((latch, after))
        for label, statements, following in ((inside, body, latch), (latch, step, top)):
            self.builder.label(label)
            self.run(statements)
            self.builder.jump(following)
        self.loops.pop()
        self.builder.label(after)

    def count(self, counter: ast.Name, bounds: list[ast.expr], body: list[ast.stmt]) -> None:
        bounds = [ast.Constant(0), *bounds] if len(bounds) == 1 else bounds
        start, stop, step = [*bounds, ast.Constant(1)][:3]
        limit = ast.Name(self.builder.fresh("limit "))
        self.assign(counter.id, self.number(start))
        self.assign(limit.id, self.number(stop))
        test = ast.Compare(counter, [ast.Lt()], [limit])
        self.loop(test, body, [ast.AugAssign(counter, ast.Add(), step)])

    # Expressions

    def number(self, node: ast.expr) -> Value:
        content = self.evaluate(node)
        return content.address if isinstance(content, Place) else content

    def evaluate(self, node: ast.expr) -> Value | Place:
        match node:
            case ast.Name(name) if name in self.locals:
                cell, kind = self.locals[name]
                is_number = isinstance(kind, Type)
                return cell.load(kind) if is_number else Place(cell.load(POINTER), kind)
            case ast.Name(name):
                return self.builder.constant(S64, self.function.__globals__[name])
            case ast.Constant(int() | float() as number):
                return self.builder.constant(F64 if isinstance(number, float) else S64, number)
            case ast.Attribute() | ast.Subscript():
                place = self.place(node)
                if place.ctype not in _SCALARS:
                    return place
                return place.load() if place.ctype is ctypes.c_double else place.load().to(S64)
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self.number(operand))
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](self.number(left), self.number(right))
            case ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](self.number(left), self.number(right)).to(S64)
            case ast.BoolOp(op, [first, *others]):
                rest = ast.BoolOp(op, others) if others[1:] else others[0]
                arms = (rest, ast.Constant(0)) if isinstance(op, ast.And) else (first, rest)
                return self.evaluate(ast.IfExp(first, *arms))
            case ast.IfExp(test, yes, no):
                chosen = ast.Name(self.builder.fresh("chosen "))
                self.choose(
                    test,
                    lambda: self.store(chosen, self.evaluate(yes)),
                    lambda: self.store(chosen, self.evaluate(no)),
                )
                return self.evaluate(chosen)
            case ast.Call(callee, arguments):
                return self.call(callee, [self.number(argument) for argument in arguments])
        raise NotImplementedError(ast.unparse(node))

    def place(self, node: ast.expr) -> Place:
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return typing.cast(Place, self.evaluate(node))
        whole = self.place(node.value)
        is_pointer = issubclass(whole.ctype, ctypes._Pointer)
        if isinstance(node, ast.Attribute):
            return (whole.follow() if is_pointer else whole).field(node.attr)
        array = Place(whole.load(), whole.ctype) if is_pointer else whole
        return array.item(self.number(node.slice))

    def call(self, callee: ast.expr, arguments: list[Value]) -> Value:
        if isinstance(callee, ast.Name):
            function = self.function.__globals__.get(callee.id) or getattr(builtins, callee.id)
            if function in _primitives:
                return _primitives[function](*arguments)
            if function not in self.pending:
                self.pending.append(function)
            target = f"@{function.__name__}"
        else:
            target = self.place(callee).load().name
        return self.builder.let(S64, f"call i64 {target}({', '.join(map(str, arguments))})")
