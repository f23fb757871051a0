"""Parsed expressions. Runs of operators are flat, so only brackets make a tree deep."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dagman.language.classad.values import Scalar

SCOPE_NAMES = frozenset({"my", "target", "self", "parent", "toplevel", "root"})


class Expr:
    """An expression. Parses are cached and shared, so none is ever changed."""

    __slots__ = ()

    def parts(self) -> Iterable["Expr"]:
        return ()


@dataclass(slots=True, eq=False)
class Constant(Expr):
    value: Scalar


class Name(Expr):
    __slots__ = ("key", "name")

    def __init__(self, name: str) -> None:
        self.name, self.key = name, name.lower()


@dataclass(slots=True, eq=False)
class Parentheses(Expr):
    """Parentheses, kept so that an expression is written back as it was typed."""

    inner: Expr

    def parts(self) -> Iterable[Expr]:
        return (self.inner,)


@dataclass(slots=True, eq=False)
class Unary(Expr):
    operator: str
    operand: Expr

    def parts(self) -> Iterable[Expr]:
        return (self.operand,)


@dataclass(slots=True, eq=False)
class Chain(Expr):
    """Binary operators of one precedence, applied from the left: `a + b - c`."""

    first: Expr
    rest: Sequence[tuple[str, Expr]]

    def parts(self) -> Iterable[Expr]:
        return (self.first, *(operand for _, operand in self.rest))


@dataclass(slots=True, eq=False)
class Conditional(Expr):
    """`a ? b : c ? d : e`."""

    arms: Sequence[tuple[Expr, Expr]]
    otherwise: Expr

    def parts(self) -> Iterable[Expr]:
        return (*(part for arm in self.arms for part in arm), self.otherwise)


class Select(Expr):
    """`base.name`"""

    __slots__ = ("base", "key", "name")

    def __init__(self, base: Expr, name: str) -> None:
        self.base, self.name, self.key = base, name, name.lower()

    def parts(self) -> Iterable[Expr]:
        return (self.base,)


@dataclass(slots=True, eq=False)
class Subscript(Expr):
    """`base[index]`"""

    base: Expr
    index: Expr

    def parts(self) -> Iterable[Expr]:
        return (self.base, self.index)


class FunctionCall(Expr):
    __slots__ = ("arguments", "key", "name")

    def __init__(self, name: str, arguments: Sequence[Expr]) -> None:
        self.name, self.key, self.arguments = name, name.lower(), arguments

    def parts(self) -> Iterable[Expr]:
        return self.arguments


@dataclass(slots=True, eq=False)
class ListOf(Expr):
    items: Sequence[Expr]

    def parts(self) -> Iterable[Expr]:
        return self.items


@dataclass(slots=True, eq=False)
class RecordOf(Expr):
    """`[a = 1; b = 2]`, as the name and value for each lower-case name."""

    entries: Mapping[str, tuple[str, Expr]]

    def parts(self) -> Iterable[Expr]:
        return (value for _, value in self.entries.values())


def attribute_reads(expr: Expr) -> list[Name | Select]:
    """Each `Name`, `MY.Name` and `TARGET.Name` in an expression, from left to right."""
    reads: list[Name | Select] = []
    pending = [expr]
    while pending:
        match node := pending.pop():
            case Name() if node.key not in SCOPE_NAMES:
                reads.append(node)
            case Select(base=Name(key=scope)) if scope in SCOPE_NAMES:
                reads.append(node)
            case _:
                pending += reversed([*node.parts()])
    return reads


def references(expr: Expr) -> set[str]:
    """The lower-case names of the attributes that an expression reads, without MY or TARGET."""
    return {read.key for read in attribute_reads(expr)}


def clauses(expr: Expr) -> list[Expr]:
    """The terms that && joins at the top of an expression, out of their parentheses."""
    if isinstance(expr, Parentheses):
        return clauses(expr.inner)
    if isinstance(expr, Chain) and expr.rest[0][0] == "&&":
        return [clause for part in expr.parts() for clause in clauses(part)]
    return [expr]
