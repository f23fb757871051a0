"""Ads, and the evaluation of expressions among them."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from dagman.language.classad import operators, tree
from dagman.language.classad.lexer import ClassAdSyntaxError
from dagman.language.classad.parser import parse
from dagman.language.classad.spelling import expression_of, unparse
from dagman.language.classad.tree import Expr
from dagman.language.classad.values import ERROR, UNDEFINED, LimitPassed, Special, Value, truth

MAX_STEPS = 500_000
MAX_DEPTH = 250
_CHARACTERS_PER_STEP = 50


class Ad:
    """Attributes by name, in any letter case. A name that it lacks is looked up in `parent`.

    A text is parsed when it is first read, and one that does not parse has the value ERROR.
    """

    __slots__ = ("_entries", "_parent", "enclosure", "identity")

    def __init__(self, texts: Mapping[str, str] | None = None, parent: "Ad | None" = None) -> None:
        self._entries: dict[str, tuple[str, str | Expr]] = {
            name.lower(): (name, text) for name, text in (texts or {}).items()
        }
        self._parent = parent
        self.enclosure: AdScope | None = None  # where a record inside an expression was written
        self.identity = id(self)  # shared by all the ads that one such record gives

    @classmethod
    def from_record(cls, record: tree.RecordOf, enclosure: "AdScope") -> "Ad":
        ad = cls()
        ad._entries.update(record.entries)
        ad.enclosure, ad.identity = enclosure, id(record)
        return ad

    def __contains__(self, name: str) -> bool:
        return self.lookup(name.lower()) is not None

    def __repr__(self) -> str:
        return f"Ad({self.texts()})"

    def set(self, name: str, value: object) -> None:
        """Give an attribute a Python value, of any type that `literal` takes."""
        self._entries[name.lower()] = (name, expression_of(value))

    def evaluate(self, name: str, target: "Ad | None" = None, now: float | None = None) -> Value:
        expr = self.lookup(name.lower())
        if isinstance(expr, tree.Constant):
            return expr.value
        return evaluate(tree.Name(name), self, target, now=now) if expr else UNDEFINED

    def texts(self) -> dict[str, str]:
        """Every attribute as ClassAd text, the parent's included."""
        entries = self._all_entries().values()
        return {name: source if isinstance(source, str) else unparse(source) for name, source in entries}

    def as_record(self) -> tree.RecordOf:
        """In the order in which HTCondor writes one: short names first."""
        entries = sorted(self._all_entries().items(), key=lambda entry: (len(entry[0]), entry[0]))
        return tree.RecordOf({key: (name, _parsed(source)) for key, (name, source) in entries})

    def lookup(self, key: str) -> Expr | None:
        """The expression under a lower-case name."""
        ad: Ad | None = self
        while ad:
            if entry := ad._entries.get(key):
                name, source = entry
                if isinstance(source, str):
                    source = _parsed(source)
                    ad._entries[key] = (name, source)
                return source
            ad = ad._parent
        return None

    def _all_entries(self) -> dict[str, tuple[str, str | Expr]]:
        return (self._parent._all_entries() if self._parent else {}) | self._entries


def _parsed(source: str | Expr) -> Expr:
    try:
        return parse(source) if isinstance(source, str) else source
    except ClassAdSyntaxError:
        return tree.Constant(ERROR)


def evaluate(
    expr: Expr,
    my: Ad | None = None,
    target: Ad | None = None,
    *,
    now: float | None = None,
    seed: bytes | None = None,
) -> Value:
    """The value of an expression. `now` is what time() and CurrentTime give, and `seed` fixes what random() does."""
    if isinstance(expr, tree.Constant):
        return expr.value
    try:
        return Evaluation(now, seed).value(expr, AdScope(my or Ad(), target))
    except (LimitPassed, RecursionError):  # the latter if the caller had little stack left
        return ERROR


class AdScope:
    """Where names are looked up: in an ad, then the other ad; or in a record, then those around it."""

    __slots__ = ("ad", "fallback", "target")

    def __init__(self, ad: Ad, target: Ad | None) -> None:
        self.ad, self.target = ad, target
        self.fallback = None if ad.enclosure else target

    def outermost(self) -> Ad:
        ad = self.ad
        while ad.enclosure:
            ad = ad.enclosure.ad
        return ad

    def inside(self, ad: Ad) -> "AdScope":
        """The scope of the attributes of an ad that was reached from here."""
        if ad.enclosure:
            return AdScope(ad, ad.enclosure.target)
        return AdScope(ad, self.outermost() if ad is self.target else self.target)

    def find(self, key: str) -> tuple[Expr, "AdScope"] | None:
        scope: AdScope | None = self
        while scope:
            if expr := scope.ad.lookup(key):
                return expr, scope
            scope = scope.ad.enclosure
        if self.fallback and (expr := self.fallback.lookup(key)):
            return expr, self.inside(self.fallback)
        return None

    def named_ad(self, key: str) -> Ad | None:
        """What one of `tree.SCOPE_NAMES` stands for."""
        if key == "target":
            return self.target
        if key == "parent":
            return self.ad.enclosure.ad if self.ad.enclosure else None
        return self.ad if key in ("my", "self") else self.outermost()


class Evaluation:
    """One call of `evaluate`, and what is left of its limits."""

    __slots__ = ("_depth", "_now", "_open_attributes", "_seed", "_steps_left")

    def __init__(self, now: float | None, seed: bytes | None = None) -> None:
        self._now = now
        self._seed = seed
        self._steps_left = MAX_STEPS
        self._depth = 0
        self._open_attributes: set[tuple[int, int]] = set()

    def now(self) -> int:
        return int(time.time() if self._now is None else self._now)

    def next_seed(self) -> bytes | None:
        """For one draw of random(). None if nothing fixes it."""
        if self._seed is not None:
            self._seed += b"."
        return self._seed

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise LimitPassed

    def spend_on_text(self, length: int) -> None:
        self.spend(length // _CHARACTERS_PER_STEP)

    def whole_value(self, expr: Expr, scope: AdScope) -> Value:
        """A value that may be written out. An ad is cheap to name, so its text is paid for here."""
        value = self.value(expr, scope)
        if isinstance(value, Ad):
            self.spend(len(unparse(value.as_record())) // 4)
        return value

    def value(self, expr: Expr, scope: AdScope) -> Value:
        self._steps_left -= 1
        if self._steps_left < 0 or self._depth > MAX_DEPTH:
            raise LimitPassed
        if type(expr) is tree.Constant:
            if type(expr.value) is str:
                self.spend_on_text(len(expr.value))
            return expr.value
        self._depth += 1
        value = _RULES[type(expr)](self, expr, scope)
        self._depth -= 1
        return value

    def _attribute(self, key: str, scope: AdScope) -> Value:
        found = scope.find(key)
        if not found:
            return self.now() if key == "currenttime" else UNDEFINED
        expr, home = found
        mark = (home.ad.identity, id(expr))
        if mark in self._open_attributes:  # it is defined by way of itself
            return UNDEFINED
        self._open_attributes.add(mark)
        value = self.value(expr, home)
        self._open_attributes.remove(mark)
        return value

    def _name(self, expr: tree.Name, scope: AdScope) -> Value:
        if expr.key in tree.SCOPE_NAMES and not scope.ad.lookup(expr.key):
            return scope.named_ad(expr.key) or UNDEFINED
        return self._attribute(expr.key, scope)

    def _chain(self, expr: tree.Chain, scope: AdScope) -> Value:
        left = self.value(expr.first, scope)
        for symbol, operand in expr.rest:
            if symbol in ("&&", "||"):
                left, deciding = truth(left), symbol == "||"
                if left is deciding or left is ERROR:
                    break
                right = truth(self.value(operand, scope))
                left = left if right is (not deciding) else right
            elif symbol == "?:":
                if left is not UNDEFINED:
                    break
                left = self.value(operand, scope)
            else:
                left = operators.binary(symbol, left, self.value(operand, scope))
        return left

    def _conditional(self, expr: tree.Conditional, scope: AdScope) -> Value:
        for condition, result in expr.arms:
            holds = truth(self.value(condition, scope))
            if isinstance(holds, Special):
                return holds
            if holds:
                return self.value(result, scope)
        return self.value(expr.otherwise, scope)

    def _member(self, base: Value, key: str, scope: AdScope) -> Value:
        if isinstance(base, list):
            self.spend(len(base))
            return [self._member(item, key, scope) for item in base]
        if not isinstance(base, Ad):
            return UNDEFINED if base is UNDEFINED else ERROR
        if key in tree.SCOPE_NAMES:
            return self._name(tree.Name(key), scope.inside(base))
        # MY.Name and TARGET.Name do not look in the other ad.
        if not AdScope(base, None).find(key) and key != "currenttime":
            return UNDEFINED
        return self._attribute(key, scope.inside(base))

    def _subscript(self, expr: tree.Subscript, scope: AdScope) -> Value:
        base, index = self.value(expr.base, scope), self.value(expr.index, scope)
        if base is ERROR or index is ERROR:
            return ERROR
        if base is UNDEFINED or index is UNDEFINED:
            return UNDEFINED
        if isinstance(base, Ad) and isinstance(index, str):
            return self._member(base, index.lower(), scope)
        if isinstance(base, list) and type(index) is int and 0 <= index < len(base):
            return base[index]
        return ERROR

    def _record(self, expr: tree.RecordOf, scope: AdScope) -> Value:
        self.spend(len(expr.entries))
        return Ad.from_record(expr, scope)


@cache
def _builtins() -> Callable[[Evaluation, tree.FunctionCall, AdScope], Value]:
    """The built-in functions, imported when one is first called."""
    from dagman.language.classad.functions import call

    return call


_RULES: dict[type[Expr], Callable[[Evaluation, Any, AdScope], Value]] = {
    tree.Name: Evaluation._name,
    tree.Parentheses: lambda self, expr, scope: self.value(expr.inner, scope),
    tree.Unary: lambda self, expr, scope: operators.unary(expr.operator, self.value(expr.operand, scope)),
    tree.Chain: Evaluation._chain,
    tree.Conditional: Evaluation._conditional,
    tree.Select: lambda self, expr, scope: self._member(self.value(expr.base, scope), expr.key, scope),
    tree.Subscript: Evaluation._subscript,
    tree.FunctionCall: lambda self, expr, scope: _builtins()(self, expr, scope),
    tree.ListOf: lambda self, expr, scope: [self.whole_value(item, scope) for item in expr.items],
    tree.RecordOf: Evaluation._record,
}
