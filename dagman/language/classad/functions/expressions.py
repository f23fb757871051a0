"""Functions about types, and those that decide for themselves what to evaluate, and where."""

from dagman.language.classad import tree
from dagman.language.classad.evaluator import Ad, AdScope
from dagman.language.classad.functions.patterns import regexp
from dagman.language.classad.functions.table import (
    BadArgument,
    CallSite,
    a_list,
    a_string,
    as_string,
    builtin,
)
from dagman.language.classad.lexer import ClassAdSyntaxError
from dagman.language.classad.parser import parse
from dagman.language.classad.spelling import unparse_for_string
from dagman.language.classad.tree import Expr
from dagman.language.classad.values import ERROR, UNDEFINED, Special, Value, is_true, truth

builtin("isUndefined")(lambda value: value is UNDEFINED)
builtin("isError")(lambda value: value is ERROR)
builtin("isString")(lambda value: type(value) is str)
builtin("isInteger")(lambda value: type(value) is int)
builtin("isReal")(lambda value: type(value) is float)
builtin("isBoolean")(lambda value: type(value) is bool)
builtin("isList")(lambda value: type(value) is list)
builtin("isClassAd")(lambda value: type(value) is Ad)
builtin("debug")(lambda value: value)


@builtin("ifThenElse", lazy=True)
def if_then_else(site: CallSite, condition: Expr, if_true: Expr, if_false: Expr) -> Value:
    evaluation, scope = site  # not site.value: nests of these are deep, and each frame counts
    holds = truth(evaluation.value(condition, scope))
    return holds if isinstance(holds, Special) else evaluation.value(if_true if holds else if_false, scope)


@builtin("eval")
def evaluate_text(site: CallSite, value: Value) -> Value:
    if isinstance(value, Special):
        return ERROR
    text = as_string(value)
    site.evaluation.spend(len(text))
    try:
        return site.value(parse(text))
    except ClassAdSyntaxError:
        return ERROR


@builtin("unparse", lazy=True)
def unparse(site: CallSite, attribute: Expr) -> Value:
    return _definition(site, attribute)[1]


@builtin("unresolved", lazy=True)
def unresolved(site: CallSite, attribute: Expr, pattern: Expr | None = None) -> Value:
    definition, _ = _definition(site, attribute)
    if not definition:
        return UNDEFINED
    own = AdScope(site.scope.ad, None)
    names = {
        read.key: read.name
        for read in reversed(tree.attribute_reads(definition))
        if "target" in (getattr(part, "key", "") for part in read.parts()) or not own.find(read.key)
    }
    if not pattern:
        return ",".join(names[key] for key in sorted(names))
    text = a_string(site.value(pattern))
    return any(regexp(site, text, name, "i") for name in names.values())


def _definition(site: CallSite, attribute: Expr) -> tuple[Expr | None, str]:
    """The expression that an attribute is set to, and its text."""
    if not isinstance(attribute, (tree.Name, tree.Select)):
        raise BadArgument
    ad = site.value(attribute.base) if isinstance(attribute, tree.Select) else site.scope.ad
    definition = ad.lookup(attribute.key) if isinstance(ad, Ad) else None
    text = unparse_for_string(definition) if definition else ""
    site.evaluation.spend(len(text))
    return definition, text


@builtin("evalInEachContext", lazy=True)
def evaluate_in_each(site: CallSite, expr: Expr, contexts: Expr) -> Value:
    ads = site.value(contexts)
    return UNDEFINED if ads is UNDEFINED else _in_each(site, expr, a_list(ads))


@builtin("countMatches", lazy=True)
def count_matches(site: CallSite, expr: Expr, contexts: Expr) -> Value:
    ads = site.value(contexts)
    return 0 if ads is UNDEFINED else sum(map(is_true, _in_each(site, expr, a_list(ads))))


def _in_each(site: CallSite, expr: Expr, ads: list[Value]) -> list[Value]:
    if isinstance(expr, (tree.Name, tree.Select)):  # as in countMatches(RequireGPUs, AvailableGPUs)
        expr = _definition(site, expr)[0] or expr
    return [_in_context(site, expr, ad) for ad in ads]


def _in_context(site: CallSite, expr: Expr, ad: Value) -> Value:
    if not isinstance(ad, Ad):
        return UNDEFINED if ad is UNDEFINED else ERROR
    scope = site.scope.inside(ad)
    scope.fallback = scope.target
    return site.evaluation.value(expr, scope)
