"""Parsed expressions. Runs of operators are flat, so only brackets make a tree deep."""

from collections.abc import Iterable, Mapping, Sequence

from dagman.language.classad.values import Scalar

SCOPE_NAMES = frozenset({"my", "target", "self", "parent", "toplevel", "root"})


class Expr:
    """An expression. Parses are cached and shared, so none is ever changed."""

    __slots__ = ()

    def parts(self) -> Iterable["Expr"]:
        return ()


class Constant(Expr):
    __slots__ = ("value",)

    def __init__(self, value: Scalar) -> None:
        self.value = value


class Name(Expr):
    __slots__ = ("key", "name")

    def __init__(self, name: str) -> None:
        self.name, self.key = name, name.lower()


class Parentheses(Expr):
    """Parentheses, kept so that an expression is written back as it was typed."""

    __slots__ = ("inner",)

    def __init__(self, inner: Expr) -> None:
        self.inner = inner

    def parts(self) -> Iterable[Expr]:
        return (self.inner,)


class Unary(Expr):
    __slots__ = ("operand", "operator")

    def __init__(self, operator: str, operand: Expr) -> None:
        self.operator, self.operand = operator, operand

    def parts(self) -> Iterable[Expr]:
        return (self.operand,)


class Chain(Expr):
    """Binary operators of one precedence, applied from the left: `a + b - c`."""

    __slots__ = ("first", "rest")

    def __init__(self, first: Expr, rest: Sequence[tuple[str, Expr]]) -> None:
        self.first, self.rest = first, rest

    def parts(self) -> Iterable[Expr]:
        return (self.first, *(operand for _, operand in self.rest))


class Conditional(Expr):
    """`a ? b : c ? d : e`."""

    __slots__ = ("arms", "otherwise")

    def __init__(self, arms: Sequence[tuple[Expr, Expr]], otherwise: Expr) -> None:
        self.arms, self.otherwise = arms, otherwise

    def parts(self) -> Iterable[Expr]:
        return (*(part for arm in self.arms for part in arm), self.otherwise)


class Select(Expr):
    """`base.name`"""

    __slots__ = ("base", "key", "name")

    def __init__(self, base: Expr, name: str) -> None:
        self.base, self.name, self.key = base, name, name.lower()

    def parts(self) -> Iterable[Expr]:
        return (self.base,)


class Subscript(Expr):
    """`base[index]`"""

    __slots__ = ("base", "index")

    def __init__(self, base: Expr, index: Expr) -> None:
        self.base, self.index = base, index

    def parts(self) -> Iterable[Expr]:
        return (self.base, self.index)


class FunctionCall(Expr):
    __slots__ = ("arguments", "key", "name")

    def __init__(self, name: str, arguments: Sequence[Expr]) -> None:
        self.name, self.key, self.arguments = name, name.lower(), arguments

    def parts(self) -> Iterable[Expr]:
        return self.arguments


class ListOf(Expr):
    __slots__ = ("items",)

    def __init__(self, items: Sequence[Expr]) -> None:
        self.items = items

    def parts(self) -> Iterable[Expr]:
        return self.items


class RecordOf(Expr):
    """`[a = 1; b = 2]`, as the name and value for each lower-case name."""

    __slots__ = ("entries",)

    def __init__(self, entries: Mapping[str, tuple[str, Expr]]) -> None:
        self.entries = entries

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
